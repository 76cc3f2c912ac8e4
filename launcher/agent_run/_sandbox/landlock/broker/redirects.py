"""Has a waiting thread make its call with other arguments, for the calls that init cannot make for it.

Nobody else can change a process's directory, execute a program in it, or wait for a FIFO in its place. So
init is the thread's tracer for the length of that one call, and puts the new arguments in its memory.
The call then passes the filter and Landlock like any other, so nothing rests on what happens here.
"""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import struct
import time

from agent_run._sandbox.landlock.broker.argument_room import Room
from agent_run._sandbox.landlock.broker.call import Call, Later, failure
from agent_run._sandbox.linux import libc
from agent_run._sandbox.linux.restarts.registers import ERESTARTNOINTR
from agent_run._sandbox.linux.restarts.tracer import AT_A_CALL, Tracer

# A number goes in its register. For bytes, or an array of addresses and bytes, the register gets a copy's.
Arguments = dict[int, int | bytes | list[int | bytes]]

_CONT, _SYSCALL, _GETREGSET, _SETREGSET = 7, 24, 0x4204, 0x4205
_INTERRUPT, _GETSIGMASK, _SETSIGMASK = 0x4207, 0x420A, 0x420B
_EVENT_STOP, _NT_PRSTATUS, _ERESTARTSYS = 128, 1, 512
_ASKED, _TURNED_BACK, _IN_THE_CALL, _INTERRUPTED, _OVER = range(5)
_ALL_SIGNALS = b"\xff" * 8
_EXEC_TIMEOUT_SECONDS = 2.0
# How many registers there are, and the positions of the stack pointer, the result and the arguments.
_COUNT, _STACK, _RESULT, _ARGUMENTS = (
    (27, 19, 10, (14, 13, 12, 7, 9, 8)) if libc.MACHINE == "x86_64" else (34, 31, 0, (0, 1, 2, 3, 4, 5))
)
_REGISTERS = struct.Struct(f"{_COUNT}Q")


def start(tracer: Tracer, call: Call, changed: Arguments, *, can_block: bool = False) -> None:
    """Raises EPERM if a debugger has the thread."""
    if tracer.lend(call.notification, _Redirect(call, changed, can_block)):
        call.notification.fail(ERESTARTNOINTR)
    elif time.monotonic() < call.since + _EXEC_TIMEOUT_SECONDS:
        raise Later  # another thread is in an exec
    else:
        raise failure(errno.EAGAIN)


def is_repeat(tracer: Tracer, call: Call) -> bool:
    """Whether this call has its new arguments already."""
    redirect = tracer.borrower_of(call.notification.thread)
    if not (isinstance(redirect, _Redirect) and redirect.stage == _IN_THE_CALL) or redirect.was_taken:
        return False
    redirect.was_taken = True
    if redirect.room is None:
        raise failure(errno.ENOMEM)
    return True


