"""Which calls may be waiting for something other than init. A signal must end those, as it does outside."""

import errno
import os
import stat

from agent_run._sandbox.linux import libc, seccomp, threads

_OPENING = {"open": 0, "creat": 0, "openat": 1, "openat2": 1}  # the position of the path
_RECEIVING = ("accept", "accept4", "recvfrom", "recvmsg", "recvmmsg")
_SENDING = ("connect", "sendto", "sendmsg", "sendmmsg")
# A wait in System V IPC ends with another code than a wait for init. On ARM, a queue's look alike by then.
_ON_A_QUEUE = () if libc.MACHINE == "x86_64" else ("msgrcv", "msgsnd")
_DONT_WAIT = {"recvfrom": 3, "recvmsg": 2, "recvmmsg": 3, "sendto": 3, "sendmsg": 2, "sendmmsg": 3}
_MSG_DONTWAIT = 0x40
_MEMORY_DEVICES = 1  # the major number of /dev/null and the like
_CACHED_LOOKUPS = 50  # a mount anywhere on the machine spoils one


def identity(thread: int, name: str, arguments: list[int]) -> object:
    """Tells a call from the next one, as far as can be: a loop makes them with the same registers."""
    try:
        socket = os.readlink(f"/proc/{thread}/fd/{arguments[0]}") if name == "connect" else None
    except OSError:
        socket = None
    return name, arguments, socket


def may_be_waiting(thread: int, name: str, arguments: list[int], *, looks_let_through: bool) -> bool:
    """True in doubt."""
    try:
        if name in _RECEIVING or (looks_let_through and name in _SENDING):
            return _socket_blocks(thread, name, arguments)
        if looks_let_through and name in _OPENING:
            return _opening_blocks(_opened_path(thread, _OPENING[name], arguments))
    except (OSError, OverflowError, ValueError):
        return True
    return looks_let_through and name in _ON_A_QUEUE


def _socket_blocks(thread: int, name: str, arguments: list[int]) -> bool:
    if name in _DONT_WAIT and arguments[_DONT_WAIT[name]] & _MSG_DONTWAIT:
        return False
    (flags,) = threads.fields(thread, f"fdinfo/{seccomp.as_int(arguments[0])}", b"flags")
    return not int(flags, 8) & os.O_NONBLOCK


def _opened_path(thread: int, position: int, arguments: list[int]) -> bytes:
    directory = seccomp.as_int(arguments[0]) if position else libc.AT_FDCWD
    return threads.absolute(thread, directory, threads.text(thread, arguments[position]))


def _opening_blocks(path: bytes) -> bool:
    for _ in range(_CACHED_LOOKUPS):
        try:
            mode, major = libc.cached_type(path)
        except BlockingIOError:
            continue
        except OSError as error:
            return error.errno != errno.ENOENT
        return stat.S_ISFIFO(mode) or (stat.S_ISCHR(mode) and major != _MEMORY_DEVICES)
    return True
