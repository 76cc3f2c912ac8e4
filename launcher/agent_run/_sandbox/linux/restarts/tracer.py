"""Init as the tracer of the processes whose signal handlers would fail a call."""

from __future__ import annotations

import os
import signal
import struct
from collections.abc import Callable, Mapping

from agent_run._sandbox.linux import libc, process_table, seccomp, threads
from agent_run._sandbox.linux.restarts import blocking, ignored, registers
from agent_run._sandbox.linux.seccomp import Notification

_TRACEME, _CONT, _DETACH, _SYSCALL, _GETEVENTMSG = 0, 7, 17, 24, 0x4201
_SEIZE, _INTERRUPT, _LISTEN = 0x4206, 0x4207, 0x4208
# Children and threads have the same handlers. The child of a vfork is about to exec, so it is left alone.
_MARK_CALLS, _FOLLOW_FORKS, _FOLLOW_THREADS, _STOP_AT_EXEC = 0x1, 0x2, 0x8, 0x10
AT_A_CALL = signal.SIGTRAP | 0x80
_EVENT_EXEC, _EVENT_STOP = 4, 128
_SA_RESTART, _SIG_IGN = 0x10000000, 1
# A thread brings these on itself, so none comes while it waits.
_SYNCHRONOUS = (
    signal.SIGILL, signal.SIGTRAP, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV,
    signal.SIGPIPE, signal.SIGXFSZ, signal.SIGSYS,
)  # fmt: skip
_MAX_LISTINGS = 5

# It gets a thread and the status of each stop. It keeps the thread by resuming it and returning True.
Borrower = Callable[[int, int], bool]


class _Thread:
    def __init__(self) -> None:
        self.taken: Notification | None = None  # its last call that init took
        self.identity: object = None  # of that call
        self.restarting: registers.StoppedCall | None = None
        self.transfer: ignored.Transfer | None = None
        self.is_wanted = False  # by a debugger
        self.debugger: Notification | None = None  # which waits until init has let go
        self.borrower: Borrower | None = None
        self.is_only_lent = False  # init lets go when the borrower does