class _Redirect:
    """The thread stops as its call is turned back, as it makes the call again, and when that ends."""

    def __init__(self, call: Call, changed: Arguments, can_block: bool) -> None:
        self._original, self._changed, self._can_block = call.arguments, changed, can_block
        self._mask: bytes | None = None  # the thread's own, while its signals are held back
        self.stage, self.was_taken = _ASKED, False
        self.room: Room | None = None

    def __call__(self, thread: int, status: int) -> bool:
        try:
            return self._on_stop(thread, status >> 16, os.WSTOPSIG(status))
        except OSError:  # it was killed, or has tampered with its own call. Neither may end init
            return False

    def _on_stop(self, thread: int, event: int, number: int) -> bool:
        if (event, number) == (_EVENT_STOP, signal.SIGTRAP) and self.stage in (_ASKED, _TURNED_BACK):
            self._hold_signals(thread)
            return self._resume(thread, _TURNED_BACK)
        if number == AT_A_CALL and self.stage == _TURNED_BACK:
            self.room = _put_arguments(thread, self._changed)
            if self._can_block:
                self._release_signals(thread)
            return self._resume(thread, _IN_THE_CALL)
        # The call is over. Or SIGSTOP came first, and the thread will ask again when it goes on.
        self._release_signals(thread)
        if number == AT_A_CALL and self.stage == _IN_THE_CALL:
            was_interrupted = self._restore_arguments(thread) == 2**64 - _ERESTARTSYS
            return was_interrupted and self.was_taken and self._resume(thread, _INTERRUPTED)
        if self.stage == _INTERRUPTED and not event and number != AT_A_CALL:
            # The tracer would take this for a call that had not reached init, and hide the signal's EINTR.
            _ptrace(_INTERRUPT, thread)
            _ptrace(_CONT, thread, 0, number)
            self.stage = _OVER
            return True
        return False

    def _resume(self, thread: int, stage: int) -> bool:
        self.stage = stage
        _ptrace(_SYSCALL, thread)
        return True

    def _hold_signals(self, thread: int) -> None:
        """Each would send the thread back to the start, so a fast timer could starve it."""
        if self._mask is None:
            _ptrace(_GETSIGMASK, thread, 8, mask := libc.buffer(bytes(8)))
            _ptrace(_SETSIGMASK, thread, 8, _ALL_SIGNALS)
            self._mask = mask.raw

    def _release_signals(self, thread: int) -> None:
        if self._mask is not None:
            _ptrace(_SETSIGMASK, thread, 8, self._mask)
            self._mask = None

    def _restore_arguments(self, thread: int) -> int:
        """A compiler may count on a call leaving them as they were. Returns its result."""
        registers = _registers(thread)
        for index in (index for index in self._changed if _ARGUMENTS[index] != _RESULT):
            registers[_ARGUMENTS[index]] = self._original[index]
        _transfer(_SETREGSET, thread, _REGISTERS.pack(*registers))
        return registers[_RESULT]


def _put_arguments(thread: int, changed: Arguments) -> Room | None:
    """None if there is no room for them."""
    registers = _registers(thread)
    try:
        with open(f"/proc/{thread}/mem", "r+b", buffering=0) as memory:
            size = len(_laid_out(changed, registers[_STACK])[0])
            room = Room(thread, memory.fileno(), registers[_STACK], size)
            block, values = _laid_out(changed, room.end)
            if os.pwrite(memory.fileno(), block, room.end - size) < size:
                return None
    except (OSError, OverflowError, ValueError, struct.error):
        return None
    for index, value in values.items():
        registers[_ARGUMENTS[index]] = value
    _transfer(_SETREGSET, thread, _REGISTERS.pack(*registers))
    return room


def _laid_out(changed: Arguments, end: int) -> tuple[bytes, dict[int, int]]:
    """The bytes that are to end at this address, and the value of each argument."""
    block = b""

    def push(value: int | bytes | list[int | bytes]) -> int:
        nonlocal block
        if isinstance(value, int):
            return value
        if isinstance(value, list):
            value = struct.pack(f"{len(value)}Q", *map(push, value))
        block = (
            value + bytes(8 - len(value) % 8) + block
        )  # at least one NUL, and after an array a null pointer
        return end - len(block)

    values = {index: push(value) for index, value in changed.items()}
    return block, values


def _registers(thread: int) -> list[int]:
    return list(_REGISTERS.unpack(_transfer(_GETREGSET, thread, bytes(_REGISTERS.size))))


def _transfer(request: int, thread: int, content: bytes) -> bytes:
    data = libc.buffer(content)
    _ptrace(request, thread, _NT_PRSTATUS, libc.buffer(struct.pack("2Q", ctypes.addressof(data), len(data))))
    return data.raw


def _ptrace(request: int, thread: int, address: int = 0, data: int | bytes | libc.Buffer = 0) -> None:
    libc.syscall("ptrace", request, thread, address, data)
