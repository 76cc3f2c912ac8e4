"""Launches and restarts race `off`. Once that has returned, none of them may run."""

import time
from random import Random
from typing import NamedTuple

from soak import Failure, Lane, launches
from soak.tree import CHILDREN, CRASH, Tree, prepare, watch_until_next_trial

__all__ = ["COUNT", "PER_TRIAL", "prepare", "trial"]

COUNT = 100_000
PER_TRIAL = 4  # launches against one `off`. A caller keeps this many workers warm
_SHARE_BY_COMMAND = 0.01
_KINDS = {"launch": 55, "restarting launch": 35, "queueing launch": 10}
_OPTIONS = {
    "restarting launch": {"restart": "on-crash", "backoff": "1ms", "max_restarts": 100},
    "queueing launch": {"max_concurrent": 1},
}
_LABELS = {"agent": "racer", "tenant": "racers"}
# How long before `off` a launch begins, in units of the time that a launch takes.
_HEAD_START, _HEAD_START_TO_RESTART = 1.5, 3.0
_SHARE_AT_LAST_MOMENT = 0.25  # these meet the flip as they first read the switch, and register


class Racer(NamedTuple):
    head_start: float
    kind: str
    front: str
    tree: Tree


def trial(lane: Lane, random: Random) -> list[str]:
    from agent_run import switch

    is_by_command = random.random() < _SHARE_BY_COMMAND
    scope = random.choice([{}, {}, *({name: value} for name, value in _LABELS.items())])
    racers = [_choose(lane, random, is_by_command=is_by_command and index < 2) for index in range(PER_TRIAL)]
    racers.sort(key=lambda racer: -racer.head_start)
    trees = [racer.tree for racer in racers]

    off_at, under_way = time.monotonic() + racers[0].head_start, []
    for racer in racers:
        time.sleep(max(0, off_at - racer.head_start - time.monotonic()))
        options = _LABELS | _OPTIONS.get(racer.kind, {})
        under_way.append(launches.launch(lane, racer.tree, racer.front, options))
    time.sleep(max(0, off_at - time.monotonic()))
    while not all(one.running() or one.done() for one in under_way):  # or it would be no race
        time.sleep(0.0001)
    if any(one.done() for one in under_way):
        raise Failure(f"a launch ended before off: {[one.result() for one in under_way if one.done()]}")
    found = []
    if is_by_command:
        launches.ctl(lane, "off", *(f"--{name}={value}" for name, value in scope.items()))
    else:
        found = switch.off(**scope)
    for tree in trees:
        tree.must_be_gone()

    moments = [f"off by {'agent-ctl' if is_by_command else 'the API'}"]
    moments += ["launches that had registered, and that off itself ended"] * len(found)
    for racer, outcome in zip(racers, launches.outcomes(under_way, trees), strict=True):
        if outcome not in ("toggle-killed", launches.REFUSED, launches.STOPPED):
            raise Failure(f"after off, the outcome of a {racer.kind} is {outcome}")
        moments += [
            f"ended: {_moment(racer.tree.journal(), outcome)}",
            f"kind: {racer.kind} by {racer.front}",
        ]
    switch.on(**scope)
    _learn_pace(lane, racers)
    watch_until_next_trial(lane, trees)
    return moments


def _choose(lane: Lane, random: Random, *, is_by_command: bool) -> Racer:
    (kind,) = random.choices([*_KINDS], [*_KINDS.values()])
    front = random.choice(["agent-run", "agent-run", "Sandbox"]) if is_by_command else "run()"
    if front == "Sandbox" or (front == "agent-run" and kind == "queueing launch"):  # they lack the option
        kind = "launch"
    does_crash = kind == "restarting launch"
    tree = Tree(lane, random, random.choice(CHILDREN) + CRASH * does_crash)
    if does_crash:
        head_start = random.uniform(1, _HEAD_START_TO_RESTART)
    else:
        head_start = random.uniform(0, 0.1 if random.random() < _SHARE_AT_LAST_MOMENT else _HEAD_START)
    head_start *= lane.kept.setdefault("launch seconds", 0.03)
    return Racer(head_start, kind, front, tree)


def _learn_pace(lane: Lane, racers: list[Racer]) -> None:
    """Keeps the races close, whatever the machine's speed and load."""
    for racer in racers:
        seconds = lane.kept["launch seconds"]
        if racer.tree.has_started() != (racer.head_start > seconds):
            lane.kept["launch seconds"] = min(seconds * (0.95 if racer.tree.has_started() else 1.05), 1)


def _moment(journal: str, outcome: str) -> str:
    if not journal:
        return "refused" if outcome == launches.REFUSED else "killed before its first write"
    if "X" in journal.rpartition("S")[2]:
        return "stopped between a crash and the restart"
    return "killed running, after a restart" if journal.count("S") > 1 else "killed running"
