"""The limits that a process leaves behind when it moves from one cgroup to another."""

import errno
import os
from collections.abc import Iterable, Mapping, Sequence

from agent_run._policy import paths
from agent_run._sandbox.linux.cgroups import files
from agent_run._sandbox.linux.cgroups.hierarchy import Hierarchy
from agent_run._sandbox.linux.cgroups.systemd.manager import TIMEOUT_SECONDS

# Those that can be carried over, each with the property that makes systemd set it.
PROPERTIES = {
    "memory.max": "MemoryMax",
    "memory.high": "MemoryHigh",
    "memory.swap.max": "MemorySwapMax",
    "memory.zswap.max": "MemoryZSwapMax",
    "pids.max": "TasksMax",
    "cpu.max": "CPUQuotaPerSecUSec",
}
_NOT_CARRIED = ("io.max", "cpuset.cpus", "cpuset.mems")
_LEGACY = {
    "memory": ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"),
    "pids": ("pids.max",),
    "cpu": ("cpu.cfs_quota_us",),
}
_UNLIMITED_FROM = 1 << 62  # v1 writes "no limit" as a huge number


def left_behind(source: str, target: str) -> list[str]:
    """The cgroups that hold `source` but not `target`."""
    return [path for path in (source, *paths.ancestors(source)) if not paths.within(target, path)]


def parse(text: str) -> int | None:
    """None for no limit. A quota and its period come out as microseconds in each second."""
    amount, _, period = text.strip().partition(" ")
    if not amount.isdigit() or int(amount) >= _UNLIMITED_FROM:
        return None
    return int(amount) * 1_000_000 // int(period) if period else int(amount)


def tightest(directories: Iterable[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    for directory in directories:
        for name in PROPERTIES:
            if (value := parse(files.read(f"{directory}/{name}"))) is not None:
                found[name] = min(value, found.get(name, value))
    return found


def lost(wanted: Mapping[str, int], held: Mapping[str, int]) -> list[str]:
    return [name for name, value in wanted.items() if name not in held or held[name] > value]


def immovable(own: Hierarchy, target: Hierarchy) -> str | None:
    """The file of a limit that would be left behind, and that no scope can be given."""
    for directory in left_behind(str(own.unified), str(target.unified)):
        for name in _NOT_CARRIED:
            if files.read(f"{directory}/{name}").strip():
                return f"{directory}/{name}"
    # On a hybrid host systemd moves a process in v1 too, where it accepts a user's limits and ignores them.
    for controller in _LEGACY.keys() & own.legacy.keys():
        for directory in left_behind(own.legacy[controller], target.legacy.get(controller, "/")):
            for name in _LEGACY[controller]:
                if parse(files.read(f"{directory}/{name}")) is not None:
                    return f"{directory}/{name}"
    return None


# A system unit's filters on the network, devices and file systems hang on its cgroup, but show in no file.
_FILTERS = (
    "IPAddressDeny", "IPIngressFilterPath", "IPEgressFilterPath", "RestrictNetworkInterfaces",
    "BindNetworkInterface", "SocketBindDeny", "BPFProgram", "NFTSet", "DevicePolicy", "DeviceAllow",
    "RestrictFileSystems",
)  # fmt: skip
_UNSET = ("", "~", "auto")
# Never the caller's PATH, which may lead into a workspace.
_SYSTEMCTL = ("/usr/bin/systemctl", "/bin/systemctl", "/run/current-system/sw/bin/systemctl")


def units_to_ask_about(left_behind: Iterable[str]) -> list[str]:
    """An account's manager cannot set filters, and logins are not made to wait for the question."""
    names = [paths.basename(path) for path in left_behind if "/user@" not in path]
    units = [name.removeprefix("_") for name in names if name.endswith((".service", ".scope", ".slice"))]
    return [unit for unit in units if not unit.startswith("session-")]


def first_filter_in(shown: str) -> str | None:
    """`shown` is what `systemctl show` printed."""
    settings = (line.partition("=") for line in shown.splitlines())
    return next((name for name, _, value in settings if name in _FILTERS and value not in _UNSET), None)


def first_filter_on(units: Sequence[str]) -> str | None:
    """Raises OSError if systemd will not say."""
    if not units:
        return None
    import subprocess

    program = next(filter(os.path.exists, _SYSTEMCTL), _SYSTEMCTL[0])
    command = [program, "show", f"--property={','.join(_FILTERS)}", "--", *units]
    try:
        done = subprocess.run(
            command, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise OSError(errno.ETIMEDOUT, f"no answer in {TIMEOUT_SECONDS:g} s", program) from None
    if done.returncode:
        raise OSError(errno.EIO, " ".join(done.stderr.decode(errors="replace").split()), program)
    return first_filter_in(done.stdout.decode(errors="replace"))
