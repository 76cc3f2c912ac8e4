"""The verbs of --all-accounts."""

import os
from typing import Any

import msgspec
from msgspec import Struct

from agent_run._control.accounts import as_root
from agent_run._control.accounts.jobs import Job, Outcome
from agent_run._state.actions.stopping import Survivors
from agent_run._state.machine_switch import MachineSwitch
from agent_run._state.store import Store
from agent_run._state.switch import Flip
from agent_run.errors import Error, describe


class MachineReport(Struct):
    outcomes: list[Outcome]
    flip: Flip | None = None  # the one that stands, or None if launches could not be blocked
    is_new: bool = False
    own_problems: list[str] = []

    @property
    def stopped(self) -> list[tuple[str, str]]:
        """Each with its account."""
        return [(one.account, run_id) for one in self.outcomes for run_id in one.stopped]

    @property
    def left(self) -> list[Survivors]:
        return [survivors for one in self.outcomes for survivors in one.left]

    @property
    def problems(self) -> list[str]:
        return [
            *self.own_problems,
            *(f"{one.account}: {text}" for one in self.outcomes for text in one.problems),
        ]

    @property
    def unseen(self) -> list[str]:
        """Of a listing: what it may have missed."""
        return [*self.problems, *(f"run {one.run} is {', '.join(one.processes)}" for one in self.left)]

    @property
    def runs(self) -> list[dict[str, Any]]:
        """Oldest first."""
        found = (
            {"account": one.account, **msgspec.to_builtins(run)} for one in self.outcomes for run in one.runs
        )
        return sorted(found, key=lambda run: run["started"])

    def fields(self) -> dict[str, Any]:
        stopped = [run_id for _, run_id in self.stopped]
        return {"stopped": stopped, "left": self.left, "problems": self.problems, "unknown_effects": []}


def require_root() -> None:
    if os.geteuid() != 0:
        raise Error("only root can act on all accounts. Run it with sudo, or leave out --all-accounts")


def carry_out(job: Job) -> MachineReport:
    require_root()
    return MachineReport(as_root.carry_out(job))


def turn_off(store: Store, wanted: Flip) -> MachineReport:
    """It kills even if launches could not be blocked."""
    require_root()
    switch, flip, problems = MachineSwitch(), None, []
    try:
        flip = switch.set(wanted)
    except (OSError, Error) as error:
        standing = (one for one in store.switch.flips() if one.scope.is_roots)
        flip = wanted if any(one.state == "off" and one.scope.value is None for one in standing) else None
        result = "it counts as off, for every scope" if flip else "NEW LAUNCHES ARE NOT BLOCKED"
        problems.append(f"the switch could not be written ({describe(error)}), so {result}")
    report = MachineReport(as_root.carry_out(Job("flip", flip or wanted)), flip, flip is wanted, problems)
    if flip:
        try:
            switch.sync()
        except OSError as error:
            problems.append(f"the switch may not survive a power cut ({describe(error)})")
        _log(store, [wanted] * report.is_new)
    return report


def turn_on(store: Store, wanted: Flip) -> bool:
    """False if the scope was on already."""
    require_root()
    switch = MachineSwitch()
    try:
        if switch.set(wanted) is None:
            return False
        switch.sync()
    except OSError as error:
        raise Error(f"{switch.path} cannot be written: {error.strerror}. Mend that") from None
    _log(store, [wanted])
    return True


def _log(store: Store, flips: list[Flip]) -> None:
    """In root's own history. An account's has the flips that ended a run of its own."""
    try:
        store.create()
    except Error as error:
        store.history.report(str(error))
    else:
        store.history.append([flip.entry() for flip in flips])
