"""The supervisor's handle on its warden."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Mapping

from agent_run.control.registry import LiveRun
from agent_run.host.installation import python_arguments
from agent_run.policy.policy import Policy
from agent_run.posix import wire
from agent_run.posix.starting import start_python


class Warden:
    def __init__(self, run: LiveRun, policy: Policy, caller: Mapping[str, str], *, errors: int) -> None:
        self._run = run
        self._channel, theirs = wire.channel_pair()
        with wire.closing([theirs]):
            self._pid = start_python(python_arguments("agent_run.aftermath.warden"), theirs, errors=errors)
        given = {name: value for name, value in policy.env if value is not None}
        self._channel.send_value((run.state.root, run.id, dict(caller), given))

    def finish(self, say: Callable[[str], None], *, may_owe: bool) -> None:
        """Waits while it releases claims and empties the outbox."""
        if may_owe:
            self._channel.send("ended")
            while (said := self._channel.receive())[0]:
                say(said[1])
        else:
            os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._channel.close()
