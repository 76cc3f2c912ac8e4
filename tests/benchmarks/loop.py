"""What it costs a loop outside a sandbox to obey it."""

import statistics

import agent_run
from benchmarks.measure import interleave, timed, verdict
from support.account import succeeded


def loop(account):
    def effect():
        with box.effect("benchmark"):
            pass

    def microseconds(call, rounds):
        return statistics.median(interleave({"": timed(call)}, rounds)[""]) * 1e6

    print("\nA loop outside a sandbox")
    with agent_run.Sandbox(workspace=account.workspace, budget={"tokens": "1m"}) as box:
        figure = microseconds(box.check, 5000)
        print(f"  {'check()':40} {figure:8.1f} microseconds{verdict(figure, 200)}")
        agent_run.switch.off(tenant="another")
        figure = microseconds(box.check, 5000)
        print(f"  {'check(), with another tenant off':40} {figure:8.1f} microseconds{verdict(figure, 200)}")
        succeeded(account.ctl("budget", "set", "usd=50/1d"))
        figure = microseconds(box.check, 5000)
        print(f"  {'the same, under a standing budget':40} {figure:8.1f} microseconds{verdict(figure, 200)}")
        print(f"  {'report()':40} {microseconds(lambda: box.report(tokens=1), 1000):8.1f} microseconds")
        print(f"  {'an effect, begun and ended':40} {microseconds(effect, 200):8.1f} microseconds")


BENCHMARKS = (loop,)
