"""Breaks one thing at a random point. `off` must still work, nothing be revived, and the state open."""

import functools
import signal
from pathlib import Path
from random import Random
from typing import NamedTuple

from soak import Failure, Lane, proc
from soak.commands import HOOK, Command, Commands, commands_of
from soak.points import Point, at_random_point
from soak.state_faults import State, readers_of, small_disk

COUNT = 5_000
TIME_LIMIT = 180
prepare = small_disk

# It crashes once, so that there is a restart. Then it leaves a daemon, and ignores a clean stop.
_AGENT = """trap '' TERM; echo start >>notes
[ -e crashed ] || { : >crashed; exit 1; }
setsid sleep 120 &
echo up >>notes; exec sleep 120"""
_CALLER = """import agent_run, sys
options = {"restart": "on-crash", "backoff": 0, "grace": 0.02, "name": "job", "isolation": sys.argv[1]}
try:
    agent_run.run(["sh", "-c", sys.argv[2]], grants=["workspace_rw", "subprocess"], **options)
except agent_run.Error as error:
    print(error, file=sys.stderr)"""
_EXTRAS = {
    "plain": (),
    "standby": (f"--on-stop={HOOK}",),
    "proxy": ("--grant=network:example.invalid",),
    "snapshot": ("--snapshot", "--log"),
    "capped": ("--tenant=capped", "--budget=turns=50", "--home=kept"),
}
_HELPERS = {"standby": 1, "snapshot": 1, "proxy": 2}
_VERBS = {"off": (), "kill": ("job",), "stop": ("job",), "pause": ("job",), "gc": (), "status": ()}
# The chance of being the victim, among those that are alive. Those that are seldom there get more.
_WEIGHTS = {
    "supervisor": 3, "spawner": 1.5, "init": 2, "keeper": 4, "proxy": 12, "standby": 4,
    "worker": 20, "agent-ctl": 8,
}  # fmt: skip


class Scene(NamedTuple):
    front: str  # foreground, detached, cold or api
    extra: str
    verb: str | None  # the point is in this command of agent-ctl's, or else in the launch
    is_at_rest: bool  # or it is while the agent runs, and nothing else happens


def trial(lane: Lane, random: Random) -> list[str]:
    (front,) = random.choices(["foreground", "detached", "cold", "api"], [78, 8, 6, 8])
    (extra,) = random.choices(list(_EXTRAS), [54, 12, 16, 8, 10]) if front != "api" else ["plain"]
    (where,) = random.choices(["launch", "rest", "agent-ctl"], [55, 13, 32])
    verb = random.choices(list(_VERBS), [6, 2, 2, 1, 1, 1])[0] if where == "agent-ctl" else None
    attempt = functools.partial(_attempt, lane, Scene(front, extra, verb, where == "rest"))
    if where == "rest":
        return attempt(random, Point(0))
    return at_random_point(lane, random, (verb, front == "cold") if verb else (front, extra), attempt)


def _attempt(lane: Lane, scene: Scene, random: Random, point: Point) -> list[str]:
    state = State(lane)
    with lane.fresh_account() as account:
        account.state, account.environment["AGENT_RUN_HOME"] = state.path, str(state.path)
        attempt = None
        try:
            with commands_of(account) as commands:
                attempt = _Attempt(lane, scene, commands, state, random, point)
                attempt.play()
        except Failure as failure:
            raise Failure(f"{failure}\nAfter: {attempt.moments}, in {point.module}, {scene}") from None
    state.remove()
    return attempt.moments


