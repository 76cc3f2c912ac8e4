"""Finds the guards that a mount cannot keep, because their file system has other names for them.

A mount sits on an entry in the kernel's cache of names. With ext4's casefold or FAT, every spelling leads to
one entry. Where only a server ignores case, as with FUSE, virtiofs and 9p, each spelling can get an entry of
its own, and `.ENV` leads past a mount on `.env`.
"""

import functools
import os
from collections.abc import Callable

from agent_run._policy import paths
from agent_run._policy.facts import GUARDS, Facts
from agent_run._sandbox.posix import spelling
from agent_run._sandbox.posix.wire import closing


def find(facts: Facts) -> tuple[str, ...]:
    """Those among the guarded paths, and the directories above them, that have a second entry."""
    guarded = {guard.path for kind in GUARDS for guard in getattr(facts, kind)}
    steps = {step for path in guarded for step in (path, *paths.ancestors(path))} - {"/"}
    listing = functools.cache(_listing)
    return tuple(sorted(path for path in steps if _has_second_entry(path, listing)))


def _listing(directory: str) -> frozenset[str]:
    return frozenset(os.listdir(directory))


def _has_second_entry(path: str, listing: Callable[[str], frozenset[str]]) -> bool:
    directory, name = paths.parent(path), paths.basename(path)
    other = spelling.in_other_case(name) if name.isascii() else _another_spelling(name)
    if other == name or not spelling.exists(paths.join(directory, other)):
        return False
    try:
        if other in listing(directory):  # it is another file
            return False
        with closing([]) as opened:
            for one in (name, other):
                opened.append(os.open(paths.join(directory, one), os.O_PATH | os.O_NOFOLLOW))
            return len({os.readlink(f"/proc/self/fd/{descriptor}") for descriptor in opened}) > 1
    except OSError:
        return False


def _another_spelling(name: str) -> str:
    import unicodedata

    forms = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    return next((one for one in (spelling.in_other_case(name), name.swapcase(), *forms) if one != name), name)
