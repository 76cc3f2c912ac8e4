"""The one spelling of a path that its directories list.

APFS, NTFS and ext4 with casefold find a file under many names, which differ in case or in Unicode form. A
Plan compares paths as text, so it could open a tree under one name and guard a secret in it under another.
"""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator

from agent_run._policy import paths
from agent_run._policy.names import fold

_MOST_LISTINGS = 256
_MOST_REMEMBERED = 4096
_with_one_spelling: list[set[tuple[str, str]]] = []  # directories and names, while `asking_once` lasts


@contextlib.contextmanager
def asking_once() -> Iterator[None]:
    """For one survey, whose paths mostly pass through the same few directories."""
    _with_one_spelling.append(set())
    try:
        yield
    finally:
        _with_one_spelling.pop()


def exists(path: str | bytes) -> bool:
    """Like os.path.lexists, in half the time where it does not."""
    return os.access(path, os.F_OK, follow_symlinks=False)


def composed(name: str) -> str:
    if name.isascii():
        return name
    import unicodedata

    return unicodedata.normalize("NFC", name)


def comparable(name: str) -> str:
    """The same text for any two names that some file system takes for one."""
    return composed(fold(composed(name)))


def ignores_case(directory: str, names: Collection[str]) -> bool:
    """`names` is the directory's listing. With ext4 and NTFS, each directory has its own answer."""
    for name in names:
        if (other := in_other_case(name)) != name:
            return other not in names and exists(paths.join(directory, other))
    return not all(name.isascii() for name in names)  # there is no telling, so it may


def in_other_case(name: str) -> str:
    """Only ASCII's letters change, as every file system that ignores case agrees on those."""
    return os.fsdecode(os.fsencode(name).swapcase())


def listed_name(directory: str, name: str) -> str:
    """How the directory lists the entry that this name finds. Unchanged if it finds none."""
    if name.isascii():
        known = _with_one_spelling[-1] if _with_one_spelling else set()
        if (directory, name) in known:
            return name
        other = name.swapcase()
        if other == name or not exists(paths.join(directory, other)):
            if len(known) < _MOST_REMEMBERED:
                known.add((directory, name))
            return name
    try:
        wanted, status = os.lstat(paths.join(directory, name)), os.stat(directory)
        listing = _listing(directory, status.st_ino, status.st_ctime_ns)
        if name in listing:
            return name
        listing = frozenset(os.listdir(directory))  # on some file systems, the change time tells nothing
    except OSError:
        return name
    if name in listing:
        return name
    key = comparable(name)
    alike = sorted(other for other in listing if comparable(other) == key)
    if len(alike) == 1:
        return alike[0]
    # Windows also finds a file by a short name, such as PROGRA~1.
    for other in alike or sorted(listing):
        with contextlib.suppress(OSError):
            if os.path.samestat(wanted, os.lstat(paths.join(directory, other))):
                return other
    return name


@functools.lru_cache(_MOST_LISTINGS)
def _listing(directory: str, inode: int, change_time: int) -> frozenset[str]:
    return frozenset(os.listdir(directory))


def as_listed(path: str) -> str:
    """For an absolute path. Links stay as they are."""
    spelt = "/"
    for name in filter(None, path.split("/")):
        spelt = paths.join(spelt, listed_name(spelt, name))
    return spelt