class _Attempt:
    def __init__(
        self, lane: Lane, scene: Scene, commands: Commands, state: State, random: Random, point: Point
    ) -> None:
        self._lane, self._scene, self._commands, self._state = lane, scene, commands, state
        self._random, self._point, self._is_cold = random, point, scene.front == "cold"
        self._choices = Random(random.random())  # the fault's own, as it can come between any two others
        self._under_way: Command | None = None
        self._is_off = self._has_hit_the_command = False
        self._stopped: proc.Process | None = None
        self._damaged = ""
        self.moments: list[str] = []
        point.action = self._break_something

    def play(self) -> None:
        commands, point, scene = self._commands, self._point, self._scene
        launch = self._launch(None if scene.verb or scene.is_at_rest else point)
        commands.wait_for(
            lambda: point.is_reached or "up" in self._notes() or launch.status, "the agent's start"
        )
        if launch.status and not point.is_reached:
            raise Failure(f"the launch failed by itself: {launch}")
        commands.stop_timing()
        powers = commands.with_role("init", "proxy") if "up" in self._notes() else []
        if scene.is_at_rest:
            point.is_reached = True
            self._break_something()
        if scene.verb:
            self._interrupt(scene.verb, powers)
        commands.pause(self._random.choice([0, 0.01, 0.08]) * self._random.random())
        self._switch_off(powers)
        self._check_nothing_comes_back()
        if launch.has_crashed:
            raise Failure(f"the launch ended with an error that it did not foresee: {launch}")
        self._check_the_state_opens()

    def _notes(self) -> list[str]:
        path = self._commands.account.workspace / "notes"
        return path.read_text().split() if path.exists() else []

    def _launch(self, point: Point | None) -> Command:
        scene, backend = self._scene, self._lane.backend
        if scene.front == "api":
            return self._commands.start("python", "-Ic", _CALLER, backend, _AGENT, is_cold=True, point=point)
        options = ["--isolation", backend, "--grant=workspace_rw,subprocess", "--name=job", "--grace=0.02"]
        options += ["--restart=on-crash", "--backoff=0", *_EXTRAS[scene.extra]]
        options += ["--token", self._mint_token()] if scene.extra == "capped" else []
        options += ["--detach"] if scene.front == "detached" else []
        helpers = _HELPERS.get(scene.extra, 0) if scene.front == "foreground" else 0
        words = ("agent-run", *options, "--", "sh", "-c", _AGENT)
        return self._commands.start(*words, is_cold=self._is_cold, point=point, helpers=helpers)

    def _mint_token(self) -> Path:
        account, options = self._commands.account, ("--grant=workspace_rw,subprocess", *_EXTRAS["capped"])
        return account.write(
            account.outside / "token", self._commands.succeed("agent-ctl", "token", "mint", *options)
        )

    def _break_something(self) -> None:
        choices, phase = self._choices, self._phase()
        (fault,) = choices.choices(["signal", "fill", "damage"], [55, 12 * self._state.can_fill, 33])
        alive = sorted(one for one in self._commands.processes().items() if one[1] in _WEIGHTS)
        if fault == "signal" and alive:
            roles = sorted({role for _, role in alive})
            (role,) = choices.choices(roles, [_WEIGHTS[role] for role in roles])
            victim = choices.choice([process for process, its_role in alive if its_role == role])
            number = choices.choice([signal.SIGKILL, signal.SIGSTOP])
            proc.send_signal(victim, number)
            self._stopped = victim if number == signal.SIGSTOP else None
            self._has_hit_the_command = role == "agent-ctl"
            self.moments += [f"{number.name} to the {role}", f"a signal {phase}"]
        elif fault == "fill":
            self.moments += [f"the disk ran out of {self._state.fill(choices)}", f"a full disk {phase}"]
        else:
            self._damaged, harm = self._state.damage(choices)
            self.moments += [f"damage to {self._damaged}", f"a file was {harm}", f"damage {phase}"]
        self.moments.append(f"launched as: {self._scene.front}")

    def _phase(self) -> str:
        if self._is_off:
            return "after off had returned"
        if self._under_way:
            return f"during agent-ctl {self._under_way.words[1]}"
        notes = self._notes()
        return "while it ran" if "up" in notes else "while it restarted" if notes else "while it started"

    def _run_until_done_or_hit(self, verb: str, point: Point | None) -> Command:
        words = ("agent-ctl", verb, *_VERBS.get(verb, ()))
        command = self._commands.start(*words, is_cold=self._is_cold, point=point)
        self._under_way, self._has_hit_the_command = command, False
        self._commands.wait_for(
            lambda: command.status is not None or self._has_hit_the_command, f"the end of agent-ctl {verb}"
        )
        self._under_way = None
        return command

    def _interrupt(self, verb: str, powers: list[proc.Process]) -> None:
        command = self._run_until_done_or_hit(verb, self._point)
        self._commands.stop_timing()
        if verb == "off" and not self._has_hit_the_command:
            self._check_gone(command, powers)

    def _switch_off(self, powers: list[proc.Process]) -> None:
        """The point may still come, in the supervisor's last steps."""
        is_after_the_fault = self._point.is_reached
        command = self._run_until_done_or_hit("off", None)
        if self._has_hit_the_command:
            command, is_after_the_fault = self._run_until_done_or_hit("off", None), True
        self._check_gone(command, powers)
        self._is_off, self._notes_at_off = True, self._notes()
        if is_after_the_fault and (command.status != 0 or command.has_crashed):
            raise Failure(f"off failed: {command}")
        if is_after_the_fault and self._random.random() < 0.3 and self._try_a_launch().status == 0:
            raise Failure("a launch ran after off had returned")

    def _check_gone(self, command: Command, powers: list[proc.Process]) -> None:
        # Two looks, since one can miss an orphan that is just moving to its new parent.
        alive = self._commands.processes() | self._commands.processes()
        if left := [(role, one.command()) for one, role in alive.items() if role == "agent" or one in powers]:
            raise Failure(f"still alive when off returned: {left}. {command}")

    def _check_nothing_comes_back(self) -> None:
        commands = self._commands
        # A stop outlasts `on`. But a launch that `off` could not yet know of may go ahead after it.
        is_off_unfinished = self._stopped and commands.processes().get(self._stopped) == "agent-ctl"
        if self._notes_at_off and not is_off_unfinished and self._random.random() < 0.5:
            self._run_until_done_or_hit("on", None)  # the point may still come
        self._state.free()

        def has_settled() -> bool:
            if self._stopped:
                proc.send_signal(self._stopped, signal.SIGCONT)
            if self._notes() != self._notes_at_off:
                raise Failure(f"the agent was revived: {self._notes_at_off} became {self._notes()}")
            return not commands.has_processes()

        commands.wait_for(has_settled, "the end of every process")
        has_settled()
        self._state.free()

    def _check_the_state_opens(self) -> None:
        """`gc` is the remedy that the launcher names for damage, so only after it must all succeed."""
        commands = self._commands
        for words in [("status",), *readers_of(self._damaged)] if self._damaged else ():
            if (command := commands.call("agent-ctl", *words)).has_crashed or command.status < 0:
                raise Failure(f"a reader of the state crashed: {command}")
        if self._damaged:
            commands.succeed("agent-ctl", "gc", is_cold=self._is_cold)
        if live := [run for run in commands.report("ps", "--all") if run["state"] != "ended"]:
            raise Failure(f"a run is still listed as live: {live}")
        if self._damaged or self._random.random() < 0.15:
            commands.succeed("agent-ctl", "events")
            commands.succeed("agent-ctl", "on")
            if (command := self._try_a_launch()).status != 0:
                raise Failure(f"a launch failed afterwards: {command}")
        if self._notes() != self._notes_at_off:
            raise Failure("the agent was revived by a later command")

    def _try_a_launch(self) -> Command:
        return self._commands.call("agent-run", "--isolation", self._lane.backend, "--name=job", "--", "true")
