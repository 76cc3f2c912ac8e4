"""Everything that can be worked out before anything starts."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct

from agent_run.control.state_directory import StateDirectory
from agent_run.host.survey import executed_paths, search_trees, survey
from agent_run.host.workspace import identities
from agent_run.linux.cgroups.hierarchy import Hierarchy, own_hierarchy
from agent_run.linux.mount_table import read_mount_table
from agent_run.policy import paths
from agent_run.policy.environment import inherited_environment
from agent_run.policy.facts import Facts
from agent_run.policy.plan import Plan, compile_plan
from agent_run.policy.policy import Policy


class Prepared(Struct, frozen=True):
    policy: Policy
    facts: Facts
    plan: Plan
    hierarchy: Hierarchy
    environment: dict[str, str]
    executed: dict[str, int]  # the files that the host may execute, as they are now

    def changed_protected_paths(self) -> dict[str, str]:
        """What a mount could not protect: paths that are `new`, `replaced` from outside, or `unsearched`."""
        if not self.policy.writable:
            return {}
        search = search_trees(self.policy)
        writable = [mount.path for mount in self.plan.mounts if mount.kind == "write"]
        found = identities(executed_paths(self.policy, self.facts.homes, search))
        changes = {
            path: "replaced" if self.executed.get(path) else "new"
            for path, inode in found.items()
            if self.executed.get(path) != inode
        }
        hidden = [secret.path for secret in self.facts.secrets]
        changes |= {path: "unsearched" for path in search.closed if path not in hidden}
        return {path: change for path, change in changes.items() if paths.within_any(path, writable)}


def prepare(
    policy: Policy, caller: Mapping[str, str], state: StateDirectory, hierarchy: Hierarchy | None = None
) -> Prepared:
    """Done again for each attempt: the Policy is frozen, but the workspace has moved on."""
    table = read_mount_table()
    hierarchy = hierarchy or own_hierarchy(table)
    facts, executed = survey(policy, caller, state.to_hide(policy.writable), table, hierarchy)
    plan = compile_plan(policy, facts)
    private = {"HOME": plan.home, "TMPDIR": plan.tmp, "PWD": plan.cwd}
    environment = private | inherited_environment(policy, caller)
    return Prepared(policy, facts, plan, hierarchy, environment, identities(executed))
