"""What a run's snapshots cover: all that it can write in the workspace and the `write:` trees."""

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.facts import Facts
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._policy.snapshots.model import DEFAULT_MAX_BYTES, Scope


def scope_of(policy: Policy, plan: Plan, facts: Facts, *, is_live: bool = False) -> Scope:
    """A change to a path that the run cannot write is a person's, so those paths are left out.

    A link over .git/config leads to a copy, which is merged back at the end. So that file counts, unless the
    snapshot is to be restored while the link is there: to replace the file would take the link away.
    """
    mounts = (*plan.mounts, *(plan.upkeep.mounts if plan.upkeep else ()))
    # No rule keeps a run from changing a masked file, so an undo must be able to put it back.
    trees = paths.Trees(policy.writable)
    inside = [m for m in mounts if m.kind != "masked" and trees.hold(m.path)]
    state = [guarded.path for guarded in facts.state]
    writable = {m.path for m in inside if m.kind == "write" and not paths.within_any(m.path, state)}
    guarded = {m.path for m in inside if m.kind != "write" and (is_live or m.kind != "link")}
    roots = sorted({*policy.writable, *writable} - guarded, key=lambda path: (path != policy.workspace, path))
    is_workspace_first = policy.workspace in roots
    return Scope(
        roots=tuple(roots),
        skip=tuple(g if is_workspace_first else _from(policy.workspace, g) for g in policy.snapshot_skip),
        leave_out=tuple(sorted(guarded)),
        max_bytes=policy.snapshot_max or DEFAULT_MAX_BYTES,
    )


def repositories_outside(scope: Scope, policy: Policy, facts: Facts) -> list[str]:
    """A linked worktree commits to a repository that others use too, so no snapshot covers that."""
    tree = facts.worktree if policy.workspace in scope.roots else None
    return [tree.common] if tree and not paths.within_any(tree.common, scope.roots) else []


def going_on_from(earlier: Scope, scope: Scope) -> Scope:
    """For a resume. A hook that the run itself made is guarded now, but must still be undone."""
    covered, left_out = paths.Trees(earlier.roots), paths.Trees(earlier.leave_out)
    own = {path for path in scope.leave_out if covered.hold(path) and not left_out.hold(path)}
    return replace(scope, leave_out=tuple(path for path in scope.leave_out if path not in own))


def _from(workspace: str, glob: str) -> str:
    """A glob with a slash would otherwise start from the first root."""
    sign, rest = ("!", glob[1:]) if glob.startswith("!") else ("", glob)
    if "/" not in rest.rstrip("/") or rest.startswith(("/", "~")):
        return glob
    while rest.startswith("../"):
        workspace, rest = paths.parent(workspace), rest[3:]
    return sign + "".join(f"[{c}]" if c in "*?[" else c for c in workspace) + "/" + rest
