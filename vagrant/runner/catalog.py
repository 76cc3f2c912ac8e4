"""The named hosts. The Vagrantfile reads the same file."""

import json
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent
BASE_IMAGE = "base"


@dataclass(frozen=True)
class Host:
    name: str
    kernel: str
    user: str
    boot: list[str]
    image: str = BASE_IMAGE  # or a recipe of images/

    @property
    def machine(self) -> str:
        return "aarch64" if self.image == "arm64" else "x86_64"

    @property
    def platform(self) -> str:
        """Which wheels its Python takes, in the words of pack.sh."""
        return "musl" if self.image == "musl" else self.machine


HOSTS = {
    name: Host(name, **fields) for name, fields in json.loads((SOURCES / "hosts.json").read_bytes()).items()
}
QUICK_HOSTS = [name for name, host in HOSTS.items() if host.image == BASE_IMAGE]
KERNELS = sorted({host.kernel for host in HOSTS.values()})
USERS = sorted({host.user for host in HOSTS.values()})
