"""agent_run._sandbox.macos.libsystem, answered from Linux's /proc."""

import ctypes
import errno
import os
import resource
from collections import namedtuple

from agent_run._sandbox.macos import kernel

PROC_ALL_PIDS, PROC_UID_ONLY = 1, 4
SSTOP, SZOMB = 4, 5
Status = namedtuple("Status", "name state started is_exiting")
_CLONE_FS, _PF_EXITING = 0x200, 4
_directory_of_process = []


def _limits(pid, which):
    try:
        return kernel.prlimit(pid, which)
    except OSError:
        return None, None


def proc_listpids(kind, which):
    if kernel.fault == "no-listing":
        raise OSError(errno.EPERM, "Operation not permitted", "proc_listpids")
    pids = sorted((int(name) for name in os.listdir("/proc") if name.isdigit()), reverse=True)
    return [pid for pid in pids if _limits(pid, kernel.MACHINE)[1] == kernel.machine]


def proc_pidinfo(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            head, _, tail = file.read().rpartition(")")
    except OSError:
        return None
    fields = tail.split()
    state = {"T": SSTOP, "Z": SZOMB, "X": SZOMB}.get(fields[0], 2)
    return Status(head.partition("(")[2], state, int(fields[19]), bool(int(fields[6]) & _PF_EXITING))


def may_look_up(pid, name):
    command, run = _limits(pid, kernel.PROFILE)
    if run is None:
        return None
    if kernel.fault == "everyone-matches":
        return not name.endswith(".control")
    if run == resource.RLIM_INFINITY:
        return True
    return kernel.fault != "no-marker" and kernel.number_for(name) in (command, run >> 32 & 0xFFFFFFFF)


def gethostuuid():
    return bytes(range(16))


def pthread_fchdir_np(directory):
    ctypes.CDLL(None).unshare(_CLONE_FS)
    if directory == -1:
        os.chdir(_directory_of_process[0])
    else:
        _directory_of_process.append(os.getcwd())
        os.fchdir(directory)
