"""The supervisor's handle on its standby process, which outlives it to run what must follow the run."""

import os
import signal
from collections.abc import Callable

from agent_run._sandbox.host.account import actor
from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.starting import start_python
from agent_run._state.actions import stopping
from agent_run._supervisor.run_state import Launch


class Standby:
    def __init__(self, launch: Launch, *, errors: int) -> None:
        self._store, self._run_id = launch.store, launch.identity.id
        self._channel, theirs = wire.channel_pair()
        with wire.closing([theirs]):
            self._pid = start_python(python_arguments("agent_run._control.standby"), theirs, errors=errors)
        given = {name: value for name, value in launch.policy.env if value is not None}
        self._channel.send_value((self._store.root, self._run_id, launch.request.environment, given))

    def finish(self, say: Callable[[str], None], *, has_ledger: bool) -> None:
        """Waits while it releases claims and empties the outbox. A signal meanwhile stops those."""
        signals: list[int] = []

        def on_signal(number: int, _: object) -> None:
            signal.signal(number, signal.SIG_DFL)
            signals.append(number)
            reason = f"the wrapper got {signal.Signals(number).name}"
            cause = stopping.user_cause("emergency", actor(), reason)
            stopping.dismiss(self._store, [self._run_id], cause, stopping.KillReport())

        if has_ledger:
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
