"""Undoes a side effect of having a tracer: a signal that the process ignores wakes it all the same.

The kernel then restarts most calls by itself. But a few waits end with EINTR, and a long write ends early.
A wait with a timeout is left so, as nothing tells how much of it has passed. On ARM all are left so, as the
call's result has overwritten its first argument.
"""

import errno

from agent_run._sandbox.linux import seccomp, threads
from agent_run._sandbox.linux.restarts.registers import StoppedCall, X86Call

# The numbers on x86.
_WRITE, _SENDTO, _RECVFROM, _SEMOP, _SIGTIMEDWAIT, _SEMTIMEDOP = 1, 44, 45, 65, 128, 220
_EPOLL_WAIT, _EPOLL_PWAIT, _EPOLL_PWAIT2 = 232, 281, 441
_TIMEOUT_POINTER = {_SIGTIMEDWAIT: 2, _SEMTIMEDOP: 3, _EPOLL_PWAIT2: 3}
_BUFFER, _SIZE, _FLAGS = 1, 2, 3
_MSG_PEEK, _MSG_WAITALL = 0x2, 0x100


class Transfer:
    """Has the thread repeat a call for the rest of its buffer, and makes the two calls look like one."""

    def __init__(self, thread: int, first: X86Call) -> None:
        self._thread, self._first, self._has_begun = thread, first, False
        first.set_argument(_BUFFER, first.arguments[_BUFFER] + first.result)
        first.set_argument(_SIZE, first.arguments[_SIZE] - first.result)
        first.restart_unless_handled()

    def goes_on(self, *, is_at_a_call: bool) -> bool:
        """For each later stop: at the start of the second call, at its end, or for a signal before it."""
        if is_at_a_call and not self._has_begun:
            self._has_begun = True
            return True
        more = max(X86Call(self._thread).result, 0) if self._has_begun else 0
        self._first.restore(self._first.result + more)
        return False


def resume(thread: int, call: StoppedCall, signal_number: int) -> Transfer | None:
    """For a thread that this signal has stopped."""
    if not (isinstance(call, X86Call) and call.has_just_returned):
        return None
    if call.result == -errno.EINTR and _waits_forever(call) and threads.ignores(thread, signal_number):
        call.restart_unless_handled()
    elif _is_partly_done(call) and threads.ignores(thread, signal_number):
        return Transfer(thread, call)
    return None


def _waits_forever(call: X86Call) -> bool:
    if call.last_number in (_EPOLL_WAIT, _EPOLL_PWAIT):
        return seccomp.as_int(call.arguments[3]) < 0
    if call.last_number in _TIMEOUT_POINTER:
        return not call.arguments[_TIMEOUT_POINTER[call.last_number]]
    return call.last_number == _SEMOP


def _is_partly_done(call: X86Call) -> bool:
    fills_the_buffer = call.arguments[_FLAGS] & (_MSG_WAITALL | _MSG_PEEK) == _MSG_WAITALL
    wants_all = call.last_number in (_WRITE, _SENDTO) or (call.last_number == _RECVFROM and fills_the_buffer)
    return wants_all and 0 < call.result < call.arguments[_SIZE]
