"""macOS's part of a bug report. Apple's own programs are asked, so that a wrong guess cannot crash it."""

import os
import subprocess
from collections.abc import Callable

# Only the command, since the log also holds what other programs were denied.
DENIALS_COMMAND = (
    "/usr/bin/log show --last 10m --style compact "
    """--predicate 'sender == "Sandbox" OR subsystem == "com.apple.sandbox.reporting"'"""
)

_TIMEOUT_SECONDS = 10
_OPTIONS_SHOWN = ("local", "nodev", "noexec", "noowners", "nosuid", "quarantine", "sealed")
_PC_CASE_SENSITIVE = 11
_SYSCTLS = ("hw.optional.arm64", "kern.hv_vmm_present", "kern.maxfilesperproc", "kern.maxprocperuid")


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env={},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TIMEOUT_SECONDS,
    )


def _output(*command: str) -> str | None:
    done = _run(*command)
    return None if done.returncode else done.stdout.strip()


def _emulation() -> dict[str, object]:
    """An Intel Python on Apple's processors can only be a translated one."""
    is_apple_silicon = _output("/usr/sbin/sysctl", "-n", "hw.optional.arm64") == "1"
    has_arm_kernel = is_apple_silicon or "ARM64" in os.uname().version
    return {"is_rosetta": has_arm_kernel and os.uname().machine == "x86_64"}


def _sandbox_exec() -> dict[str, object]:
    """With a profile that allows everything, which tells a fault of ours from one of the host's."""
    done = _run("/usr/bin/sandbox-exec", "-p", "(version 1) (allow default)", "/usr/bin/true")
    return {"exit_code": done.returncode, "stderr": done.stderr.strip()}


def mount_of(device: str, mounts: str) -> dict[str, object]:
    """`mounts` is what mount(8) prints: a line `DEVICE on POINT (TYPE, OPTION, ...)` for each."""
    for line in mounts.splitlines():
        if line.startswith(f"{device} on "):
            kind, *options = line.rpartition(" (")[2].removesuffix(")").split(", ")
            return {"type": kind, "options": [option for option in options if option in _OPTIONS_SHOWN]}
    return {"type": None, "options": []}


def file_system(path: str) -> dict[str, object]:
    device = (_output("/bin/df", "-P", path) or "").rpartition("\n")[2].partition(" ")[0]
    is_case_sensitive = os.pathconf(path, _PC_CASE_SENSITIVE) == 1
    return mount_of(device, _output("/sbin/mount") or "") | {"is_case_sensitive": is_case_sensitive}


READERS: dict[str, Callable[[], object]] = {
    "os": lambda: " ".join((_output("/usr/bin/sw_vers") or "").split()),
    "emulation": _emulation,
    "sysctls": lambda: {name: _output("/usr/sbin/sysctl", "-n", name) for name in _SYSCTLS},
    "system_integrity": lambda: _output("/usr/bin/csrutil", "status"),
    "developer_directory": lambda: _output("/usr/bin/xcode-select", "--print-path"),
    "sandbox_exec": _sandbox_exec,
}
