"""The virtual machine for one job: its disks and its QEMU command line."""

import json
import os
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

from runner.catalog import SOURCES, Host
from runner.host import GuestError

# Files that receive ttyS0, ttyS1 and ttyS2. Status has its own, so that no output can pass for it.
CONSOLE, OUTPUT, STATUS = PORTS = ("console", "output", "status")

BOARDS = {
    # RDRAND seeds the kernel's random numbers, which it would otherwise wait for.
    "x86_64": ["-cpu", "qemu64,+rdrand"],
    # Newer processors have pointer authentication, which is very slow to emulate.
    "aarch64": ["-machine", "virt", "-cpu", "cortex-a72"],
}
SERIAL_DEVICES = {"x86_64": "isa-serial", "aarch64": "pci-serial"}

ENTRY_FILES = ("enter.sh", "like_docker.py", "like-ubuntu.apparmor")

BLOCK = 4096
SWAP_BYTES = 256 << 20
PAYLOAD_SPARE_BYTES = 1 << 30


@dataclass(frozen=True)
class Job:
    host: Host
    cpus: int
    timeout: float
    payload: Path
    command: list[str]
    changes_image: bool = False


def prepare(job: Job, image: Path, scratch: Path) -> list[str]:
    """Fill scratch, and return the command that boots the guest from there."""
    _make_payload_disk(job.payload, scratch / "payload.img")
    with (scratch / "swap.img").open("wb") as swap:
        swap.truncate(SWAP_BYTES)
    _make_job_disk(job, scratch)
    # Relative names keep commas in the host's paths out of QEMU's option syntax.
    (scratch / "root.img").symlink_to(image / "root.img")
    kernel = image / f"vmlinuz-{job.host.kernel}"
    if not kernel.exists():
        raise GuestError(f"the image of {job.host.name} has no kernel {job.host.kernel}. Leave out --kernel")

    # With -no-reboot, panic=-1 turns a panic into an exit rather than a hang.
    boot = ["root=/dev/nvme0n1", "rootwait", "rw", "console=ttyS0", "quiet", "panic=-1", "noresume"]
    # QEMU keeps translated code by address, so a library that stays put is translated only once.
    boot += ["norandmaps", *job.host.boot]
    command = [f"qemu-system-{job.host.machine}", "-accel", "tcg", *BOARDS[job.host.machine]]
    command += ["-smp", str(job.cpus), "-m", "2G"]
    command += ["-nic", "none", "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"]
    command += ["-kernel", str(kernel), "-append", " ".join(boot)]
    if (initrd := image / f"initrd-{job.host.kernel}").exists():
        command += ["-initrd", str(initrd)]
    snapshot = "off" if job.changes_image else "on"
    command += ["-drive", f"file=root.img,format=raw,if=none,id=root,snapshot={snapshot}"]
    command += ["-device", "nvme,drive=root,serial=root"]
    for disk in ("payload", "swap", "job"):
        command += ["-drive", f"file={disk}.img,format=raw,if=virtio,cache=unsafe"]
    for port in PORTS:
        (scratch / port).touch()
        command += ["-chardev", f"file,id={port},path={port}"]
        command += ["-device", f"{SERIAL_DEVICES[job.host.machine]},chardev={port}"]
    return command


def _make_job_disk(job: Job, scratch: Path) -> None:
    """A disk has no length limit or quoting rules, unlike the kernel's command line."""
    order = {"host": job.host.name, "user": job.host.user, "command": job.command}
    (scratch / "job.json").write_text(json.dumps(order))
    with tarfile.open(scratch / "job.img", "w") as disk:
        for file in (scratch / "job.json", *(SOURCES / name for name in ENTRY_FILES)):
            disk.add(file, file.name)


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
