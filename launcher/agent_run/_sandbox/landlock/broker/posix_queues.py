"""POSIX message queues under names that are private to the run. Init opens each, and hands it over."""

import errno
import os
import select

from agent_run._sandbox.landlock.broker.call import Call, failure
from agent_run._sandbox.landlock.broker.ipc_limits import share_of
from agent_run._sandbox.linux import ipc_calls
from agent_run._sandbox.linux.ipc_journal import Journal

_NAME_MAX = 255
_ATTRIBUTE_BYTES = 64
_USUAL_TABLE_SIZE = 256


class Queues:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._named: dict[bytes, tuple[int, int]] = {}  # the slot and the inode of each
        # A queue fills the host's table until it is closed, even with no name. The kernel keeps a file in an
        # epoll set exactly as long as anyone holds it, so this set counts what the run has open.
        self._handed_over = select.epoll()

    def answer(self, call: Call) -> None:
        name = _checked(call.text(0))
        if call.name == "mq_unlink":
            self._unlink(name)
            call.notification.succeed()
            return
        queue = call.hold(self._open(call, name))
        self._handed_over.register(queue, 0)
        call.notification.give(queue, os.O_CLOEXEC)

    def _open(self, call: Call, name: bytes) -> int:
        flags = call.integer(1)
        kept = flags & (os.O_ACCMODE | os.O_NONBLOCK)
        if name in self._named:
            if flags & os.O_CREAT and flags & os.O_EXCL:
                raise failure(errno.EEXIST)
            try:
                return ipc_calls.open_queue(self._name_on_the_host(name), kept)
            except FileNotFoundError:  # the host has removed it
                self._forget(name)
        if not flags & os.O_CREAT:
            raise failure(errno.ENOENT)
        attributes = call.read(3, _ATTRIBUTE_BYTES) if call.arguments[3] else None
        if self._count() >= share_of(_table_size()):
            raise failure(errno.ENOSPC)
        slot, queue = self._journal.create_queue(kept, call.integer(2) & ~call.umask() & 0o700, attributes)
        self._named[name] = slot, os.fstat(queue).st_ino
        return queue

    def _unlink(self, name: bytes) -> None:
        if name not in self._named:
            raise failure(errno.ENOENT)
        ipc_calls.unlink_queue(self._name_on_the_host(name))
        self._forget(name)

    def _name_on_the_host(self, name: bytes) -> bytes:
        return self._journal.queue_name(self._named[name][0])

    def _forget(self, name: bytes) -> None:
        self._journal.release(self._named.pop(name)[0])

    def _count(self) -> int:
        with open(f"/proc/self/fdinfo/{self._handed_over.fileno()}", "rb") as file:
            rows = [line for line in file if line.startswith(b"tfd:")]
        held = {int(row.partition(b" ino:")[2].split()[0], 16) for row in rows}
        return len(held | {inode for _, inode in self._named.values()})


def _checked(name: bytes) -> bytes:
    """As the kernel would. The C library has taken the first slash off."""
    if not name:
        raise failure(errno.ENOENT)
    if b"/" in name or name in (b".", b".."):
        raise failure(errno.EACCES)
    if len(name) > _NAME_MAX:
        raise failure(errno.ENAMETOOLONG)
    return name


def _table_size() -> int:
    try:
        with open("/proc/sys/fs/mqueue/queues_max", "rb") as file:
            return int(file.read())
    except OSError:
        return _USUAL_TABLE_SIZE
