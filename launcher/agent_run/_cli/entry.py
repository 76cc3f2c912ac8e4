"""What both commands do first and last."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from agent_run._cli.streams import complain
from agent_run.errors import LAUNCHER_FAILED, Error, describe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def run_and_exit(program: str, body: Callable[[], int]) -> NoReturn:
    """Every failure becomes one line and an exit status."""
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
