"""The supervisor's handle on its standby."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Mapping

from agent_run._policy.policy import Policy
from agent_run._sandbox.host.account import actor
from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.starting import start_python
from agent_run._state.actions.stopping import kill_runs, user_cause
from agent_run._state.history.history import History
from agent_run._state.live.run import LiveRun, live_records
from agent_run.errors import Error


class Standby:
    def __init__(self, run: LiveRun, policy: Policy, caller: Mapping[str, str], *, errors: int) -> None:
        self._run = run
        self._channel, theirs = wire.channel_pair()
        with wire.closing([theirs]):
            self._pid = start_python(python_arguments("agent_run._control.standby"), theirs, errors=errors)
        given = {name: value for name, value in policy.env if value is not None}
        self._channel.send_value((run.state.root, run.id, dict(caller), given))

    def finish(self, journal: History, say: Callable[[str], None], *, may_owe: bool) -> None:
        """Waits while it releases claims and empties the outbox. A signal meanwhile stops those."""
        signals: list[int] = []

        def on_signal(number: int, _: object) -> None:
            signal.signal(number, signal.SIG_DFL)
            signals.append(number)
            self._call_off(journal, f"the wrapper got {signal.Signals(number).name}")

        if may_owe:
            earlier = {number: signal.signal(number, on_signal) for number in (signal.SIGTERM, signal.SIGINT)}
            self._channel.send("ended")
            while (said := self._channel.receive())[0]:
                say(said[1])
            for number, handler in earlier.items():
                signal.signal(number, handler)
        else:
            os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._channel.close()
        for received in signals:
            signal.raise_signal(received)

    def _call_off(self, journal: History, reason: str) -> None:
        with contextlib.suppress(Error, OSError):
            journal.open().dismiss(self._run.id)
        errands = [r for r in live_records(self._run.state) if r.identity.for_run == self._run.id]
        kill_runs(self._run.state, errands, user_cause("emergency", actor(), reason))
