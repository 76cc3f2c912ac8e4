"""Finding the interrupted call of a thread that a signal has stopped, and having it made again."""

import ctypes
import errno
import struct

from agent_run._sandbox.linux import libc, threads

_POKEDATA, _POKEUSER, _GETREGSET, _INTERRUPT = 5, 6, 0x4204, 0x4207
_NT_PRSTATUS = 1
_ERESTARTSYS, ERESTARTNOINTR, _ERESTARTNOHAND = 512, 513, 514


def _read(thread: int, count: int) -> tuple[int, ...]:
    data = libc.buffer(bytes(8 * count))
    vector = libc.buffer(struct.pack("2Q", ctypes.addressof(data), len(data)))
    libc.syscall("ptrace", _GETREGSET, thread, _NT_PRSTATUS, vector)
    return struct.unpack(f"{count}Q", data.raw)


def _signed(register: int) -> int:
    return (register ^ 2**63) - 2**63


class X86Call:
    """The kernel looks at the result register after the tracer has."""

    # Positions in user_regs_struct.
    _COUNT, _RESULT, _NUMBER, _ARGUMENTS = 27, 10, 15, (14, 13, 12, 7, 9, 8)
    _RETURN_ADDRESS, _COUNTER = 11, 16

    def __init__(self, thread: int) -> None:
        self._thread, registers = thread, _read(thread, self._COUNT)
        self.last_number, self.result = registers[self._NUMBER], _signed(registers[self._RESULT])
        # Not so once the kernel has rewound the call, or has entered a handler.
        self.has_just_returned = registers[self._COUNTER] == registers[self._RETURN_ADDRESS]
        self._registers = registers
        self.number = self.last_number if self.result == -_ERESTARTSYS else None
        self.arguments = [registers[index] for index in self._ARGUMENTS]

    def restart(self) -> None:
        self.set_result(-ERESTARTNOINTR)

    def restart_unless_handled(self) -> None:
        self.set_result(-_ERESTARTNOHAND)

    def set_result(self, value: int) -> None:
        libc.syscall("ptrace", _POKEUSER, self._thread, 8 * self._RESULT, value)

    def restore(self, result: int) -> None:
        """Puts the thread back where this call returned, with another result."""
        for position in (self._NUMBER, self._COUNTER, *self._ARGUMENTS):
            libc.syscall("ptrace", _POKEUSER, self._thread, 8 * position, _signed(self._registers[position]))
        self.set_result(result)

    def set_argument(self, index: int, value: int) -> None:
        libc.syscall("ptrace", _POKEUSER, self._thread, 8 * self._ARGUMENTS[index], _signed(value))

    def on_next_stop(self) -> None:
        return


class _ArmCall:
    """The kernel rewinds the call before the tracer looks, and then changes that to EINTR out of its sight.

    So the thread is stopped once more, at the handler's first instruction, and the change is undone in the
    registers that were saved on its stack.
    """

    # Positions in user_pt_regs, which a signal frame holds in the same order.
    _COUNT, _NUMBER, _STACK, _COUNTER = 34, 8, 31, 32
    _OFFSET_IN_FRAME = 312  # after siginfo, the head of ucontext, and the fault address
    _INSTRUCTION_BYTES = 4

    def __init__(self, thread: int) -> None:
        self._thread, self._before = thread, _read(thread, self._COUNT)
        self.number: int | None = self._before[self._NUMBER]  # or any value, if it is in no call
        self.arguments = list(self._before[:6])

    def restart(self) -> None:
        libc.syscall("ptrace", _INTERRUPT, self._thread, 0, 0)

    def on_next_stop(self) -> None:
        failed = list(self._before[: self._COUNTER + 1])
        failed[0] = 2**64 - errno.EINTR
        failed[self._COUNTER] += self._INSTRUCTION_BYTES
        expected = struct.pack(f"{len(failed)}Q", *failed)
        now = _read(self._thread, self._COUNT)
        if now[self._STACK] == self._before[self._STACK]:
            return  # there was no handler
        saved = now[self._STACK] + self._OFFSET_IN_FRAME
        if threads.memory(self._thread, saved, len(expected)) == expected:
            for index in (0, self._COUNTER):
                libc.syscall("ptrace", _POKEDATA, self._thread, saved + 8 * index, self._before[index])


StoppedCall = X86Call | _ArmCall


def stopped_call(thread: int) -> StoppedCall:
    return X86Call(thread) if libc.MACHINE == "x86_64" else _ArmCall(thread)
