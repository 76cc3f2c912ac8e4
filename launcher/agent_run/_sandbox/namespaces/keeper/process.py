"""The keeper's life. It joins the run's user and mount namespaces, where it may mount, but has no pid there.

Whatever goes wrong in it ends the run: init does that as soon as the keeper fails or dies.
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
from agent_run._sandbox.posix.polling import is_readable
from agent_run.errors import describe

_SLICE_NANOSECONDS = 500_000
_RECHECK_MILLISECONDS = 100
_INIT_TIMEOUT_SECONDS = 5


def keep(init: wire.Channel, supervisor: wire.Channel, init_exit: int) -> None:
    """Returns when init has gone. Init sends one message, before any code of the run's has started."""
    try:
        _ask_to_run_first()
        notices = Notices()
        upkeep, descriptors = init.receive_value()
        if upkeep is not None:
            *namespaces, mount_table, backstage = descriptors
            _join(namespaces)
            guards = Guards(upkeep, Backstage(backstage), notices)
            init.send("watching")
            _serve(guards, notices, supervisor, mount_table, init_exit)
    except Exception as error:
        init.send(f"failed {describe(error)}", wait=False)
        if not is_readable(init_exit, _INIT_TIMEOUT_SECONDS):  # it is frozen with a paused run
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


def _serve(
    guards: Guards, notices: Notices, supervisor: wire.Channel, mount_table: int, init_exit: int
) -> None:
    poller = select.poll()
    for descriptor in (notices.descriptor, supervisor.fileno(), init_exit):
        poller.register(descriptor, select.POLLIN)
    # A change made on another machine, as over NFS, gives no notice. But the loss of the mount shows here.
    poller.register(mount_table, select.POLLPRI)
    while True:
        ready = dict(poller.poll(None if notices.are_supported else _RECHECK_MILLISECONDS))
        if init_exit in ready:
            return
        descriptors = notices.read()
        for descriptor in descriptors or ():
            guards.on_notice(descriptor)
        if descriptors is None or mount_table in ready:
            guards.check_all()
        if supervisor.fileno() in ready:
            if not supervisor.receive()[0]:
                poller.unregister(supervisor.fileno())
            supervisor.send("caught-up", wait=False)
