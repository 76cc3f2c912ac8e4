"""Whether the condition of an `includeIf` holds now."""

from collections.abc import Callable

from agent_run._sandbox.host.files import Budget, read_text, trace
from agent_run._sandbox.host.git.git_wildmatch import matches

_REMOTE_URL = "hasconfig:remote.*.url:"


def holds(
    condition: str,
    git_directory: str | None,
    top: str | None,
    remote_urls: Callable[[], list[str]],
    budget: Budget,
) -> bool:
    """Its `~` and `./` must have been expanded. As in git, an unknown condition is false."""
    if condition.startswith(_REMOTE_URL):
        return any(matches(condition.removeprefix(_REMOTE_URL), url, budget) for url in remote_urls())
    kind, _, pattern = condition.partition(":")
    if kind == "onbranch" and git_directory:
        branch = _branch(git_directory)
        return branch is not None and matches(_with_all_beneath(pattern), branch, budget)
    place = {"gitdir": git_directory, "worktree": top}.get(kind.removesuffix("/i"))
    if not place:
        return False
    pattern = _with_all_beneath(pattern if pattern.startswith("/") else f"**/{pattern}")
    spellings = {trace(place)[0], place}
    return any(matches(pattern, path, budget, ignore_case=kind.endswith("/i")) for path in spellings)


def _with_all_beneath(pattern: str) -> str:
    return pattern + "**" if pattern.endswith("/") else pattern


def _branch(git_directory: str) -> str | None:
    """A repository that keeps its references in a reftable has only a placeholder here."""
    head = read_text(f"{git_directory}/HEAD")
    target = head.removeprefix("ref:").strip()
    if not head.startswith("ref:") or not target.startswith("refs/heads/") or target.endswith("/.invalid"):
        return None
    return target.removeprefix("refs/heads/")
