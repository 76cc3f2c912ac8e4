"""The calls of libSystem that Python does not offer, under their own names."""

import ctypes
import errno
import os
import struct
from ctypes import c_char_p, c_int, c_uint32, c_uint64, c_void_p

PROC_ALL_PIDS, PROC_UID_ONLY = 1, 4
SSTOP, SZOMB = 4, 5
_PROC_PIDTBSDINFO = 3
_PROC_FLAG_INEXIT = 4
_WITH_ZOMBIES = 1
_SANDBOX_FILTER_GLOBAL_NAME = 2
_PID_MAX = 99999
# Of struct proc_bsdinfo: pbi_flags, pbi_status, pbi_comm, pbi_start_tvsec and pbi_start_tvusec.
_BSDINFO = struct.Struct("=II40x16s56xQQ")

_library = ctypes.CDLL("/usr/lib/libSystem.B.dylib", use_errno=True)
_library.proc_listpids.argtypes = (c_uint32, c_uint32, c_void_p, c_int)
_library.proc_pidinfo.argtypes = (c_int, c_int, c_uint64, c_void_p, c_int)
# Only the fixed arguments. That is how ctypes knows the rest for variadic, which arm64 passes on the stack.
_library.sandbox_check.argtypes = (c_int, c_char_p, c_int)
_SANDBOX_CHECK_NO_REPORT = c_int.in_dll(_library, "SANDBOX_CHECK_NO_REPORT").value


class Status:
    __slots__ = ("is_exiting", "name", "started", "state")

    def __init__(self, name: str, state: int, started: int, is_exiting: bool) -> None:
        self.name, self.state, self.started, self.is_exiting = name, state, started, is_exiting


def _failure(call: str) -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number), call)


def proc_listpids(kind: int, which: int) -> list[int]:
    """As of one instant: the living, newest first, and then the zombies."""
    pids = (c_int * (_PID_MAX + 1))()
    size = _library.proc_listpids(kind, which, pids, ctypes.sizeof(pids))
    if size <= 0:
        raise _failure("proc_listpids")
    return [pid for pid in pids[: size // ctypes.sizeof(c_int)] if pid > 0]


def proc_pidinfo(pid: int) -> Status | None:
    """None if there is no such process, or it is halfway into life or out of it."""
    info = ctypes.create_string_buffer(_BSDINFO.size)
    if _library.proc_pidinfo(pid, _PROC_PIDTBSDINFO, _WITH_ZOMBIES, info, _BSDINFO.size) != _BSDINFO.size:
        if ctypes.get_errno() == errno.ESRCH:
            return None
        raise _failure("proc_pidinfo")
    flags, state, name, seconds, microseconds = _BSDINFO.unpack(info.raw)
    text = name.partition(b"\0")[0].decode(errors="backslashreplace")
    return Status(text, state, seconds * 1_000_000 + microseconds, bool(flags & _PROC_FLAG_INEXIT))


def may_look_up(pid: int, name: str) -> bool | None:
    """Whether its sandbox, if it has one, allows it this Mach name. None if there is no answer."""
    kind = _SANDBOX_FILTER_GLOBAL_NAME | _SANDBOX_CHECK_NO_REPORT
    answer: int = _library.sandbox_check(pid, b"mach-lookup", kind, c_char_p(name.encode()))
    return None if answer < 0 else answer == 0


def gethostuuid() -> bytes:
    uuid, five_seconds = ctypes.create_string_buffer(16), struct.pack("qq", 5, 0)
    if _library.gethostuuid(uuid, five_seconds) != 0:
        raise _failure("gethostuuid")
    return uuid.raw


def pthread_fchdir_np(directory: int) -> None:
    """Gives this thread a working directory of its own. -1 takes it away."""
    if _library.pthread_fchdir_np(directory) != 0:
        raise _failure("pthread_fchdir_np")
