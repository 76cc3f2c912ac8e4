"""What standing budgets add to a launch, to a call through the proxy, and to a check."""

import timeit

from agent_run._state.store import Store
from benchmarks.measure import interleave, report, timed, verdict
from benchmarks.proxy import CONNECT, ELSEWHERE
from support.account import succeeded
from support.servers import Models, serving

CALLS = """
def one():
    start = time.perf_counter()
    client.request("POST", path, b'{"model": "small"}', headers)
    assert b"usage" in client.getresponse().read()
    return time.perf_counter() - start
print(statistics.median(one() for _ in range(500)))
"""


def standing_budgets(account):
    states = {"none set": str(account.outside / "empty"), "two scopes": str(account.state)}
    for scope in ((), ("--tenant", "acme")):
        succeeded(account.ctl("budget", "set", *scope, "tokens=1000m/1h", "requests=1m/1d"))

    def run(state, *words, **variables):
        return succeeded(account.run("--tenant", "acme", *words, env={"AGENT_RUN_HOME": state, **variables}))

    launches = {name: timed(lambda state=state: run(state, "true")) for name, state in states.items()}
    report("A launch, with standing budgets", interleave(launches, 30), {})

    with serving(Models, ELSEWHERE) as server:
        variables = {
            "OPENAI_API_KEY": "dummy-value",
            "OPENAI_BASE_URL": f"http://{ELSEWHERE}:{server.port}/v1",
        }
        words = (
            "--grant",
            "secret:OPENAI_API_KEY",
            "python",
            "-c",
            CONNECT + CALLS,
            str(server.port),
            "secret",
        )
        calls = {name: lambda s=state: float(run(s, *words, **variables)) for name, state in states.items()}
        report("A metered call, with standing budgets", interleave(calls, 9), {})

    budgets = Store(str(account.state)).budgets
    each = min(timeit.repeat(lambda: budgets.why_blocked(("python",), "acme"), number=1000, repeat=5))
    print(f"  reading them for a check takes {each:.3f} ms{verdict(each, 0.2)}")


BENCHMARKS = (standing_budgets,)
