"""git's patterns, in which only `**` crosses a slash. It never backtracks."""

import os
import string

from agent_run._sandbox.host.files import Budget

_SLASH = ord("/")
_ANY_BUT_SLASH = frozenset(range(256)) - {_SLASH}
_GRAPH = string.ascii_letters + string.digits + string.punctuation
_MAX_CLASS_LENGTH = 64
_CLASSES = {
    b"alnum": string.ascii_letters + string.digits,
    b"alpha": string.ascii_letters,
    b"blank": " \t",
    b"cntrl": "".join(map(chr, (*range(32), 127))),
    b"digit": string.digits,
    b"graph": _GRAPH,
    b"lower": string.ascii_lowercase,
    b"print": _GRAPH + " ",
    b"punct": string.punctuation,
    b"space": " \t\n\r",
    b"upper": string.ascii_uppercase,
    b"xdigit": string.hexdigits,
}


def escape(text: str) -> str:
    return "".join("\\" + character if character in "\\*?[" else character for character in text)


def matches(pattern: str, text: str, budget: Budget, *, ignore_case: bool = False) -> bool:
    wanted, subject = os.fsencode(pattern), os.fsencode(text)
    if ignore_case:
        subject = subject.lower()
    reached, at = {0}, 0  # how much of the subject the pattern can have matched, up to `at`
    while reached and at < len(wanted):
        budget.check()
        if wanted[at] == ord("*"):
            reached, at = _stars(wanted, at, subject, reached)
        else:
            allowed, at = _one_byte(wanted, at, ignore_case)
            reached = {end + 1 for end in reached if end < len(subject) and subject[end] in allowed}
    return len(subject) in reached


def _stars(pattern: bytes, start: int, subject: bytes, reached: set[int]) -> tuple[set[int], int]:
    after = start
    while pattern[after : after + 1] == b"*":
        after += 1
    onward = range(min(reached), len(subject) + 1)
    if after - start > 1 and (start == 0 or pattern[start - 1] == _SLASH):
        if pattern.startswith(b"/", after):
            return reached | {end + 1 for end in onward if subject.startswith(b"/", end)}, after + 1
        if after == len(pattern) or pattern.startswith(b"\\/", after):
            return set(onward), after
    for end in onward[:-1]:
        if end in reached and subject[end] != _SLASH:
            reached.add(end + 1)
    return reached, after


def _one_byte(pattern: bytes, at: int, ignore_case: bool) -> tuple[frozenset[int], int]:
    """The bytes that the item here matches, and where the next item starts."""
    item = pattern[at : at + 1]
    if item == b"?":
        return _ANY_BUT_SLASH, at + 1
    if item == b"\\":
        return frozenset(pattern[at + 1 : at + 2]), at + 2
    if item != b"[":
        return frozenset(item.lower() if ignore_case else item), at + 1
    is_negated = pattern[at + 1 : at + 2] in (b"!", b"^")
    try:
        members, after = _bracket(pattern, at + 1 + is_negated, ignore_case)
    except LookupError:  # it is not closed, or names no class
        return frozenset(), len(pattern)
    return (_ANY_BUT_SLASH - members if is_negated else _ANY_BUT_SLASH & members), after


def _bracket(pattern: bytes, start: int, ignore_case: bool) -> tuple[set[int], int]:
    members: set[int] = set()
    at, previous = start, None
    while at == start or pattern[at] != ord("]"):
        span = b""
        if pattern[at] == ord("-") and previous is not None and pattern[at + 1] != ord("]"):
            at += 2 if pattern[at + 1] == ord("\\") else 1
            span, previous = bytes(range(previous, pattern[at] + 1)), None
        elif (
            pattern.startswith(b"[:", at)
            and (close := pattern.find(b"]", at, at + _MAX_CLASS_LENGTH)) > at + 2
            and (pattern[close - 1] == ord(":"))
        ):
            span, previous, at = _CLASSES[pattern[at + 2 : close - 1]].encode(), None, close
        else:
            at += pattern[at] == ord("\\")
            previous = pattern[at]
            members.add(previous)
        members.update(span, span.lower() if ignore_case else b"")
        at += 1
    return members, at + 1
