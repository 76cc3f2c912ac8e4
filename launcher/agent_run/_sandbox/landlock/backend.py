"""The landlock backend."""

import os

from msgspec.structs import replace

from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import FIRST_USABLE_ABI
from agent_run._sandbox.backend import LinuxBackend
from agent_run._sandbox.host.survey import Surroundings, survey
from agent_run._sandbox.landlock import signatures
from agent_run._sandbox.landlock.planner import LandlockPlanner
from agent_run._sandbox.system.spawning import Spawner

_YAMA_WARNING = (
    "this host lets no process read another's memory, so chmod, touch and git fail even in the "
    "workspace. Set the sysctl kernel.yama.ptrace_scope to 1"
)
_SIGNATURES_WARNING = (
    "this kernel cannot sign TCP, so the run can have no server on its loopback. Use a kernel with "
    "CONFIG_TCP_MD5SIG, or allow user namespaces (see: agent-ctl doctor)"
)


class LandlockBackend(LinuxBackend):
    planner = LandlockPlanner
    write_refusal = ("a denied permission", "Permission denied", "EACCES")

    def problem(self, spawner: Spawner) -> str | None:
        from agent_run._sandbox.linux import landlock_rules, marker

        if (abi := landlock_rules.abi()) < FIRST_USABLE_ABI:
            from agent_run._sandbox.linux import fixes

            return fixes.why_no_landlock(abi, fixes.read_clues())
        if "AGENT_RUN_ID" in os.environ or not marker.is_available():
            return "the landlock backend needs `ulimit -Hx` to be unlimited, and no run around it"
        return None

    def how_to_get(self) -> str:
        from agent_run._sandbox.linux import fixes

        return fixes.for_landlock(fixes.read_clues())

    def survey(self, policy: Policy, around: Surroundings) -> Facts:
        facts = survey(policy, around, self.planner.known, can_show_empty_files=policy.private_tmp)
        warnings = (*facts.warnings, *([_YAMA_WARNING] if around.kernel.forbids_tracing else []))
        if not policy.has("network") and not signatures.are_available():
            warnings = (*warnings, _SIGNATURES_WARNING)
        return replace(facts, secrets=tuple(filter(_needs_hiding, facts.secrets)), warnings=warnings)

    def describe(self, plan: Plan) -> list[tuple[str, str]]:
        return [("brokered", ", ".join(plan.brokered)), *super().describe(plan)]


def _needs_hiding(secret: Guarded) -> bool:
    """Hiding a system file costs a rule for each of its neighbours, so skip those that are closed anyway."""
    if os.geteuid() == 0 or not secret.is_name_public:
        return True
    return os.access(secret.path, os.R_OK) or os.access(secret.path, os.X_OK)


BACKEND = LandlockBackend()
