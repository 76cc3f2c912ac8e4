"""Where the time of a warm agent_run.run goes. A worker runs in this process, with its steps timed."""

import contextlib
import os
import statistics
import time
from unittest import mock

import msgspec

from agent_run._api.arguments import launch_request
from agent_run._sandbox.linux.spawning import Spawner
from agent_run._sandbox.posix import wire
from agent_run._supervisor.supervisor import Supervisor
from agent_run._supervisor.worker.frontends import Caller
from agent_run._supervisor.worker.main import _Worker

# Each stage ends where this method of the supervisor begins.
STAGES = {
    "run": "check the options and the switch, and register",
    "on_ready": "survey the host, while a spare init builds the sandbox",
    "on_main_exit": "log the launch, and run /bin/true",
    "on_gone": "init exits, and the next spare is asked for",
    "end": "remove the cgroups, search the workspace, log the end",
}


def stages(account):
    marks, samples = {}, {name: [] for name in STAGES}

    def marking(name, method):
        return lambda *arguments: marks.update({name: time.perf_counter()}) or method(*arguments)

    ours, theirs = wire.channel_pair()
    options = {"grants": ["workspace_rw", "subprocess"], "workspace": account.workspace}
    with contextlib.ExitStack() as stack:
        for name in list(STAGES)[:-1]:
            stack.enter_context(mock.patch.object(Supervisor, name, marking(name, getattr(Supervisor, name))))
        spawner = stack.enter_context(contextlib.closing(Spawner(is_shared=True)))
        worker = _Worker(Caller(wire.Channel(theirs), os.pidfd_open(os.getpid())), spawner)
        nowhere = stack.enter_context(open(os.devnull, "r+b")).fileno()
        for _ in range(200):
            ours.send_value(msgspec.to_builtins(launch_request(["/bin/true"], options)), [nowhere] * 3)
            last = time.perf_counter()
            assert worker.serve_one()
            marks["end"] = time.perf_counter()
            while ours.receive_value()[0]["type"] != "result":
                pass
            for name in STAGES:
                samples[name].append(marks[name] - last)
                last = marks[name]
    print("\nThe stages of a warm run")
    for name, title in STAGES.items():
        print(f"  {title:56} median {statistics.median(samples[name]) * 1e3:6.2f} ms")


BENCHMARKS = (stages,)
