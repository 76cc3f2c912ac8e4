"""What the rest of the launcher knows of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from agent_run._policy.facts import Facts, Kernel
from agent_run._policy.plan import Plan
from agent_run._policy.planner import Planner
from agent_run._policy.policy import Policy
from agent_run._sandbox.host.survey import Surroundings, survey

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from agent_run._sandbox.system.factory import SandboxFactory
    from agent_run._sandbox.system.processes import Tree
    from agent_run._sandbox.system.spawning import Spawner


class Backend(ABC):
    """One way to confine a run. It can plan on any platform, and probes and launches only on its own."""

    planner: type[Planner]  # its name, what it lacks, and its part of the Plan
    assumed_kernel: Kernel  # for planning from another platform
    write_refusal: tuple[str, ...]  # how a refused write reads: a phrase for advice, then what programs print
    has_own_root = False  # mounts make the run's private directories, so none is made on the host

    @abstractmethod
    def problem(self, spawner: Spawner) -> str | None:
        """Why this host cannot use it."""

    @abstractmethod
    def how_to_get(self) -> str:
        """What to change on this host, for the doctor."""

    @abstractmethod
    def open(
        self, policy: Policy, spawner: Spawner, parent: Tree | None
    ) -> AbstractContextManager[SandboxFactory]:
        """What starts each attempt's init, and gives the Tree that finds and freezes its processes."""

    def survey(self, policy: Policy, around: Surroundings) -> Facts:
        """Read what the Plan depends on."""
        return survey(policy, around, self.planner.known)

    def describe(self, plan: Plan) -> list[tuple[str, str]]:
        """Its own rows of --dry-run."""
        return []

    def native_profile(self, plan: Plan) -> tuple[str, dict[str, str]] | None:
        """The text and the parameters that the system is given, where it takes text."""
        return None

    def known_gaps(self, plan: Plan) -> dict[str, tuple[str, str]]:
        """The doctor's checks that cannot hold on this kernel, each with the reason and the fix."""
        return {}
