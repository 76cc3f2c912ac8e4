"""The named hosts. The Vagrantfile reads the same file."""

import json
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Host:
    name: str
    kernel: str
    user: str
    boot: list[str]


HOSTS = {
    name: Host(name, **fields) for name, fields in json.loads((SOURCES / "hosts.json").read_bytes()).items()
}
KERNELS = sorted({host.kernel for host in HOSTS.values()})
USERS = sorted({host.user for host in HOSTS.values()})
