"""What a sandbox's calls cost when the program is itself inside a run."""

import json

from support.account import succeeded

_PROGRAM = """
import agent_run, json, statistics, time

def median(call, rounds):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000

figures = {"open and close": median(lambda: agent_run.Sandbox().close(), 10)}
with agent_run.Sandbox() as box:
    figures["exec"] = median(lambda: box.exec(["/bin/true"]), 300)
    figures["check"] = median(box.check, 3000)
    figures["report"] = median(lambda: box.report(tokens=1), 500)
print(json.dumps(figures))
"""


def inside(account):
    columns = {"outside": account.call("python", "-c", _PROGRAM)}
    for backend in ("namespaces", "landlock"):
        columns[backend] = account.run_python(_PROGRAM, "--grant", "delegate", "--isolation", backend)
    figures = {name: json.loads(succeeded(done)) for name, done in columns.items()}
    print(f"\n{'A sandbox inside a run, in milliseconds':42}" + "".join(f"{name:>12}" for name in figures))
    for call in figures["outside"]:
        print(f"  {call:40}" + "".join(f"{column[call]:12.3f}" for column in figures.values()))


BENCHMARKS = (inside,)
