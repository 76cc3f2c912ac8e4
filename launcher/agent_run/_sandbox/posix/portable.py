"""Calls that CPython leaves out if the machine that built it lacked them, made through the C library.

conda's and uv's Pythons are built on old systems, so they lack these even on a new one. The standard
library's versions are banned in pyproject.toml.
"""

import ctypes
import os
from collections.abc import Iterable, Mapping, Sequence

_libc = ctypes.CDLL(None, use_errno=True)

# Linux's numbers, which are the same on x86_64 and aarch64.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _CLOSE_RANGE = 424, 434, 436
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_XATTR_SIZE_MAX = 65536
F_OFD_GETLK, F_OFD_SETLK, F_SETPIPE_SZ, F_ADD_SEALS = 36, 37, 1031, 1033
F_SEAL_SHRINK, F_SEAL_GROW, F_SEAL_WRITE = 2, 4, 8
_SCHED_GETSCHEDULER = 120 if os.uname().machine == "aarch64" else 145  # the one that differs

_SPAWN_SETPGROUP, _SPAWN_SETSIGDEF, _SPAWN_SETSIGMASK = 2, 4, 8
_SPAWN_SETSID = 0x400 if os.uname().sysname == "Darwin" else 0x80
_OpaqueStruct = ctypes.c_long * 128  # larger than any C library's spawn attributes or signal set


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _syscall(*words: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, words)))


def pidfd_open(pid: int) -> int:
    return _syscall(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _syscall(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def close_range(first: int, last: int) -> None:
    _syscall(_CLOSE_RANGE, first, last, 0)


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def scheduling_policy() -> int:
    """musl's sched_getscheduler always fails."""
    return _syscall(_SCHED_GETSCHEDULER, 0)


# Python 3.11 has these three only with glibc, and so not on Alpine. The arguments are Linux's.
def getxattr(path: str, name: str) -> bytes:
    value = ctypes.create_string_buffer(_XATTR_SIZE_MAX)
    size = _checked(_libc.getxattr(os.fsencode(path), os.fsencode(name), value, ctypes.c_size_t(len(value))))
    return ctypes.string_at(value, size)


def setxattr(path: str, name: bytes, value: bytes, flags: int) -> None:
    _checked(_libc.setxattr(os.fsencode(path), name, value, ctypes.c_size_t(len(value)), flags))


def removexattr(path: str, name: bytes) -> None:
    _checked(_libc.removexattr(os.fsencode(path), name))


def spawn(
    words: Sequence[str],
    environment: Mapping[str, str],
    streams: Sequence[int | None],
    *,
    new_session: bool,
    blocked: Iterable[int] = (),
    reset_signals: bool = False,
) -> int:
    """Start a program with posix_spawn, in a session or a process group of its own, and return its pid.

    `streams` become 0, 1 and 2, in that order. None stands for /dev/null.
    """
    actions, attributes, pid = _OpaqueStruct(), _OpaqueStruct(), ctypes.c_int()
    blocked_set, default_set = _OpaqueStruct(), _OpaqueStruct()
    for number in blocked:
        _libc.sigaddset(blocked_set, number)
    if reset_signals:
        _libc.sigfillset(default_set)
    flags = _SPAWN_SETSIGMASK | _SPAWN_SETSIGDEF | (_SPAWN_SETSID if new_session else _SPAWN_SETPGROUP)
    arguments, variables = _strings(words), _strings([f"{name}={text}" for name, text in environment.items()])
    try:
        _succeed(_libc.posix_spawn_file_actions_init(actions) or _libc.posix_spawnattr_init(attributes))
        for target, stream in enumerate(streams):
            if stream is None:
                _succeed(_libc.posix_spawn_file_actions_addopen(actions, target, b"/dev/null", os.O_RDWR, 0))
            else:
                _succeed(_libc.posix_spawn_file_actions_adddup2(actions, stream, target))
        _succeed(_libc.posix_spawnattr_setsigmask(attributes, blocked_set))
        _succeed(_libc.posix_spawnattr_setsigdefault(attributes, default_set))
        _succeed(_libc.posix_spawnattr_setflags(attributes, ctypes.c_short(flags)))
        error = _libc.posix_spawn(ctypes.byref(pid), arguments[0], actions, attributes, arguments, variables)
        _succeed(error, words[0])
    finally:
        _libc.posix_spawn_file_actions_destroy(actions)
        _libc.posix_spawnattr_destroy(attributes)
    return pid.value


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    """An array that ends in NULL."""
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts))


def _succeed(error: int, filename: str | None = None) -> None:
    if error:
        raise OSError(error, os.strerror(error), filename)
