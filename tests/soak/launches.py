"""Launching a tree in the background, through any front, and waiting for how it ends."""

import concurrent.futures
import json
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor

from soak import Failure, Lane
from soak.tree import Tree

REFUSED = "refused"
STOPPED = "stopped"  # from a front that does not say whether by the switch
_threads = ThreadPoolExecutor(8)
_SANDBOX_CALLER = f"""
import json, sys, agent_run
command, options = json.loads(sys.argv[1])
try:
    with agent_run.Sandbox(**options) as box:
        print(box.exec(command).outcome)
except agent_run.SwitchedOff:
    print({REFUSED!r})
except agent_run.SandboxClosed:
    print({STOPPED!r})
"""


def launch(lane: Lane, tree: Tree, front: str, options: dict) -> Future[str]:
    """The future gives the run's outcome, or REFUSED if the switch kept it from starting."""
    return _threads.submit(_FRONTS[front], lane, tree, {"isolation": lane.backend} | options)


def outcomes(launches: list[Future[str]], trees: list[Tree]) -> list[str]:
    """For after the stop. It watches the trees for as long as any launch is still under way."""
    while True:
        pending = concurrent.futures.wait(launches, timeout=0.05).not_done
        for tree in trees:
            tree.must_be_silent()
        if not pending:
            return [one.result() for one in launches]


def ctl(lane: Lane, *arguments: str) -> None:
    done = lane.account.ctl(*arguments)
    if done.returncode != 0:
        raise Failure(f"agent-ctl {' '.join(arguments)} gave status {done.returncode}: {done.stderr}")


def _by_run(lane: Lane, tree: Tree, options: dict) -> str:
    import agent_run

    try:
        return agent_run.run(tree.command, grants=tree.grants, **options).outcome
    except agent_run.SwitchedOff:
        return REFUSED


def _in_sandbox(lane: Lane, tree: Tree, options: dict) -> str:
    """From a caller of its own. A sandbox uses up a worker, and the lane's must last, to show any growth."""
    arguments = json.dumps([tree.command, options | {"grants": tree.grants}])
    done = lane.account.call(lane.account.python, "-I", "-c", _SANDBOX_CALLER, arguments)
    return done.stdout.strip() or done.stderr


def _by_command(lane: Lane, tree: Tree, options: dict) -> str:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += [f"--grant={grant}" for grant in tree.grants]
    done = lane.account.run(*flags, "--", *tree.command, stdout=subprocess.DEVNULL)
    if "To allow launches again" in done.stderr and not tree.has_started():
        return REFUSED
    return STOPPED if done.returncode == 123 else f"status {done.returncode}: {done.stderr}"


_FRONTS = {"run()": _by_run, "Sandbox": _in_sandbox, "agent-run": _by_command}
