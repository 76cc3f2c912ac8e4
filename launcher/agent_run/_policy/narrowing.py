"""Whether a run stays within what a token, or its parent, allows.

Comparing grants is not enough: to name a secret or a protected path opens it, even beneath a granted tree. So
the run also takes on the ceiling's guards, and what it would then see is compared too.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy import hosts, paths
from agent_run._policy.facts import GUARDS, Facts
from agent_run._policy.grants import Grant
from agent_run._policy.mount_tree import Mount, MountTree
from agent_run._policy.policy import Ceiling
from agent_run.errors import PolicyError

_ACCESS = {
    "read": {"read"},
    "write": {"read", "write"},
    "device": {"read", "write"},
    "socket": {"connect to"},
}


class Bound(Struct, frozen=True):
    """A ceiling, as it looks on this host."""

    facts: Facts
    mounts: tuple[Mount, ...]
    whose: str


def excess(ceiling: Ceiling, workspace: str, grants: Iterable[Grant]) -> str | None:
    """The first thing that the ceiling does not allow. Paths are real ones."""
    if not _covers(ceiling, Grant("read", workspace)):
        return f"the workspace {workspace}"
    for grant in grants:
        if not _covers(ceiling, Grant("write", workspace) if grant.kind == "workspace_rw" else grant):
            return f"the grant {grant}"
    return None


def _covers(ceiling: Ceiling, wanted: Grant) -> bool:
    held = ceiling.grants
    if wanted.kind in ("read", "write") and wanted.path:
        kinds = ("write", wanted.kind)
        trees = [grant.path for grant in held if grant.kind in kinds and grant.path]
        trees += [ceiling.workspace] if wanted.kind == "read" or Grant("workspace_rw") in held else []
        return paths.is_normal(wanted.path) and paths.within_any(wanted.path, trees)
    if wanted.kind == "host" and wanted.target:
        rule = hosts.parse_rule(wanted.target)
        rules = (hosts.parse_rule(grant.target) for grant in held if grant.kind == "host" and grant.target)
        return Grant("network") in held or any(own.covers(rule) for own in rules)
    return wanted in held


def is_seen(path: str, bound: Bound) -> bool:
    return path in bound.facts.entries or MountTree(bound.mounts).covering(path).kind in _ACCESS


def within(facts: Facts, bound: Bound) -> Facts:
    """What the ceiling guards is guarded, and its toolchains and git settings are the ones that count."""
    outer = bound.facts
    return replace(
        facts,
        toolchains=tuple(dict.fromkeys(outer.toolchains + facts.toolchains)),
        links=outer.links,
        git_settings=outer.git_settings,
        git_ignore=outer.git_ignore,
        **{kind: tuple(dict.fromkeys(getattr(facts, kind) + getattr(outer, kind))) for kind in GUARDS},
    )


def check_view(mounts: Sequence[Mount], bound: Bound, scratch: str) -> None:
    """Access changes only at a mount, so to compare there is to compare everywhere."""
    inner, outer = MountTree(mounts), MountTree(bound.mounts)
    for path in sorted({mount.path for mount in (*mounts, *bound.mounts)}):
        wanted, held = (_ACCESS.get(view.covering(path).kind, set()) for view in (inner, outer))
        if (more := wanted - held) and not (scratch and paths.within(path, scratch)):
            raise PolicyError(
                f"{bound.whose} does not let a run {max(more)} {path} ({outer.covering(path).why}). "
                "Ask for less"
            )
