"""Everything that can be worked out before anything starts."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.environment import inherited_environment
from agent_run._policy.facts import SCRATCHES, Facts, Guarded, Kernel
from agent_run._policy.plan import Plan, assumed_kernel, compile_plan
from agent_run._policy.policy import Policy
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.host.survey import executed_paths, search_trees, survey
from agent_run._sandbox.host.workspace import identities
from agent_run._sandbox.posix import scratch
from agent_run._sandbox.system.factory import open_factory
from agent_run._sandbox.system.spawning import Spawner
from agent_run._state.store import Store

if TYPE_CHECKING:
    from agent_run._policy.narrowing import Bound


class Prepared(Struct, frozen=True):
    policy: Policy
    facts: Facts
    plan: Plan
    environment: dict[str, str]
    executed: dict[str, int]  # the files that the host may execute, as they are now

    def changed_protected_paths(self) -> dict[str, str]:
        """What could not be protected: paths that are `new`, `replaced` or changed, or `unsearched`."""
        if not self.policy.writable:
            return {}
        search = search_trees(self.policy)
        writable = [mount.path for mount in self.plan.mounts if mount.kind == "write"]
        found = _identities(executed_paths(self.policy, self.facts.homes, search), self.policy, self.plan)
        changes = {
            path: "replaced" if self.executed.get(path) else "new"
            for path, inode in found.items()
            if self.executed.get(path) != inode
        }
        hidden = [secret.path for secret in self.facts.secrets]
        changes |= {path: "unsearched" for path in search.closed if path not in hidden}
        return {path: change for path, change in changes.items() if paths.within_any(path, writable)}


def prepare(
    policy: Policy,
    caller: Mapping[str, str],
    state: Store,
    ask_kernel: Callable[[Sequence[str]], Kernel],
    *,
    is_sandbox: bool = False,
    parent: Bound | None = None,
) -> Prepared:
    """Done again for each attempt: the Policy is frozen, but the workspace has moved on."""
    state_directories = state.to_hide(policy.writable)
    kernel = ask_kernel([trace(path)[0] for path in state_directories if os.path.isdir(path)])
    private_root = "" if kernel.isolation == "namespaces" else scratch.choose(caller)
    others = tuple(Guarded(path, SCRATCHES, as_empty=True) for path in scratch.parents(caller))

    def facts_for(policy: Policy) -> tuple[Facts, list[str]]:
        facts, executed = survey(
            policy, caller, state_directories, kernel, private_root, state.credential_files()
        )
        return replace(facts, state=facts.state + others), executed

    facts, executed = facts_for(policy)
    if policy.ceilings:
        from agent_run._supervisor import ceilings

        facts, plan = ceilings.plan_within(policy, facts, parent, lambda one: facts_for(one)[0], is_sandbox)
    else:
        plan = compile_plan(policy, facts, is_sandbox=is_sandbox)
    environment = {"HOME": plan.home, "TMPDIR": plan.tmp, "PWD": plan.cwd} | inherited_environment(
        policy, caller
    )
    environment["PYTHONPATH"] = ":".join(filter(None, (environment.get("PYTHONPATH"), plan.guest_modules)))
    environment["AGENT_RUN_SOCKET"] = plan.guest_socket
    return Prepared(policy, facts, plan, environment, _identities(executed, policy, plan))


def preview(policy: Policy, state: Store, platform: str | None = None) -> Prepared:
    """What a launch would prepare now. Of a platform other than this one, only the backend is known."""
    if platform is None or platform == ("macos" if sys.platform == "darwin" else "linux"):
        with contextlib.closing(Spawner()) as spawner, open_factory(policy, spawner) as factory:
            return prepare(policy, os.environ, state, factory.kernel)
    kernel = assumed_kernel(policy, platform)
    return prepare(policy, os.environ, state, lambda _: kernel)


def _identities(executed: list[str], policy: Policy, plan: Plan) -> dict[str, int]:
    return identities(executed, are_writable=bool(policy.writable) and "protected-paths" in plan.missing)
