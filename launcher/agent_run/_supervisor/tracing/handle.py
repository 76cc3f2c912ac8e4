"""The supervisor's end of a trace: it starts a judge for each attempt, and logs what that finds."""

from __future__ import annotations

import os
import pickle
import signal
import time
from collections.abc import Iterable
from typing import Any

from agent_run._policy.lifecycle.model import Log
from agent_run._policy.tracing import summary
from agent_run._policy.tracing.access import FileDenial
from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.posix import trace_records, wire
from agent_run._sandbox.posix.polling import is_readable, wait_until
from agent_run._sandbox.posix.starting import start_python
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.run_state import RunState
from agent_run._supervisor.stop_lookout import StopLookout
from agent_run._text import storable

# How long the judge gets for what is left, once the run's processes are gone.
_SECONDS_TO_FINISH, _SECONDS_AFTER_A_STOP = 10.0, 0.5
_SECONDS_TO_DIE = 0.1
_ACTIONS = {"exec": "exec", "read": "read", "write": "create"}
_CUT = "some calls came too fast, or had too long a path, to be looked at"
_LAUNCHER = b"agent-run"


class Trace:
    """What the attempts of one run have found."""

    def __init__(self, run: RunState) -> None:
        self.run = run
        self.denials: list[FileDenial] = []
        self.gaps: dict[str, None] = {}
        self.homes: tuple[str, ...] | None = None  # None until a command has started

    def summary(self) -> list[str]:
        if self.homes is None:
            return []
        gaps = [f"the trace is incomplete: {'; '.join(self.gaps)}"] if self.gaps else []
        found = summary.summary(self.denials, self.run.identity.id, self.homes)
        return [*gaps, *(found if self.denials or not gaps else [])]


class JudgeHandle:
    """Records go from init straight to the judge, so a supervisor that stalls does not hold the run up."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._run = trace, trace.run
        self._gaps: list[str] = []
        self._used: dict[str, Any] | None = None
        self._channel, theirs = wire.channel_pair()
        with wire.closing([theirs]):
            arguments = python_arguments("agent_run._supervisor.tracing.judge")
            self._pid = start_python(arguments, theirs, as_new=True)
        self._reader, self.pipe = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self.pipe, False)
        self._has_begun = self._is_gone = False

    def begin(self, prepared: Prepared, proxy_ports: Iterable[int]) -> None:
        """The command is about to start."""
        self._has_begun, self._trace.homes = True, prepared.facts.homes
        launch = pickle.dumps(
            (
                prepared.policy,
                prepared.facts,
                prepared.plan,
                list(proxy_ports),
                self._trace.denials,
                time.time(),
            )
        )
        self._channel.send_value(launch, [self._reader])
        self._run.reactor.watch(self._channel.fileno(), lambda _: self._read_message())

    def on_command(self, spec: wire.CommandSpec) -> None:
        """Init cannot read a command's own process before its exec, so what that is to do is told here."""
        cwd, word, action = spec["cwd"], spec["words"][0], _ACTIONS[spec["action"]]
        self._record("probe", cwd)
        if action == "exec" and "/" not in word:
            folders = spec["environment"].get("PATH", "").split(":")
            self._record("search", word, ":".join(os.path.join(cwd, folder) for folder in folders)[:3000])
            return
        path = os.path.join(cwd, word)
        if action == "create":
            for end in (index for index in range(1, len(path)) if path[index] == "/"):
                self._record("make", path[:end])
        self._record(action, path)

    def _record(self, action: str, path: str, detail: str = "") -> None:
        record = trace_records.encode(action, True, os.fsencode(path), _LAUNCHER, os.fsencode(detail))
        try:
            os.write(self.pipe, record if record and "\0" not in path + detail else b"")
        except OSError:
            self.on_cut()

    def on_cut(self) -> None:
        if _CUT not in self._gaps:
            self._gaps.append(_CUT)

    def _read_message(self) -> None:
        message = self._channel.receive_value()[0]
        if message and message[0] == "denied":
            denials = [FileDenial(*row) for row in message[1]]
            self._trace.denials += denials
            self._run.log(*map(_denial_log, denials))
            return
        if message and message[0] == "log":
            log = Log(*message[1])
            if log.fields["grant"] not in map(str, self._run.policy.grants):  # allowed since the launch
                self._run.log(log)
            return
        self._is_gone = True
        self._run.reactor.forget(self._channel.fileno())
        if message:
            self._used, gaps = message[1]
            self._gaps += gaps

    def finish(self) -> None:
        """For when the attempt's processes are gone."""
        self._channel.stop_sending()
        if self._has_begun:
            self._wait_for_findings()
            self._log_usage()
        self._run.reactor.forget(self._channel.fileno())
        self._channel.close()
        os.close(self._reader)
        os.close(self.pipe)
        os.kill(self._pid, signal.SIGKILL)
        # One that hangs in the kernel is left to die when it can.
        wait_until(lambda: os.waitpid(self._pid, os.WNOHANG)[0], time.monotonic() + _SECONDS_TO_DIE)

    def _wait_for_findings(self) -> None:
        lookout, began = StopLookout(self._run), time.monotonic()
        while not self._is_gone:
            is_stopped = self._run.lifecycle.cause is not None or lookout.sees_a_stop()
            if time.monotonic() > began + (_SECONDS_AFTER_A_STOP if is_stopped else _SECONDS_TO_FINISH):
                return
            if is_readable(self._channel.fileno(), 0.05):
                self._read_message()

    def _log_usage(self) -> None:
        if self._used is None:
            self._gaps.append("looking the files up on the host did not finish")
        self._trace.gaps |= dict.fromkeys(self._gaps)
        used = self._used or {"links": [], "read": [], "written": [], "grants": []}
        reason = f"it used {', '.join(used['grants']) or 'no grant that a trace can see'}"
        if self._gaps:
            reason += f". The trace is incomplete: {storable('; '.join(self._gaps))}"
        self._run.log(Log("used", None, reason, used | {"complete": not self._gaps}))


def _denial_log(denial: FileDenial) -> Log:
    fields = {"path": storable(denial.path), "grant": denial.grant, "program": storable(denial.program)}
    marks = {"guard": denial.guard, "routine": denial.is_routine}
    return Log("denied", denial.code, storable(summary.reason_for(denial)), fields | marks)
