"""How `fleet off` grows with the number of machines. Each has a relay, a state directory and one run."""

import contextlib
import statistics
import time

from benchmarks.measure import timed, verdict
from support.account import succeeded
from support.fleet import Broker, Machine


def _round(broker, machines):
    """Seconds for `fleet off` and for a local `off`, and the messages of the former."""
    first = machines[0]
    first.detach("sleep", "100")
    local = timed(lambda: succeeded(first.ctl("off")))()
    succeeded(first.ctl("on"))
    for machine in machines:
        machine.detach("sleep", "100")
    time.sleep(1)
    before = broker.messages()
    seconds = timed(lambda: succeeded(first.ctl("fleet", "off")))()
    messages = broker.messages() - before
    succeeded(first.ctl("fleet", "on"))
    return seconds, seconds / local, messages


def fleet(account):
    print("\nagent-ctl fleet off, from its start until every machine has confirmed")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((broker := Broker(account.directory)).stop)
        machines = []
        for count in (1, 5, 10, 20, 40):
            while len(machines) < count:
                machine = cleanup.enter_context(contextlib.closing(Machine(account, f"m{len(machines)}")))
                machines.append(machine.join(broker.url))
            rounds = [_round(broker, machines) for _ in range(5)]
            seconds, ratio, messages = map(statistics.median, zip(*rounds, strict=True))
            figures = f"{seconds * 1e3:5.0f} ms  {ratio:4.1f}x a local off  {messages:4} messages"
            print(f"  {count:2} relays  {figures}{verdict(seconds, 1) if count == 20 else ''}")


BENCHMARKS = (fleet,)
