"""Starting the launcher's own processes with nothing that they should not have."""

from __future__ import annotations

import os
import sys

_BOOTSTRAP = "import sys; sys.path.append(sys.argv[1]); from {} import main; main()"


def start_python(arguments: list[str], channel: int) -> int:
    """An isolated Python in a session of its own, with the channel as standard input and no other stream."""
    # Just enough for both sides to agree on how file names are encoded, and for Python to start.
    kept = ("LC_ALL", "LC_CTYPE", "LANG", "LD_LIBRARY_PATH")
    return os.posix_spawn(
        sys.executable,
        [sys.executable, "-I", f"-Xutf8={sys.flags.utf8_mode}", *arguments],
        {name: os.environ[name] for name in kept if name in os.environ},
        file_actions=[
            (os.POSIX_SPAWN_DUP2, channel, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_RDWR, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ],
        setsid=True,
        setsigmask=(),
    )


def start_bare(module: str, channel: int) -> int:
    """Runs the `main` of one of our modules, with only the standard library beside it."""
    package_parent = os.path.abspath(__file__).rsplit("/", 3)[0]
    return start_python(["-S", "-c", _BOOTSTRAP.format(module), package_parent], channel)


def close_all_but(*kept: int) -> None:
    """Close every descriptor above standard error that is not named."""
    low = 3
    for descriptor in sorted(kept):
        if descriptor > low:
            os.closerange(low, descriptor)
        low = max(low, descriptor + 1)
    os.closerange(low, 2**31 - 1)
