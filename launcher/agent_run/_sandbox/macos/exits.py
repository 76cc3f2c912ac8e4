"""Waiting for a process that is not a child. A kqueue can be neither sent nor inherited."""

import os
import select


def watch_exit(pid: int) -> int:
    """A descriptor that is readable, for good, once the process has exited."""
    queue = select.kqueue()
    try:
        queue.control([select.kevent(pid, select.KQ_FILTER_PROC, select.KQ_EV_ADD, select.KQ_NOTE_EXIT)], 0)
        return os.dup(queue.fileno())
    except ProcessLookupError:  # a zombie too
        reader, writer = os.pipe()
        os.close(writer)
        return reader
    finally:
        queue.close()
