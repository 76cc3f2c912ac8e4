"""Starting the launcher's own processes with nothing that they should not have."""

import itertools
import os
import sys
from collections.abc import Sequence

from agent_run._sandbox.posix import portable

PACKAGE_DIRECTORY = os.path.abspath(__file__).rpartition("/_sandbox/")[0]
QUICK_IMPORTS = "from agent_run import _startup; _startup.speed_up_imports()"
_BOOTSTRAP = f"import sys; sys.path.append(sys.argv[1]); {QUICK_IMPORTS}; _startup.use_plain_modules()"
_OPEN_MAX_ON_MACOS = 10240


def start_python(
    arguments: list[str],
    channel: int,
    *,
    prefix: Sequence[str] = (),
    errors: int = 1,
    blocked: Sequence[int] = (),
    as_new: bool = False,
    in_our_session: bool = False,
) -> int:
    """An isolated Python with the channel as standard input, and no other stream unless `errors` is given.

    It gets a session of its own, or else only a process group. `as_new`: it ignores no signal.
    """
    # Just enough for both sides to agree on how file names are encoded, and for Python to start.
    kept = ("LC_ALL", "LC_CTYPE", "LANG", "LD_LIBRARY_PATH")
    words = [*prefix, sys.executable, "-I", f"-Xutf8={sys.flags.utf8_mode}", *arguments]
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    streams = (channel, None, errors)
    return portable.spawn(
        words, environment, streams, new_session=not in_our_session, blocked=blocked, reset_signals=as_new
    )


def bare_arguments(module: str) -> list[str]:
    """They run the `main` of one of our modules, with only the standard library beside it."""
    code = f"{_BOOTSTRAP}; from {module} import main; main()"
    return ["-S", "-c", code, os.path.dirname(PACKAGE_DIRECTORY)]


def open_descriptors() -> list[int]:
    """One of them was the listing's own, and is closed again."""
    return [int(name) for name in os.listdir("/dev/fd" if sys.platform == "darwin" else "/proc/self/fd")]


def close_all_but(*kept: int) -> None:
    """Close every descriptor above standard error that is not named."""
    if sys.platform == "linux":
        edges = [2, *sorted(descriptor for descriptor in kept if descriptor > 2), 2**31]
        try:
            for below, above in itertools.pairwise(edges):
                if above - below > 1:
                    portable.close_range(below + 1, above - 1)
            return
        except OSError:  # before Linux 5.9, or in a container whose filter is as old
            pass
    for descriptor in set(open_descriptors()) - {0, 1, 2, *kept}:
        os.closerange(descriptor, descriptor + 1)  # noqa: TID251  (it ignores the one that is closed already)


def raise_file_limit() -> None:
    """As far as it goes. macOS calls the hard limit infinite, and may refuse that as a soft one."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = max(soft, min(hard, _OPEN_MAX_ON_MACOS)) if sys.platform == "darwin" else hard
    while most > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
            return
        except (OSError, ValueError):  # above kern.maxfilesperproc
            most //= 2
