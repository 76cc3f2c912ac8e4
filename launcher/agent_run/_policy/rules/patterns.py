"""A rule's patterns as regular expressions. No text makes one backtrack over an earlier wildcard."""

import functools
import re

# Servers that take a path with one of these often take it without, and mean the same.
_SUFFIXES = r"\.git|\.json"


def _wildcards(text: str, any_character: str) -> str:
    first, *rest = map(re.escape, text.split("*"))
    if not rest:
        return first
    middle = "".join(f"(?>{any_character}*?{part})" for part in rest[:-1])
    return f"{first}{middle}{any_character}*{rest[-1]}"


def _segment(text: str, is_loose: bool) -> str:
    if not is_loose:
        return f"/(?>{_wildcards(text, '[^/]')}(?=/|$))"
    stem = re.sub(rf"(?<=[^*])({_SUFFIXES})$", "", text)
    return f"/(?>{_wildcards(stem, '[^/]')}(?:{_SUFFIXES})?(?=/|$))"


def _path(pattern: str, is_loose: bool) -> str:
    first, *rest = (
        "".join(_segment(text, is_loose) for text in run.split("/") if text) for run in pattern.split("**")
    )
    if not rest:
        return first
    middle = "".join(f"(?>(?:/[^/]++)*?{run})" for run in rest[:-1])
    return f"{first}{middle}(?:/[^/]++)*{rest[-1]}"


@functools.cache
def for_paths(patterns: tuple[str, ...], is_loose: bool) -> re.Pattern[str]:
    """A loose one also takes the spellings that some servers read as the same. Paths end in no slash."""
    return re.compile("|".join(_path(pattern, is_loose) for pattern in patterns), re.I * is_loose)


@functools.cache
def for_names(patterns: tuple[str, ...], is_loose: bool) -> re.Pattern[str]:
    return re.compile("|".join(_wildcards(pattern, ".") for pattern in patterns), re.I * is_loose)
