"""Gives this process macOS's kqueue, poll and fcntl, and takes Linux's own calls away.

Two limits that are handed on to every child hold the state. RLIMIT_RTTIME names the stand-in Mac, which sees
no process but its own, and its fault. RLIMIT_LOCKS holds a profile's two markers.
"""

import binascii
import errno
import fcntl
import os
import resource
import select
import selectors  # noqa: F401  (before there is a kqueue for it to choose)
import signal
import struct

PROFILE, MACHINE = 10, 15
FAULTS = ("", "denies-nothing", "no-marker", "everyone-matches", "rejects-profile", "no-listing")
_pidfd_open, _fcntl, prlimit = os.pidfd_open, fcntl.fcntl, resource.prlimit
_LOCK_COMMANDS = {90: fcntl.F_OFD_SETLK, 92: fcntl.F_OFD_GETLK}
_F_SETNOSIGPIPE, _F_FULLFSYNC, _F_GETPATH = 73, 51, 50
_poll, _POLLRDHUP = select.poll, select.POLLRDHUP


def number_for(text):
    return binascii.crc32(text.encode()) >> 1


if resource.getrlimit(MACHINE)[1] == resource.RLIM_INFINITY:
    _own = 1 << 50 | number_for(os.environ["AGENT_RUN_HOME"]) << 8
    resource.setrlimit(MACHINE, (_own - FAULTS.index(os.environ.get("MAC_FAULT", "")), _own))
_soft, machine = resource.getrlimit(MACHINE)
fault = FAULTS[machine - _soft]


class kqueue:
    def control(self, events, _):
        self._descriptor = None
        self._descriptor = _pidfd_open(*events)

    def fileno(self):
        return self._descriptor

    def close(self):
        if self._descriptor is not None:
            os.close(self._descriptor)


class poll:
    """As xnu's poll_nocancel has it: a filter for reading, and one for writing, each with its own end."""

    def __init__(self):
        self._poller, self._events = _poll(), {}

    def register(self, file, events):
        descriptor = file if isinstance(file, int) else file.fileno()
        self._events[descriptor] = events
        self._poller.register(
            descriptor, events | _POLLRDHUP * bool(events & (select.POLLIN | select.POLLHUP))
        )

    def unregister(self, descriptor):
        self._poller.unregister(descriptor)
        del self._events[descriptor]

    def poll(self, milliseconds=None):
        if terminals := [(one, select.POLLNVAL) for one in self._events if os.isatty(one)]:
            return terminals
        ready = self._poller.poll(milliseconds)
        return [(one, self._translated(one, events)) for one, events in ready]

    def _translated(self, descriptor, events):
        has_ended = events & (_POLLRDHUP | select.POLLHUP | select.POLLERR)
        return select.POLLHUP | self._events[descriptor] & select.POLLIN if has_ended else events


def _darwin_fcntl(descriptor, command, argument=0):
    if command == _F_GETPATH:
        path = os.readlink(b"/proc/self/fd/%d" % descriptor)
        if not path.startswith(b"/"):
            raise OSError(errno.EBADF, "")
        return path.removesuffix(b" (deleted)") + argument
    if command in (_F_SETNOSIGPIPE, _F_FULLFSYNC):
        return 0
    if command not in _LOCK_COMMANDS:
        return _fcntl(descriptor, command, argument)
    start, length, pid, kind, whence = struct.unpack("qqihh", argument)
    answer = _fcntl(
        descriptor, _LOCK_COMMANDS[command], struct.pack("hhqqi4x", kind, whence, start, length, pid)
    )
    kind, whence, start, length, pid = struct.unpack("hhqqi4x", answer)
    return struct.pack("qqihh", start, length, pid, kind, whence)


select.kqueue, select.kevent, select.poll = kqueue, lambda pid, *_: pid, poll
select.KQ_FILTER_PROC = select.KQ_EV_ADD = select.KQ_NOTE_EXIT = 0
fcntl.fcntl, fcntl.F_FULLFSYNC = _darwin_fcntl, _F_FULLFSYNC
for _module, _names in {
    os: "pidfd_open memfd_create pipe2 fdatasync O_PATH sched_getaffinity sched_getscheduler getxattr splice",
    fcntl: "F_OFD_SETLK F_OFD_GETLK F_SETPIPE_SZ F_ADD_SEALS",
    signal: "pidfd_send_signal SIGRTMIN sigtimedwait",
    resource: "prlimit",
    select: "epoll POLLRDHUP",
}.items():
    for _name in _names.split():
        delattr(_module, _name)