class Tracer:
    def __init__(self, names: Mapping[int, str], conditions: Mapping[str, seccomp.Conditions]) -> None:
        """They say which calls go to init."""
        self._names, self._conditions = names, conditions
        self._attached: dict[int, _Thread] = {}
        self._executing: set[int] = set()  # threads with siblings, whose last call was an exec

    def on_call(self, name: str, call: Notification) -> bool:
        """Whether the call has been answered."""
        if known := self._attached.get(call.thread):
            known.taken, known.identity = call, blocking.identity(call.thread, name, call.arguments)
        self._executing.discard(call.thread)
        if name in ("execve", "execveat") and not threads.is_alone(call.thread):
            self._executing = {other for other in self._executing if os.path.exists(f"/proc/{other}")}
            self._executing.add(call.thread)
        elif name == "ptrace":
            self._give_way(call)
            return True
        elif name == "rt_sigaction":
            try:
                if not known and _sets_a_handler_that_interrupts(call):
                    self._attach(call)
            except (OSError, OverflowError, ValueError, struct.error):
                pass  # it has gone, forbids inspection, or has a debugger
            call.let_through()
            return True
        return False

    def lend(self, call: Notification, borrower: Borrower) -> bool:
        """Has the caller stop once it is answered. False if that must wait. EPERM if a debugger has it."""
        call.check_waiting()
        self._executing.discard(call.thread)  # if this is an exec, it has not begun
        try:
            libc.syscall("ptrace", _INTERRUPT, call.thread, 0, 0)
        except ProcessLookupError:  # init does not have it
            if self._executing and self._executing.intersection(threads.siblings(call.thread)):  # see _attach
                return False
            self._seize(call.thread)
            self._attached[call.thread].is_only_lent = True
            libc.syscall("ptrace", _INTERRUPT, call.thread, 0, 0)
        self._attached.setdefault(call.thread, _Thread()).borrower = borrower
        return True

    def borrower_of(self, thread: int) -> Borrower | None:
        return self._attached[thread].borrower if thread in self._attached else None

    def _attach(self, call: Notification) -> None:
        siblings = set(threads.siblings(call.thread))
        # A deadlock: attaching waits for an exec in that process, which waits for init to reap its threads.
        if siblings & self._executing:
            return
        call.check_waiting()
        self._seize(call.thread)
        tried = {call.thread}
        for _ in range(_MAX_LISTINGS):  # one that is not attached yet can start another
            if not (new := siblings - tried):
                return
            for sibling in new:
                if sibling in self._attached:
                    self._attached[sibling].is_only_lent = False
                try:
                    self._seize(sibling)
                except OSError:
                    continue  # it has gone, or init has it already
            tried |= new
            siblings = set(threads.siblings(call.thread))

    def _seize(self, thread: int) -> None:
        options = _MARK_CALLS | _FOLLOW_FORKS | _FOLLOW_THREADS | _STOP_AT_EXEC
        libc.syscall("ptrace", _SEIZE, thread, 0, options)
        self._attached[thread] = _Thread()

    def _give_way(self, call: Notification) -> None:
        """A thread has one tracer, and only a stopped one can be let go."""
        is_for_itself = call.arguments[0] == _TRACEME
        wanted = call.thread if is_for_itself else call.integer(1)
        # Neither the waiting caller nor a dead thread would ever stop, and the kernel refuses both anyway.
        if not is_for_itself and (wanted == call.thread or _state(wanted) == "Z"):
            call.let_through()
            return
        try:
            libc.syscall("ptrace", _INTERRUPT, wanted, 0, 0)
        except OSError:
            call.let_through()  # init does not have it
            return
        thread = self._attached.setdefault(wanted, _Thread())
        thread.is_wanted = True
        if is_for_itself:
            call.fail(registers.ERESTARTNOINTR)  # so it stops, and then asks again
        elif thread.debugger is None:
            thread.debugger = call
        else:
            call.let_through()

    def _forget(self, thread: int) -> None:
        if (known := self._attached.pop(thread, None)) and known.debugger:
            known.debugger.let_through()

    def reap_threads(self) -> None:
        """A killed process counts as alive until its tracer has reaped its other threads."""
        for thread in threads.dead_followers(self._attached):
            try:
                os.waitpid(thread, os.WNOHANG)
            except ChildProcessError:
                continue
            self._forget(thread)

    def on_wait(self, thread: int, status: int) -> bool:
        """Whether this status is one that only a tracer gets to see."""
        if not os.WIFSTOPPED(status):
            self._forget(thread)
            return False
        event, number = status >> 16, os.WSTOPSIG(status)
        if not (event or thread in self._attached):
            return False
        known = self._attached.setdefault(thread, _Thread())  # a new child or thread begins with a stop
        to_deliver = 0 if event or number == AT_A_CALL else number
        try:
            if event == _EVENT_EXEC:  # its handlers are gone, and it has taken the id of its process
                libc.syscall("ptrace", _GETEVENTMSG, thread, 0, former := libc.buffer(bytes(8)))
                known.borrower = self.borrower_of(*struct.unpack("Q", former.raw))
                self._forget(*struct.unpack("Q", former.raw))
            if known.borrower and known.borrower(thread, status):
                return True
            known.borrower = None
            if known.transfer and not known.transfer.goes_on(is_at_a_call=number == AT_A_CALL):
                known.transfer = None
            self._mend_call(thread, known, to_deliver)
            if known.transfer:
                libc.syscall("ptrace", _SYSCALL, thread, 0, to_deliver)
                if known.is_wanted:  # this stop has used up the debugger's interruption
                    libc.syscall("ptrace", _INTERRUPT, thread, 0, 0)
            elif event == _EVENT_EXEC or known.is_wanted or known.is_only_lent:
                libc.syscall("ptrace", _DETACH, thread, 0, to_deliver)
                self._forget(thread)
            elif event == _EVENT_STOP and number != signal.SIGTRAP:
                libc.syscall("ptrace", _LISTEN, thread, 0, 0)
                return False  # it has really stopped, and stays so until SIGCONT
            else:
                libc.syscall("ptrace", _CONT, thread, 0, to_deliver)
        except ProcessLookupError:
            # It was killed meanwhile. Or it is not ours: an exec has given it the id of one that was.
            return bool(event) or _state(thread) != "T"
        return True

    def _mend_call(self, thread: int, known: _Thread, signal_number: int) -> None:
        restarting, known.restarting = known.restarting, None
        try:
            if restarting:
                restarting.on_next_stop()
            call = registers.stopped_call(thread) if signal_number else None
            if call and self._was_waiting_for_init(thread, known, call):
                call.restart()
                known.restarting = call
            elif call and signal_number not in _SYNCHRONOUS and not known.is_wanted:
                known.transfer = ignored.resume(thread, call, signal_number)
        except (OSError, OverflowError, ValueError):
            return  # it has gone, or its stack is out of reach

    def _was_waiting_for_init(self, thread: int, known: _Thread, call: registers.StoppedCall) -> bool:
        name = None if call.number is None else self._names.get(call.number)
        if name is None or not seccomp.matches(self._conditions[name], call.arguments):
            return False
        looks_taken = known.identity == blocking.identity(thread, name, call.arguments)
        looks_let_through = bool(looks_taken and known.taken and known.taken.was_let_through)
        return not blocking.may_be_waiting(thread, name, call.arguments, looks_let_through=looks_let_through)


def _sets_a_handler_that_interrupts(call: Notification) -> bool:
    if (number := call.integer(0)) in _SYNCHRONOUS:
        return False
    handler, flags = struct.unpack("2Q", threads.memory(call.thread, call.arguments[1], 16))
    if handler <= _SIG_IGN or flags & _SA_RESTART:
        return False
    # Every Python starts with a handler for SIGINT, which ends the work anyway. A later one may not.
    return number != signal.SIGINT or threads.catches(call.thread, number)


def _state(thread: int) -> str | None:
    found = process_table.status(thread)
    return found.state if found else None
