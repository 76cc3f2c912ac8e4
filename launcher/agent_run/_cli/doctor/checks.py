"""Tries each protection for real. What counts as denied in a run must have worked outside one."""

import json
import logging
import os
import subprocess
import sys
from typing import Any, Literal

from msgspec import Struct

import agent_run
from agent_run._cli.doctor.targets import Targets, grows, is_locked, prepared_targets, probe_command
from agent_run._policy.plan import WITHOUT
from agent_run._sandbox import backends
from agent_run._sandbox.host.resolve import resolve_policy
from agent_run._state.store import Store
from agent_run._supervisor.preparation import Prepared, preview
from agent_run._supervisor.request import LaunchRequest
from agent_run.errors import SEE_DOCTOR, Error, LaunchError, Unenforceable

Status = Literal["holds", "missing", "FAILS"]  # missing: the launcher says so itself
Action = tuple[str, Any]

_EVERYTHING = ("workspace_rw", "subprocess", "network")
_TIMEOUT_SECONDS = 60
_QUIET_SECONDS = 0.3
_LIMITS: dict[str, Any] = {"pids": 8, "memory": "1G", "cpus": 1.0}


class Check(Struct, frozen=True):
    name: str
    status: Status
    reason: str
    fix: str | None = None


def _check(name: str, holds: bool, if_so: str, if_not: str) -> Check:
    return Check(name, "holds", if_so) if holds else Check(name, "FAILS", if_not)


def plan_for(targets: Targets, isolation: str) -> Prepared:
    """Raises Unenforceable if this host cannot have that backend."""
    policy = resolve_policy({"workspace": targets.workspace, "isolation": isolation}, None, ["true"], "/")
    return preview(policy, LaunchRequest(cwd="/", environment=dict(os.environ), umask=0o022), Store())


class Checker:
    def __init__(self, targets: Targets, prepared: Prepared) -> None:
        self._targets, self._plan, self._facts = targets, prepared.plan, prepared.facts
        self._gaps = prepared.backend.known_gaps(prepared.plan)
        self._options: dict[str, Any] = {"workspace": targets.workspace, "isolation": self._plan.isolation}

    def checks(self) -> list[Check]:
        stopping, limits = self._stopping(), [self._limit(name) for name in _LIMITS]
        # Late, so that in a fresh container its pid is none that a run has inside its own namespace.
        neighbour = self._targets.start_neighbour()
        return [*self._grants(), *self._walls(neighbour), *stopping, *self._secondary(neighbour), *limits]

    def _inside(self, actions: list[Action], grants: tuple[str, ...] = (), **more: Any) -> list[bool]:
        command = probe_command("try", actions)
        result = agent_run.run(command, grants=grants, timeout=_TIMEOUT_SECONDS, **self._options, **more)
        if result.outcome != "exited":
            detail = result.stderr.decode(errors="replace").strip().rpartition("\n")[2] or result.reason
            raise Error(f"a run cannot start this Python ({detail}). Try: agent-run -- {sys.executable} -V")
        return list(json.loads(result.stdout))

    def _outside(self, actions: list[Action]) -> list[bool]:
        return list(json.loads(subprocess.check_output(probe_command("try", actions))))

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
            run.wait()
            is_gone = not is_locked(beats)
        if not did_start:
            return [Check(name, "FAILS", "a daemon would not start in a run") for name in ("pause", "stop")]
        how = "the freezer" if self._plan.cgroup else "SIGSTOP, which a hostile program can undo"
        return [
            _check("pause", is_paused, f"a daemon is held, by {how}", "a daemon went on writing"),
            _check("stop", is_gone, "a daemon that left its session is killed", "a daemon outlived the kill"),
        ]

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


class Report(Struct, frozen=True):
    isolation: str | None  # None: every launch is refused
    landlock_abi: int
    missing: tuple[str, ...]
    warnings: tuple[str, ...]
    checks: list[Check]

    @property
    def is_sound(self) -> bool:
        return self.isolation is not None and all(check.status != "FAILS" for check in self.checks)


def examine(isolation: str) -> Report:
    logging.getLogger("agent_run").disabled = True  # the report says the same, once
    with prepared_targets() as targets:
        found = [_backend(targets, name) for name in backends.candidates("auto")]
        try:
            prepared = plan_for(targets, isolation)
        except Unenforceable as error:
            return Report(None, 0, (), (_cause(error),), found)
        checks = Checker(targets, prepared).checks()
    plan = prepared.plan
    return Report(plan.isolation, plan.landlock_abi, plan.missing, plan.warnings, found + checks)


def _backend(targets: Targets, name: str) -> Check:
    try:
        plan_for(targets, name)
    except Unenforceable as error:
        return Check(name, "missing", _cause(error), backends.named(name).how_to_get())
    return Check(name, "holds", "this backend can be used here")


def _cause(error: Unenforceable) -> str:
    return str(error).removesuffix(SEE_DOCTOR)
