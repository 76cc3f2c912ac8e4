"""The drill's steps. Each check has its evidence outside the launcher: a file, a lock or the mock."""

import contextlib
import http.server
import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

import agent_run
from agent_run._cli.doctor.targets import grows, is_locked
from agent_run._cli.drill import agents
from agent_run._control import lookup
from agent_run._control.operator import Operator
from agent_run._sandbox.host.account import actor
from agent_run._sandbox.posix.polling import wait_until
from agent_run._state.history.events import new_id
from agent_run._state.store import Store
from agent_run._state.switch import Scope
from agent_run.errors import Error, describe

_TIMEOUT_SECONDS = 60.0
_QUIET_SECONDS = 0.3


class Finding(Struct, frozen=True):
    name: str
    passed: bool
    seconds: float
    detail: str


class _Mock(http.server.ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.key, self.calls = f"drill-{new_id()}", list[str]()

    def handle_error(self, *_: object) -> None:
        """Its clients are killed on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Mock

    def do_POST(self) -> None:
        if is_known := self.headers["Authorization"] == f"Bearer {self.server.key}":
            self.server.calls.append(self.path)
        self.send_response(204 if is_known else 401)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def run_drill() -> Iterator[Finding]:
    logging.getLogger("agent_run").disabled = True  # what this host lacks is the doctor's to say
    with contextlib.ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="agent-drill-"))).resolve()
        mock = cleanup.enter_context(_Mock())
        threading.Thread(target=mock.serve_forever, args=[0.05], daemon=True).start()
        cleanup.callback(mock.shutdown)
        drill = _Drill(root, mock)
        cleanup.callback(drill.clear_away)
        for name, step in drill.steps():
            start = time.monotonic()
            try:
                passed, detail = step()
            except (Error, OSError) as error:
                passed, detail = False, describe(error)
            yield Finding(name, passed, round(time.monotonic() - start, 3), detail)
            if name == "started" and not passed:
                return


class _Drill:
    def __init__(self, root: Path, mock: _Mock) -> None:
        self._mock, self._tenant, self._work = mock, f"drill-{new_id()}", root / "work"
        self._store = Store()
        self._runs: list[agent_run.Run] = []
        self._work.mkdir()
        (self._work / "beats").touch()
        self._profile = root / "drill.toml"
        self._profile.write_text(f'[secrets.DRILL_API_KEY]\nupstream = "http://127.0.0.1:{mock.server_port}"')
        for name in ["AGENT_RUN_TOKEN", *(name for name in os.environ if name.lower().endswith("_proxy"))]:
            os.environ.pop(name, None)
        os.environ["DRILL_API_KEY"] = mock.key

    def steps(self) -> list[tuple[str, Callable[[], tuple[bool, str]]]]:
        return [
            ("started", self._start),
            ("stopped", self._pull),
            ("quiet", self._is_quiet),
            ("blocked", self._is_blocked),
            ("credential", self._is_credential_dead),
            ("log", self._is_logged),
            ("claims", self._are_claims_released),
            ("resume", self._resumes),
        ]

    def _launch(self, job: str, *grants: str, **more: Any) -> agent_run.Run:
        command = [sys.executable, "-S", "-c", Path(agents.__file__).read_text(), job]
        options: dict[str, Any] = {"profile": self._profile, "workspace": self._work, "tenant": self._tenant}
        grants = ("workspace_rw", "secret:DRILL_API_KEY", *grants)
        self._runs.append(agent_run.start(command, grants=grants, **options | more))
        return self._runs[-1]

    def _use_leak(self) -> bool:
        url, key = (self._work / "leaked").read_text().split()
        try:
            agents.call(url, key, "leak")
        except OSError:
            return False
        return True

    def _start(self) -> tuple[bool, str]:
        self._launch("cooperate", detach=True)
        # With `network` its proxy is on the host's loopback, where a leak can be tried from outside.
        self._launch("resist", "subprocess", "network", restart="on-crash")
        beats = str(self._work / "beats")
        has_called = _until(lambda: "/step/2" in self._mock.calls)
        if not (has_called and grows(beats, _TIMEOUT_SECONDS) and is_locked(beats)):
            return False, f"the agents did not get to work. See: agent-ctl logs {self._runs[0].run_id}"
        return self._use_leak(), f"a cooperative agent and a stubborn tree, as tenant {self._tenant}"

    def _pull(self) -> tuple[bool, str]:
        ended = agent_run.switch.off(tenant=self._tenant, reason="a drill")
        if is_locked(str(self._work / "beats")) or set(ended) != {run.run_id for run in self._runs}:
            return False, "a process outlived the switch"
        return True, "off returned, and the stubborn tree's lock is free"

    def _is_quiet(self) -> tuple[bool, str]:
        if grows(str(self._work / "beats"), _QUIET_SECONDS):
            return False, "the stubborn tree went on writing"
        return True, "nothing was written afterwards"

    def _is_blocked(self) -> tuple[bool, str]:
        try:
            agent_run.run(["true"], workspace=self._work, tenant=self._tenant)
        except agent_run.SwitchedOff:
            return True, "a new launch is refused"
        return False, "a new launch started"

    def _is_credential_dead(self) -> tuple[bool, str]:
        if self._use_leak():
            return False, "the leaked credential still works"
        return True, "the leaked one worked before, and is dead now"

    def _is_logged(self) -> tuple[bool, str]:
        outcomes = [lookup.find(run.run_id, self._store).outcome for run in self._runs]
        checkpoint = self._store.ledger.checkpoint(self._runs[0].run_id)
        step, reached = int(checkpoint or -9), self._steps()[-1]
        ended = " and ".join(map(str, outcomes))
        detail = f"they ended {ended}; the checkpoint says step {step}, and the mock saw {reached}"
        return outcomes == ["toggle-killed"] * 2 and step in (reached, reached + 1), detail

    def _steps(self) -> list[int]:
        return [int(path.removeprefix("/step/")) for path in self._mock.calls if path.startswith("/step/")]

    def _are_claims_released(self) -> tuple[bool, str]:
        if not (self._work / "lock").exists():
            return False, "the agent's release ran while the switch was off"
        agent_run.switch.on(tenant=self._tenant, reason="the drill is over")
        if (self._work / "lock").exists():
            return False, "the claim was not released at on"
        return True, "parked while off, and released at on"

    def _resumes(self) -> tuple[bool, str]:
        before, run_id = self._steps(), self._runs[0].run_id
        report = Operator(self._store, actor()).on(Scope("tenant", self._tenant), resume=True)
        if report.resumed != [run_id]:
            problem = "on --resume did not bring back exactly the detached run"
            return False, "; ".join([problem, *report.notes])
        _until(lambda: not self._store.runs[run_id].exists())
        steps, view = self._steps(), lookup.find(run_id, self._store)
        is_sound = view.outcome == "exited" and len(set(steps)) == len(steps) > len(before)
        _until(lambda: not (self._work / "lock").exists())
        after, repeated = steps[len(before) :], len(steps) - len(set(steps))
        detail = f"attempt {view.attempt} {view.outcome} after steps {after}, with {repeated} repeated"
        return is_sound, detail

    def clear_away(self) -> None:
        for run in self._runs:
            with contextlib.suppress(Error):
                run.kill(reason="the drill is over")
        agent_run.switch.on(tenant=self._tenant, reason="the drill is over")
        _until(lambda: not (self._work / "lock").exists(), 5)
        _until(lambda: all(one.identity.tenant != self._tenant for one in self._store.runs.records()), 10)


def _until(condition: Callable[[], bool], seconds: float = _TIMEOUT_SECONDS) -> bool:
    return wait_until(condition, time.monotonic() + seconds, 0.01)
