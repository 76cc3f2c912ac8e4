"""What a background command costs, beside an `exec`."""

import queue

import agent_run
from benchmarks.measure import interleave, report, timed


def background(account):
    with agent_run.Sandbox(profile="coding", workspace=account.workspace) as box:
        starts = {
            "exec": lambda: box.exec(["/bin/true"]),
            "start and wait": lambda: box.start(["/bin/true"]).wait(),
            "start and wait, with a terminal": lambda: box.start(["/bin/true"], tty=True).wait(),
        }
        chunks = queue.SimpleQueue()
        cat = box.start(["cat"], on_output=chunks.put)
        starts["a line to a running command, and back"] = lambda: (cat.write("line\n"), chunks.get())
        report(
            "A background command", interleave({name: timed(one) for name, one in starts.items()}, 200), {}
        )

        flood = ["head", "-c", "200000000", "/dev/zero"]
        floods = {"exec": timed(lambda: box.exec(flood)), "start": timed(lambda: box.start(flood).wait())}
        report("200 MB of output", interleave(floods, 5), {"start": 1.2})


BENCHMARKS = (background,)
