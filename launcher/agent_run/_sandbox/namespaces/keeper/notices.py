"""How the kernel tells the keeper of a change: by a signal that names one of the keeper's descriptors.

This is dnotify rather than inotify, of which an account gets only 128 instances, each slow to close.
"""

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import struct

from agent_run._sandbox.linux import libc

_F_SETSIG, _F_NOTIFY, _DN_CREATE = 10, 1026, 4
_NOTICE = 40  # a real-time signal, so that they queue
_SIGNALS = (_NOTICE, _signal.SIGIO)
_SIGINFO = struct.Struct("=I16xi104x")  # of a signalfd_siginfo, the number and the descriptor


class Notices:
    def __init__(self) -> None:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)
        mask = struct.pack("Q", sum(1 << number - 1 for number in _SIGNALS))
        self.descriptor = libc.syscall("signalfd4", -1, mask, len(mask), os.O_CLOEXEC)

    def read(self) -> set[int] | None:
        """The descriptors that have news. None if the queue was full, so that any of them may have."""
        signals = list(_SIGINFO.iter_unpack(os.read(self.descriptor, 256 * _SIGINFO.size)))
        if any(number == _signal.SIGIO for number, _ in signals):
            return None
        return {descriptor for number, descriptor in signals if number == _NOTICE}


def subscribe(descriptor: int) -> None:
    fcntl.fcntl(descriptor, _F_SETSIG, _NOTICE)


def ask_for_next_entry(directory: int) -> None:
    """One notice, when an entry is next made in the directory or moved there."""
    fcntl.fcntl(directory, _F_NOTIFY, _DN_CREATE)
