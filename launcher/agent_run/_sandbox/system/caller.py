"""For the process that calls the launcher: who and where it is, and how it reaches the state directory."""

import contextlib
import os
import sys
from collections.abc import Iterator

from agent_run._sandbox.posix.wire import closing, new_socket
from agent_run.errors import Unenforceable

if sys.platform == "darwin":
    from agent_run._sandbox.macos import caller as _own
else:
    from agent_run._sandbox.linux import caller as _own

DIRECTORY_HANDLE = _own.DIRECTORY_HANDLE
introduction, watch_caller = _own.introduction, _own.watch_caller
machine_id, placement, umask = _own.machine_id, _own.placement, _own.umask
reached_through, die_with_parent = _own.reached_through, _own.die_with_parent
variable_of_ancestors = _own.variable_of_ancestors
_LONGEST_ADDRESS = 103  # on macOS. Linux takes 4 more


def check_host() -> None:
    """Choosing a backend refuses the same hosts, but on some a launch would crash before it got there."""
    if sys.platform == "linux":
        from agent_run._sandbox.linux import machine

        if cause_and_fix := machine.problem(machine.read()):
            raise Unenforceable(". ".join(cause_and_fix))


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """A name for a socket that fits in an address, however deep its directory lies."""
    directory, name = os.path.split(path)
    with closing([os.open(directory, DIRECTORY_HANDLE)]) as (descriptor,), reached_through(descriptor) as way:
        yield f"{way}/{name}"


def connect(path: str) -> int:
    """Returns the descriptor for a Channel to whoever listens there."""
    connection = new_socket()
    try:
        if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
            connection.connect(path)
        else:
            with short_path(path) as address:
                connection.connect(address)
        return connection.detach()
    finally:
        connection.close()
