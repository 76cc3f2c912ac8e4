"""The virtual machine for one job: its disks and its QEMU command line."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from runner.host import GuestError

KERNELS = ("6.12", "6.1")
USERS = ("tester", "root")
CGROUP_MODES = {
    "v2": "systemd.unified_cgroup_hierarchy=1",
    "hybrid": "systemd.unified_cgroup_hierarchy=0",
}
# Files that receive ttyS0, ttyS1 and ttyS2. Status has its own, so that no output can pass for it.
CONSOLE, OUTPUT, STATUS = PORTS = ("console", "output", "status")

BLOCK = 4096
SWAP_BYTES = 256 << 20
PAYLOAD_SPARE_BYTES = 1 << 30


@dataclass(frozen=True)
class Job:
    kernel: str
    cgroups: str
    user: str
    timeout: float
    payload: Path
    command: list[str]


def prepare(job: Job, image: Path, scratch: Path) -> list[str]:
    """Fill scratch, and return the command that boots the guest from there."""
    _make_payload_disk(job.payload, scratch / "payload.img")
    with (scratch / "swap.img").open("wb") as swap:
        swap.truncate(SWAP_BYTES)
    # A disk has no length limit or quoting rules, unlike the kernel's command line.
    order = json.dumps({"user": job.user, "command": job.command}).encode()
    (scratch / "job.img").write_bytes(order + bytes(-len(order) % BLOCK))
    # Relative names keep commas in the host's paths out of QEMU's option syntax.
    (scratch / "root.img").symlink_to(image / "root.img")

    # With -no-reboot, panic=-1 turns a panic or a missing root disk into an exit rather than a hang.
    boot = f"root=/dev/vda rw console=ttyS0 quiet panic=-1 noresume {CGROUP_MODES[job.cgroups]}"
    command = ["qemu-system-x86_64", "-accel", "tcg", "-smp", "2", "-m", "2G", "-nic", "none"]
    command += ["-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"]
    command += ["-device", "virtio-rng-pci", "-append", boot]
    command += ["-kernel", f"{image}/vmlinuz-{job.kernel}", "-initrd", f"{image}/initrd-{job.kernel}"]
    command += ["-drive", "file=root.img,format=raw,if=virtio,snapshot=on"]
    for disk in ("payload", "swap", "job"):
        command += ["-drive", f"file={disk}.img,format=raw,if=virtio,cache=unsafe"]
    for port in PORTS:
        (scratch / port).touch()
        command += ["-serial", f"file:{port}"]
    return command


def _make_payload_disk(payload: Path, disk: Path) -> None:
    sizes = [
        Path(folder, name).lstat().st_size + BLOCK
        for folder, folders, files in os.walk(payload)
        for name in folders + files
    ]
    # The file is sparse, so a generous size is free.
    kibibytes = (2 * sum(sizes) + PAYLOAD_SPARE_BYTES) // 1024
    inodes = len(sizes) + 65536
    options = ["-q", "-t", "ext4", "-m", "0", "-N", str(inodes), "-d", str(payload)]
    made = subprocess.run(
        ["mke2fs", *options, str(disk), f"{kibibytes}k"], capture_output=True, text=True, check=False
    )
    if made.returncode != 0:
        raise GuestError(f"could not copy {payload} onto a disk: {made.stderr.strip()}")
