"""Loading a compiled seccomp filter, and answering the calls that it sends to its listener."""

import _signal  # type: ignore[import-not-found]
import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Sequence

from agent_run._sandbox.linux import libc

_SET_MODE_FILTER = 1
_FLAG_NEW_LISTENER, _FLAG_WAIT_KILLABLE_RECV = 8, 32
_FLAG_CONTINUE = 1
_ADDFD_SETFD, _ADDFD_SEND = 1, 2
_NOTIF_RECV, _NOTIF_SEND, _NOTIF_ID_VALID, _NOTIF_ADDFD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_NOTIF_SET_FLAGS, _SYNC_WAKE_UP = 0x40082104, 1
_ALL_SIGNALS = _signal.valid_signals()
_NOTIFICATION = struct.Struct("=QII iIQ 6Q")

# The rules that send one system call to init. Each is a list of (argument, mask, value), which must all hold.
Conditions = Sequence[Sequence[tuple[int, int | None, int]]]


def matches(conditions: Conditions, arguments: list[int]) -> bool:
    return any(
        all(
            arguments[i] >= value if mask is None else arguments[i] & mask == value for i, mask, value in rule
        )
        for rule in conditions
    )


def as_int(register: int) -> int:
    """As the kernel reads an `int`."""
    return ((register & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000


def load(program: bytes, quiet_program: bytes, *, waits_killably: bool) -> int | None:
    """Returns the descriptor on which calls arrive, if there can be one."""
    try:
        # A call that is being made for a process must not be interrupted, and so be made twice.
        return _load(program, _FLAG_NEW_LISTENER | (_FLAG_WAIT_KILLABLE_RECV if waits_killably else 0))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
    # An outer sandbox holds the one listener. Those calls are all denied, without an explanation.
    _load(quiet_program, 0)
    return None


def _load(program: bytes, flags: int) -> int:
    instructions = libc.buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    return libc.syscall("seccomp", _SET_MODE_FILTER, flags, header)


def answer_on_the_same_cpu(listener: int) -> None:
    """A call then waits less, and so is less often interrupted by a signal."""
    try:
        fcntl.ioctl(listener, _NOTIF_SET_FLAGS, _SYNC_WAKE_UP)
    except OSError:
        return  # before Linux 6.6


class Notification:
    """A call that waits for its answer."""

    def __init__(self, listener: int) -> None:
        """Raises OSError if its thread has given up."""
        fcntl.ioctl(listener, _NOTIF_RECV, data := bytearray(_NOTIFICATION.size))
        self._listener = listener
        self._id, self.thread, _, self.number, _, _, *arguments = _NOTIFICATION.unpack(data)
        self.arguments: list[int] = arguments
        self.was_let_through = False

    def integer(self, index: int) -> int:
        return as_int(self.arguments[index])

    def check_waiting(self) -> None:
        """While it waits, its thread's id cannot have passed to another."""
        self._ask(_NOTIF_ID_VALID, struct.pack("Q", self._id))

    def succeed(self, value: int = 0) -> None:
        self._answer(0, 0, value)

    def fail(self, number: int) -> None:
        self._answer(-number, 0)

    def let_through(self) -> None:
        """Safe only for a reason that the caller cannot change meanwhile, as it can its memory and files."""
        self.was_let_through = True
        self._answer(0, _FLAG_CONTINUE)

    def give(self, descriptor: int, flags: int) -> None:
        """The call returns a copy of our descriptor. Of the flags, only O_CLOEXEC counts."""
        self._add(_ADDFD_SEND, descriptor, 0, flags)

    def replace(self, theirs: int, descriptor: int, flags: int) -> None:
        self._add(_ADDFD_SETFD, descriptor, theirs, flags)

    def _add(self, how: int, ours: int, theirs: int, flags: int) -> None:
        request = struct.pack("=QIIII", self._id, how, ours, theirs, flags & os.O_CLOEXEC)
        # This waits for the caller, and cannot be repeated: interrupted, most kernels have the call return 0.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _ALL_SIGNALS)
        try:
            fcntl.ioctl(self._listener, _NOTIF_ADDFD, request)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _ask(self, command: int, request: bytes) -> None:
        """A signal to init can end its wait for the listener's lock."""
        while True:
            try:
                fcntl.ioctl(self._listener, command, request)
            except InterruptedError:
                continue
            return

    def _answer(self, error: int, flags: int, value: int = 0) -> None:
        try:
            self._ask(_NOTIF_SEND, struct.pack("=QqiI", self._id, value, error, flags))
        except OSError:
            return  # interrupted or killed while it waited
