"""Finding every account's supervisors, and having a job done to their runs.

Root reads only what the kernel says about processes. Whatever an account has written is read, and acted on,
by a child that has become that account. So a forged record or link gains its author nothing.
"""

import contextlib
import os
import pwd
import re
import selectors
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NoReturn

import msgspec

from agent_run._control.accounts import as_account
from agent_run._control.accounts.as_account import Supervisor
from agent_run._control.accounts.jobs import Job, Outcome
from agent_run._sandbox.host.installation import python_arguments
from agent_run._sandbox.system import accounts, processes
from agent_run._state.actions.finishing import KILL_TIMEOUT_SECONDS
from agent_run._state.actions.stopping import Survivors
from agent_run._state.live.registry import BACKUP_FORMAT
from agent_run._text import plural, printable
from agent_run.errors import Error, describe

_RECORD = re.compile(
    r"(.*)/[^/]+/[^/]+/live/([0-9a-f]{12})\.run(?:\.[0-9a-f]+\.tmp)?(?: \(deleted\))?", re.DOTALL
)
_BACKUP = re.compile(re.escape(BACKUP_FORMAT) + r"[0-9a-f]{8} ([0-9a-f]{12}) ([0-9]{1,9}) [0-9]{1,9}")
_MOST_BYTES = 32 << 20
_SECONDS = {"list": 5.0, "stop": as_account.LONGEST_STOP_SECONDS + 2 * KILL_TIMEOUT_SECONDS}
_KILLING_SECONDS = KILL_TIMEOUT_SECONDS + 8


def carry_out(job: Job) -> list[Outcome]:
    """One outcome for each account that has runs."""
    if not accounts.SEES_EVERY_ACCOUNT:
        unseen = Survivors("of any account", ["unknown: on this system root cannot see others' runs"])
        return [Outcome(left=[unseen], account="every account")]
    if threading.active_count() > 1:
        return _in_new_process(job)
    as_account.load_what_is_needed()
    pinned = list(_with_backups())
    children = _start(job, pinned)
    children += _start(job, _without_backups({one.pid for one in pinned}))  # the slower search comes second
    outcomes = _collect(job, children)
    if elsewhere := sum(accounts.is_in_container(one.pid) for one in pinned):
        problem = f"{plural(elsewhere, 'run')} in containers are not covered. Use agent-ctl inside each"
        outcomes.append(Outcome(problems=[problem], account="containers"))
    return outcomes


def _with_backups() -> Iterator[Supervisor]:
    for pid, name in processes.find_pinned(BACKUP_FORMAT, None):
        if named := _BACKUP.fullmatch(name):
            record = _RECORD.fullmatch(accounts.name_of_descriptor(pid, named[2]))
            yield Supervisor(pid, named[1], record[1] if record else "/nonexistent", name)


def _without_backups(known: set[int]) -> Iterator[Supervisor]:
    """A supervisor that inherits a descriptor of that number, or a very low limit, cannot pin one."""
    for pid, path in accounts.files_open_in(("agent-", "python"), but=known):
        if record := _RECORD.fullmatch(path):
            yield Supervisor(pid, record[2], record[1], None)


class _Child:
    def __init__(self, job: Job, owner: accounts.Owner, supervisors: list[Supervisor]) -> None:
        self.uid, self.supervisors, self.received = owner.uid, supervisors, bytearray()
        self.reader, writer = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            _be_the_account(job, owner, supervisors, writer)
        os.close(writer)

    def outcome(self) -> Outcome:
        os.close(self.reader)
        os.kill(self.pid, signal.SIGKILL)  # it is not reaped yet, so the pid is still its own
        os.waitpid(self.pid, os.WNOHANG)  # one that hangs in a file system is left to init
        try:
            outcome = msgspec.json.decode(self.received, type=Outcome)
        except (ValueError, msgspec.DecodeError):
            unknown = ["unknown, as the process that acts as its account did not answer"]
            outcome = Outcome(left=[Survivors(one.run_id, unknown) for one in self.supervisors])
        return msgspec.structs.replace(outcome, account=_name_of(self.uid))


def _start(job: Job, supervisors: Iterable[Supervisor]) -> list[_Child]:
    by_owner = defaultdict[accounts.Owner, list[Supervisor]](list)
    for one in supervisors:
        if owner := accounts.owner_outside_runs(one.pid):
            by_owner[owner].append(one)
    return [_Child(job, owner, some) for owner, some in by_owner.items()]


def _be_the_account(job: Job, owner: accounts.Owner, supervisors: list[Supervisor], writer: int) -> NoReturn:
    try:
        accounts.become(owner, keep=writer)
        try:
            outcome = as_account.carry_out(job, supervisors)
        except Exception as error:
            outcome = Outcome(
                left=[Survivors(one.run_id, [f"unknown: {describe(error)}"]) for one in supervisors]
            )
        with open(writer, "wb") as pipe:
            pipe.write(msgspec.json.encode(outcome) + b"\n")
    finally:
        os._exit(0)


def _collect(job: Job, children: list[_Child]) -> list[Outcome]:
    deadline = time.monotonic() + _SECONDS.get(job.verb, _KILLING_SECONDS)
    with selectors.DefaultSelector() as waiting:
        for child in children:
            waiting.register(child.reader, selectors.EVENT_READ, child)
        while waiting.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in waiting.select(left):
                key.data.received += (data := os.read(key.fd, 1 << 16))
                if not data or data.endswith(b"\n") or len(key.data.received) > _MOST_BYTES:
                    waiting.unregister(key.fd)
    return [child.outcome() for child in children]


def _name_of(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return printable(pwd.getpwuid(uid).pw_name)
    return f"uid {uid}"


def _in_new_process(job: Job) -> list[Outcome]:
    """A relay has threads, and the broker's credentials. Neither belongs in a fork."""
    import subprocess

    command = [sys.executable, "-I", *python_arguments(__name__)]
    done = subprocess.run(command, input=msgspec.json.encode(job), capture_output=True, env={}, cwd="/")
    if done.returncode:
        raise Error(
            f"the other accounts' runs could not be reached: {done.stderr.decode(errors='replace')[-300:]}"
        )
    return msgspec.json.decode(done.stdout, type=list[Outcome])


def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
    sys.stdout.buffer.write(msgspec.json.encode(carry_out(job)))
