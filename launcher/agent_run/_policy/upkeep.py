"""What the keeper must watch, so that a guard outlasts the host's changes to the file beneath it."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from agent_run._policy import known_paths, paths
from agent_run._policy.facts import GUARDS, Facts
from agent_run._policy.mount_tree import Mount, MountTree
from agent_run._policy.names import fold
from agent_run._policy.policy import Policy
from agent_run._policy.secret_names import is_secret_name


class Upkeep(Struct, frozen=True, kw_only=True):
    mounts: tuple[Mount, ...] = ()  # to put in place whenever their paths exist; parents first
    links: tuple[str, ...] = ()  # of those paths, the ones that need no mount while they are links
    pins: dict[str, str] = {}  # the writable tree of each path that must not be renamed
    directories: tuple[str, ...] = ()  # a new entry in one of these may have uncovered something
    searched: tuple[str, ...] = ()  # of those, the read-only ones in which a new secret is hidden


def plan_upkeep(mounts: Sequence[Mount], policy: Policy, facts: Facts) -> Upkeep:
    view = MountTree(mounts)
    guarded = {guard.path for kind in GUARDS for guard in getattr(facts, kind)}
    covers = {m.path for m in mounts if m.path in guarded and view.shows(paths.parent(m.path))}
    kept = [mount for mount in mounts if not covers.isdisjoint(_with_ancestors(mount.path))]
    links = list(_in_place_of_links(view, policy, facts))
    kept += [*links, *_absent_credentials(view, policy, facts)]
    above = {step for mount in kept for step in paths.ancestors(mount.path)} | {policy.workspace}
    directories = sorted(filter(view.shows, above))
    in_workspace = (path for path in directories if paths.within(path, policy.workspace))
    return Upkeep(
        mounts=tuple(sorted(kept, key=lambda mount: mount.path)),
        links=tuple(mount.path for mount in links),
        pins={pin: mount.path for mount in mounts for pin in mount.pins},
        directories=tuple(directories),
        searched=tuple(path for path in in_workspace if view.covering(path).kind == "read"),
    )


def _with_ancestors(path: str) -> Iterable[str]:
    return (path, *paths.ancestors(path))


def _in_place_of_links(view: MountTree, policy: Policy, facts: Facts) -> Iterator[Mount]:
    """A link's target is what is guarded. Some editors save by putting a file where the link was."""
    guards = (*facts.hidden, *facts.secrets, *facts.protected)
    named = set(policy.readable)
    routes = (guard.links for guard in guards if guard.path not in named)
    for path in sorted({link.path for route in routes for link in route}):
        name, tree = paths.basename(path), view.covering(path)
        if is_secret_name(name) and view.shows(path) and tree.path != path:
            yield Mount(path, "hidden", "a secret in the workspace")
        elif fold(name) in known_paths.PROTECTED_NAMES and tree.kind == "write":
            yield Mount(path, "read", "the host may execute it later")


def _absent_credentials(view: MountTree, policy: Policy, facts: Facts) -> Iterator[Mount]:
    """Logging in to a tool makes one. In a writable tree, it may be the run that does so."""
    present = {link.path for secret in facts.secrets for link in secret.links}
    for path in (paths.join(home, name) for home in facts.homes for name in known_paths.HOME_SECRETS):
        tree = view.covering(path)
        if tree.kind != "read" or path in present:
            continue
        is_named = any(paths.within(named, path) for named in policy.readable)
        is_opened = any(paths.within(tree.path, secret.path) for secret in facts.secrets)
        if not (is_named or is_opened):
            yield Mount(path, "empty", "a secret in the home directory")
