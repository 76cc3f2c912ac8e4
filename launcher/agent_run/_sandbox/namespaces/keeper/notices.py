"""How the kernel tells the keeper of a change: by a signal that names one of the keeper's descriptors.

This is dnotify rather than inotify, of which an account gets only 128 instances, each slow to close.
"""

import _signal  # type: ignore[import-not-found]
import errno
import fcntl
import os
import struct

from agent_run._sandbox.linux import libc

_F_SETSIG, _F_NOTIFY, _DN_CREATE = 10, 1026, 4
_NOTICE = 40  # a real-time signal, so that they queue
_SIGNALS = (_NOTICE, _signal.SIGIO)
_SIGINFO = struct.Struct("=I16xi104x")  # of a signalfd_siginfo, the number and the descriptor
_BATCH_BYTES = 64 * _SIGINFO.size


class Notices:
    def __init__(self) -> None:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)
        mask = struct.pack("Q", sum(1 << number - 1 for number in _SIGNALS))
        self.descriptor = libc.syscall("signalfd4", -1, mask, len(mask), os.O_NONBLOCK)
        self.are_supported = True  # a kernel can be built without dnotify

    def ask_for_next_entry(self, directory: int) -> None:
        """One notice, when an entry is next made in the directory or moved there."""
        try:
            fcntl.fcntl(directory, _F_SETSIG, _NOTICE)
            fcntl.fcntl(directory, _F_NOTIFY, _DN_CREATE)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self.are_supported = False

    def read(self) -> set[int] | None:
        """The descriptors that have news. None if any may have, as when the queue was full."""
        signals: list[tuple[int, int]] = []
        try:
            while len(batch := os.read(self.descriptor, _BATCH_BYTES)) == _BATCH_BYTES:
                signals += _SIGINFO.iter_unpack(batch)
            signals += _SIGINFO.iter_unpack(batch)
        except BlockingIOError:
            pass
        if not self.are_supported or any(number == _signal.SIGIO for number, _ in signals):
            return None
        return {descriptor for _, descriptor in signals}
