"""--log: a run's output goes to its caller as usual, and a copy goes to its log."""

import contextlib
import os
import select
import stat
import threading
import time
from collections.abc import Sequence

from agent_run._sandbox.posix.polling import is_readable, wait_until
from agent_run._state.history.output_log import OutputLog
from agent_run._supervisor.terminal.writer import line_of, start_thread, write_all

_CATCH_UP_SECONDS = 0.5


class OutputCopy:
    """A pipe stands in for each output stream but a terminal, whose relay calls `write` itself.

    Each pipe has a thread, since the caller may stop reading, and that must hold up only the command.
    """

    def __init__(self, path: str, streams: Sequence[int]) -> None:
        self.log, self._lock = OutputLog(path), threading.RLock()
        self._closed, self._closing = os.pipe()
        self._readers: list[int] = []
        self._threads: list[threading.Thread] = []
        stdin, stdout, stderr = streams[:3]
        out = self._stand_in(stdout)
        is_shared = out != stdout and os.path.sameopenfile(stdout, stderr)  # which keeps their order
        self.streams = (stdin, out, out if is_shared else self._stand_in(stderr), *streams[3:])
        self._writers = set(self.streams) - set(streams)

    def _stand_in(self, target: int) -> int:
        if os.isatty(target):
            return target
        reader, writer = os.pipe()
        self._readers.append(reader)
        self._threads.append(start_thread(self._pass_on, reader, target))
        return writer

    def _pass_on(self, reader: int, target: int) -> None:
        """Once the caller's reader has gone, the command finds its own pipe broken."""
        waiting = select.poll()
        for descriptor in (reader, self._closed):
            waiting.register(descriptor, select.POLLIN)
        while reader in dict(waiting.poll()):
            with self._lock:
                self.write(data := os.read(reader, 1 << 16))
            if not data:
                break
            if not write_all(target, data):
                _report_loss(target)
                break
        with self._lock:
            self._readers.remove(reader)
            os.close(reader)

    def write(self, data: bytes) -> None:
        with self._lock:
            self.log.write(data)

    def catch_up(self) -> None:
        """So that the last output is logged before the run is seen to end, unless the caller stalls."""

        def is_all_logged() -> bool:
            with self._lock:
                return not any(map(is_readable, self._readers))

        wait_until(is_all_logged, time.monotonic() + _CATCH_UP_SECONDS)

    def close(self) -> None:
        os.write(self._closing, b"!")
        for thread in self._threads:
            thread.join()
        for descriptor in (*self._writers, self._closing, self._closed):
            os.close(descriptor)
        self.log.close()


def _report_loss(target: int) -> None:
    """The command's own write succeeded, so it may never learn of a full disk. A reader may just leave."""
    with contextlib.suppress(OSError):
        if stat.S_IFMT(os.fstat(target).st_mode) not in (stat.S_IFIFO, stat.S_IFSOCK):
            write_all(2, line_of("the run's output could not be written, and is cut short. Check the disk"))
