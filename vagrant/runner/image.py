"""The cached root disk and kernels."""

import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from runner import host
from runner.catalog import SOURCES

INPUTS = ("build-image.sh", "provision.sh", "job.py", "job.service")


def location() -> Path:
    digest = hashlib.sha256()
    for name in INPUTS:
        digest.update(hashlib.sha256((SOURCES / name).read_bytes()).digest())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.absolute() / "agent-run-guest" / digest.hexdigest()[:16]


def ensure() -> Path:
    """Return the image's folder, which exists only once it is complete."""
    image = location()
    if image.exists():
        return image
    if os.geteuid() != 0:
        raise host.GuestError(
            "there is no image yet, and debootstrap needs root. "
            f"Run: sudo XDG_CACHE_HOME={image.parent.parent} {SOURCES / 'guest'} build"
        )
    host.require("apt-get", "debootstrap", "mke2fs", "setpriv", "unshare")
    image.parent.mkdir(parents=True, exist_ok=True)
    with (image.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            _build(image)
    return image


def _build(image: Path) -> None:
    mirrors = host.mirror("Debian"), host.mirror("Debian-Security")
    log_path = image.parent / "build.log"
    print(f"guest: building the image, which takes a few minutes. Log: {log_path}", file=sys.stderr)
    isolated = [*host.DIE_WITH_PARENT, "unshare", "--mount-proc", "--pid", "--kill-child"]
    # The scratch folder is private, which keeps the chroot's setuid programs from other users.
    with tempfile.TemporaryDirectory(prefix="build-", dir=image.parent) as scratch, log_path.open("w") as log:
        out = Path(scratch, "image")
        out.mkdir()
        build = subprocess.run(
            [*isolated, "sh", str(SOURCES / "build-image.sh"), str(out), *mirrors],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            check=False,
        )
        if build.returncode != 0:
            raise host.GuestError(f"the image build failed. Its log ends:\n{host.tail(log_path)}")
        out.rename(image)
