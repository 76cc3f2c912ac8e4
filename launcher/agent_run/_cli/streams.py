"""How both commands meet the shell: standard streams, which may be closed or full, and the exit status."""

import contextlib
import errno
import os
import select
import sys
from collections.abc import Callable

from agent_run._text import printable
from agent_run.errors import LAUNCHER_FAILED, Error, describe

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


def run_and_exit(program: str, body: Callable[[], int]) -> None:
    """Run a command and end the process. Every failure becomes one line and an exit status."""
    # A file of ours must never be opened as a closed standard stream's number.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    try:
        if sys.platform not in ("linux", "darwin"):
            raise Error(f"there is no backend for {sys.platform}. Use Linux or macOS")
        status = body()
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        status = 141
    except Exception as error:
        if os.environ.get("AGENT_RUN_DEBUG"):
            raise
        hint = "" if isinstance(error, Error) else ". For a traceback, set AGENT_RUN_DEBUG=1"
        complain(program, describe(error) + hint)
        status = error.exit_status if isinstance(error, Error) else LAUNCHER_FAILED
    # Tearing the interpreter down, and checkpointing history on the way, would add a tenth to a launch.
    os._exit(status)
