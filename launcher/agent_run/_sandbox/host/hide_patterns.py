"""Finds what `--hide` patterns match. Links are never walked through, except where a pattern names one."""

import fnmatch
import os
from collections.abc import Callable, Iterable

from agent_run._policy import paths
from agent_run._sandbox.host.files import Budget, entries, is_closed
from agent_run._sandbox.posix import spelling


def match_hide_patterns(patterns: Iterable[str], workspace: str) -> list[str]:
    """As in .gitignore: a pattern with no slash matches at any depth; others start at the workspace.

    Case counts only where the file system minds it, and Unicode form never does.
    A directory that cannot be searched counts as a match, since its owner's run could open it again.
    """
    pending: dict[str, set[tuple[str, ...]]] = {}
    for pattern in (pattern.rstrip("/") or "/" for pattern in patterns):
        parts = pattern.split("/") if "/" in pattern else ["**", pattern]
        start = "/" if pattern.startswith("/") else workspace
        pending.setdefault(start, set()).add(tuple(part for part in parts if part not in ("", ".")))
    found, budget = set(), Budget("Give --hide patterns that start with a directory, like config/*.pem")
    stack = list(pending.items())
    while stack:
        budget.check()
        path, remainders = stack.pop()
        remainders |= {rest[index:] for rest in remainders for index in _after_stars(rest)}
        if () in remainders or is_closed(path):
            found.add(path)
        elif os.path.isdir(path):
            stack += _descend(path, remainders).items()
    return sorted(path for path in found if os.path.exists(path))


def _after_stars(rest: tuple[str, ...]) -> range:
    """`**` may stand for no directory at all."""
    return range(1, 1 + next((index for index, part in enumerate(rest) if part != "**"), len(rest)))


def _descend(directory: str, remainders: set[tuple[str, ...]]) -> dict[str, set[tuple[str, ...]]]:
    children: dict[str, set[tuple[str, ...]]] = {}
    listing = entries(directory)
    names = [entry.name for entry in listing]
    as_compared = spelling.comparable if spelling.ignores_case(directory, names) else spelling.composed
    for rest in remainders:
        if rest[0] == "**":
            matched, after = [entry.name for entry in listing if entry.is_dir(follow_symlinks=False)], rest
        else:
            matched, after = _matching(names, rest[0], as_compared), rest[1:]
        for name in matched:
            children.setdefault(paths.join(directory, name), set()).add(after)
    return children


def _matching(names: list[str], pattern: str, as_compared: Callable[[str], str]) -> list[str]:
    """A pattern also matches the name that it is, whatever characters are in that."""
    if pattern == "..":
        return [pattern]
    matched = fnmatch.filter(names, pattern) + [pattern] * (pattern in names)
    if as_compared is spelling.composed and pattern.isascii():
        return matched
    wanted = as_compared(pattern)
    compared = ((name, as_compared(name)) for name in names)
    return matched + [name for name, text in compared if text == wanted or fnmatch.fnmatchcase(text, wanted)]
