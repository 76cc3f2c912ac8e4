"""What an operator does and sees while a guarded loop runs."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from agent_run import switch
from agent_run._control import effects, lookup
from agent_run._state.store import Store
from support.account import wait_until


def spent(box):
    with Store() as store:
        return lookup.find(box.run_id, store).spent


def ctl(*words):
    program = "import sys; from agent_run._cli.ctl.main import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", program, *words], check=True, capture_output=True).stdout


def states(box):
    with Store() as store:
        return [effect.state for effect in effects.of_run(store, lookup.find(box.run_id, store))]


@contextlib.contextmanager
def a_person(script, *answers):
    """Answers each request for approval. Yields what was asked, and how often the tool had run by then."""
    asked = []
    Store().create()

    def waiting():
        with Store() as store:
            return store.ledger.in_state("awaiting-approval")

    def answer_all():
        try:
            for answer in answers:
                wait_until(waiting, 40)
                (effect,) = waiting()
                asked.append((effect.name, json.loads(effect.detail), script.tool_calls))
                switch.off() if answer == "off" else ctl(answer, effect.id)
        except BaseException:
            switch.off()  # or the loop would wait for ever
            raise

    with ThreadPoolExecutor(1) as pool:
        answering = pool.submit(answer_all)
        yield asked
        answering.result()
