"""What can be learnt of a caller's socket from outside."""

import errno
import os

from agent_run._sandbox.landlock.broker.call import Call, failure, name_of
from agent_run._sandbox.posix import portable


def protocol_and_inode(call: Call) -> tuple[bytes, int]:
    """Of the socket in its first argument."""
    try:
        file = call.file(call.integer(0))
        return portable.getxattr(name_of(file), "system.sockprotoname").rstrip(b"\0"), os.fstat(file).st_ino
    except OSError as error:
        raise failure(errno.EBADF if error.errno == errno.EBADF else errno.ENOTSOCK) from None
