"""Stop a tree that forks, daemonises and ignores signals, at a random moment. Nothing of it may go on."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from random import Random

from soak import Failure, Lane, launches
from soak.tree import CHILDREN, CRASH, Tree, prepare, watch_until_next_trial

__all__ = ["COUNT", "prepare", "trial"]

COUNT = 100_000
_FRONTS = {"run()": 98.5, "Sandbox": 0.5, "agent-run": 1}
_WAYS = {"kill": 50, "stop": 22, "off": 22, "pause, then kill": 6}
_SHARE_BY_COMMAND = 0.005
_SHARE_WHILE_LAUNCHING = 0.2
_SHARE_THAT_CRASH = 0.05
_LONGEST_DELAY = 0.015


def trial(lane: Lane, random: Random) -> list[str]:
    front, way = (random.choices([*table], [*table.values()])[0] for table in (_FRONTS, _WAYS))
    is_by_command = random.random() < (0.5 if front == "agent-run" else _SHARE_BY_COMMAND)
    is_early = random.random() < _SHARE_WHILE_LAUNCHING
    # A first process that crashes leaves its daemons behind, and the stop then meets the restart.
    does_crash = front != "Sandbox" and random.random() < _SHARE_THAT_CRASH
    kinds = "".join(random.choices(CHILDREN, k=random.randint(2, 6))) + CRASH * does_crash
    tree, delay, grace = Tree(lane, random, kinds), random.uniform(0, _LONGEST_DELAY), random.randint(0, 10)

    options = {"restart": "on-crash", "backoff": "1ms", "max_restarts": 100} if does_crash else {}
    launch = launches.launch(lane, tree, front, options)
    _wait_for(lambda: _live_run(lane) if is_early else tree.has_started(), launch)
    run_id = _live_run(lane)
    time.sleep(delay)
    (_stop_by_command if is_by_command else _stop_by_operator)(lane, run_id, way, grace)
    tree.must_be_gone()

    (outcome,) = launches.outcomes([launch], [tree])
    expected = ("toggle-killed", launches.REFUSED) if way == "off" else ("user-killed",)
    if outcome not in (*expected, launches.STOPPED):
        raise Failure(f"after {way}, the run's outcome is {outcome}")
    if way == "off":
        from agent_run import switch

        switch.on()
    moment = _moment(tree.journal())
    watch_until_next_trial(lane, [tree])
    by = "agent-ctl" if is_by_command else "the API"
    return [f"died {moment}", f"launched by {front}", f"stopped by {by}: {way}"]


def _live_run(lane: Lane) -> str | None:
    """The id of the lane's one run, from the moment that a stop can find it."""
    if "live" not in lane.kept:
        if not (found := [*lane.account.state.glob("v1/*/live")]):
            return None
        lane.kept["live"] = found[0]
    names = os.listdir(lane.kept["live"])
    return next((name.removesuffix(".run") for name in names if name.endswith(".run")), None)


def _wait_for(condition: Callable[[], object], launch: Future[str]) -> None:
    while not condition():
        if launch.done():
            raise Failure(f"the run ended before it was stopped: {launch.result()}")
        time.sleep(0.002)


def _stop_by_operator(lane: Lane, run_id: str, way: str, grace_ms: int) -> None:
    """As `Run.kill` does it. A `Run` is to be had only once the command has started, which is too late."""
    from agent_run import switch
    from agent_run._api.handle import check, operating
    from agent_run._control.lookup import Selection

    if way == "off":
        switch.off()
        return
    with operating() as operator:
        selection = Selection([run_id], is_exact=True)
        if way.startswith("pause"):
            operator.pause(selection)
        check(operator.stop(selection, grace=grace_ms / 1000) if way == "stop" else operator.kill(selection))


def _stop_by_command(lane: Lane, run_id: str, way: str, grace_ms: int) -> None:
    if way.startswith("pause"):
        lane.account.ctl("pause", run_id)  # a tree that hops may not come to rest, and it says so
    arguments = {"off": ["off"], "stop": ["stop", f"--grace={grace_ms}ms", run_id]}
    launches.ctl(lane, *arguments.get(way, ["kill", run_id]))


def _moment(journal: str) -> str:
    if not journal:
        return "before its first write"
    last_attempt = journal.rpartition("S")[2]
    if "X" in journal:
        return "after a crash, or in a restart"
    if "G" not in last_attempt:
        return "while its first process was forking"
    return "fully grown, and hopping from pid to pid" if "h" in last_attempt else "fully grown"
