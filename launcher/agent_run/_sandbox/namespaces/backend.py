"""The namespaces backend."""

import os

from msgspec.structs import replace

from agent_run._policy.facts import HOST_SOCKET, Facts
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import ABI_WITH_SCOPES, ABI_WITH_SOCKET_PATHS
from agent_run._sandbox.backend import LinuxBackend
from agent_run._sandbox.host.files import guard, is_socket
from agent_run._sandbox.host.survey import Surroundings, survey
from agent_run._sandbox.host.system_files import read_system_files
from agent_run._sandbox.namespaces import second_names
from agent_run._sandbox.namespaces.planner import NamespacesPlanner, namespaces_for
from agent_run._sandbox.system.spawning import Spawner


class NamespacesBackend(LinuxBackend):
    planner, has_own_root = NamespacesPlanner, True
    write_refusal = ("a read-only file system", "Read-only file system", "EROFS")

    def problem(self, spawner: Spawner) -> str | None:
        step = spawner.namespace_problem()
        return step and f"this host will not create namespaces ({step})"

    def how_to_get(self) -> str:
        from agent_run._sandbox.linux import fixes

        return fixes.for_namespaces(fixes.read_clues())

    def namespaces(self, policy: Policy) -> tuple[str, ...]:
        return namespaces_for(policy)

    def survey(self, policy: Policy, around: Surroundings) -> Facts:
        facts = survey(policy, around, self.planner.known, can_show_empty_files=True)
        facts = replace(facts, system_files=read_system_files(), second_names=second_names.find(facts))
        if facts.landlock_abi >= ABI_WITH_SOCKET_PATHS:
            return facts
        # Landlock cannot refuse the host's sockets here, so those that can be found now are covered.
        sockets = (guard(path, HOST_SOCKET) for path in _bound_sockets())
        return replace(facts, secrets=(*facts.secrets, *sockets))

    def describe(self, plan: Plan) -> list[tuple[str, str]]:
        return [("namespaces", ", ".join(plan.namespaces)), *super().describe(plan)]

    def known_gaps(self, plan: Plan) -> dict[str, tuple[str, str]]:
        if plan.landlock_abi >= ABI_WITH_SCOPES:
            return {}
        reason = "the network grant opens them, and each such launch warns"
        return {"abstract-sockets": (reason, "Use Linux 6.12 or later, or --isolation landlock")}


def _bound_sockets() -> list[str]:
    with open("/proc/net/unix", "rb") as file:
        rows = [os.fsdecode(line).rstrip("\n").split(None, 7) for line in file]
    bound = {row[7] for row in rows if len(row) == 8 and row[7].startswith("/")}
    return list(filter(is_socket, sorted(bound)))


BACKEND = NamespacesBackend()
