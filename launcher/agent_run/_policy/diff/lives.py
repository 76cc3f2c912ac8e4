"""What a resumed run changed in all its lives together, leaving out what others did between them."""

from collections.abc import Sequence

from msgspec.structs import replace

from agent_run._policy.snapshots.git import repository_of
from agent_run._policy.snapshots.model import Change, same


def joined(
    earlier: Sequence[Change], between: Sequence[Change], later: Sequence[Change]
) -> tuple[list[Change], list[str]]:
    """Returns the changes, and the paths that go back only as far as someone else left them.

    A repository goes back as a whole: a commit made between two lives rests on the objects of the first.
    """
    by_others = {change.path for change in between if not _is_index(change.path)}
    repositories = set(filter(None, map(repository_of, by_others)))
    changes = {one.path: one for one in earlier if repository_of(one.path) not in repositories}
    cut = repositories & {repository_of(change.path) for change in earlier}
    for change in later:
        first = changes.get(change.path)
        if first and (change.path in by_others or first.uncertain):
            cut.add(change.path)
        elif first:
            changes[change.path] = replace(change, before=first.before)
            continue
        changes[change.path] = change
    net = (change for change in changes.values() if not same(change.before, change.after))
    return sorted(net, key=lambda change: change.path.split("/")), sorted(cut)


def _is_index(path: str) -> bool:
    """Even `git status` rewrites it."""
    return path.endswith("/index") and repository_of(path) is not None
