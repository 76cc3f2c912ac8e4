"""Keeps a signal from failing a call that was only waiting to be traced.

Until init has taken a call, a signal interrupts it. If the handler lacks SA_RESTART, the program then gets
EINTR from a call that never gives it: `[ -f file ]` in dash is false when a background job has just ended.
Seccomp has no cure for that. So init attaches with ptrace to the few processes that have such a handler,
sees each signal before they do, and has the kernel make the call again. It gives way to a debugger.
"""

import errno
import os
import signal
import stat
import struct
from collections.abc import Mapping

from agent_run._sandbox.linux import libc, process_table
from agent_run._sandbox.linux.seccomp import Notification
from agent_run._sandbox.linux.tracing import calls

_TRACEME, _POKEUSER, _CONT, _GETREGS, _DETACH = 0, 6, 7, 12, 17
_SEIZE, _INTERRUPT, _LISTEN = 0x4206, 0x4207, 0x4208
_O_TRACEEXEC, _EVENT_EXEC, _EVENT_STOP = 0x10, 4, 128
_ERESTARTSYS, _ERESTARTNOINTR = 512, 513
_SA_RESTART, _SIG_IGN = 0x10000000, 1
# Positions in x86-64's user_regs_struct.
_REGISTERS, _RESULT, _NUMBER, _ARGUMENTS = struct.Struct("27Q"), 10, 15, (14, 13, 12, 7, 9, 8)
_CAN_BLOCK = ("open", "openat", "openat2", "creat", "connect")  # on a FIFO, say. A signal must then end them
_MEMORY_DEVICES = 1  # the major number of /dev/null and the like
_CACHED_LOOKUPS = 50  # a mount anywhere on the machine spoils one
_ROUTINE_MASK = sum(1 << number - 1 for number in calls.ROUTINE_SIGNALS)


class _Thread:
    def __init__(self) -> None:
        self.taken: tuple[int, list[int]] | None = None  # its last call that init took
        self.path = b""  # which that call named
        self.is_wanted = False  # by a debugger
        self.debugger: Notification | None = None  # which waits until init has let go


class Restarts:
    def __init__(self, names: Mapping[int, str]) -> None:
        """`names` are those of the traced calls."""
        self._names = names
        self._attached: dict[int, _Thread] = {}
        self._executing: set[int] = set()  # threads whose last call was an exec

    def on_call(self, call: Notification) -> None:
        if thread := self._attached.get(call.thread):
            thread.taken, thread.path = (call.number, call.arguments), b""
        self._executing.discard(call.thread)
        if self._names[call.number] in ("execve", "execveat"):
            self._executing = {other for other in self._executing if os.path.exists(f"/proc/{other}")}
            self._executing.add(call.thread)

    def on_path(self, call: Notification, path: bytes) -> None:
        if thread := self._attached.get(call.thread):
            thread.path = path

    def on_new_handler(self, call: Notification, action: bytes, caught: int) -> None:
        handler, flags = struct.unpack_from("2Q", action)
        # Every Python starts with a handler for SIGINT, which ends the work anyway. A later one may not.
        is_customary = call.integer(0) == signal.SIGINT and not caught & 1 << signal.SIGINT - 1
        if handler > _SIG_IGN and not flags & _SA_RESTART and not is_customary:
            self._attach(call)

    def on_new_thread(self, call: Notification, origins: tuple[int, int], caught: int) -> None:
        """It has the handlers of its process, or of that one's parent."""
        if caught & _ROUTINE_MASK and any(origin in self._attached for origin in origins):
            self._attach(call)

    def _attach(self, call: Notification) -> None:
        # A deadlock: attaching waits for an exec in that process, which waits for init to reap its threads.
        if any(os.path.exists(f"/proc/{call.thread}/task/{other}") for other in self._executing):
            return
        try:
            call.check_waiting()
            libc.syscall("ptrace", _SEIZE, call.thread, 0, _O_TRACEEXEC)
        except OSError:
            return  # init has it already, or a debugger does
        self._attached[call.thread] = _Thread()

    def give_way(self, call: Notification) -> None:
        """Answers a call of ptrace. A thread has one tracer, and only a stopped one can be let go."""
        is_for_itself = call.arguments[0] == _TRACEME
        wanted = call.thread if is_for_itself else call.integer(1)
        try:
            thread = self._attached[wanted]
            libc.syscall("ptrace", _INTERRUPT, wanted, 0, 0)
        except (KeyError, OSError):
            call.let_through()
            return
        thread.is_wanted = True
        if is_for_itself:
            call.fail(_ERESTARTNOINTR)  # so it stops, and then asks again
        elif thread.debugger is None:
            thread.debugger = call
        else:
            call.let_through()

    def _forget(self, thread: int) -> None:
        if (known := self._attached.pop(thread, None)) and known.debugger:
            known.debugger.let_through()

    def on_wait(self, thread: int, status: int) -> bool:
        """Whether this status is one that only a tracer gets to see."""
        if not os.WIFSTOPPED(status):
            self._forget(thread)
            return False
        event, number, known = status >> 16, os.WSTOPSIG(status), self._attached.get(thread)
        if not (event or known):
            return False
        to_deliver = 0 if event else number
        try:
            if known and to_deliver:
                self._restart_call(thread, known)
            if event == _EVENT_EXEC or (known and known.is_wanted):  # an exec has reset its handlers
                libc.syscall("ptrace", _DETACH, thread, 0, to_deliver)
                self._forget(thread)
            elif event == _EVENT_STOP and number != signal.SIGTRAP:
                libc.syscall("ptrace", _LISTEN, thread, 0, 0)
                return False  # it has really stopped, and stays so until SIGCONT
            else:
                libc.syscall("ptrace", _CONT, thread, 0, to_deliver)
        except ProcessLookupError:
            # It was killed meanwhile. Or it is not ours: an exec has given it the id of one that was.
            return bool(event) or not _is_job_stopped(thread)
        return True

    def _restart_call(self, thread: int, known: _Thread) -> None:
        libc.syscall("ptrace", _GETREGS, thread, 0, data := libc.buffer(bytes(_REGISTERS.size)))
        registers = _REGISTERS.unpack(data.raw)
        name = self._names.get(registers[_NUMBER])
        if name is None or registers[_RESULT] != 2**64 - _ERESTARTSYS:
            return
        # A loop makes the same call again, so the registers alone cannot tell that it is still the one taken.
        looks_taken = known.taken == (registers[_NUMBER], [registers[i] for i in _ARGUMENTS])
        if not (looks_taken and name in _CAN_BLOCK and (name == "connect" or _can_block(known.path))):
            libc.syscall("ptrace", _POKEUSER, thread, 8 * _RESULT, -_ERESTARTNOINTR)


def _is_job_stopped(thread: int) -> bool:
    found = process_table.status(thread)
    return found is not None and found.state == "T"


def _can_block(path: bytes) -> bool:
    """Whether opening it can. True in doubt."""
    for _ in range(_CACHED_LOOKUPS):
        try:
            mode, major = libc.cached_type(path)
        except BlockingIOError:
            continue
        except OSError as error:
            return not path or error.errno != errno.ENOENT
        return stat.S_ISFIFO(mode) or (stat.S_ISCHR(mode) and major != _MEMORY_DEVICES)
    return True
