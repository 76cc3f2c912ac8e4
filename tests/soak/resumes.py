"""Kills an agent that has effects, and resumes it. No effect may happen twice, or be lost without a flag.

The observer is the file to which the effects add, held against what `agent-ctl effects` prints.
"""

import json
import signal
from collections import Counter
from pathlib import Path
from random import Random

from soak import Failure, Lane
from soak.commands import Commands, commands_of

COUNT = 5_000
PER_TRIAL = 5  # one run is killed and resumed this often
TIME_LIMIT = 180

_VERBS = {"kill": ("kill", "job"), "stop": ("stop", "job", "--grace=0.01"), "off": ("off",)}
_VICTIMS = {
    "the agent": ("agent",),
    "its supervisor": ("supervisor", "worker"),
    "init": ("init",),
    "every process": ("supervisor", "worker", "standby", "spawner", "keeper", "init", "agent"),
}
_SETTLERS = ("the agent's check", "agent-ctl resolve", "nobody")
_MOST_TICKS = 20
# How often the act may have happened, by the ledger's word.
_POSSIBLE = {"done": {1}, "unknown": {0, 1}, "failed": {0}, None: {0}}


def trial(lane: Lane, random: Random) -> list[str]:
    with lane.fresh_account() as account, commands_of(account) as commands:
        run = _Run(commands, random)
        run.give_orders()
        options = ("--isolation", lane.backend, "--grant=workspace_rw", "--name=job", "--detach")
        commands.succeed("agent-run", *options, "--", "python", "-S", "agent.py", is_cold=run.is_cold)
        for life in range(1, PER_TRIAL + 1):
            way = run.kill()
            run.check_ledger()
            run.give_orders(is_last=life == PER_TRIAL)
            run.resume(way)
        commands.wait_until_all_ended()
        run.check_end()
    return run.moments


class _Run:
    def __init__(self, commands: Commands, random: Random) -> None:
        self._commands, self._random, account = commands, random, commands.account
        self.is_cold, self._settler = random.random() < 0.04, random.choice(_SETTLERS)
        self._world, self._rings = account.write("world"), account.write("rings")
        account.write("agent.py", Path(__file__).with_name("resumes_agent.py").read_bytes())
        self._named_by_the_stop: list[str] | None = None
        self._flagged: set[str] = set()
        self.moments: list[str] = []

    def give_orders(self, *, is_last: bool = False) -> None:
        self._waits = self._random.random() < 0.5
        self._steps = max(map(int, self._acts()), default=0) + 4 if is_last else 0
        orders = {"tick": -1 if is_last else self._random.randrange(_MOST_TICKS), "steps": self._steps}
        orders |= {"waits": self._waits, "checks": self._settler == "the agent's check"}
        self._commands.account.write("orders", json.dumps(orders))
        self._rings.write_text("")

    def kill(self) -> str:
        """Where the agent waits for it, or else wherever the agent and its supervisor have got to."""
        commands, way = self._commands, self._random.choice([*_VERBS, *_VICTIMS])
        commands.wait_for(lambda: self._rings.stat().st_size, "the agent's ring")
        self._named_by_the_stop = None
        if way in _VERBS:
            self._named_by_the_stop = commands.report(*_VERBS[way], is_cold=self.is_cold)["unknown_effects"]
        else:
            commands.signal_all(signal.SIGKILL, *_VICTIMS[way])
            commands.wait_until_all_ended()
        rings = self._rings.read_text().splitlines()
        place = rings[-1] if self._waits or rings[1:] else "while it worked at full speed"
        how = f"agent-ctl {way}" if way in _VERBS else f"SIGKILL to {way}"
        self.moments += [f"killed {place}", f"ended by {how}"]
        return way

    def _acts(self) -> Counter[str]:
        return Counter(self._world.read_text().split())

    def _unknown_in_a_true_ledger(self) -> list[dict]:
        latest = {effect["key"]: effect for effect in self._commands.report("effects", "job")}
        acts = self._acts()
        for key in {*latest, *acts}:
            state = latest[key]["state"] if key in latest else None
            if acts[key] not in _POSSIBLE.get(state, ()):
                raise Failure(f"step {key} happened {acts[key]} times, and is {state}. {self.moments}")
        return [effect for effect in latest.values() if effect["state"] == "unknown"]

    def check_ledger(self) -> None:
        for effect in self._unknown_in_a_true_ledger():
            if effect["id"] in self._flagged:
                continue
            self._flagged.add(effect["id"])
            if self._named_by_the_stop is not None and effect["id"] not in self._named_by_the_stop:
                raise Failure(f"the stop did not name the unknown step {effect['key']}. {self.moments}")
            has_happened = effect["key"] in self._acts()
            self.moments.append(f"an unknown effect that had {'' if has_happened else 'not '}happened")
            self.moments.append(f"an unknown effect was settled by {self._settler}")
            if self._settler == "agent-ctl resolve":
                self._commands.succeed(
                    "agent-ctl", "resolve", effect["id"], "done" if has_happened else "failed"
                )

    def resume(self, way: str) -> None:
        commands, words = self._commands, ("on", "--resume") if way == "off" else ("resume", "job")
        if way == "off" or self._steps or self._random.random() > 0.1:
            commands.succeed("agent-ctl", *words, is_cold=self.is_cold, helpers=1)
            return
        rivals = [commands.start("agent-ctl", *words, is_cold=self.is_cold, helpers=1) for _ in range(2)]
        if [commands.finish(one).status for one in rivals].count(0) != 1:
            raise Failure(f"not just one of two resumes succeeded: {rivals[0]} {rivals[1]}")
        self.moments.append("two resumes at once")

    def check_end(self) -> None:
        unknown = {effect["key"] for effect in self._unknown_in_a_true_ledger()}
        excused = unknown if self._settler == "nobody" else set()
        if lost := set(map(str, range(self._steps))) - self._acts().keys() - excused:
            log = self._commands.call("agent-ctl", "logs", "job").stdout
            raise Failure(f"the steps {sorted(lost)} were lost, with no flag. {self.moments} {log}")
