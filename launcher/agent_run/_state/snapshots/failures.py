"""Why a snapshot was not taken or cannot be used, and how a long job hears that it should give up."""

import errno
import time
from collections.abc import Callable

from agent_run.errors import LaunchError

_ASK_EVERY_SECONDS = 0.02
OUR_OWN_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # these say nothing about the file


class SnapshotError(LaunchError):
    code = "snapshot"


class TooLarge(SnapshotError):
    """The tree is past the limit."""


class Interrupted(SnapshotError):
    """The caller no longer wants the snapshot."""


class TooNew(SnapshotError):
    """A newer release took the snapshot."""


class Damaged(SnapshotError):
    """Something in the store is missing, or is not what was stored."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Interruption:
    """`check` is cheap enough to call for every file."""

    def __init__(self, is_unwanted: Callable[[], bool] = lambda: False) -> None:
        self._is_unwanted, self._next = is_unwanted, 0.0

    def check(self) -> None:
        if (now := time.monotonic()) >= self._next:
            if self._is_unwanted():
                raise Interrupted("the snapshot was interrupted")
            self._next = now + _ASK_EVERY_SECONDS
