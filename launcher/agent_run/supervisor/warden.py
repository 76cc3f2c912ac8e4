"""The supervisor's handle on its warden."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping

from agent_run.control.registry import LiveRun
from agent_run.host.installation import python_arguments
from agent_run.posix import wire
from agent_run.posix.starting import start_python


class Warden:
    def __init__(self, run: LiveRun, caller: Mapping[str, str], *, errors: int) -> None:
        self._run = run
        self._channel, theirs = wire.channel_pair()
        with wire.closing([theirs]):
            self._pid = start_python(python_arguments("agent_run.service.warden"), theirs, errors=errors)
        self._channel.send_value((run.state.root, run.id, dict(caller)))

    def dismiss(self) -> None:
        """After a fault of the supervisor's the record is still there, and the warden takes over."""
        if not self._run.exists():
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._channel.close()
