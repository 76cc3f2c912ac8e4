"""Kills a snapshot or an undo at a random point. Nothing may be lost, and a second undo must finish the job.

The observer reads the tree itself: before the run, after it, after the kill, and after each undo.
"""

import functools
import json
import signal
from random import Random

from soak import Failure, Lane, file_trees
from soak.commands import Command, Commands, commands_of
from soak.file_trees import Tree
from soak.points import Point, at_random_point

COUNT = 2_000
TIME_LIMIT = 180

_DRAFT = ".agent-run-undo-"
_SNAPSHOTS = "agent_run._state.snapshots."
_NOT_ALL_BACK = "what the undo replaced did not all come back"
_OURS = ("supervisor", "standby", "spawner", "keeper", "init", "agent")


def trial(lane: Lane, random: Random) -> list[str]:
    ((play, modules),) = random.choices(list(_KINDS), list(_KINDS.values()))
    is_cold = random.random() < 0.05
    attempt = functools.partial(_attempt, lane, play, modules, is_cold)
    return (
        at_random_point(lane, random, (play, is_cold or modules), attempt)
        + ["a real command was killed"] * is_cold
    )


def _attempt(
    lane: Lane, play, modules: tuple[str, ...], is_cold: bool, random: Random, point: Point
) -> list[str]:
    point.only_in = modules
    with lane.fresh_account() as account, commands_of(account) as commands:
        job = _Job(lane, commands, random, is_cold)
        try:
            play(job, random, point)
        except Failure as failure:
            raise Failure(f"{failure}\nAfter: {job.moments}, in {point.module}") from None
        commands.wait_until_all_ended()
        file_trees.open_up(account.workspace)
    return job.moments


class _Job:
    def __init__(self, lane: Lane, commands: Commands, random: Random, is_cold: bool) -> None:
        self.commands, self.is_cold, self.root = commands, is_cold, commands.account.workspace
        steps = file_trees.plant(self.root, random)
        options = ("--isolation", lane.backend, "--grant=workspace_rw", "--snapshot", "--name=job")
        self.launch = ("agent-run", *options, "--", "python", "-ISc", file_trees.AGENT, repr(steps))
        self.before = self.read()
        self.moments: list[str] = []

    def read(self) -> Tree:
        return file_trees.read(self.root)

    def expect(self, wanted: Tree, when: str) -> None:
        if wrong := file_trees.differences(self.read(), wanted):
            raise Failure(f"{when}: {'; '.join(wrong)}")

    def run_to_the_point(self, point: Point, *words: str) -> Command:
        how = {"is_cold": self.is_cold, "point": point, "helpers": int(words[0] == "agent-run")}
        command = self.commands.call(*words, **how)
        self.commands.stop_timing()
        return command

    def undo_the_undos(self, wanted: Tree) -> None:
        """One that was cut short and its repeat are mostly one undo, and at worst one each."""
        newest = self.commands.call("agent-ctl", "undo", "job.undo2")
        self.moments += ["the repeat was an undo of its own"] * (newest.status == 0)
        if (oldest := self.commands.call("agent-ctl", "undo", "job.undo1")).status != 0:
            raise Failure(f"{_NOT_ALL_BACK}: {oldest}")
        self.expect(wanted, _NOT_ALL_BACK)


def _kill_an_undo(job: _Job, random: Random, point: Point) -> None:
    commands = job.commands
    commands.succeed(*job.launch, helpers=1)
    commands.wait_until_all_ended()
    # A person works on afterwards: in a file of their own, and sometimes in one that the run changed.
    is_forced = random.random() < 0.3
    for name in ("mine", "src/edited")[: 1 + is_forced]:
        (job.root / name).write_text("by a person\n")
    after, undo = job.read(), ("agent-ctl", "undo", "job", *["--force"] * is_forced)
    wanted = job.before | {"mine": after["mine"]}

    point.action = lambda: commands.signal_all(signal.SIGKILL, "agent-ctl")
    job.run_to_the_point(point, *undo)
    if not point.is_reached:
        return
    found = job.read()
    progress = (
        "before it changed anything" if found == after else "once done" if found == wanted else "halfway"
    )
    job.moments += [f"an undo was killed {progress}", *["the undo was forced"] * is_forced]
    _check_each_file_is_whole(found, after, wanted)
    if any(_DRAFT in path for path in found):
        job.moments.append("the kill left a draft")
    if random.random() < 0.25:
        again = Point(point.position * random.random(), point.action, point.only_in)
        job.run_to_the_point(again, *undo)
        job.moments += ["its repeat was killed too"] * again.is_reached
        _check_each_file_is_whole(job.read(), after, wanted)

    if (repeat := commands.call(*undo)).status != 0:
        raise Failure(f"the repeated undo did not finish the job: {repeat}")
    job.expect(wanted, "the repeated undo did not finish the job")
    job.undo_the_undos(after)


def _check_each_file_is_whole(found: Tree, *versions: Tree) -> None:
    for path, (kind, _, content) in found.items():
        known = [(tree[path][0], tree[path][2]) for tree in versions if path in tree]
        if (kind, content) not in known and _DRAFT not in path:
            raise Failure(f"after the kill, {path} is neither as it was nor as it should be")
    for path in set.intersection(*(set(tree) for tree in versions)) - found.keys():
        if len({tree[path][0] == "directory" for tree in versions}) == 1:  # else no rename can swap the two
            raise Failure(f"after the kill, {path} is missing")


def _kill_a_snapshot(job: _Job, random: Random, point: Point) -> None:
    """The supervisor takes one before the agent starts, and another when it has ended."""
    commands, victims = job.commands, random.choice([("supervisor",), _OURS])

    point.action = lambda: commands.signal_all(signal.SIGKILL, *victims)
    job.run_to_the_point(point, *job.launch)
    commands.wait_until_all_ended()
    if not point.is_reached:
        return
    has_run = job.read()["src/edited"] != job.before["src/edited"]
    job.moments.append(f"a launch was killed {'after' if has_run else 'before'} its agent's start")
    job.moments += ["the standby was killed too"] * (victims == _OURS)
    if not has_run:
        # The next snapshot uses whatever the last one left in the store.
        commands.succeed(*job.launch, helpers=1)
        commands.wait_until_all_ended()
    if random.random() < 0.3:
        commands.succeed("agent-ctl", "gc")
    commands.succeed("agent-ctl", "diff", "job", "--stat")  # which puts back any mode that was lifted
    after = job.read()
    if (undo := commands.call("agent-ctl", "undo", "job", "--json")).status != 0:
        # The last changes of a run that nobody saw end cannot be told from a person's.
        # Nor can the change of mode with which a killed snapshot got into a closed file.
        refused = [one["path"] for one in json.loads(undo.stdout or "{}").get("refused", ())]
        if not (refused and has_run and (victims == _OURS or all("closed" in path for path in refused))):
            raise Failure(str(undo))
        job.moments.append("the undo doubted whose a change was, and had to be forced")
        commands.succeed("agent-ctl", "undo", "job", "--force")
    job.expect(job.before, "the undo did not bring the tree back")
    job.undo_the_undos(after)


# The share of each kind: what is killed, and in which modules. Most of an undo's calls only read.
_KINDS = {
    (_kill_an_undo, ("",)): 25,
    (_kill_an_undo, (f"{_SNAPSHOTS}restoring", f"{_SNAPSHOTS}undo_log", f"{_SNAPSHOTS}notes")): 42,
    (_kill_a_snapshot, (_SNAPSHOTS,)): 33,
}
