"""Kills the example agent at seeded points, and holds the ledger against the service. Usage: FIRST COUNT"""

import collections
import http.server
import random
import sys
import threading
import time

import agent_run
from agent_run._control import effects, lookup
from agent_run._control.operator import Operator
from agent_run._state.store import Store

STEPS = ("account", "mailbox", "groups", "welcome")
made, present, at_point = collections.Counter(), set(), lambda: None


class Service(http.server.BaseHTTPRequestHandler):
    """One request at a time, so one of our own shows that all before it are over."""

    def log_message(self, *_):
        pass

    def answer(self, is_there):
        self.send_response(204 if is_there else 404)
        self.end_headers()

    def do_GET(self):
        self.answer(self.path in present)

    def do_PUT(self):
        if not at_point():
            made[self.path] += 1
            present.add(self.path)
            at_point()
            self.answer(True)

    def do_DELETE(self):
        is_there = self.path in present
        present.discard(self.path)
        self.answer(is_there)


def wait_for_the_service(server):
    import http.client

    connection = http.client.HTTPConnection(*server.server_address)
    connection.request("GET", "/")
    connection.getresponse()


def launch_and_kill(seed, server):
    """At a point before or after the service acts: at once, or a random while later."""
    global at_point
    chance, started, killed = random.Random(seed), threading.Event(), threading.Event()
    points, delay = (
        iter(range(chance.randrange(2 * len(STEPS)), -99, -1)),
        chance.choice([0, chance.uniform(0, 0.008)]),
    )

    def kill():
        started.wait()
        run.kill()
        killed.set()

    def at_point():
        if next(points) != 0:
            return False
        threading.Timer(delay, kill).start()
        return not delay and killed.wait()  # then the request is lost with it

    command = [sys.executable, "-S", "onboarding.py", f"http://127.0.0.1:{server.server_port}", f"p{seed}"]
    run = agent_run.start(command, grants=["network"])
    started.set()
    assert killed.wait(60)
    run.wait()
    wait_for_the_service(server)
    return run.run_id


def trial(seed, server, store):
    run_id, paths = launch_and_kill(seed, server), {step: f"/{step}/p{seed}" for step in STEPS}
    ledger = {e.name: e.state for e in effects.of_run(store, lookup.find(run_id, store))}
    for step, path in paths.items():
        assert made[path] in {"done": [1], "unknown": [0, 1], None: [0]}[ledger.get(step)], (
            seed,
            ledger,
            made[path],
        )
    if seed % 2:
        Operator(store, "the test").resume(run_id)
        while store.runs[run_id].exists():
            time.sleep(0.005)
        assert [made[path] for path in paths.values()] == [1] * len(STEPS), seed
    undone = Operator(store, "the test").compensate(run_id)
    stated = {effect.name for effect in undone if effect.receipt.residue}
    assert {step for step, path in paths.items() if path in present} <= stated <= {"welcome"}, seed
    return {(ledger[step], made[paths[step]] if seed % 2 == 0 else 1) for step in ledger}


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    service = http.server.HTTPServer(("127.0.0.1", 0), Service)
    service.handle_error = lambda *_: None
    threading.Thread(target=service.serve_forever, daemon=True).start()
    print(sorted(set().union(*(trial(seed, service, Store()) for seed in range(first, first + count)))))
