"""Keeps a signal from failing a call that was only waiting to be traced.

Until init has taken a call, a signal interrupts it. If the handler lacks SA_RESTART, the program then gets
EINTR from a call that never gives it: `[ -f file ]` in dash is false when a background job has just ended.
Seccomp has no cure for that. So init attaches with ptrace to the few processes that have such a handler,
sees each signal before they do, and has the kernel make the call again. All others stay free for a debugger.
"""

import os
import signal
import struct
from collections.abc import Mapping

from agent_run._sandbox.linux import libc
from agent_run._sandbox.linux.seccomp import Notification
from agent_run._sandbox.linux.tracing import calls

_POKEUSER, _CONT, _GETREGS, _DETACH, _SEIZE, _LISTEN = 6, 7, 12, 17, 0x4206, 0x4208
_O_TRACEEXEC, _EVENT_EXEC, _EVENT_STOP = 0x10, 4, 128
_ERESTARTSYS, _ERESTARTNOINTR = 512, 513
_SA_RESTART, _SIG_IGN = 0x10000000, 1
# Positions in x86-64's user_regs_struct.
_REGISTERS, _RESULT, _NUMBER, _ARGUMENTS = struct.Struct("27Q"), 10, 15, (14, 13, 12, 7, 9, 8)
_CAN_BLOCK = ("open", "openat", "openat2", "creat", "connect")  # on a FIFO, say. A signal must then end them
_ROUTINE_MASK = sum(1 << number - 1 for number in calls.ROUTINE_SIGNALS)


class Restarts:
    def __init__(self, names: Mapping[int, str]) -> None:
        """`names` are those of the traced calls."""
        self._names = names
        self._attached: dict[int, tuple[int, list[int]] | None] = {}  # each thread's last call that init took

    def on_call(self, call: Notification) -> None:
        if call.thread in self._attached:
            self._attached[call.thread] = call.number, call.arguments

    def on_new_handler(self, call: Notification, action: bytes) -> None:
        handler, flags = struct.unpack_from("2Q", action)
        if handler > _SIG_IGN and not flags & _SA_RESTART:
            self._attach(call)

    def on_new_thread(self, call: Notification, origins: tuple[int, int], caught: int) -> None:
        """It has the handlers of its process, or of that one's parent."""
        if caught & _ROUTINE_MASK and any(origin in self._attached for origin in origins):
            self._attach(call)

    def _attach(self, call: Notification) -> None:
        if call.thread not in self._attached:
            try:
                call.check_waiting()
                libc.syscall("ptrace", _SEIZE, call.thread, 0, _O_TRACEEXEC)
            except OSError:
                return  # a debugger has it
            self._attached[call.thread] = None

    def on_wait(self, thread: int, status: int) -> bool:
        """Whether this status is one that only a tracer gets to see."""
        if not os.WIFSTOPPED(status):
            self._attached.pop(thread, None)
            return False
        event, number = status >> 16, os.WSTOPSIG(status)
        try:
            if event == _EVENT_STOP and number != signal.SIGTRAP:
                libc.syscall("ptrace", _LISTEN, thread, 0, 0)
                return False  # it has really stopped, and stays so until SIGCONT
            if event == _EVENT_EXEC:  # which has reset its handlers
                self._attached.pop(thread, None)
                libc.syscall("ptrace", _DETACH, thread, 0, 0)
            elif event:
                libc.syscall("ptrace", _CONT, thread, 0, 0)
            elif thread in self._attached:
                self._restart_call(thread)
                libc.syscall("ptrace", _CONT, thread, 0, number)
            else:
                return False
        except ProcessLookupError:
            pass  # killed meanwhile
        return True

    def _restart_call(self, thread: int) -> None:
        libc.syscall("ptrace", _GETREGS, thread, 0, data := libc.buffer(bytes(_REGISTERS.size)))
        registers = _REGISTERS.unpack(data.raw)
        name = self._names.get(registers[_NUMBER])
        if name is None or registers[_RESULT] != 2**64 - _ERESTARTSYS:
            return
        was_taken = self._attached[thread] == (registers[_NUMBER], [registers[i] for i in _ARGUMENTS])
        if not (was_taken and name in _CAN_BLOCK):
            libc.syscall("ptrace", _POKEUSER, thread, 8 * _RESULT, -_ERESTARTNOINTR)
