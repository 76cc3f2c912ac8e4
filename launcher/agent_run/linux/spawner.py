"""The spawner: a small, single-threaded process that creates each attempt's init.

Init is a copy of this process, so this one holds no secret, loads only the standard library, and has
imported all that init will need before any root directory changes.
"""

from __future__ import annotations

import os

from agent_run.errors import describe
from agent_run.linux import command, init, libc, namespaces, wire
from agent_run.linux.wire import Channel


def main() -> None:
    """Serves the supervisor on standard input, until it goes."""
    libc.close_all_but()
    command.reset_inherited_signals()
    os.chdir("/")
    supervisor = Channel(os.dup(0))
    os.dup2(1, 0)
    while True:
        word, wanted, descriptors = supervisor.receive()
        if not word:
            os._exit(0)
        reply = _spawn(wanted.split(), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        supervisor.send(reply)


def _spawn(wanted: list[str], channel: int, supervisor_pidfd: int, cgroup: int | None = None) -> str:
    flags = sum(namespaces.CLONE_FLAGS[name] for name in wanted)
    ids_are_mapped, announcer = os.pipe()
    with wire.closing([ids_are_mapped, announcer]):
        return _clone(flags, cgroup, [channel, supervisor_pidfd, ids_are_mapped])


def _clone(flags: int, cgroup: int | None, kept: list[int]) -> str:
    channel, supervisor_pidfd, ids_are_mapped = kept
    try:
        # As the supervisor's own child, init can be waited for there, and its pid cannot be reused early.
        pid = libc.clone3(flags | libc.CLONE_PARENT, exit_signal=0, cgroup=cgroup)
    except OSError as error:
        return f"failed 0 {describe(error)}"
    if pid == 0:
        try:
            libc.close_all_but(*kept)
            os.read(ids_are_mapped, 1)  # returns when the spawner closes its end
            os.close(ids_are_mapped)
            init.main(Channel(channel), supervisor_pidfd)
        finally:
            os._exit(1)
    try:
        namespaces.map_ids(pid)
    except OSError as error:
        return f"failed {pid} mapping user ids: {error.strerror}"
    return f"spawned {pid}"
