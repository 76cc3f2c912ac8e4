"""Whether this process's system calls reach a Linux kernel, under the numbers that the launcher knows."""

import errno
import os

from msgspec import Struct

from agent_run._sandbox.linux import libc

_SECCOMP_SET_MODE_FILTER = 1
_GVISOR_BUILD = "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # in every release, whichever Linux it claims to be
_PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}


class Machine(Struct, frozen=True, kw_only=True):
    claimed: str  # by uname, which setarch and emulators change
    kernel: str  # the kernel's own architecture; empty before Linux 6.1
    python_bits: int
    is_gvisor: bool = False
    seccomp_error: int = 0  # why no filter can be loaded


def read() -> Machine:
    name = os.uname()
    return Machine(
        claimed=name.machine,
        kernel=_kernel_architecture(),
        python_bits=libc.PYTHON_BITS,
        is_gvisor=name.version == _GVISOR_BUILD or name.release.endswith("-gvisor"),
        seccomp_error=_seccomp_error(),
    )


def _kernel_architecture() -> str:
    try:
        with open("/proc/sys/kernel/arch", "rb") as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""


def _seccomp_error() -> int:
    """A kernel that takes filters gets as far as reading this one, from address 0."""
    try:
        libc.syscall("seccomp", _SECCOMP_SET_MODE_FILTER, 0, None)
    except OSError as error:
        return 0 if error.errno == errno.EFAULT else error.errno or 0
    return 0


def problem(machine: Machine) -> tuple[str, str] | None:
    """Why no backend can work, and the fix."""
    supported = " or ".join(libc.SUPPORTED_MACHINES)
    if machine.is_gvisor:
        return (
            "this is gVisor, which lacks the Landlock and seccomp features that confine a run",
            "Use the container runtime runc, or a virtual machine",
        )
    if machine.python_bits != 64:
        return (
            f"this Python is a {machine.python_bits}-bit program, whose system calls have other numbers",
            f"Install agent-run with a 64-bit Python, on {supported}",
        )
    if machine.claimed in ("i386", "i486", "i586", "i686", "armv7l", "armv8l"):
        return (
            f"this 64-bit Python is told that the machine is {machine.claimed}",
            "Start agent-run without linux32 or setarch",
        )
    if machine.kernel in _PLATFORMS and machine.kernel != machine.claimed:
        return (
            f"this {machine.claimed} Python is emulated on {machine.kernel}, as by Rosetta or QEMU, so no "
            "seccomp filter would match its calls",
            f"Use a Python or an image for {machine.kernel}: "
            f"docker run --platform {_PLATFORMS[machine.kernel]}",
        )
    if machine.claimed not in libc.SUPPORTED_MACHINES:
        return f"{machine.claimed} is not supported", f"Use {supported}"
    if machine.seccomp_error:
        return (
            f"no seccomp filter can be loaded here ({os.strerror(machine.seccomp_error)})",
            "Under an emulator such as Rosetta or QEMU, use a Python or an image for the host's own "
            "processor. Otherwise allow the call seccomp, or use a kernel with CONFIG_SECCOMP_FILTER",
        )
    return None
