"""The supervisor's handle on its standby process, which outlives it to run what must follow the run."""

import os
import signal
from collections.abc import Callable, Sequence

from agent_run._sandbox.host.account import actor
from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import readable
from agent_run._sandbox.posix.starting import start_python
from agent_run._state.actions import stopping
from agent_run._supervisor.run_state import Launch
from agent_run._supervisor.signals import STOPPING

_SHELL = "/bin/sh"
_WAKE_AT_END_OF_INPUT = 'read -r _; export AGENT_RUN_HOME="$1" AGENT_RUN_ORPHAN="$2"; shift 2; exec "$@"'


class DormantStandby:
    """A shell that becomes a standby only if we die, so that a launch need not start another Python."""

    @staticmethod
    def is_available() -> bool:
        return os.access(_SHELL, os.X_OK)

    def __init__(self, launch: Launch, *, errors: int) -> None:
        theirs, self._lifeline = os.pipe()
        shell = (_SHELL, "-c", _WAKE_AT_END_OF_INPUT, "agent-run", launch.store.root, launch.identity.id)
        arguments = python_arguments("agent_run._control.late_standby")
        with wire.closing([theirs]):
            self._pid = start_python(arguments, theirs, prefix=shell, errors=errors)

    def dismiss(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self._lifeline)


class Standby:
    def __init__(self, launch: Launch, *, errors: int) -> None:
        self._store, self._run_id = launch.store, launch.identity.id
        self._channel, theirs = wire.channel_pair()
        with wire.closing([theirs]):
            self._pid = start_python(python_arguments("agent_run._control.standby"), theirs, errors=errors)
        given = {name: value for name, value in launch.policy.env if value is not None}
        greeting = (self._store.root, self._run_id, launch.request.environment, given)
        # By the time that its Python has started, we may be dead and the run's files deleted.
        with wire.closing(self._store.runs.handles_to_lend(self._run_id)) as handles:
            self._channel.send_value(greeting, handles)
        self._is_recording = False

    def watch_for_end(self, life: str, lock: int) -> None:
        """The run has a snapshot, so its end must be recorded even if we die."""
        self._channel.send(f"watch {life}", [lock])

    def load_repairs(self) -> None:
        """It may have to put protected paths back, and the run may change the launcher's code by then."""
        self._channel.send("load")

    def record_end(self) -> None:
        self._is_recording = self._channel.send("record")

    def finish(self, say: Callable[[str], None], caller: Sequence[int], *, has_ledger: bool) -> None:
        """Waits while it sends the outbox and releases the claims. A signal meanwhile stops those.

        So does a `caller` descriptor that becomes readable, as its caller has gone, but only the outbox.
        """
        signals: list[int] = []

        def on_signal(number: int, _: object) -> None:
            signal.signal(number, signal.SIG_DFL)
            signals.append(number)
            self._stop(f"the wrapper got {signal.Signals(number).name}", with_releases=True)

        if has_ledger:
            heeded = [number for number in STOPPING if signal.getsignal(number) != signal.SIG_IGN]
            earlier = {number: signal.signal(number, on_signal) for number in heeded}
            self._channel.send("ended")
            while True:
                if self._channel.fileno() not in readable([self._channel.fileno(), *caller]):
                    caller = ()
                    self._stop("its caller cancelled it, dropped it or died", with_releases=False)
                elif (said := self._channel.receive())[0]:
                    say(said[1])
                else:
                    break
            for number, handler in earlier.items():
                signal.signal(number, handler)
        elif self._is_recording:
            self._channel.send("leave")
        else:
            os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._channel.close()
        for received in signals:
            signal.raise_signal(received)

    def _stop(self, reason: str, *, with_releases: bool) -> None:
        store, report = self._store, stopping.KillReport()
        cause = stopping.user_cause("emergency", actor(), reason)
        running = [record for record in store.runs.records() if record.identity.for_run == self._run_id]
        stopping.dismiss(store, [self._run_id], cause, report)
        releases = [record for record in running if with_releases and not record.identity.is_deferred]
        stopping.kill_runs(store, releases, cause, report)
