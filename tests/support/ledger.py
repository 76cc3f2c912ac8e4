"""Agents that leave things in the ledger, and ways to see what came of them."""

from support.account import CODING, ENDINGS, succeeded, wait_until
from support.agents import agent

_PRELUDE = """
def note(word): return ['sh', '-c', f'echo {word} >>notes']
def mark(word):
    with open('notes', 'a') as notes:
        print(word, file=notes)
"""


def noting(code):
    """An agent in which `mark(word)` adds to the notes, and `note(word)` is a command that does."""
    *words, source = agent(code)
    return (*words, _PRELUDE + source)


def notes(account):
    path = account.workspace / "notes"
    return path.read_text().split() if path.exists() else []


def detach(account, code, *options, env=None):
    """Returns the run's id once the agent has marked `up`."""
    before = notes(account).count("up")
    run = succeeded(account.run("--detach", *CODING, *options, *noting(code), env=env)).strip()
    wait_until(lambda: notes(account).count("up") > before)
    return run


def states(account, run):
    return [effect["state"] for effect in account.ctl_json("effects", run)]


def effect_in(account, run, state):
    """Waits for the run to have one effect in that state, and returns its id."""
    (effect,) = wait_until(lambda: [e["id"] for e in account.ctl_json("effects", run) if e["state"] == state])
    return effect


def endings(account, run):
    """How each of its attempts ended."""
    return [event["type"] for event in account.events() if event["run"] == run and event["type"] in ENDINGS]


def live(account):
    return [run["id"] for run in account.ps()]
