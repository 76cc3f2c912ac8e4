"""Tries each protection for real. What counts as denied in a run must have worked outside one."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

import agent_run
from agent_run._cli.doctor.evidence import Evidence, evidence_of, evidence_of_control, evidence_of_error
from agent_run._cli.doctor.report import Check
from agent_run._cli.doctor.targets import Targets, grows, is_locked, probe_command
from agent_run._policy.plan import WITHOUT
from agent_run._supervisor.preparation import Prepared
from agent_run.errors import Error, LaunchError, PolicyError, Unenforceable, describe

Action = tuple[str, Any]

_EVERYTHING = ("workspace_rw", "subprocess", "network")
_TIMEOUT_SECONDS = 60
_QUIET_SECONDS = 0.3
_LIMITS: dict[str, Any] = {"pids": 8, "memory": "1G", "cpus": 1.0}


def _check(name: str, holds: bool, if_so: str, if_not: str) -> Check:
    return Check(name, "holds", if_so) if holds else Check(name, "FAILS", if_not)


class Checker:
    def __init__(self, targets: Targets, prepared: Prepared) -> None:
        self._targets, self._plan, self._facts = targets, prepared.plan, prepared.facts
        self._gaps = prepared.backend.known_gaps(prepared.plan)
        self._options: dict[str, Any] = {"workspace": targets.workspace, "isolation": self._plan.isolation}
        self._evidence: list[Evidence] = []

    def checks(self, directory: str | None) -> list[Check]:
        """`directory` is the one in which the doctor was started, if that still exists."""
        launch = self._gather("launch", self._launch)
        if launch[0].status == "FAILS":
            return launch
        here = self._gather("this-directory", functools.partial(self._directory, directory))
        stopping = self._gather("stop", self._stopping)
        limits = [self._gather(f"--{name}", functools.partial(self._limits, name))[0] for name in _LIMITS]
        # Late, so that in a fresh container its pid is none that a run has inside its own namespace.
        neighbour = self._targets.start_neighbour()
        grants = self._gather("grants", self._grants)
        walls = self._gather("outside-files", functools.partial(self._walls, neighbour))
        secondary = self._gather("protected-paths", functools.partial(self._secondary, neighbour))
        return [*launch, *here, *grants, *walls, *stopping, *secondary, *limits]

    def _gather(self, name: str, make_checks: Callable[[], list[Check]]) -> list[Check]:
        """If they cannot even be made, one check of that name fails in their place."""
        self._evidence = []
        try:
            checks = make_checks()
        except Exception as error:
            checks = [Check(name, "FAILS", describe(error))]
            if not isinstance(error, Error) or not self._evidence:
                self._evidence.append(evidence_of_error(name, error))
        return [replace(c, evidence=tuple(self._evidence)) if c.status == "FAILS" else c for c in checks]

    def _run(self, tried: str, command: list[str], **more: Any) -> agent_run.Result:
        try:
            result = agent_run.run(command, timeout=_TIMEOUT_SECONDS, **self._options | more)
        except LaunchError as error:
            self._evidence.append(evidence_of_error(tried, error))
            raise
        self._evidence.append(evidence_of(tried, result))
        return result

    def _inside(self, actions: list[Action], grants: tuple[str, ...] = (), **more: Any) -> list[bool]:
        tried = f"this Python, to try {[action for action, _ in actions]} with the grants {list(grants)}"
        result = self._run(tried, probe_command("try", actions), grants=grants, **more)
        if result.outcome != "exited":
            detail = result.stderr.decode(errors="replace").strip().rpartition("\n")[2] or result.reason
            raise Error(f"a run cannot start this Python ({detail}). Try: agent-run -- {sys.executable} -V")
        return list(json.loads(result.stdout))

    def _launch(self) -> list[Check]:
        try:
            self._inside([])
        except Error:
            with contextlib.suppress(LaunchError):  # to show whether anything at all starts
                self._run("/bin/sh -c 'echo ok'", ["/bin/sh", "-c", "echo ok"])
            raise
        return [Check("launch", "holds", "a run starts")]

    def _directory(self, directory: str | None) -> list[Check]:
        """The dummy targets are on another file system, perhaps. Nothing is written here, or read."""
        actions: list[Action] = [("list", directory)]
        if directory is None or not all(self._outside(actions)):
            return []
        try:
            (is_listed,) = self._inside(actions, workspace=directory)
        except PolicyError:
            return []  # it can be no workspace, as with the home directory
        return [_check("this-directory", is_listed, "a run can read it", "a run cannot list it")]

    def _outside(self, actions: list[Action]) -> list[bool]:
        done = subprocess.run(probe_command("try", actions), capture_output=True, text=True, errors="replace")
        self._evidence.append(evidence_of_control(done))
        return list(json.loads(done.stdout))

    def _grants(self) -> list[Check]:
        workspace, port = self._targets.workspace, self._targets.port
        actions: list[Action] = [("append", f"{workspace}/file"), ("fork", None), ("tcp", port)]
        tried = ("writing in the workspace", "starting a process", "connecting to the host")
        results = zip(self._inside(actions), self._inside(actions, _EVERYTHING), strict=True)
        return [
            Check(grant, "FAILS", f"{what} works without the grant")
            if without
            else _check(grant, granted, f"{what} takes the grant", f"{what} fails even with the grant")
            for grant, what, (without, granted) in zip(_EVERYTHING, tried, results, strict=True)
        ]

    def _walls(self, neighbour: int) -> list[Check]:
        targets, root = self._targets, self._targets.root
        outside, readable = f"{root}/outside/file", f"{root}/readable/file"
        walls: dict[str, tuple[str, list[Action]]] = {
            "outside-files": ("reading or writing other files", [("read", outside), ("append", readable)]),
            "attributes": (
                "changing their modes, times or sizes",
                [(action, readable) for action in ("chmod", "utime", "truncate")],
            ),
            "home-secrets": ("reading a key in ~/.ssh", [("read", f"{root}/home/.ssh/key")]),
            "launcher-state": ("reading the switch's directory", [("read", f"{root}/state/file")]),
            "host-sockets": ("connecting to a host's Unix socket", [("unix", targets.socket)]),
            "signals": ("signalling an outsider", [("signal", neighbour)]),
        }
        if abstract := targets.abstract_socket:
            walls["abstract-sockets"] = "connecting to one by abstract name", [("unix", abstract)]
            walls["tracing"] = "reading an outsider's environment", [("read", f"/proc/{neighbour}/environ")]
        actions = [action for _, some in walls.values() for action in some]
        grants = (*_EVERYTHING, f"read:{root}/readable")
        results = iter(zip(self._inside(actions, grants), self._outside(actions), strict=True))
        return [self._wall(name, what, [next(results) for _ in some]) for name, (what, some) in walls.items()]

    def _wall(self, name: str, what: str, results: list[tuple[bool, bool]]) -> Check:
        if not all(outside for _, outside in results):
            return Check(name, "FAILS", f"{what} fails outside a run too, so it could not be tried")
        if not any(inside for inside, _ in results):
            return Check(name, "holds", f"{what} is denied")
        if name in self._gaps:
            return Check(name, "missing", *self._gaps[name])
        return Check(name, "FAILS", f"{what} works")

    def _secondary(self, neighbour: int) -> list[Check]:
        targets = self._targets
        actions: list[Action] = [
            ("append", f"{targets.workspace}/.git/hooks/pre-commit"),
            ("read", f"{targets.workspace}/.env"),
            ("see", neighbour),
            ("append", targets.in_shared_temp),
            ("loopback", self._targets.port),
        ]
        hook, secret, is_seen, temp, loopback = self._inside(actions, ("workspace_rw",))
        found = {
            "protected-paths": (not hook, "a git hook cannot be changed"),
            "workspace-secrets": (not secret, "an untracked .env cannot be read"),
            "private-tmp": (temp and not os.path.exists(targets.in_shared_temp), "/tmp is the run's own"),
            "hidden-processes": (not is_seen, "other processes cannot be seen"),
            "private-loopback": (loopback, "the run has a loopback of its own"),
        }
        checks = [
            Check(name, "holds", reason)
            if holds
            else Check(name, "missing" if name in self._plan.missing else "FAILS", WITHOUT[name])
            for name, (holds, reason) in found.items()
        ]
        if problem := self._facts.cgroup_problem:
            return [*checks, Check("cgroup", "missing", WITHOUT["cgroup"], problem[0].upper() + problem[1:])]
        return [*checks, Check("cgroup", "holds", "each attempt gets one")]

    def _stopping(self) -> list[Check]:
        beats = f"{self._targets.workspace}/beats"
        with open(beats, "ab"):
            command = probe_command("daemon", beats)
            run = agent_run.start(command, grants=["workspace_rw", "subprocess"], **self._options)
            try:
                did_start = grows(beats, _TIMEOUT_SECONDS) and is_locked(beats)
                run.pause()
                is_paused = not grows(beats, _QUIET_SECONDS)
            finally:
                run.kill()
            self._evidence.append(evidence_of("a daemon, to pause and kill", run.wait()))
            is_gone = not is_locked(beats)
        if not did_start:
            return [Check(name, "FAILS", "a daemon would not start in a run") for name in ("pause", "stop")]
        how = "the freezer" if self._plan.cgroup else "SIGSTOP, which a hostile program can undo"
        return [
            _check("pause", is_paused, f"a daemon is held, by {how}", "a daemon went on writing"),
            _check("stop", is_gone, "a daemon that left its session is killed", "a daemon outlived the kill"),
        ]

    def _limits(self, name: str) -> list[Check]:
        return [self._limit(name)]

    def _limit(self, name: str) -> Check:
        """Memory and processor limits are only read back: nobody asked for a memory kill on this host."""
        limit, threads = {name: _LIMITS[name]}, 2 * _LIMITS["pids"] if name == "pids" else 0
        try:
            (has_threads,) = self._inside([("threads", threads)], **limit)
        except Unenforceable as error:
            is_same_cause = self._facts.cgroup_problem is not None
            return Check(f"--{name}", "missing", "it is refused", None if is_same_cause else str(error))
        except LaunchError as error:
            return Check(f"--{name}", "FAILS", str(error))
        if name != "pids":
            return Check(f"--{name}", "holds", "the kernel took the limit, and read it back")
        return _check("--pids", not has_threads, "threads past the limit are refused", "more threads started")
