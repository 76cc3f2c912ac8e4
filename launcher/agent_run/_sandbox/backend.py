"""What the rest of the launcher knows of a backend."""

import sys
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from agent_run._policy.facts import Facts, Kernel
from agent_run._policy.plan import Plan
from agent_run._policy.planner import Planner
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import ABI_WITH_SOCKET_PATHS
from agent_run._sandbox.host.survey import Surroundings, survey
from agent_run._sandbox.system.processes import Tree
from agent_run._sandbox.system.spawning import Spawner

if sys.platform == "darwin":
    from agent_run._sandbox.macos.factory import SandboxFactory as SandboxFactory
else:
    from agent_run._sandbox.linux.factory import SandboxFactory as SandboxFactory
    from agent_run._sandbox.linux.factory import open_factory


class Backend(ABC):
    """One way to confine a run. It can plan on any platform, and probes and launches only on its own."""

    planner: type[Planner]  # its name, what it lacks, and its part of the Plan
    assumed_kernel: Kernel  # for planning from another platform
    write_refusal: tuple[str, ...]  # how a refused write reads: a phrase for advice, then what programs print
    has_own_root = False  # mounts make the run's private directories, so none is made on the host
    can_trace = False

    def host_problem(self) -> tuple[str, str] | None:
        """What rules out every backend of its platform, and the fix."""
        return None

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


class LinuxBackend(Backend):
    """What the two Linux backends share."""

    assumed_kernel = Kernel(landlock_abi=ABI_WITH_SOCKET_PATHS)
    can_trace = True

    def host_problem(self) -> tuple[str, str] | None:
        from agent_run._sandbox.linux import machine

        return machine.problem(machine.read())

    def namespaces(self, policy: Policy) -> tuple[str, ...]:
        """Those that init is born in."""
        return ()

    def open(
        self, policy: Policy, spawner: Spawner, parent: Tree | None
    ) -> AbstractContextManager[SandboxFactory]:
        if sys.platform == "linux":
            return open_factory(policy, spawner, parent, self.planner.name, self.namespaces(policy))
        raise NotImplementedError

    def describe(self, plan: Plan) -> list[tuple[str, str]]:
        otherwise = "the PID namespace" if "pid" in plan.namespaces else "a subreaper"
        return [
            ("landlock", f"ABI {plan.landlock_abi}" if plan.landlock_abi else "not on this kernel"),
            ("seccomp", f"{len(plan.syscalls)} rules; --json lists them"),
            ("cgroup", "one for each attempt" if plan.cgroup else f"none; stops use {otherwise}"),
        ]
