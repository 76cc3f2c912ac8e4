"""The cached root disks and kernels."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from runner import host, machine, watch
from runner.catalog import BASE_IMAGE, HOSTS, SOURCES, Host

BASE_INPUTS = ("build-image.sh", "provision.sh", "job.py", "job.service")
RECIPES = SOURCES / "images"
FIRST_BOOT_SECONDS = 1800


def location(name: str) -> Path:
    inputs = [SOURCES / file for file in BASE_INPUTS]
    if name != BASE_IMAGE:
        inputs += [SOURCES / "derive-image.sh", *sorted(RECIPES.glob(f"{name}*"))]
    digest = hashlib.sha256()
    for file in inputs:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = "" if name == BASE_IMAGE else f"{name}-"
    return cache.absolute() / "agent-run-guest" / f"{prefix}{digest.hexdigest()[:16]}"


def ensure(guest: Host) -> Path:
    """Return the folder of that host's image, which exists only once it is complete."""
    image = location(guest.image)
    if image.exists():
        return image
    if os.geteuid() != 0:
        raise host.GuestError(
            "there is no image yet, and debootstrap needs root. "
            f"Run: sudo XDG_CACHE_HOME={image.parent.parent} {SOURCES / 'guest'} build --host {guest.name}"
        )
    host.require("apt-get", "debootstrap", "mke2fs", "setpriv", "unshare")
    image.parent.mkdir(parents=True, exist_ok=True)
    if guest.image != BASE_IMAGE:
        ensure(HOSTS["v2"])
    with (image.parent / f"{guest.image}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            _build(guest, image)
    return image


def _build(guest: Host, image: Path) -> None:
    mirrors = host.mirror("Debian"), host.mirror("Debian-Security")
    log_path = image.parent / f"{guest.image}.log"
    print(f"guest: building the {guest.image} image, which takes minutes. Log: {log_path}", file=sys.stderr)
    isolated = [*host.DIE_WITH_PARENT, "unshare", "--mount-proc", "--pid", "--kill-child"]
    # The scratch folder is private, which keeps the chroot's setuid programs from other users.
    with tempfile.TemporaryDirectory(prefix="build-", dir=image.parent) as scratch, log_path.open("w") as log:
        out = Path(scratch, "image")
        out.mkdir()
        script: list[str | Path]
        if guest.image == BASE_IMAGE:
            script = [SOURCES / "build-image.sh", out, *mirrors]
        else:
            recipe = RECIPES / f"{guest.image}.sh"
            script = [SOURCES / "derive-image.sh", out, *mirrors, location(BASE_IMAGE), recipe]
        build = subprocess.run(
            [*isolated, "sh", *script], stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False
        )
        if build.returncode != 0:
            raise host.GuestError(f"the image build failed. Its log ends:\n{host.tail(log_path)}")
        if (first_boot := RECIPES / f"{guest.image}-first-boot.sh").exists():
            _finish_in_a_guest(guest, out, first_boot)
        out.rename(image)


def _finish_in_a_guest(guest: Host, image: Path, script: Path) -> None:
    host.require(f"qemu-system-{guest.machine}")
    plain = replace(HOSTS[guest.name], name="first-boot", user="root")
    with tempfile.TemporaryDirectory() as payload:
        shutil.copy(script, payload)
        # job.py makes /mnt/job at each boot.
        command = ["sh", "-c", f"sh {script.name} && rm -r /mnt/job && sync"]
        job = machine.Job(plain, 1, FIRST_BOOT_SECONDS, Path(payload), command, changes_image=True)
        if watch.run(job, image, sys.stderr.buffer) != 0:
            raise host.GuestError(f"the image build failed in {script}")
