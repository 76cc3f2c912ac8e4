"""Where a launch's attempts are made: its backend, its spawner, and the place for its cgroups."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agent_run._policy.facts import Kernel
from agent_run._policy.plan import Plan, check_strict, namespaces_for
from agent_run._policy.policy import Policy
from agent_run._sandbox import backends
from agent_run._sandbox.landlock.syscalls import ABI_WITH_SOCKET_PATHS
from agent_run._sandbox.linux import landlock_rules, libc, marker, processes
from agent_run._sandbox.linux.cgroups import creation, files
from agent_run._sandbox.linux.cgroups.placement import Placement, place_beneath, place_for
from agent_run._sandbox.linux.mount_table import aliases, read_mount_table
from agent_run._sandbox.linux.seccomp_compiler import compiled_filter
from agent_run._sandbox.linux.spawning import Spawner
from agent_run._sandbox.linux.tree import Tree
from agent_run._sandbox.posix import portable, wire

if TYPE_CHECKING:
    from agent_run._sandbox.linux.init import Confinement

_KERNEL_CONTROLS = ("cgroup", "cgroup2", "proc", "debugfs", "tracefs", "securityfs", "bpf", "efivarfs")
_YAMA = "/proc/sys/kernel/yama/ptrace_scope"


@contextlib.contextmanager
def open_factory(policy: Policy, spawner: Spawner, parent: Tree | None = None) -> Iterator[SandboxFactory]:
    """Refuses what this host cannot enforce. A sub-agent is placed beneath its parent."""
    isolation = backends.choose(policy.isolation, spawner)
    with place_beneath(parent.cgroup, policy) if parent else place_for(policy, spawner.pid) as place:
        check_strict(policy, isolation, place.problem)
        yield SandboxFactory(policy, isolation, spawner, place)


class SandboxFactory:
    def __init__(self, policy: Policy, isolation: str, spawner: Spawner, place: Placement) -> None:
        self.isolation, self.notes = isolation, place.notes
        self._policy, self._spawner, self._place = policy, spawner, place

    def kernel(self, state_directories: Sequence[str]) -> Kernel:
        table, abi = read_mount_table(), landlock_rules.abi()
        is_covering = self.isolation == "namespaces" and abi < ABI_WITH_SOCKET_PATHS
        controls = {m.point for m in table if m.filesystem in _KERNEL_CONTROLS}
        return Kernel(
            isolation=self.isolation,
            machine=libc.MACHINE,
            landlock_abi=abi,
            cgroup_problem=self._place.problem,
            warnings=_broker_warnings() if self.isolation == "landlock" else (),
            state_aliases=tuple(alias for path in state_directories for alias in aliases(path, table)),
            controls=tuple(sorted(point for point in controls if not point.startswith("/proc"))),
            sockets=_listening_sockets() if is_covering else (),
        )

    def name_tree(self, run_id: str, attempt: int) -> Tree:
        """Named before it is made, so that the run's record can point at it whenever its supervisor dies."""
        place, limits = self._place, self._policy.limits
        cgroup = None if place.problem else creation.name_cgroup(place.hierarchy, limits, run_id, attempt)
        return Tree(cgroup, marker=marker.new() if self.isolation == "landlock" else None)

    def request_init(self, tree: Tree, channel: int, *, is_sandbox: bool) -> None:
        if tree.cgroup:
            creation.create(tree.cgroup, self._policy.limits, kill_all_on_oom=not is_sandbox)
        namespaces = namespaces_for(self._policy) if self.isolation == "namespaces" else ()
        with wire.closing(creation.entrances_for_init(tree.cgroup) if tree.cgroup else []) as entrances:
            self._spawner.request(namespaces, channel, entrances)

    def collect_init(self, tree: Tree) -> tuple[Tree, int]:
        """Also returns a descriptor that becomes readable when init, a child of this process, exits."""
        pid = self._spawner.collect()
        return replace(tree, init=processes.identify(pid)), portable.pidfd_open(pid)

    def confinement(self, plan: Plan, tree: Tree, cache_directory: str) -> Confinement:
        compiled = compiled_filter(plan.syscalls, cache_directory)
        return {
            "landlock_abi": plan.landlock_abi,
            "filter": compiled.program,
            "quiet_filter": compiled.quiet_program,
            "syscall_names": compiled.names,
            "brokered": plan.brokered,
            "listed": plan.listed,
            "marker": tree.marker,
            "has_cgroup": tree.cgroup is not None,
        }

    def equip_init(self, tree: Tree, init: wire.Channel) -> None:
        with wire.closing(creation.thaw_files(tree.cgroup) if tree.cgroup else []) as thaw_files:
            if thaw_files:
                init.send("thaw", thaw_files)

    def entrances(self, tree: Tree, number: int) -> list[int]:
        """What init needs to put a new command's process in its place."""
        return creation.create_for_command(tree.cgroup, number) if tree.cgroup else []

    def start_orphan(self, arguments: list[str], channel: int) -> None:
        """A Python that can supervise a sub-agent."""
        self._spawner.start_orphan(arguments, channel)

    def retire(self) -> None:
        """There will be no further attempt."""
        if not (self._place.needs_spawner or self._policy.has("delegate")):
            self._spawner.retire()


def _broker_warnings() -> tuple[str, ...]:
    if (files.read_number(_YAMA) or 0) < 2:
        return ()
    return (
        "this host lets no process read another's memory, so chmod, touch and git fail even in the "
        "workspace. Set the sysctl kernel.yama.ptrace_scope to 1",
    )


def _listening_sockets() -> tuple[str, ...]:
    """Where Landlock cannot refuse host sockets, those that can be found now are covered."""
    with open("/proc/net/unix", "rb") as file:
        rows = [os.fsdecode(line).rstrip("\n").split(None, 7) for line in file]
    bound = {row[7] for row in rows if len(row) == 8 and row[7].startswith("/")}
    return tuple(filter(_is_socket, sorted(bound)))


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except OSError:
        return False
