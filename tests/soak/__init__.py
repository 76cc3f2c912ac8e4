"""The soak: trials that put a promise to the test many times. docs/soak.md has the method.

A kind of trial is a module of this package, named in NAMES. It has:

    COUNT = 5_000        # the default total over all configurations

    def trial(lane: Lane, random: random.Random) -> Iterable[str]: ...

`trial` takes every choice from `random`, so that its seed replays it. It raises `Failure` if the promise was
broken, and any other exception fails it too. It returns a word or phrase for each thing that happened, such
as "killed while forking". These are added up and printed, to show that the count is not vacuous.

It may also have:

    TIME_LIMIT = 60      # seconds for one trial
    PER_TRIAL = 1        # how much of the count one trial stands for

    @contextlib.contextmanager
    def prepare(directory: Path, uid: int): ...

`prepare` surrounds a lane's whole life. It runs as whoever started the soak, and for root in a mount
namespace of the lane's own, so it can mount something under `directory`, which is `lane.directory`.

A *lane* is one process that runs trials one after another, in one configuration. It is the installed Python
and has the account's uid, its environment and its workspace as the current directory. So a trial can call
`agent_run` itself, but must import it inside a function: the frame imports the module without it. `support`
and this package can be imported, and their files can be read by runs that are granted them.

A failure ends the lane, and the frame kills all that it started. A trial that passes must itself end what it
started, since whatever outlives the lane counts as a leftover.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from support.account import Account

NAMES = [
    "stops",
    "races",
    "resumes",
    "crashes",
    "undos",
]


class Failure(Exception):
    """A promise was broken. The message says what the observer saw."""


@dataclass
class Lane:
    backend: str  # for --isolation
    has_cgroup: bool
    directory: Path  # the account can write here, and the frame removes it
    account: Account  # it lasts as long as the lane, and os.environ is its environment
    kept: dict = field(default_factory=dict)  # for what a module keeps from one trial to the next

    @contextlib.contextmanager
    def fresh_account(self) -> Iterator[Account]:
        """A new state directory, home and workspace, which `agent_run` also uses inside the block."""
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        account = Account(os.geteuid(), self.account.venv, directory)
        enter(account)
        try:
            yield account
        finally:
            enter(self.account)
        account.close()
        shutil.rmtree(directory)


def enter(account: Account) -> None:
    os.environ.update(account.environment)
    os.chdir(account.workspace)
