"""A system unit's filters on addresses and devices. They hang on its cgroup, where no file shows them."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Sequence

from agent_run._policy import paths
from agent_run._sandbox.linux.cgroups.systemd.manager import TIMEOUT_SECONDS

_PROPERTIES = (
    "IPAddressDeny", "IPIngressFilterPath", "IPEgressFilterPath", "RestrictNetworkInterfaces",
    "SocketBindDeny", "BPFProgram", "NFTSet", "DevicePolicy", "DeviceAllow",
)  # fmt: skip
_UNSET = ("", "~", "auto")
# Never the caller's PATH, which may lead into a workspace.
_SYSTEMCTL = ("/usr/bin/systemctl", "/bin/systemctl", "/run/current-system/sw/bin/systemctl")


def units_to_ask_about(left_behind: Iterable[str]) -> list[str]:
    """An account's manager cannot set filters, and logins are not made to wait for the question."""
    names = [paths.basename(path) for path in left_behind if "/user@" not in path]
    units = [name.removeprefix("_") for name in names if name.endswith((".service", ".scope", ".slice"))]
    return [unit for unit in units if not unit.startswith("session-")]


def first_in(shown: str) -> str | None:
    """`shown` is what `systemctl show` printed."""
    settings = (line.partition("=") for line in shown.splitlines())
    return next((name for name, _, value in settings if name in _PROPERTIES and value not in _UNSET), None)


def first_on(units: Sequence[str]) -> str | None:
    """Raises OSError if systemd will not say."""
    if not units:
        return None
    import subprocess

    program = next(filter(os.path.exists, _SYSTEMCTL), _SYSTEMCTL[0])
    command = [program, "show", f"--property={','.join(_PROPERTIES)}", "--", *units]
    try:
        done = subprocess.run(
            command, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise OSError(errno.ETIMEDOUT, f"no answer in {TIMEOUT_SECONDS:g} s", program) from None
    if done.returncode:
        raise OSError(errno.EIO, " ".join(done.stderr.decode(errors="replace").split()), program)
    return first_in(done.stdout.decode(errors="replace"))
