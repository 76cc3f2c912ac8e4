"""Loading a compiled seccomp filter, and answering the calls that it sends to the supervisor."""

from __future__ import annotations

import errno
import fcntl
import struct

from agent_run.linux import libc

_SET_MODE_FILTER = 1
_FLAG_NEW_LISTENER = 8
_FLAG_CONTINUE = 1
_NOTIF_RECV, _NOTIF_SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("=QII iIQ 6Q")


def load(program: bytes, quiet_program: bytes) -> int | None:
    """Returns the descriptor on which denials arrive, if there can be one."""
    try:
        return _load(program, _FLAG_NEW_LISTENER)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
    # An outer sandbox holds the one listener. The same calls are denied, without an explanation.
    _load(quiet_program, 0)
    return None


def _load(program: bytes, flags: int) -> int:
    instructions = libc.buffer(program)
    header = struct.pack("HP", len(program) // 8, libc.address(instructions))
    return libc.syscall("seccomp", _SET_MODE_FILTER, flags, header)


def receive(listener: int) -> tuple[int, int, int, int] | None:
    """A waiting call's id, thread, number and first argument. None if its thread has given up."""
    data = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _NOTIF_RECV, data)
    except (FileNotFoundError, InterruptedError):
        return None
    call, thread, _, number, _, _, first_argument, *_ = _NOTIFICATION.unpack(data)
    return call, thread, number, first_argument


def answer(listener: int, call: int, *, allow: bool) -> None:
    """Allowing is safe only for a reason that the caller cannot change, such as who it is."""
    verdict = (0, _FLAG_CONTINUE) if allow else (-errno.EPERM, 0)
    try:
        fcntl.ioctl(listener, _NOTIF_SEND, struct.pack("=QqiI", call, 0, *verdict))
    except FileNotFoundError:
        return  # interrupted or killed while it waited
