"""Makes the sandbox of each attempt of one run on macOS."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agent_run._policy.facts import Kernel
from agent_run._policy.plan import Plan
from agent_run._sandbox.macos import libsystem, processes
from agent_run._sandbox.macos.exits import watch_exit
from agent_run._sandbox.macos.member_scan import OUTSIDER, UNKNOWN
from agent_run._sandbox.macos.self_check import SANDBOX_EXEC
from agent_run._sandbox.macos.spawning import Spawner
from agent_run._sandbox.macos.sweep import Sweep, new_marker
from agent_run._sandbox.macos.tree import Tree
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.starting import start_python
from agent_run.errors import describe

if TYPE_CHECKING:
    from agent_run._sandbox.macos.self_check import Confinement


def problem() -> str | None:
    """Why no run can start on this Mac."""
    if not os.access(SANDBOX_EXEC, os.X_OK):
        return f"{SANDBOX_EXEC} is missing, and nothing runs without it"
    if libsystem.may_look_up(os.getpid(), new_marker()) is False:
        return "this process is in a sandbox, and those of macOS do not nest"
    cause = _sweep_problem()
    return cause and f"a run could not be stopped on this Mac: {cause}"


def _sweep_problem() -> str | None:
    """Tries a marker that no profile has, and signals nothing."""
    sweep = Sweep(new_marker())
    try:
        sweep.count()
    except OSError as error:
        return f"its processes cannot be listed ({describe(error)})"
    if sweep.members:
        return f"the marker matches process {min(sweep.members)}, which is no part of a run"
    if unknown := sweep.scan.having(UNKNOWN):
        return f"the sandbox of process {unknown[0]} cannot be asked about"
    return None if sweep.scan.verdicts.get(os.getpid()) == OUTSIDER else "its list of processes has gaps"


class SandboxFactory:
    notes: tuple[str, ...] = ()

    def __init__(
        self, kernel: Kernel, spawner: Spawner, render: Callable[[Plan, int], tuple[str, dict[str, str]]]
    ) -> None:
        self.cgroup_problem = kernel.cgroup_problem
        self._kernel, self._spawner, self._render = kernel, spawner, render
        self._init = 0

    def kernel(self, state_directories: Sequence[str]) -> Kernel:
        return self._kernel

    def name_tree(self, run_id: str, attempt: int) -> Tree:
        """Named before it is made, so that the run's record can point at it whenever its supervisor dies."""
        return Tree(marker=new_marker())

    def request_init(self, tree: Tree, *, is_sandbox: bool) -> wire.Channel:
        """Init will wait on the channel for its specification."""
        channel, inits_end = wire.channel_pair()
        with wire.closing([inits_end]):
            self._init = self._spawner.spawn(inits_end)
        return channel

    def make_spare(self) -> None:
        """Each init is started when it is needed."""

    def collect_init(self, tree: Tree) -> tuple[Tree, int]:
        """Also returns a descriptor that becomes readable when init, a child of this process, exits."""
        return replace(tree, init=processes.identify(self._init)), watch_exit(self._init)

    def confinement(self, plan: Plan, tree: Tree, cache_directory: str, proxy_port: int) -> Confinement:
        profile, parameters = self._render(plan, proxy_port)
        assert tree.marker is not None
        return {
            "profile": profile,
            "parameters": parameters,
            "stream_files": [],
            "marker": tree.marker,
            "supervisor": os.getpid(),
            "file_limits": self._spawner.file_limits,
            "closed_directory": cache_directory,
            "subprocess": plan.subprocess,
        }

    def equip_init(self, tree: Tree, init: wire.Channel) -> None:
        """It needs nothing more."""

    def asking_for_guards(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def wait_for_guards(self) -> bool:
        """Seatbelt's rules go by path, so they hold whatever the host replaces."""
        return True

    def entrances(self, tree: Tree, number: int) -> list[int]:
        return []

    def start_orphan(self, arguments: list[str], channel: int) -> None:
        os.waitpid(start_python(arguments, channel), 0)

    def retire(self) -> None:
        """Nothing stands by for a further attempt."""
