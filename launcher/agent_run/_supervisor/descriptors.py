"""The caller's descriptors that a command line names, as a shell writes them for `<(...)` and `>(...)`.

A run gets these and no others. It can do no more with one than with a redirected standard stream.
"""

import fcntl
import os
import re
import stat
from collections.abc import Callable, Iterable, Sequence

from agent_run._sandbox.posix import wire
from agent_run._text import size

MAX_FILE_BYTES = 64 << 20
# It may follow an option, as in -f/dev/fd/63, but it is not the end of another path.
_NAME = re.compile(r"(?:(?<![\w.~])|(?<=-[A-Za-z]))/(?:dev|proc/self)/fd/([0-9]{1,9})\b")
# What follows one of these is a script, as in `sh -ec`, `python -c` or `node --eval`.
_SCRIPT_OPTION = re.compile(r"-[A-Za-z]*[ce]|--(command|eval)")
_REFUSED_KINDS = {
    stat.S_IFDIR: "is a directory. Give its path, and add: --grant read:PATH",
    stat.S_IFSOCK: "is a socket. Use a pipe, or give its path and add: --grant socket:PATH",
}


def named_in(words: Iterable[str]) -> list[int]:
    """The standard streams are left out, since a run has those anyway."""
    numbers = {int(number) for word in words for number in _NAME.findall(word)}
    return sorted(numbers - {0, 1, 2})


def _without_prose(words: Sequence[str]) -> list[str]:
    """A prompt may come from a stranger, who could name a log or a lock that the caller has open."""
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if word.split() == [word] or _SCRIPT_OPTION.fullmatch(before)]


def take(words: Sequence[str], say: Callable[[str], None]) -> tuple[int, ...]:
    """Returns those that the command gets. They are no longer inherited by the launcher's other children."""
    taken: list[int] = []
    meant = named_in(_without_prose(words))
    for number in filter(_is_inherited, named_in(words)):
        os.set_inheritable(number, False)
        if len(taken) == wire.MAX_PASSED:
            problem: str | None = f"is one more than the {wire.MAX_PASSED} that a run can get. Use files"
        elif number not in meant and stat.S_ISREG(os.fstat(number).st_mode):
            problem = f"is a file that only a sentence names. To pass it, add: --env FILE=/dev/fd/{number}"
        else:
            problem = _make_safe(number)
        if problem:
            say(f"descriptor {number} (/dev/fd/{number}) is closed in the run, as it {problem}")
            os.close(number)
        else:
            taken.append(number)
    return tuple(taken)


def _is_inherited(number: int) -> bool:
    """Whatever the launcher opens for itself is closed on exec, so a command line cannot name that."""
    try:
        return os.get_inheritable(number)
    except OSError:
        return False


def _make_safe(number: int) -> str | None:
    """Returns what is wrong with it, if it cannot be passed."""
    status = os.fstat(number)
    kind = stat.S_IFMT(status.st_mode)
    flags = fcntl.fcntl(number, fcntl.F_GETFL)
    is_null = kind == stat.S_IFCHR and status.st_rdev == os.stat(os.devnull).st_rdev
    if kind in _REFUSED_KINDS:
        return _REFUSED_KINDS[kind]
    if flags & getattr(os, "O_PATH", 0) or not (kind in (stat.S_IFIFO, stat.S_IFREG) or is_null):
        return "is neither a pipe nor an open file. Use a pipe"
    if kind == stat.S_IFREG and flags & os.O_ACCMODE == os.O_RDONLY:
        return _replace_with_copy(number, status.st_size)
    return None


def _replace_with_copy(number: int, length: int) -> str | None:
    """Through the file itself the run could change its mode, or open it again for writing."""
    too_large = f"is a file of over {size(MAX_FILE_BYTES)}. Give its path, and add: --grant read:PATH"
    if length > MAX_FILE_BYTES:
        return too_large
    try:
        position = os.lseek(number, 0, os.SEEK_CUR)
        content = _read_from_start(number, length)
    except OSError as error:
        return f"cannot be read ({error.strerror}). Use a pipe"
    if len(content) > MAX_FILE_BYTES:
        return too_large
    with wire.closing([wire.memory_file(content)]) as (copy,):
        os.lseek(copy, position, os.SEEK_SET)
        os.dup2(copy, number, inheritable=False)
    return None


def _read_from_start(number: int, length: int) -> bytes:
    """It stops soon after the limit. A file in /proc gives no length, and comes in pieces."""
    content = bytearray()
    while len(content) <= MAX_FILE_BYTES:
        piece = os.pread(number, length + 65536, len(content))
        if not piece:
            break
        content += piece
    return bytes(content)


def notes_for_restart(passed: Iterable[int]) -> list[str]:
    """A restart gets the same descriptors, and what has been read from a pipe is gone."""
    return [
        f"/dev/fd/{number} is a pipe, so this attempt reads only what the last one left. "
        "To give each attempt all of it, use a file"
        for number in passed
        if stat.S_ISFIFO(os.fstat(number).st_mode)
        and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    ]


def notes_for_indirect_launch(command: Iterable[str]) -> list[str]:
    """For a run whose supervisor is not the process that was given the command line.

    A word with a space in it is taken for a script, which may open the descriptor itself.
    """
    return [
        f"descriptor {number} (/dev/fd/{number}) is closed in the run: a sub-agent, a resumed run and one "
        "started from Python get only the standard streams. Use standard input, or a file"
        for number in named_in(word for word in command if " " not in word)
    ]
