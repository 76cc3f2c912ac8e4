"""Creating an attempt's cgroup, with its limits."""

import os

from agent_run._policy.policy import Limits
from agent_run._sandbox.linux import libc
from agent_run._sandbox.linux.cgroups import files
from agent_run._sandbox.linux.cgroups.cgroup import Cgroup
from agent_run._sandbox.linux.cgroups.hierarchy import CONTROLLERS, Hierarchy, enabled_controllers
from agent_run.errors import Unenforceable, describe

_CPU_PERIOD_MICROSECONDS = 100_000


def name_cgroup(hierarchy: Hierarchy, limits: Limits, run_id: str, attempt: int) -> Cgroup:
    """Named before it is made, so that the run's record can point at it whenever its supervisor dies."""
    name = f"agent-run-{run_id}-{attempt}"
    needed = {CONTROLLERS[limit] for limit in limits.requested()}
    # These are joined for their usage figures too. A cpu cgroup would change scheduling.
    counting = ("memory", "pids", "cpuacct")
    legacy = {
        controller: f"{directory}/{name}"
        for controller, directory in hierarchy.legacy.items()
        if controller in needed or (controller in counting and os.access(directory, os.W_OK))
    }
    return Cgroup(f"{hierarchy.base}/{name}", legacy, is_v1=hierarchy.unified is None)


def create(cgroup: Cgroup, limits: Limits, *, kill_all_on_oom: bool) -> None:
    if cgroup.is_v1:
        import agent_run._sandbox.linux.cgroups.freezer  # noqa: F401  (now, so that a kill need load nothing)
    try:
        for_init = [cgroup.init] if cgroup.holds_init else []
        for directory in (cgroup.path, *for_init, cgroup.work, *set(cgroup.legacy.values())):
            os.mkdir(directory)
        lent = set(enabled_controllers(os.path.dirname(cgroup.path))) & set(CONTROLLERS.values())
        if limits.cpus is None:
            lent.discard("cpu")
        if lent:
            files.write(f"{cgroup.path}/cgroup.subtree_control", " ".join(f"+{name}" for name in lent))
        if limits.memory is not None:
            _limit_memory(cgroup, limits.memory, kill_all_on_oom)
        if limits.pids is not None:
            _set(f"{cgroup.directory_of('pids')}/pids.max", limits.pids)
        if limits.cpus is not None:
            _limit_cpu(cgroup, round(limits.cpus * _CPU_PERIOD_MICROSECONDS))
    except OSError as error:
        raise Unenforceable(
            f"the run's cgroup could not be set up ({describe(error)}). "
            "Check the limits against those of the cgroup that agent-run was started in"
        ) from None


def _limit_memory(cgroup: Cgroup, limit: int, kill_all: bool) -> None:
    directory = cgroup.directory_of("memory")
    limit -= limit % os.sysconf("SC_PAGE_SIZE")
    if "memory" in cgroup.legacy:
        _set(f"{directory}/memory.limit_in_bytes", limit)
        swap_file, swap_limit = f"{directory}/memory.memsw.limit_in_bytes", limit
    else:
        _set(f"{directory}/memory.max", limit)
        _set(f"{directory}/memory.oom.group", int(kill_all))
        swap_file, swap_limit = f"{directory}/memory.swap.max", 0
    if os.path.exists(swap_file):
        _set(swap_file, swap_limit)
    elif len(files.read("/proc/swaps").splitlines()) > 1:
        raise Unenforceable("--memory would not hold, as this kernel does not count swap. Add swapaccount=1")


def _limit_cpu(cgroup: Cgroup, quota: int) -> None:
    directory = cgroup.directory_of("cpu")
    if "cpu" in cgroup.legacy:
        _set(f"{directory}/cpu.cfs_period_us", _CPU_PERIOD_MICROSECONDS)
        _set(f"{directory}/cpu.cfs_quota_us", quota)
    else:
        _set(f"{directory}/cpu.max", f"{quota} {_CPU_PERIOD_MICROSECONDS}")


def _set(path: str, value: object) -> None:
    files.write(path, value)
    if (held := files.read(path).strip()) != str(value):
        raise Unenforceable(f"the kernel set {path} to {held}, not {value}. Choose another limit")


def can_be_entered_from_outside(hierarchy: Hierarchy) -> bool:
    """Whether an init that is left in our own cgroup, with no capabilities, can put a command in a run's."""
    try:
        status = os.stat(f"{hierarchy.base}/cgroup.procs")
    except OSError:
        return False
    return hierarchy.unified is not None and status.st_uid == os.geteuid() and bool(status.st_mode & 0o200)


def entrances_for_init(cgroup: Cgroup) -> list[int]:
    return [_entrance(cgroup, cgroup.init)]


def create_for_command(cgroup: Cgroup, number: int) -> list[int]:
    """Returns its entrances: a v2 directory to be born in, and files to join by.

    Joining v1 through `tasks` takes no global lock, where `cgroup.procs` waits out an RCU grace period.
    """
    os.mkdir(leaf := cgroup.of_command(number).path)
    tasks = [os.open(f"{directory}/tasks", os.O_WRONLY) for directory in set(cgroup.legacy.values())]
    return [_entrance(cgroup, leaf), *tasks]


def _entrance(cgroup: Cgroup, directory: str) -> int:
    if cgroup.is_v1:
        return os.open(f"{directory}/tasks", os.O_WRONLY)
    if libc.has_clone3():
        return os.open(directory, os.O_PATH)
    return os.open(f"{directory}/cgroup.procs", os.O_WRONLY)


def thaw_files(cgroup: Cgroup) -> list[int]:
    """Files to which init writes THAWED once it has killed the run. Cgroup v2 needs none."""
    return [os.open(f"{cgroup.work}/freezer.state", os.O_WRONLY)] if cgroup.is_v1 else []
