"""Whether a run stays within what a token, or its parent, allows.

Comparing grants is not enough: to name a secret or a protected path opens it, even beneath a granted tree. So
the run also takes on the ceiling's guards, and what it would then see is compared too.
"""

import functools
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy import git_files, git_layout, hosts, paths, system_files
from agent_run._policy.facts import GUARDS, Facts, GitFacts, Worktree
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


class Bound(Struct, frozen=True, dict=True):
    """A ceiling, as it looks on this host."""

    facts: Facts
    mounts: tuple[Mount, ...]
    whose: str

    @functools.cached_property
    def view(self) -> MountTree:
        return MountTree(self.mounts)


def excess(ceiling: Ceiling, workspace: str, grants: Iterable[Grant]) -> str | None:
    """The first thing that the ceiling does not allow. Paths are real ones."""
    allowed = _Allowed(ceiling)
    if not allowed.covers(Grant("read", workspace)):
        return f"the workspace {workspace}"
    for grant in grants:
        if not allowed.covers(Grant("write", workspace) if grant.kind == "workspace_rw" else grant):
            return f"the grant {grant}"
    return None


class _Allowed:
    """A ceiling's grants, arranged so that no answer has to go through them all."""

    def __init__(self, ceiling: Ceiling) -> None:
        self._held = held = set(ceiling.grants)
        written = [grant.path for grant in held if grant.kind == "write" and grant.path]
        read = [grant.path for grant in held if grant.kind == "read" and grant.path]
        self._trees = {
            "read": paths.Trees([ceiling.workspace, *read, *written]),
            "write": paths.Trees([*written, *([ceiling.workspace] if Grant("workspace_rw") in held else [])]),
        }
        self._rules: dict[str, list[hosts.Rule]] = {}  # by pattern
        for rule in (
            hosts.parse_rule(grant.target) for grant in held if grant.kind == "host" and grant.target
        ):
            self._rules.setdefault(rule.pattern, []).append(rule)

    def covers(self, wanted: Grant) -> bool:
        if wanted.kind in self._trees and wanted.path:
            return paths.is_normal(wanted.path) and self._trees[wanted.kind].hold(wanted.path)
        if wanted.kind == "host" and wanted.target:
            name = (rule := hosts.parse_rule(wanted.target)).pattern
            wider = ("*" + name[at:] for at, character in enumerate(name) if character == ".")
            rules = (own for pattern in (name, hosts.PUBLIC, *wider) for own in self._rules.get(pattern, ()))
            return Grant("network") in self._held or any(own.covers(rule) for own in rules)
        return wanted in self._held or (wanted.kind == "ask" and Grant("network") in self._held)


def is_seen(path: str, bound: Bound) -> bool:
    return path in bound.facts.entries or bool(_access(bound.view, path))


def _access(view: MountTree, path: str) -> set[str]:
    mount = view.covering(path)
    is_replaced = (mount.kind, mount.why) == ("link", system_files.REPLACED)
    return {"read"} if is_replaced or git_layout.is_stand_in(mount) else _ACCESS.get(mount.kind, set())


def within(facts: Facts, bound: Bound) -> Facts:
    """What the ceiling guards is guarded, and its toolchains and git settings are the ones that count."""
    outer = bound.facts
    return replace(
        facts,
        toolchains=tuple(dict.fromkeys(outer.toolchains + facts.toolchains)),
        links=outer.links,
        git=_git_within(facts.git, bound),
        worktree=facts.worktree and _worktree_within(facts.worktree, bound),
        callers_git=git_files.within(facts.callers_git, outer.callers_git),
        **{kind: tuple(dict.fromkeys(getattr(facts, kind) + getattr(outer, kind))) for kind in GUARDS},
    )


def _git_within(git: GitFacts, bound: Bound) -> GitFacts:
    """A copy of a configuration file shows no more than the ceiling's does, and changes no more."""
    outer, configs = bound.view, []
    present = {guarded.path for guarded in bound.facts.protected}
    inherited = (config for config in bound.facts.git.configs if config.path in present)
    for config in {one.path: one for one in (*inherited, *git.configs)}.values():
        held = outer.covering(config.path)
        if held.kind == "write" or held.why == git_layout.CONFIG_COPY:
            # Where the ceiling has a copy, the host's own file must stay covered.
            configs.append(replace(config, has_credentials=config.has_credentials or held.kind == "link"))
        elif held.kind == "read":
            configs.append(replace(config, may_change=False))
        elif held.why == git_layout.CONFIG_WITHOUT_CREDENTIALS:
            configs.append(replace(config, may_change=False, has_credentials=True))
    submodules = (path for path in git.submodules if outer.covering(path).kind == "write")
    return replace(
        git,
        configs=tuple(configs),
        submodules=tuple(submodules),
        enclosing=git.enclosing if git.enclosing and is_seen(git.enclosing.common, bound) else None,
    )


def _worktree_within(tree: Worktree, bound: Bound) -> Worktree | None:
    """A pointer in the workspace opens only what the ceiling has open."""
    outer = bound.view
    if not all(is_seen(path, bound) for path in tree.changed):
        return None
    read_only = tuple(path for path in tree.changed if outer.covering(path).kind != "write")
    changed = tuple(path for path in tree.changed if path not in read_only)
    return replace(tree, changed=changed, consulted=tree.consulted + read_only)


def check_view(mounts: Sequence[Mount], bound: Bound, scratch: str) -> None:
    """Access changes only at a mount, so to compare there is to compare everywhere."""
    inner, outer = MountTree(mounts), bound.view
    # The ceiling's copy of such a file shows all that the file holds.
    shown_whole = {config.path for config in bound.facts.git.configs if not config.has_credentials}
    for path in sorted({mount.path for mount in (*mounts, *bound.mounts)}):
        wanted, held = _access(inner, path), _access(outer, path)
        if path in shown_whole and outer.covering(path).why == git_layout.CONFIG_COPY:
            held = {"read"}
        if (more := wanted - held) and not paths.within(path, scratch or git_layout.DIRECTORY):
            raise PolicyError(
                f"{bound.whose} does not let a run {max(more)} {path} ({outer.covering(path).why}). "
                "Ask for less"
            )
