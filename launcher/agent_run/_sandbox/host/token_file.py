"""Reading a token from where a person has put it."""

import os

from agent_run.errors import PolicyError, describe

MAX_BYTES = 64 << 10
PREFIX = "AgEJYWdlbnQtcnVu"  # the format's version and our name, in base64


def read(path: str) -> str:
    """`-` is standard input."""
    if path.strip().startswith(PREFIX):
        raise PolicyError("a token must not be on a command line. Give its file, or set AGENT_RUN_TOKEN")
    try:
        source = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(source, True)
        with open(source, "rb") as file:
            data = file.read(2 * MAX_BYTES + 4)
    except OSError as error:
        raise PolicyError(f"the token's file cannot be read ({describe(error)}). Check the path") from None
    from json import detect_encoding

    return data.decode(detect_encoding(data), "replace")


def presented(path: str) -> tuple[str, str | None]:
    """The token, and its file if a run could come upon that."""
    is_on_disk = path != "-" and os.path.isfile(path) and not path.startswith(("/dev/", "/proc/"))
    return read(path), os.path.abspath(path) if is_on_disk else None
