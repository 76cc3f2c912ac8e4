"""What to say about a tree that is past the limit."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping

from agent_run._policy import paths
from agent_run._policy.snapshots.model import MAX_ENTRIES, Scope
from agent_run._text import plural, printable, shorten, size

_NAMED = 3


def too_many_bytes(scope: Scope, sizes: Mapping[str, int]) -> str:
    """`sizes` is by path, and counts each byte once."""
    largest = _largest(scope, sizes)
    listed = ", ".join(f"{_shown(scope, path)} ({size(amount)})" for path, amount in largest)
    return (
        f"the snapshot would hold at least {size(sum(sizes.values()))}, and its limit is "
        f"{size(scope.max_bytes)}. The largest parts: {listed}. "
        f"{_how_to_skip(scope, largest[0][0])}, raise --snapshot-max, or use --no-snapshot"
    )


def too_many_entries(scope: Scope, counts: Mapping[str, int]) -> str:
    largest = _largest(scope, counts)
    listed = ", ".join(f"{_shown(scope, path)} ({plural(count, 'file')})" for path, count in largest)
    return (
        f"the snapshot would hold over {MAX_ENTRIES:,} files, which is its limit. "
        f"The largest parts: {listed}. {_how_to_skip(scope, largest[0][0])}, or use --no-snapshot"
    )


def _largest(scope: Scope, amounts: Mapping[str, int]) -> list[tuple[str, int]]:
    """The workspace's top-level parts, and the other roots. A root's loose files count as the root."""
    workspace, totals = scope.roots[0], Counter[str]()
    for path, amount in amounts.items():
        root = workspace if paths.within(path, workspace) else min(_holders(scope, path), default=path)
        top = paths.relative(path, root).partition("/")[0]
        totals[paths.join(root, top) if top else root] += amount
    return [(path, amount) for path, amount in totals.most_common(_NAMED) if amount]


def _holders(scope: Scope, path: str) -> list[str]:
    return [root for root in scope.roots if paths.within(path, root)]


def _from_workspace(scope: Scope, path: str) -> str:
    workspace = scope.roots[0]
    return f"./{paths.relative(path, workspace)}" if paths.within(path, workspace) else path


def _shown(scope: Scope, path: str) -> str:
    return shorten(printable(_from_workspace(scope, path)), 100)


def _how_to_skip(scope: Scope, path: str) -> str:
    literal = re.sub(r"[*?[]", r"[\g<0>]", _from_workspace(scope, path))
    glob = "".join(character if character.isprintable() else "?" for character in literal)
    return f"Add --snapshot-skip {'GLOB' if path == scope.roots[0] else shlex.quote(glob)}"
