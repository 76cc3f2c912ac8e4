"""Makes the sandbox of each attempt of one run on Linux: its cgroup, and its init."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import to_builtins
from msgspec.structs import replace

from agent_run._policy.facts import Kernel
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._policy.upkeep import Upkeep
from agent_run._sandbox.linux import landlock_rules, libc, marker, processes
from agent_run._sandbox.linux.cgroups import creation, files
from agent_run._sandbox.linux.cgroups.cgroup import Cgroup
from agent_run._sandbox.linux.cgroups.placement import Placement, place_beneath, place_for
from agent_run._sandbox.linux.mount_table import aliases, read_mount_table
from agent_run._sandbox.linux.seccomp_compiler import compiled_filter
from agent_run._sandbox.linux.spawning import Spawner
from agent_run._sandbox.linux.tree import Tree
from agent_run._sandbox.posix import portable, wire

if TYPE_CHECKING:
    from agent_run._sandbox.linux.init import Confinement

_KERNEL_CONTROLS = ("cgroup", "cgroup2", "proc", "debugfs", "tracefs", "securityfs", "bpf", "efivarfs")


@contextlib.contextmanager
def open_factory(
    policy: Policy, spawner: Spawner, parent: Tree | None, backend: str, namespaces: tuple[str, ...]
) -> Iterator[SandboxFactory]:
    with place_beneath(parent.cgroup, policy) if parent else place_for(policy, spawner.pid) as place:
        try:
            yield SandboxFactory(policy, spawner, place, backend, namespaces)
        finally:
            spawner.keeper.end()


class SandboxFactory:
    def __init__(
        self, policy: Policy, spawner: Spawner, place: Placement, backend: str, namespaces: tuple[str, ...]
    ) -> None:
        self.notes, self.cgroup_problem = place.notes, place.problem
        self._policy, self._spawner, self._place = policy, spawner, place
        self._backend, self._namespaces = backend, namespaces
        self._purpose = (backend, namespaces, place)  # all that a spare init depends on
        self._takes_spare = False
        self._spare_pid = 0
        self._uncreated: Cgroup | None = None

    def kernel(self, state_directories: Sequence[str]) -> Kernel:
        table = read_mount_table()
        controls = {m.point for m in table if m.filesystem in _KERNEL_CONTROLS}
        return Kernel(
            machine=libc.MACHINE,
            landlock_abi=landlock_rules.abi(),
            cgroup_problem=self._place.problem,
            forbids_tracing=(files.read_number("/proc/sys/kernel/yama/ptrace_scope") or 0) >= 2,
            state_aliases=tuple(alias for path in state_directories for alias in aliases(path, table)),
            controls=tuple(sorted(point for point in controls if not point.startswith("/proc"))),
        )

    def name_tree(self, run_id: str, attempt: int) -> Tree:
        """Named before it is made, so that the run's record can point at it whenever its supervisor dies."""
        place, limits = self._place, self._policy.limits
        cgroup = None if place.problem else creation.name_cgroup(place.hierarchy, limits, run_id, attempt)
        self._takes_spare = self._spawner.is_shared and self._spawner.has_spare_for(self._purpose)
        if cgroup and self._takes_spare:
            cgroup = replace(cgroup, holds_init=False)
        return Tree(cgroup, marker=None if "pid" in self._namespaces else marker.new())

    def request_init(self, tree: Tree, *, is_sandbox: bool) -> wire.Channel:
        """Init will wait on the channel for its specification."""
        if self._takes_spare:
            self._spare_pid, channel = self._spawner.take_spare()
            self._uncreated = tree.cgroup  # only its command needs that, so init can start building first
            return channel
        if self._policy.has_proxy and "mount" in self._namespaces:
            self._spawner.load_proxy_support()
        if tree.cgroup:
            creation.create(tree.cgroup, self._policy.limits, kill_all_on_oom=not is_sandbox)
        with wire.closing(creation.entrances_for_init(tree.cgroup) if tree.cgroup else []) as entrances:
            return self._spawner.request(self._backend, self._namespaces, entrances)

    def make_spare(self) -> None:
        """Have an init made for the next launch, if that is like this one."""
        place = self._place
        if "pid" not in self._namespaces or place.needs_spawner or not self._spawner.is_shared:
            return
        if place.problem or creation.can_be_entered_from_outside(place.hierarchy):
            with contextlib.suppress(OSError):  # the next launch does without
                self._spawner.request_spare(self._backend, self._namespaces, self._purpose)

    def collect_init(self, tree: Tree) -> tuple[Tree, int]:
        """Also returns a descriptor that becomes readable when init, a child of this process, exits."""
        pid = self._spare_pid if self._takes_spare else self._spawner.collect()
        return replace(tree, init=processes.identify(pid)), portable.pidfd_open(pid)

    def confinement(self, plan: Plan, tree: Tree, cache_directory: str, proxy_port: int) -> Confinement:
        rules, restarts_calls = plan.syscalls, bool(plan.brokered or self._policy.trace)
        if restarts_calls:
            from agent_run._sandbox.linux.restarts.rules import RULES

            rules = (*rules, *RULES)
        compiled = compiled_filter(rules, cache_directory)
        confinement: Confinement = {
            "landlock_abi": plan.landlock_abi,
            "home": plan.home,
            "filter": compiled.program,
            "quiet_filter": compiled.quiet_program,
            "syscall_names": compiled.names,
            "conditions": compiled.conditions,
            "restarts_calls": restarts_calls,
            "brokered": plan.brokered,
            "listed": plan.listed,
            "marker": tree.marker,
            "has_cgroup": tree.cgroup is not None,
            "upkeep": to_builtins(plan.upkeep or Upkeep()),
            "traced": {},
        }
        if self._policy.trace:
            from agent_run._sandbox.linux.traced_filter import with_tracing

            return with_tracing(confinement, plan, cache_directory)
        return confinement

    def equip_init(self, tree: Tree, init: wire.Channel) -> None:
        with wire.closing(creation.thaw_files(tree.cgroup) if tree.cgroup else []) as thaw_files:
            if thaw_files:
                init.send("thaw", thaw_files)

    @contextlib.contextmanager
    def asking_for_guards(self) -> Iterator[None]:
        """The first `wait_for_guards` in the block counts from its start, and so has less to wait."""
        self._spawner.keeper.ask()
        try:
            yield
        finally:
            self._spawner.keeper.take_unused_answer()

    def wait_for_guards(self) -> bool:
        """True once all that the host has replaced so far is guarded again. Otherwise the run is ending."""
        return self._spawner.keeper.catch_up()

    def entrances(self, tree: Tree, number: int) -> list[int]:
        """What init needs to put a new command's process in its place."""
        if cgroup := self._uncreated:
            self._uncreated = None
            creation.create(cgroup, self._policy.limits, kill_all_on_oom=True)
        return creation.create_for_command(tree.cgroup, number) if tree.cgroup else []

    def start_orphan(self, arguments: list[str], channel: int) -> None:
        """A Python that can supervise a sub-agent."""
        self._spawner.start_orphan(arguments, channel)

    def retire(self) -> None:
        """There will be no further attempt."""
        if not (self._place.needs_spawner or self._policy.has("delegate")):
            self._spawner.retire()
