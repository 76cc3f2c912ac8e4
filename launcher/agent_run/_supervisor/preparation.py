"""Everything that can be worked out before anything starts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy import git_layout, paths
from agent_run._policy.environment import away_from_tmp, inherited_environment
from agent_run._policy.facts import SCRATCHES, Facts, Guarded, Kernel
from agent_run._policy.mount_tree import MountTree
from agent_run._policy.plan import Plan
from agent_run._policy.planner import Planner
from agent_run._policy.policy import Policy
from agent_run._policy.remembering import remembering_the_last
from agent_run._sandbox import backends
from agent_run._sandbox.backend import Backend
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.host.git import git_caller
from agent_run._sandbox.host.survey import Surroundings, executed_paths, search_trees
from agent_run._sandbox.host.workspace import Search, identities
from agent_run._sandbox.posix import scratch, spelling
from agent_run._sandbox.system.spawning import Spawner
from agent_run._state.store import Store
from agent_run._supervisor.request import LaunchRequest

if TYPE_CHECKING:
    from agent_run._policy.narrowing import Bound


class Prepared(Struct, frozen=True):
    policy: Policy
    backend: Backend
    facts: Facts
    plan: Plan
    environment: dict[str, str]
    executed: dict[str, int]  # the files that the host may execute, as they are now
    around: Surroundings

    def advice(self) -> list[str]:
        """What is worth saying at launch, but takes nothing from the run's protection."""
        return git_layout.advice(MountTree(self.plan.mounts), self.policy, self.facts)

    def changed_protected_paths(self, search: Search | None = None) -> dict[str, str]:
        """What could not be protected: paths that are `new`, `replaced` or changed, or `unsearched`."""
        if not self.policy.writable:
            return {}
        from agent_run._sandbox.host.git import git_steering

        search = search or search_trees(self.policy, self.around)
        writable = [mount.path for mount in self.plan.mounts if mount.kind == "write"]
        executed = executed_paths(self.policy, self.facts.homes, search, self.backend.planner.known)
        found = _identities(executed, self.policy, self.plan)
        then_or_now = [*self.executed, *executed]
        found |= git_steering.change_times(then_or_now) | git_steering.deep_links(then_or_now)
        changed = (path for path, inode in found.items() if self.executed.get(path) != inode)
        changes = {path: "replaced" if self.executed.get(path) else "new" for path in changed}
        hidden = [secret.path for secret in self.facts.secrets]
        changes |= {path: "unsearched" for path in search.closed if path not in hidden}
        return {path: change for path, change in changes.items() if paths.within_any(path, writable)}


def prepare(
    policy: Policy,
    request: LaunchRequest,
    store: Store,
    backend: Backend,
    ask_kernel: Callable[[Sequence[str]], Kernel],
    parent: Bound | None = None,
) -> Prepared:
    """Done again for each attempt: the Policy is frozen, but the workspace has moved on."""
    caller, state_directories = request.environment, store.to_hide(policy.writable)
    if policy.entrypoint:
        from agent_run._sandbox.host.usual_places import with_program_on_path

        caller = with_program_on_path(policy.command[0], caller)
    kernel = ask_kernel([trace(path)[0] for path in state_directories if os.path.isdir(path)])
    private_root = "" if backend.has_own_root else scratch.choose(caller)
    credentials = store.credential_files()
    others = tuple(Guarded(path, SCRATCHES, as_empty=True) for path in scratch.parents(caller))
    kept_home = store.homes[policy.home].path if policy.home else ""

    def by_a_run(path: str) -> bool | None:
        from agent_run._state.history.writers import written_by_a_run

        return written_by_a_run(store.history, path)

    around = Surroundings(caller, kernel, state_directories, private_root, credentials, store.cache, by_a_run)
    around = replace(around, private_in_home=backend.planner.known.private_in_home)

    def survey(policy: Policy) -> Facts:
        facts = backend.survey(policy, around)
        facts = replace(facts, state=facts.state + others, kept_home=kept_home)
        return replace(facts, callers_git=git_caller.gather(policy, facts, caller, by_a_run))

    with spelling.asking_once():
        facts = survey(policy)
    if policy.ceilings:
        from agent_run._supervisor import ceilings

        facts, plan = ceilings.plan_within(policy, facts, parent, survey, backend.planner, request.is_sandbox)
    else:
        # A Plan depends on the program, but not on its arguments.
        plan = _compile(
            backend.planner, replace(policy, command=policy.command[:1]), facts, request.is_sandbox
        )
    environment = {"HOME": plan.home, "TMPDIR": plan.tmp, "PWD": plan.cwd}
    environment |= (inherited := inherited_environment(policy, caller)) | plan.variables
    if policy.budgets or store.has_budgets():
        plan = _with_unmetered_warning(plan, policy, store, inherited, is_sandbox=request.is_sandbox)
    if "private-tmp" in plan.missing:
        environment |= away_from_tmp(environment)
    environment["PYTHONPATH"] = ":".join(filter(None, (environment.get("PYTHONPATH"), plan.guest_modules)))
    environment["PATH"] = ":".join([*git_layout.first_on_path(plan.mounts, facts), environment["PATH"]])
    environment["AGENT_RUN_SOCKET"] = plan.guest_socket
    executed = _identities(facts.executed, policy, plan)
    if policy.writable:
        from agent_run._sandbox.host.git import git_steering

        executed |= git_steering.change_times(facts.executed)
    return Prepared(policy, backend, facts, plan, environment, executed, around)


@remembering_the_last
def _compile(planner: type[Planner], policy: Policy, facts: Facts, is_sandbox: bool) -> Plan:
    return planner(policy, facts, is_sandbox=is_sandbox).compile()


def _with_unmetered_warning(
    plan: Plan, policy: Policy, store: Store, environment: dict[str, str], *, is_sandbox: bool
) -> Plan:
    if not any(map(policy.has, ("network", "host", "ask", "socket"))):
        return plan  # it can call nothing but through the proxy
    from agent_run._policy import unmetered

    of_its_type, standing = [], []
    if store.has_budgets():
        of_its_type = store.budgets.limits_of_type(policy.agent)
        standing = store.budgets.limits(policy.agents, policy.tenant)
    warning = unmetered.warning(policy, of_its_type, standing, environment, is_sandbox=is_sandbox)
    return replace(plan, warnings=(*plan.warnings, warning)) if warning else plan


def preview(policy: Policy, request: LaunchRequest, store: Store, platform: str | None = None) -> Prepared:
    """What a launch would prepare now. Of a platform other than this one, only the backend is known."""
    if platform in (None, backends.THIS_PLATFORM):
        with contextlib.closing(Spawner()) as spawner, backends.opened(policy, spawner) as (backend, factory):
            return prepare(policy, request, store, backend, factory.kernel)
    backend = backends.named(backends.candidates(policy.isolation, platform or "")[0])
    return prepare(policy, request, store, backend, lambda _: backend.assumed_kernel)


def _identities(executed: Sequence[str], policy: Policy, plan: Plan) -> dict[str, int]:
    return identities(executed, are_writable=bool(policy.writable) and "protected-paths" in plan.missing)
