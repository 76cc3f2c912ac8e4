"""Finds what `--hide` patterns match. Links are never walked through, except where a pattern names one."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator

from agent_run._policy import paths
from agent_run._sandbox.host.files import Budget, entries, is_closed
from agent_run._sandbox.posix import spelling

Remainders = frozenset[tuple[str, ...]]  # each the parts of a pattern that have yet to match
_GLOBS_IN_A_GROUP = 32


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
    # Most directories get the same remainders, so those are prepared once, however many there are.
    matcher_for = functools.cache(_Matcher)
    stack = [(start, frozenset(remainders)) for start, remainders in pending.items()]
    while stack:
        budget.check()
        path, left = stack.pop()
        matcher = matcher_for(left)
        if matcher.is_complete or is_closed(path):
            found.add(path)
        elif os.path.isdir(path):
            stack += matcher.descend(path)
    return sorted(path for path in found if os.path.exists(path))


def _after_stars(rest: tuple[str, ...]) -> range:
    """`**` may stand for no directory at all."""
    return range(1, 1 + next((index for index, part in enumerate(rest) if part != "**"), len(rest)))


class _Matcher:
    """What is left of the patterns at some directory."""

    def __init__(self, remainders: Remainders) -> None:
        remainders |= {rest[index:] for rest in remainders for index in _after_stars(rest)}
        self.is_complete = () in remainders
        self._at_any_depth = frozenset(rest for rest in remainders if rest[:1] == ("**",))
        self._after: dict[str, set[tuple[str, ...]]] = {}  # by the part that a name must match
        for rest in remainders - self._at_any_depth - {()}:
            self._after.setdefault(rest[0], set()).add(rest[1:])
        self._sieve_for = functools.cache(lambda as_compared: _Sieve(self._after, as_compared))

    def descend(self, directory: str) -> Iterator[tuple[str, Remainders]]:
        listing = entries(directory)
        names = [entry.name for entry in listing]
        as_compared = spelling.comparable if spelling.ignores_case(directory, names) else spelling.composed
        matched: dict[str, set[tuple[str, ...]]] = (
            {"..": set(self._after[".."])} if ".." in self._after else {}
        )
        for part, candidates in self._sieve_for(as_compared).candidates(names):
            for name in _matching(candidates, part, as_compared):
                matched.setdefault(name, set()).update(self._after[part])
        for entry in listing if self._at_any_depth else ():
            if entry.is_dir(follow_symlinks=False):
                after = matched.pop(entry.name, None)
                yield entry.path, self._at_any_depth | after if after else self._at_any_depth
        yield from ((paths.join(directory, name), frozenset(after)) for name, after in matched.items())


class _Sieve:
    """Finds the few names that a part may match, without trying each part on each name."""

    def __init__(self, parts: Iterable[str], as_compared: Callable[[str], str]) -> None:
        self._as_compared = as_compared
        self._by_text: dict[str, list[str]] = {}
        globs = []
        for part in parts:
            self._by_text.setdefault(as_compared(part), []).append(part)
            globs += [part] if _is_glob(part) or _is_glob(as_compared(part)) else []
        self._groups = []
        for start in range(0, len(globs), _GLOBS_IN_A_GROUP):
            group = globs[start : start + _GLOBS_IN_A_GROUP]
            either = "|".join(map(fnmatch.translate, {*group, *map(as_compared, group)}))
            self._groups.append((group, re.compile(either).match))

    def candidates(self, names: list[str]) -> Iterator[tuple[str, list[str]]]:
        texts = list(map(self._as_compared, names))
        for name, text in zip(names, texts, strict=True):
            for part in self._by_text.get(text, ()):
                yield part, [name]
        for group, match in self._groups:
            pairs = zip(names, texts, strict=True)
            if found := [name for name, text in pairs if match(name) or (text != name and match(text))]:
                yield from ((part, found) for part in group)


def _is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def _matching(names: list[str], pattern: str, as_compared: Callable[[str], str]) -> list[str]:
    """A pattern also matches the name that it is, whatever characters are in that."""
    matched = (fnmatch.filter(names, pattern) if _is_glob(pattern) else []) + [pattern] * (pattern in names)
    if as_compared is spelling.composed and pattern.isascii():
        return matched
    wanted = as_compared(pattern)
    compared = ((name, as_compared(name)) for name in names)
    return matched + [name for name, text in compared if text == wanted or fnmatch.fnmatchcase(text, wanted)]
