"""The keeper's life. It joins the run's user and mount namespaces, where it may mount, but has no pid there.

Whatever goes wrong in it ends the run: init does that as soon as the keeper fails or dies.
"""

from __future__ import annotations

import os
import resource
import select
import signal
import struct
import time

from agent_run._sandbox.linux import libc, privileges
from agent_run._sandbox.namespaces.keeper.guards import Guards
from agent_run._sandbox.namespaces.keeper.notices import Notices
from agent_run._sandbox.namespaces.stand_ins import Backstage
from agent_run._sandbox.posix import portable, wire
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.reactor import Reactor
from agent_run.errors import describe

_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_SLICE_NANOSECONDS = 600_000
_RECHECK_SECONDS = 0.1
_REHEARSAL_SECONDS = 0.02
_INIT_TIMEOUT_SECONDS = 5


def keep(init: wire.Channel, supervisor: wire.Channel, init_exit: int) -> None:
    """Returns when init has gone. No command starts until the supervisor has heard "caught-up"."""
    try:
        # `pkill python` on the host is not meant for it, and the supervisor decides what SIGTERM does.
        libc.set_name(b"agent-keeper")
        signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED)
        _ask_to_run_first()
        notices = Notices()
        upkeep, descriptors = init.receive_value()
        if upkeep is not None:
            *namespaces, mount_table, backstage = descriptors
            _join(namespaces)
            guards = Guards(upkeep, Backstage(backstage), notices)
            _Service(guards, notices, supervisor, mount_table).run(init_exit)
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


class _Service:
    def __init__(self, guards: Guards, notices: Notices, supervisor: wire.Channel, mount_table: int) -> None:
        self._guards, self._notices, self._supervisor = guards, notices, supervisor
        self._reactor, self._is_over = Reactor(), False
        self._reactor.watch(notices.descriptor, lambda _: self._on_notices())
        self._reactor.watch(supervisor.fileno(), lambda _: self._catch_up())
        # A change made on another machine, as over NFS, gives no notice. But the loss of the mount shows.
        self._reactor.watch(mount_table, lambda _: self._check_soon(), select.POLLPRI)
        self._is_check_due = self._is_poll_due = False
        # Not at once: the launch waits for the keeper, and many runs are over by then.
        self._reactor.call_at(time.monotonic() + _REHEARSAL_SECONDS, guards.rehearse)
        if not notices.are_supported:
            self._check_soon()

    def run(self, init_exit: int) -> None:
        self._reactor.watch(init_exit, lambda _: self._stop())
        while not self._is_over:
            if self._guards.needs_polling and not self._is_poll_due:
                self._is_poll_due = True
                self._reactor.call_at(time.monotonic() + _RECHECK_SECONDS, self._poll)
            self._reactor.turn()

    def _poll(self) -> None:
        self._is_poll_due = False
        self._guards.poll()

    def _stop(self) -> None:
        self._is_over = True

    def _on_notices(self) -> None:
        descriptors = self._notices.read()
        if descriptors is None:
            self._guards.check_all()
        for descriptor in descriptors or ():
            self._guards.on_notice(descriptor)

    def _catch_up(self) -> None:
        if not self._supervisor.receive()[0]:
            self._reactor.forget(self._supervisor.fileno())
        self._on_notices()
        self._guards.poll()
        self._supervisor.send("caught-up", wait=False)

    def _check_soon(self) -> None:
        """Not at once: a notice is usually on its way, and says where to look."""
        if not self._is_check_due:
            self._is_check_due = True
            self._reactor.call_at(time.monotonic() + _RECHECK_SECONDS, self._check)

    def _check(self) -> None:
        self._is_check_due = False
        self._guards.check_all()
        if not self._notices.are_supported:
            self._check_soon()
