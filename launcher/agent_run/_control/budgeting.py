"""Setting and removing standing budgets."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence

from msgspec import Struct

from agent_run._policy import budgets, standing
from agent_run._policy.policy import Budget
from agent_run._policy.standing import Account
from agent_run._state import slots, standing_file
from agent_run._state.history.events import event
from agent_run._state.live.record import Identity
from agent_run._state.standing import Balance, Unreadable, command, unreadable, whose
from agent_run._state.standing_file import Locked, Sheet
from agent_run._state.store import Store
from agent_run._state.switch import Scope
from agent_run._text import plural, quoted, shorten
from agent_run.errors import Error, PolicyError

_TRIES = 3


class BudgetReport(Struct):
    scope: Scope
    changed: list[str]  # the budgets that were set or removed
    standing: list[Balance | Unreadable]  # all that the scope has now
    notes: list[str] = []


def set_budgets(store: Store, scope: Scope, texts: Sequence[str], actor: str) -> BudgetReport:
    """One with the key and the window of an earlier one takes its place, and keeps its count."""
    wanted = [standing.parse_standing(text) for text in texts]
    _with(Sheet(scope=scope, accounts=[]), wanted)  # so that bad input leaves no file
    store.create()
    for _ in range(_TRIES):  # someone may remove the file in between
        try:
            os.makedirs(store.budgets.directory, 0o700, exist_ok=True)
            standing_file.create(store.budgets.path(scope), scope)
        except OSError as error:
            raise store.unwritable(error) from None
        if _change(store, scope, lambda sheet: _with(sheet, wanted)):
            report = _announce(store, scope, "set", [*map(budgets.spell, wanted)], actor)
            report.notes += _notes(store, scope, wanted)
            return report
    raise Error(f"the budgets for {whose(scope)} are being removed by someone else. Try again")


def _with(sheet: Sheet, wanted: Sequence[Budget]) -> None:
    for budget in wanted:
        assert budget.window is not None
        if same := next((one for one in sheet.accounts if one.is_named(budget.key, budget.window)), None):
            same.limit, same.window, same.last_spender = budget.limit, budget.window, None
        elif len(sheet.accounts) < standing.MAX_IN_SCOPE:
            sheet.accounts.append(Account(budget.key, budget.limit, budget.window, time.time()))
        else:
            problem = f"a scope holds at most {standing.MAX_IN_SCOPE} standing budgets"
            raise PolicyError(f"{problem}. Remove one: {command('rm', sheet.scope)} KEY")


def remove_budgets(store: Store, scope: Scope, texts: Sequence[str], actor: str) -> BudgetReport:
    """With no text it removes all of the scope's, even if they cannot be read."""
    names, found = [standing.parse_name(text) for text in texts], store.budgets.of(scope)
    if not found:
        raise PolicyError(f"no standing budget is set for {whose(scope)}. See: agent-ctl budget ls")
    if isinstance(found[0], Unreadable):
        if names or found[0].scope is None:
            raise Error(found[0].refusal())
        try:
            slots.remove(found[0].path)
        except OSError as error:
            raise store.unwritable(error) from None
        return _announce(store, scope, "removed", [], actor)
    accounts = [one.account for one in found if isinstance(one, Balance)]
    for text, name in zip(texts, names, strict=True):
        if not any(account.is_named(*name) for account in accounts):
            there = ", ".join(budgets.spell(account.budget) for account in accounts)
            raise PolicyError(f"{quoted(text)} is not set for {whose(scope)}. Choose from: {there}")

    def is_meant(account: Account) -> bool:
        return not names or any(account.is_named(*name) for name in names)

    def without(sheet: Sheet) -> None:
        sheet.accounts = [account for account in sheet.accounts if not is_meant(account)]

    _change(store, scope, without)
    return _announce(
        store, scope, "removed", [budgets.spell(a.budget) for a in accounts if is_meant(a)], actor
    )


def _change(store: Store, scope: Scope, edit: Callable[[Sheet], None]) -> bool:
    """False if the scope has no file. One that is left with no budget is removed."""
    path = store.budgets.path(scope)
    try:
        with contextlib.closing(Locked(path)) as file:
            file.change(edit, durable=True)
            if file.sheet and not file.sheet.accounts:
                slots.remove(path)
            for directory in (store.budgets.directory, store.path):
                with slots.opened(directory, os.O_RDONLY) as descriptor:
                    slots.sync(descriptor)
            return file.sheet is not None
    except (OSError, slots.Damaged) as error:
        if isinstance(error, slots.Damaged) or any(
            isinstance(x, Unreadable) for x in store.budgets.of(scope)
        ):
            raise Error(unreadable(scope, path, error).refusal()) from None
        raise store.unwritable(error) from None


def _announce(store: Store, scope: Scope, code: str, changed: list[str], actor: str) -> BudgetReport:
    store.runs.wake_all()
    reason = f"{code} {', '.join(changed) or 'the budgets that could not be read'} for {whose(scope)}"
    store.log(event("budget-changed", None, code, reason, actor=actor, scope=str(scope), budgets=changed))
    return BudgetReport(scope, changed, store.budgets.of(scope))


def _notes(store: Store, scope: Scope, wanted: Sequence[Budget]) -> list[str]:
    """Where the budgets may not do what was meant."""
    runs = (record.identity for record in store.runs.records())
    covered = [run for run in runs if scope.covers(run.agents, run.tenant)]
    notes = _unmetered_note([run for run in covered if run.obeys_standing_budgets], wanted)
    if older := [run.label for run in covered if not run.obeys_standing_budgets]:
        problem = f"budgets neither count nor end {plural(len(older), 'live run')} of an older agent-run"
        notes.append(f"{problem}: {shorten(', '.join(older), 300)}. Stop each, and resume it")
    if any(budget.key == "usd" and not budget.limit for budget in wanted):
        notes.append(f"a limit of 0 lets nothing run. {standing.DOLLAR_HINT}")
    return notes


def _unmetered_note(covered: Sequence[Identity], wanted: Sequence[Budget]) -> list[str]:
    """Runs that are live already had no warning at their launch."""
    if not any(budget.key in budgets.METERED for budget in wanted):
        return []
    kinds = {run.label: {grant.partition(":")[0] for grant in run.grants} for run in covered}
    if not (labels := [label for label, has in kinds.items() if "network" in has and "secret" not in has]):
        return []
    problem = f"the calls of {plural(len(labels), 'live run')} cannot be metered"
    fix = "Only what they report counts. To meter a key, launch with: --grant secret:NAME"
    return [f"{problem}: {shorten(', '.join(labels), 300)}. {fix}"]
