"""Standing budgets: a file for each scope that has any. No file means no limit; unreadable means spent."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from agent_run._policy import budgets
from agent_run._policy.policy import Budget
from agent_run._policy.standing import Account, Gain
from agent_run._state import slots, standing_file
from agent_run._state.history.events import timestamp
from agent_run._state.standing_file import Locked, Sheet
from agent_run._state.switch import GLOBAL, Scope
from agent_run._text import duration, shell_word

_LONGEST_SPELT_OUT = 100  # bytes of a label. In hexadecimal, a longer one might not fit a file's name


def whose(scope: Scope) -> str:
    return "all runs" if scope.value is None else f"{scope.kind} {scope.value}"


def command(verb: str, scope: Scope) -> str:
    return f"agent-ctl budget {verb}" + (f" --{scope.kind} {shell_word(scope.value)}" if scope.value else "")


class Balance(Struct, frozen=True):
    """How a standing budget stood at one moment."""

    scope: Scope
    account: Account
    now: float
    stops_only_subagents: bool = False

    @property
    def title(self) -> str:
        return f"the standing budget {budgets.spell(self.account.budget)} for {whose(self.scope)}"

    @property
    def use(self) -> str:
        account = self.account
        return (
            f"{budgets.amount(account.key, account.spent(self.now))} in the last {duration(account.window)}"
        )

    def refusal(self, more: str = "") -> str:
        frees_at, account = self.account.frees_at(self.now), self.account
        until = f" It has room again at {timestamp(frees_at)[:19]}Z." if frees_at else ""
        more += " This stops only sub-agents of that type." if self.stops_only_subagents else ""
        fix = f"{command('set', self.scope)} {shell_word(f'{account.key}=N/{duration(account.window)}')}"
        return f"{self.title} is spent: {self.use}.{more}{until} To raise it: {fix}"

    def fields(self) -> dict[str, Any]:
        """As reports give it."""
        account, frees_at = self.account, self.account.frees_at(self.now)
        return {
            "scope": str(self.scope),
            "budget": budgets.spell(account.budget),
            "key": account.key,
            "limit": budgets.rounded(account.key, account.limit),
            "window": account.window,
            "spent": account.spent(self.now),
            "state": "spent" if account.is_used_up(self.now) else "open",
            "frees_at": timestamp(frees_at) if frees_at else None,
            "reason": self.refusal()
            if account.is_used_up(self.now)
            else f"{self.title} has room: {self.use}",
        }


class Unreadable(Struct, frozen=True):
    scope: Scope | None  # None if the file's name does not tell
    path: str
    problem: str

    def refusal(self) -> str:
        if self.scope is None:
            return f"standing budgets cannot be read from {self.path}: {self.problem}. Mend or delete that"
        head = f"the standing budgets for {whose(self.scope)} count as spent, as {self.path} cannot be read"
        return f"{head}: {self.problem}. Remove them, and then set them again: {command('rm', self.scope)}"

    def fields(self) -> dict[str, Any]:
        unknown = dict.fromkeys(("budget", "key", "limit", "window", "spent", "frees_at"))
        scope = str(self.scope) if self.scope else None
        return {"scope": scope, **unknown, "state": "damaged", "reason": self.refusal()}


def unreadable(scope: Scope | None, path: str, error: Exception) -> Unreadable:
    problem = error.strerror if isinstance(error, OSError) else None
    return Unreadable(scope, path, problem or "it is damaged, or from a newer agent-run")


def scopes_of(agents: Sequence[str], tenant: str | None) -> list[Scope]:
    """Those that cover a run, in the order in which they are locked."""
    of_agents = (Scope("agent", agent) for agent in sorted(set(agents)))
    return [GLOBAL, *([Scope("tenant", tenant)] if tenant else []), *of_agents]


def is_agents_choice(scope: Scope, agents: Sequence[str]) -> bool:
    """Whether the scope covers such a run only through a type that an agent gave to its sub-agent."""
    return scope.kind == "agent" and scope.value != agents[-1]


def _balance(scope: Scope, account: Account, *, has_subagents: bool) -> Balance:
    now = time.time()
    if not (has_subagents and account.unbilled):
        return Balance(scope, account, now)
    whole = account.for_subagents()
    return Balance(scope, whole, now, whole.is_used_up(now) and not account.is_used_up(now))


def _file_name(scope: Scope) -> str:
    """Hexadecimal, since a file system may ignore case."""
    if scope.value is None:
        return scope.kind
    if len(label := os.fsencode(scope.value)) <= _LONGEST_SPELT_OUT:
        return f"{scope.kind}-{label.hex()}"
    import hashlib

    return f"{scope.kind}-sha256-{hashlib.sha256(label).hexdigest()}"


def _scope_named(name: str) -> Scope | None:
    kind, _, label = name.partition("-")
    with contextlib.suppress(ValueError):
        return Scope(kind, os.fsdecode(bytes.fromhex(label)) or None)
    return None


class StandingBudgets:
    def __init__(self, directory: str) -> None:
        self.directory = directory

    def path(self, scope: Scope) -> str:
        return f"{self.directory}/{_file_name(scope)}"

    def of(self, scope: Scope) -> list[Balance | Unreadable]:
        return self._read(self.path(scope), scope)

    def _read(self, path: str, scope: Scope | None, has_subagents: bool = True) -> list[Balance | Unreadable]:
        try:
            sheet = standing_file.read(path)
        except (OSError, slots.Damaged) as error:
            is_the_directory = not os.access(f"{self.directory}/.", os.X_OK)
            return [
                unreadable(None, self.directory, error)
                if is_the_directory
                else unreadable(scope, path, error)
            ]
        if sheet is None:
            return []
        return [_balance(sheet.scope, account, has_subagents=has_subagents) for account in sheet.accounts]

    def covering(self, agents: Sequence[str], tenant: str | None) -> list[Balance | Unreadable]:
        return [
            found
            for scope in scopes_of(agents, tenant)
            for found in self._read(self.path(scope), scope, is_agents_choice(scope, agents))
        ]

    def limits(self, agents: Sequence[str], tenant: str | None) -> list[Budget]:
        return [one.account.budget for one in self.covering(agents, tenant) if isinstance(one, Balance)]

    def limits_of_type(self, agent: str) -> list[Budget]:
        return [one.account.budget for one in self.of(Scope("agent", agent)) if isinstance(one, Balance)]

    def all(self) -> list[Balance | Unreadable]:
        try:
            names = sorted(os.listdir(self.directory))
        except OSError as error:
            return [unreadable(None, self.directory, error)] if os.path.lexists(self.directory) else []
        ours = (
            name for name in names if name.startswith(("global", "tenant-", "agent-")) and "." not in name
        )
        return [
            found for name in ours for found in self._read(f"{self.directory}/{name}", _scope_named(name))
        ]

    def why_blocked(self, agents: Sequence[str], tenant: str | None) -> str | None:
        """Why such a run may begin nothing now, if it may not."""
        for found in self.covering(agents, tenant):
            if isinstance(found, Unreadable) or found.account.is_used_up(found.now):
                return found.refusal()
        return None


class Held:
    """The standing budgets that cover one run, locked while its spending is checked and booked."""

    def __init__(
        self, standing: StandingBudgets, agents: Sequence[str], tenant: str | None, family: str
    ) -> None:
        """`family` is the id of the run, or of its highest ancestor."""
        self._family, self._agents = family, agents
        self._standing, self._scopes = standing, scopes_of(agents, tenant)
        self._files: dict[Scope, Locked] = {}
        self._refused: tuple[Scope, Budget] | None = None
        self.is_damaged = False
        self.has_news = False  # for every run of a scope: a budget has come to another stage

    def lock(self, stack: contextlib.ExitStack) -> None:
        for scope in self._scopes:
            try:
                self._files[scope] = stack.enter_context(
                    contextlib.closing(Locked(self._standing.path(scope)))
                )
            except (OSError, slots.Damaged):
                self.is_damaged = True  # what was spent is still booked everywhere else

    def accounts(self) -> Iterator[tuple[Scope, Account]]:
        """As they stand for this run."""
        for scope, file in self._files.items():
            for account in file.sheet.accounts if file.sheet else ():
                yield scope, account.for_subagents() if is_agents_choice(scope, self._agents) else account

    def refusal(self, keys: Sequence[str]) -> Budget | None:
        """The budget, if any, that has no room for one more of these. Its scope's runs then end."""
        for scope, account in self.accounts():
            if account.key in keys and account.is_used_up(time.time()):
                self._refused = (scope, account.budget)
                return account.budget
        return None

    def book(self, gains: Mapping[Scope, Mapping[str, Gain]], charged_at: float) -> None:
        """A negative amount corrects what was charged at that time."""
        due = (s for s, a in self.accounts() if a.key in gains[s] or (s, a.budget) == self._refused)
        for scope in dict.fromkeys(due):
            self._files[scope].change(functools.partial(self._charge, gains[scope], charged_at))

    def _charge(self, gains: Mapping[str, Gain], charged_at: float, sheet: Sheet) -> None:
        now = time.time()
        for account in sheet.accounts:
            before, gain = _stages(account, now), gains.get(account.key, Gain())
            unbilled = gain.unbilled if is_agents_choice(sheet.scope, self._agents) else 0
            if unbilled:
                account.charge_unbilled(unbilled, now)
            if (amount := gain.total - unbilled) > 0:
                account.charge(amount, now)
            elif amount:
                account.refund(-amount, charged_at, now)
            if gain.total > 0:
                account.last_spender = self._family
            if (sheet.scope, account.budget) == self._refused:
                account.last_spender = None
            self.has_news |= before != _stages(account, now)


def _stages(account: Account, now: float) -> tuple[int, int]:
    stage = _stage(account, now)
    return stage, _stage(account.for_subagents(), now) if account.unbilled else stage


def _stage(account: Account, now: float) -> int:
    """0 with room to spare, and one more each for nearly spent, used up and exceeded."""
    if not account.is_nearly_spent(now) and account.limit:
        return 0
    return 1 + account.is_used_up(now) + account.is_exceeded(now)
