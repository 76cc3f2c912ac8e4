"""Each hidden path takes a mount, and the kernel allows a namespace only so many."""

import shlex
from collections import Counter
from collections.abc import Sequence

from agent_run._policy import paths
from agent_run._policy.policy import Policy
from agent_run._text import printable
from agent_run.errors import Unenforceable


def most_mounts() -> int:
    try:
        with open("/proc/sys/fs/mount-max", "rb") as file:
            return int(file.read())
    except (OSError, ValueError):
        return 100_000  # the kernel's default


def refuse_too_many(secrets: Sequence[str], matched: Sequence[str], policy: Policy) -> None:
    """Before the paths are followed and mounted, which would take a minute and then fail."""
    by_pattern, named = set(matched), set(policy.readable)
    in_workspace = (path for path in by_pattern if paths.within(path, policy.workspace))
    by_folder = Counter(map(paths.parent, {*secrets, *in_workspace} - named))
    # What lies in a hidden folder needs no mount of its own.
    shown = Counter({f: n for f, n in by_folder.items() if by_pattern.isdisjoint((f, *paths.ancestors(f)))})
    if shown.total() > (limit := most_mounts()):
        ((folder, count),) = shown.most_common(1)
        raise Unenforceable(
            f"{shown.total():,} paths must be hidden, and this host allows a run {limit:,} mounts. "
            f"{printable(folder)} holds {count:,} of them. Hide whole folders, as with "
            f"--hide {printable(shlex.quote(folder))}, or raise the sysctl fs.mount-max"
        )
