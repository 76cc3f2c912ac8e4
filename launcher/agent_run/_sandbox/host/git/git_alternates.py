"""The directories that a repository borrows objects from, as a clone made with `--shared` or `--reference`.

Nothing in the lender points back, and an agent can write an `alternates` file in a repository of its own.
So a directory is opened only if it holds nothing but objects, and no run could have written that file.
"""

import os
import re
from collections.abc import Callable, Iterator

from agent_run._policy.git_settings import Borrowed
from agent_run._policy.policy import Link
from agent_run._sandbox.host.files import entries, read_text, trace
from agent_run._sandbox.host.git.git_scopes import MAX_PATH, time_limit

_MAX_DEPTH = 6  # git's own
_MAX_LENDERS = 100
_IN_AN_OBJECT_STORE = (
    r"[0-9a-f]{2}|info|pack|loose-object-idx|maintenance\.lock|bitmap.*|(tmp_|incoming-).*|\.DS_Store"
)
_ESCAPES = dict(zip(b"abfnrtv", b"\a\b\f\n\r\t\v", strict=True))


def borrowed_by(stores: list[str], by_a_run: Callable[[str], bool | None]) -> tuple[Borrowed, ...]:
    """Each lender comes before those that it borrows from in turn."""
    found: list[Borrowed] = []
    pending = [(store, 1) for store in stores]
    seen, budget = set(stores), time_limit()
    for store, depth in pending:
        file, route = trace(f"{store}/info/alternates")
        for name in _names(read_text(file)):
            budget.check()
            if len(found) == _MAX_LENDERS:
                return tuple(found)
            directory, links = trace(os.path.join(trace(store)[0], name))
            if not os.path.isdir(directory):
                continue
            found.append(Borrowed(file, directory, links, _doubt(file, directory, route + links, by_a_run)))
            if directory not in seen and depth < _MAX_DEPTH:
                seen.add(directory)
                pending.append((directory, depth + 1))
    return tuple(found)


def _doubt(file: str, directory: str, links: tuple[Link, ...], by_a_run: Callable[[str], bool | None]) -> str:
    names = [entry.name for entry in entries(directory)]
    if not {"info", "pack"} & set(names) or not all(
        re.fullmatch(_IN_AN_OBJECT_STORE, name) for name in names
    ):
        return "that directory holds more than git's objects"
    verdicts = [by_a_run(path) for path in (file, *(link.path for link in links))]
    if any(verdicts) or not file.endswith("/info/alternates"):
        return "a run may have written that file, or a link on the way"
    if verdicts[0] is None:
        return "history no longer shows whether a run wrote that file"
    return ""


def _names(text: str) -> Iterator[str]:
    for line in text.split("\n")[: 10 * _MAX_LENDERS]:
        if len(line) > 1 and line[0] == line[-1] == '"':
            line = os.fsdecode(re.sub(rb"\\([0-3][0-7]{2}|.)", _unescape, os.fsencode(line[1:-1])))
        if 0 < len(line) <= MAX_PATH and not line.startswith("#") and "\0" not in line:
            yield line


def _unescape(match: re.Match[bytes]) -> bytes:
    escape = match[1]
    return bytes([int(escape, 8) if len(escape) == 3 else _ESCAPES.get(escape[0], escape[0])])
