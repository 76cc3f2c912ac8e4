"""The seatbelt backend."""

import contextlib

from msgspec.structs import replace

from agent_run._policy.environment import inherited_environment
from agent_run._policy.facts import HOST_SOCKET, LAUNCHER, Facts, Kernel
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._sandbox.backend import Backend, SandboxFactory
from agent_run._sandbox.host.files import guard
from agent_run._sandbox.host.survey import Surroundings, survey
from agent_run._sandbox.seatbelt import survey as mac
from agent_run._sandbox.seatbelt.planner import SeatbeltPlanner
from agent_run._sandbox.system.processes import Tree
from agent_run._sandbox.system.spawning import Spawner


class SeatbeltBackend(Backend):
    planner = SeatbeltPlanner
    assumed_kernel = Kernel(cgroup_problem="macOS has none. Leave the option out, or use a Linux machine")
    write_refusal = ("an operation that is not permitted", "Operation not permitted", "EPERM")

    def problem(self, spawner: Spawner) -> str | None:
        from agent_run._sandbox.macos import factory

        return factory.problem()

    def how_to_get(self) -> str:
        return "Start from a terminal that is outside any other sandbox, or use a Linux machine"

    def open(
        self, policy: Policy, spawner: Spawner, parent: Tree | None
    ) -> contextlib.AbstractContextManager[SandboxFactory]:
        from agent_run._sandbox.macos import factory

        made = factory.SandboxFactory(self.assumed_kernel, spawner, self.native_profile)
        return contextlib.nullcontext(made)

    def survey(self, policy: Policy, around: Surroundings) -> Facts:
        mac.refuse_other_spellings(policy)
        facts = survey(policy, around, self.planner.known, mac.real_homes)
        launcher = (*facts.launcher, *(guard(path, LAUNCHER) for path in mac.launcher_paths()))
        secrets = (*facts.secrets, *(guard(path, HOST_SOCKET) for path in mac.sockets_in(policy.writable)))
        secrets += mac.absent_credential_stores(policy, facts.homes)
        variables = inherited_environment(policy, around.caller)
        facts = replace(
            facts, certificates=mac.certificates(variables), uses_bun=mac.uses_bun(policy, variables)
        )
        return mac.respell(replace(facts, launcher=launcher, secrets=secrets))

    def native_profile(self, plan: Plan, proxy_port: int = 0) -> tuple[str, dict[str, str]]:
        return mac.profile_for(plan, proxy_port)


BACKEND = SeatbeltBackend()
