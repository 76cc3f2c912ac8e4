"""Writing to standard output and standard error, which may be closed or full."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import sys

from agent_run._text import printable
from agent_run.errors import Error

_is_only_a_receipt = False


def complain(program: str, text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{program}: {printable(text)}\n".encode())


def output_is_only_a_receipt() -> None:
    """For a command that does something. Its exit status says how that went, even if its output is lost."""
    global _is_only_a_receipt
    _is_only_a_receipt = True


def write(data: bytes) -> None:
    """If standard output fails, a receipt goes to standard error, and any other command fails."""
    try:
        if sys.stdout is None:
            raise OSError(errno.EBADF, "it is closed")
        while data:
            with contextlib.suppress(BlockingIOError):
                select.select([], [1], [])
                data = data[os.write(1, data) :]
    except OSError as error:
        if _is_only_a_receipt:
            with contextlib.suppress(OSError):
                os.write(2, b"" if isinstance(error, BrokenPipeError) else data)
        elif isinstance(error, BrokenPipeError):
            raise
        else:
            raise Error(f"standard output cannot be written: {error.strerror}. Send it elsewhere") from None
