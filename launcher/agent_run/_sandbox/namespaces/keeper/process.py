"""The keeper's life. It joins the run's user and mount namespaces, where it may mount, but has no pid there.

Whatever goes wrong in it ends the run: it kills init, and init ends the run if the keeper dies.
"""

from __future__ import annotations

import os
import resource
import select
import signal
import struct

from agent_run._sandbox.linux import libc, privileges
from agent_run._sandbox.namespaces.keeper.guards import Guards
from agent_run._sandbox.namespaces.keeper.notices import Notices
from agent_run._sandbox.namespaces.stand_ins import Backstage
from agent_run._sandbox.posix import portable, wire
from agent_run.errors import describe

_SLICE_NANOSECONDS = 500_000


def keep(init: wire.Channel, supervisor: wire.Channel, init_exit: int) -> None:
    """Returns when init has gone. Init sends one message, before any code of the run's has started."""
    try:
        _ask_to_run_first()
        notices = Notices()
        upkeep, descriptors = init.receive_value()
        if upkeep is not None:
            *namespaces, backstage = descriptors
            _join(namespaces)
            guards = Guards(upkeep, Backstage(backstage))
            init.send("watching")
            _serve(guards, notices, init_exit)
    except Exception as error:
        supervisor.send(f"unguarded {describe(error)}", wait=False)
        portable.pidfd_send_signal(init_exit, signal.SIGKILL)


def _ask_to_run_first() -> None:
    """Since Linux 6.12, a process with a short time slice takes the processor as soon as it wakes."""
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, _SLICE_NANOSECONDS, 0, 0)
    try:
        libc.syscall("sched_setattr", 0, attributes, 0)
    except OSError:
        return  # it then waits its turn


def _join(namespaces: list[int]) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.umask(0o022)
    with wire.closing(namespaces):
        for namespace in namespaces:
            libc.syscall("setns", namespace, 0)
    privileges.forbid_inspection()


def _serve(guards: Guards, notices: Notices, init_exit: int) -> None:
    poller = select.poll()
    poller.register(notices.descriptor, select.POLLIN)
    poller.register(init_exit, select.POLLIN)
    while init_exit not in dict(poller.poll()):
        descriptors = notices.read()
        if descriptors is None:
            guards.check_all()
        for descriptor in descriptors or ():
            guards.on_notice(descriptor)
