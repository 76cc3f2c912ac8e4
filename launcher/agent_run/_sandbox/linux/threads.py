"""What init can learn from /proc about a thread of the run."""

import os
import signal
from collections.abc import Iterable

from agent_run._sandbox.linux import libc

_PATH_MAX = 4096
_OWN_PROCESS = (b"/proc/self/", b"/proc/thread-self/")
_LINKS_WITH_ONE_THREAD = 3
_IGNORED_BY_DEFAULT = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)


def read(thread: int, name: str, size: int, offset: int = 0) -> bytes:
    file = os.open(f"/proc/{thread}/{name}", os.O_RDONLY)
    try:
        return os.pread(file, size, offset)
    finally:
        os.close(file)


def memory(thread: int, address: int, size: int) -> bytes:
    return read(thread, "mem", size, address)


def text(thread: int, address: int) -> bytes:
    return memory(thread, address, _PATH_MAX).partition(b"\0")[0]


def fields(thread: int, name: str, *keys: bytes) -> list[bytes]:
    content = read(thread, name, 1 << 16)
    return [content.partition(b"\n" + key + b":")[2].partition(b"\n")[0] for key in keys]


def catches(thread: int, signal_number: int) -> bool:
    (caught,) = fields(thread, "status", b"SigCgt")
    return bool(int(caught, 16) >> signal_number - 1 & 1)


def ignores(thread: int, signal_number: int) -> bool:
    (ignored,) = fields(thread, "status", b"SigIgn")
    if int(ignored, 16) >> signal_number - 1 & 1:
        return True
    return signal_number in _IGNORED_BY_DEFAULT and not catches(thread, signal_number)


def siblings(thread: int) -> list[int]:
    """All the threads of its process."""
    return [int(name) for name in os.listdir(f"/proc/{thread}/task")]


def is_alone(thread: int) -> bool:
    try:
        return os.stat(f"/proc/{thread}/task").st_nlink == _LINKS_WITH_ONE_THREAD
    except OSError:
        return False


def dead_followers(candidates: Iterable[int]) -> list[int]:
    """Those that have exited, and are not the first thread of their process."""
    found = []
    for thread in candidates:
        try:
            state, process = fields(thread, "status", b"State", b"Tgid")
            if b"Z" in state and int(process) != thread:
                found.append(thread)
        except (OSError, ValueError):
            continue
    return found


def absolute(thread: int, directory: int, path: bytes) -> bytes:
    """Without a leading slash if it starts from something that has no path, such as a pipe."""
    if path.startswith(b"/dev/fd/"):
        path = b"/proc/self" + path[4:]
    if path.startswith(_OWN_PROCESS):
        _, _, _, link, *rest = path.split(b"/")
        if link == b"cwd":
            directory, path = libc.AT_FDCWD, b"/".join([b".", *rest])
        elif link == b"root":
            path = b"/" + b"/".join(rest)
        elif link == b"fd" and rest[1:] and rest[0].isdigit():
            directory, path = int(rest[0]), b"/".join([b".", *rest[1:]])
    if path.startswith(b"/"):
        return path
    start = os.readlink(
        b"/proc/%d/%s" % (thread, b"cwd" if directory == libc.AT_FDCWD else b"fd/%d" % directory)
    )
    return start + b"/" + path if path else start
