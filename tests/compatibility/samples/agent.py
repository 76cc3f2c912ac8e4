"""The program of the samples' runs. Stored policies name its parts, so those keep their names."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
import urllib.request

from agent_run import guest


def note(word):
    return ["sh", "-c", f"echo {word} >>notes"]


def linger():
    print("up", flush=True)
    time.sleep(100)


def fail(name):
    with contextlib.suppress(ValueError), guest.effect(name):
        raise ValueError("no")


def read(path):
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return None


def end_the_first_attempt():
    if guest.last_checkpoint() is None:
        guest.checkpoint("begun")
        guest.report(turns=2)
        sys.exit(1)


def finished():
    guest.claim("released", release=note("released"))
    guest.claim("dropped", release=note("dropped"))
    guest.unclaim("dropped")
    guest.defer("sent", command=note("sent"), key="mail")
    with guest.effect("launch", tier=3, key="once", detail="to all", compensate=note("recalled")):
        pass


def tripping():
    try:
        fail("flaky")
        fail("flaky")
    except guest.Refused as refusal:
        print(refusal.code)


def halted():
    state = guest.last_checkpoint()
    with guest.effect("create", key="a", compensate=note("uncreated"), residue="a log line") as created:
        if not created.already_done:
            created.result = {"account": 42}
    if state:
        try:
            with guest.effect("charge", key="b"):
                charge = "repeated"
        except guest.UnknownEffect:
            charge = "unknown"
        print(json.dumps([state, created.already_done, created.result, charge]))
        return
    fail("notify")
    guest.claim("lock", release=note("unlocked"))
    guest.defer("report", command=note("reported"))
    guest.report(turns=1, tokens=812)
    guest.checkpoint({"step": 2, "text": "naïve"})
    with guest.effect("charge", key="b", compensate=note("refunded")):
        linger()


def keyed():
    end_the_first_attempt()
    key = os.environ["EXAMPLE_API_KEY"]
    request = urllib.request.Request(os.environ["EXAMPLE_URL"] + "/ping", headers={"X-Key": key})
    seen = {"key": key, "reply": urllib.request.urlopen(request).read().decode()}
    seen |= {name: os.environ.get(name) for name in ("PASSED", "SET", "UNNAMED")}
    paths = ("private.txt", "../../outside/data/granted.txt", "../../outside/other.txt")
    seen |= {os.path.basename(path): read(path) for path in paths}
    print(json.dumps(seen | {"can_write": os.access(".", os.W_OK)}))


def spending():
    end_the_first_attempt()
    guest.report(turns=2)
    linger()


def threads():
    end_the_first_attempt()
    with contextlib.suppress(RuntimeError):
        for _ in range(32):
            threading.Thread(target=time.sleep, args=[100], daemon=True).start()
    print(threading.active_count())


def stubborn():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    guest.report(turns=3, tokens=500)
    guest.claim("lock", release=note(os.environ["AGENT_RUN_ID"]))
    with guest.effect("charge"):
        linger()


globals()[sys.argv[1]]()
