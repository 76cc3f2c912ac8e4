"""What the two Linux backends share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agent_run._policy.facts import Kernel
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import ABI_WITH_SOCKET_PATHS
from agent_run._sandbox.backend import Backend

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from agent_run._sandbox.system.factory import SandboxFactory
    from agent_run._sandbox.system.processes import Tree
    from agent_run._sandbox.system.spawning import Spawner


class LinuxBackend(Backend):
    assumed_kernel = Kernel(landlock_abi=ABI_WITH_SOCKET_PATHS)

    def namespaces(self, policy: Policy) -> tuple[str, ...]:
        """Those that init is born in."""
        return ()

    def open(
        self, policy: Policy, spawner: Spawner, parent: Tree | None
    ) -> AbstractContextManager[SandboxFactory]:
        from agent_run._sandbox.linux.factory import open_factory

        return open_factory(policy, spawner, parent, self.planner.name, self.namespaces(policy))

    def describe(self, plan: Plan) -> list[tuple[str, str]]:
        otherwise = "the PID namespace" if "pid" in plan.namespaces else "a subreaper"
        return [
            ("landlock", f"ABI {plan.landlock_abi}" if plan.landlock_abi else "not on this kernel"),
            ("seccomp", f"{len(plan.syscalls)} rules; --json lists them"),
            ("cgroup", "one for each attempt" if plan.cgroup else f"none; stops use {otherwise}"),
        ]
