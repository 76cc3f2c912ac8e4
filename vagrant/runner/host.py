"""What the runner needs from the host: tools and Debian mirrors."""

import os
import shutil
import subprocess
from pathlib import Path

PACKAGE_OF_TOOL = {
    "apt-get": "apt",
    "debootstrap": "debootstrap",
    "mke2fs": "e2fsprogs",
    "qemu-system-aarch64": "qemu-system-arm",
    "qemu-system-x86_64": "qemu-system-x86",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}

# A command prefix that leaves nothing running even if the runner gets SIGKILL.
DIE_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL")


class GuestError(Exception):
    """The runner or the guest failed, as opposed to the command."""


def require(*tools: str) -> None:
    missing = [tool for tool in tools if shutil.which(tool) is None]
    if missing:
        packages = " ".join(sorted({PACKAGE_OF_TOOL[tool] for tool in missing}))
        raise GuestError(f"this host lacks {', '.join(missing)}. Run: sudo apt-get install {packages}")


def search_sbin() -> None:
    """Debian leaves mke2fs off an ordinary user's PATH."""
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])


def mirror(label: str) -> str:
    """The address at which this host's apt finds the archive with that Release label."""
    targets = subprocess.check_output(
        ["apt-get", "indextargets", "--format", "$(REPO_URI)", f"Label: {label}", "Component: main"],
        text=True,
    )
    for address in targets.split():
        if address.startswith(("http://", "https://")):
            return address
    raise GuestError(
        f"the image is built from this host's apt sources, and apt knows no {label} archive over HTTP. "
        "On a Debian host, add one if need be and run: sudo apt-get update"
    )


def tail(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()[-30:]
    return "\n".join(f"  | {line}" for line in lines or ["(empty)"])
