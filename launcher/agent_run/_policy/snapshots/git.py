"""Which files of a git directory belong together."""

from collections.abc import Container

from agent_run._policy import paths

REPOSITORY_NAMES = frozenset({".git", ".hg", ".jj", ".svn"})
# Putting these back, or not, cannot damage a repository's history.
_STANDALONE = frozenset({"hooks", "info", "config", "description", "FETCH_HEAD"})


def repository_of(path: str) -> str | None:
    """The outermost `.git` that holds a path, or is that path."""
    above, found, _ = f"{path}/".partition("/.git/")
    return f"{above}/.git" if found else None


def is_history(path: str, repository: str) -> bool:
    """Objects, refs, the index and the like, which name each other."""
    return paths.relative(path, repository).partition("/")[0] not in _STANDALONE


def is_bare_repository(names: Container[str]) -> bool:
    return "HEAD" in names and "objects" in names and "refs" in names
