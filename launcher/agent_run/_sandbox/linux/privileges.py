"""Giving up privileges, for good."""

import errno
import struct

from agent_run._sandbox.linux import libc

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_CAPBSET_DROP = 24
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
_NO_CAPABILITIES = bytes(24)


def drop_all() -> None:
    """Empty every capability set, check that it took, and forbid gaining any through exec."""
    for capability in range(64):
        try:
            libc.prctl(_PR_CAPBSET_DROP, capability)
        except OSError as error:
            # EINVAL: past the last one that this kernel knows. EPERM: outside a user namespace only root may
            # shrink this set, which under no-new-privileges grants nothing.
            if error.errno != errno.EPERM and (error.errno != errno.EINVAL or capability == 0):
                raise
            break
    libc.syscall("capset", _CAPABILITY_HEADER, _NO_CAPABILITIES)
    held = libc.buffer(b"\xff" * len(_NO_CAPABILITIES))
    libc.syscall("capget", _CAPABILITY_HEADER, held)
    if held.raw != _NO_CAPABILITIES:
        raise PermissionError(errno.EPERM, "capabilities survived being dropped")
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1)


def forbid_inspection() -> None:
    """Keep processes of the same user out of our memory and descriptors."""
    libc.prctl(_PR_SET_DUMPABLE, 0)


def adopt_orphans() -> None:
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def on_death_of_parent(signal_number: int) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal_number)
