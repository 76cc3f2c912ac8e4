"""The caller's warm workers. They are started with posix_spawn, so the caller is never forked."""

import contextlib
import functools
import os
import signal
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec

from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.starting import start_python
from agent_run._sandbox.system import caller, processes
from agent_run._supervisor.client.watchdog import Watchdog, WatchedChannel, continue_if_stopped
from agent_run._supervisor.request import LaunchRequest
from agent_run.errors import Unenforceable

_MAX_IDLE = 4
_ARGUMENTS = python_arguments("agent_run._supervisor.worker.main", as_orphan=True)


class Worker:
    channel: wire.Channel
    process: processes.ProcessId  # known once it has finished a run

    def __init__(self) -> None:
        if sys.platform not in ("linux", "darwin"):
            raise Unenforceable(f"there is no backend for {sys.platform}. Use Linux or macOS")
        self.inherited_state = _inherited_state()
        ours, theirs = wire.channel_pair()
        with wire.closing([theirs, *caller.introduction()]) as (_, *ourselves):
            starter = start_python(_ARGUMENTS, theirs)
            self._starter: int | None = starter
            self.channel = WatchedChannel(
                ours.detach(), Watchdog(functools.partial(_continue_group, starter))
            )
            self.channel.send_value(os.getpid(), ourselves)

    def send(self, request: LaunchRequest, streams: Sequence[int]) -> None:
        self.channel.send_value(msgspec.to_builtins(request), streams)

    def watch_with(self, watchdog: Watchdog) -> None:
        if isinstance(self.channel, WatchedChannel):
            self.channel.watchdog = watchdog

    def reap_starter(self) -> None:
        """For once the worker has answered, when this no longer has to wait."""
        if self._starter is not None:
            with contextlib.suppress(ChildProcessError):
                while os.WIFSTOPPED(os.waitpid(self._starter, os.WUNTRACED)[1]):
                    _continue_group(self._starter)
            self._starter = None

    def close(self) -> None:
        self.channel.close()
        if self.inherited_state[0] == os.getpid():
            self.reap_starter()

    def __del__(self) -> None:
        if hasattr(self, "channel"):
            self.channel.close()


def _continue_group(starter: int) -> None:
    """A new worker has yet to say who it is. But it is in its starter's group, which is ours until reaped."""
    with contextlib.suppress(OSError):
        os.killpg(starter, signal.SIGCONT)


def _inherited_state() -> tuple[int, int, int, bytes]:
    """A worker will do only while the caller is still the same process, account and cgroup."""
    return os.getpid(), os.geteuid(), os.getegid(), caller.placement()


_idle: deque[Worker] = deque()  # append and pop are atomic, so there is no lock for a fork to copy


def take() -> Worker:
    with contextlib.suppress(IndexError):
        while worker := _idle.pop():
            if worker.inherited_state == _inherited_state() and not is_readable(worker.channel.fileno()):
                if continue_if_stopped(process := worker.process):
                    worker.watch_with(Watchdog(lambda: process))
                    return worker
                processes.send_signal(process, signal.SIGKILL)
            worker.close()
    return Worker()


def give_back(worker: Worker, process: dict[str, Any]) -> None:
    worker.process = msgspec.convert(process, processes.ProcessId)
    if len(_idle) < _MAX_IDLE:
        _idle.append(worker)
    else:
        worker.close()
