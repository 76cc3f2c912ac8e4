"""What a launch must refuse, or admit, where another spelling of a name leads past the mount on it."""

from collections.abc import Iterable

from msgspec.structs import replace

from agent_run._policy import layout, paths
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.mount_tree import FROM_HOST, MountTree
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run.errors import Unenforceable

_CAUSE = "its file system ignores case in a way that lets another spelling lead past a mount"
_FIX = "Move it to a file system that minds case, such as a Docker volume or the home directory in WSL"


def with_unkept_guards(plan: Plan, policy: Policy, facts: Facts) -> Plan:
    view, second_names = MountTree(plan.mounts), set(facts.second_names)

    def unkept(guards: Iterable[Guarded], kinds: tuple[str, ...]) -> list[Guarded]:
        """Those with a mount of their own, and a step on the way that lies in a tree of these kinds."""
        return [
            guard
            for guard in guards
            if view.covering(guard.path).kind not in kinds
            and any(
                step in second_names and view.covering(paths.parent(step)).kind in kinds
                for step in (guard.path, *paths.ancestors(guard.path))
            )
        ]

    secrets = unkept(facts.secrets, FROM_HOST)
    in_repository = [facts.worktree.common] if facts.worktree else []  # other worktrees' files
    required = (one for one in secrets if not (one.is_secondary or paths.within_any(one.path, in_repository)))
    for guard in (*unkept((*facts.state, *facts.hidden), FROM_HOST), *required):
        raise Unenforceable(f"{guard.path} ({guard.why}) cannot be hidden: {_CAUSE}. {_FIX}, or grant less")
    protected = unkept((*facts.launcher, *facts.protected), ("write",))
    for guard in protected if policy.on_stop or policy.routes else ():
        if any(path in policy.profile_files for path in layout.route(guard)):
            raise Unenforceable(
                f"this run could change {guard.path}, and so where its secrets go or what --on-stop runs "
                f"next time: {_CAUSE}. {_FIX}"
            )
    for name, guards, verb in (
        ("protected-paths", protected, "changed"),
        ("workspace-secrets", secrets, "read"),
    ):
        if guards:
            warning = f"{guards[0].path} and its like can be {verb}: {_CAUSE}. {_FIX}"
            plan = replace(plan, missing=(*plan.missing, name), warnings=(*plan.warnings, warning))
    return plan
