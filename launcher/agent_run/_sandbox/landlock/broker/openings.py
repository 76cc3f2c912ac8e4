"""Files that no Landlock rule can allow without allowing their neighbours too.

These answers only add. A call that is none of ours goes on to the kernel, where Landlock decides.
"""

import errno
import os
from collections.abc import Sequence

from agent_run._sandbox.landlock.broker.call import Call, failure, name_of
from agent_run._sandbox.linux import libc

_SHARED_MEMORY, _TERMINALS = b"/dev/shm/", b"/dev/pts/"


class Openings:
    def __init__(self, private_shared_memory: str, listed: Sequence[str]) -> None:
        self._shared_memory = libc.open_path(private_shared_memory)
        self._listed = frozenset(listed)

    def answer(self, call: Call) -> None:
        first = int(call.name.endswith("at"))
        try:
            path = call.text(first)
        except OSError:
            path = b""
        is_open = call.name.startswith("open")
        if is_open and call.integer(first + 1) & os.O_DIRECTORY:
            self._list(call, call.integer(0) if first else libc.AT_FDCWD, path, call.integer(first + 1))
        elif is_open and path.startswith(_TERMINALS):
            _open_terminal_by_name(call, path.removeprefix(_TERMINALS), call.integer(first + 1))
        elif not (name := _shared_name(path)):
            call.notification.let_through()
        elif is_open:
            self._open_shared(call, name, call.integer(first + 1), call.integer(first + 2))
        elif call.name.startswith("unlink"):
            os.unlink(name, dir_fd=self._shared_memory)
            call.notification.succeed()
        elif new_name := _shared_name(call.text(3 if first else 1)):
            here = self._shared_memory
            os.link(name, new_name, src_dir_fd=here, dst_dir_fd=here, follow_symlinks=False)
            call.notification.succeed()
        else:
            raise failure(errno.EXDEV)

    def _open_shared(self, call: Call, name: bytes, flags: int, mode: int) -> None:
        kept = flags & (os.O_ACCMODE | os.O_CREAT | os.O_EXCL | os.O_TRUNC) | os.O_NOFOLLOW | os.O_NONBLOCK
        umask = os.umask(call.umask())
        try:
            file = call.hold(os.open(name, kept, mode & 0o777, dir_fd=self._shared_memory))
        except FileNotFoundError:
            if flags & (os.O_ACCMODE | os.O_CREAT):
                raise
            call.notification.let_through()  # reading the host's may have been granted
            return
        finally:
            os.umask(umask)
        call.notification.give(file, flags)

    def _list(self, call: Call, start: int, path: bytes, flags: int) -> None:
        try:
            directory = call.resolve(start, path, follow=not flags & os.O_NOFOLLOW)
            is_ours = os.readlink(name_of(directory)) in self._listed and not flags & os.O_ACCMODE
        except OSError:
            is_ours = False
        if is_ours:
            call.notification.give(call.hold(os.open(name_of(directory), os.O_DIRECTORY)), flags)
        else:
            call.notification.let_through()


def _shared_name(path: bytes) -> bytes | None:
    name = path.removeprefix(_SHARED_MEMORY)
    return name if name != path and b"/" not in name and name.strip(b".") else None


def open_terminal(call: Call) -> None:
    """TIOCGPTPEER: the other end of a terminal that the caller has made."""
    if not (index := _terminal_index(call, call.integer(0))):
        raise failure(errno.ENOTTY)
    _give_other_end(call, call.integer(0), index, call.integer(2))


def _open_terminal_by_name(call: Call, index: bytes, flags: int) -> None:
    """Only for a caller that holds the terminal's master, and so could have used TIOCGPTPEER."""
    for descriptor in call.descriptors() if index else ():
        if _terminal_index(call, descriptor) == index:
            _give_other_end(call, descriptor, index, flags)
            return
    call.notification.let_through()


def _terminal_index(call: Call, descriptor: int) -> bytes:
    """Empty unless the descriptor is a terminal's master."""
    try:
        return call.field(f"fdinfo/{descriptor}", b"tty-index")
    except FileNotFoundError:
        return b""


def _give_other_end(call: Call, master: int, index: bytes, flags: int) -> None:
    terminal = call.hold(os.open(_TERMINALS + index, flags & (os.O_ACCMODE | os.O_NONBLOCK) | os.O_NOCTTY))
    # We now keep the number from being reused. If the caller still has it, it was not reused before.
    if _terminal_index(call, master) != index:
        raise failure(errno.EIO)
    call.notification.give(terminal, flags)
