"""The verbs. The CLI, the Python API, the fleet and the dashboard act on runs only through these.

Each verb imports its own code, so that no other code can delay or break a stop.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from agent_run._state.store import Store
from agent_run._state.switch import MACHINE_DIRECTORY, NO_REASON, Scope, new_flip
from agent_run.errors import Error, describe

if TYPE_CHECKING:
    from agent_run._control import reports
    from agent_run._control.accounts.verbs import MachineReport
    from agent_run._control.budgeting import BudgetReport
    from agent_run._control.diffing import DiffReport
    from agent_run._control.ended_run import MayDiffer
    from agent_run._control.lookup import Selection
    from agent_run._control.undoing import UndoReport
    from agent_run._control.widening import AllowReport, RefuseReport
    from agent_run._policy.learning.model import Learnt
    from agent_run._state.actions.stopping import Countdown
    from agent_run._state.history.ledger import Effect
    from agent_run._state.standing import Balance, Unreadable


def _to_clear(scope: Scope, of_fleet: bool) -> list[Scope]:
    return [replace(scope, origin=origin) for origin in ("fleet", "lease")] if of_fleet else [scope]


def load_stops() -> None:
    """For whoever will start runs. Under `landlock`, one can change a launcher that lies in its workspace."""
    from agent_run._control import halting, switching  # noqa: F401


class Operator:
    """Acts on the runs of one state directory, in one person's name. It prints nothing."""

    def __init__(self, store: Store, actor: str) -> None:
        self.store, self.actor = store, actor

    def off(self, scope: Scope, *, drain: bool = False, reason: str | None = None) -> reports.OffReport:
        """Block launches and, unless they may drain, kill what runs."""
        wanted = new_flip(scope, "draining" if drain else "off", self.actor, reason)
        standing, problems = None, []
        try:
            self.store.create()
            standing = self.store.switch.set(wanted)
        except (OSError, Error) as error:
            problems.append(f"the switch could not be written ({describe(error)})")
        from agent_run._control import switching  # only now, with launches blocked

        return switching.enforce_off(self.store, wanted, standing, problems)

    def on(
        self,
        scope: Scope,
        *,
        reason: str | None = None,
        of_fleet: bool = False,
        resume: bool = False,
        allow_changed_secrets: bool = False,
        on_cleared: Callable[[reports.OnReport], object] = lambda report: None,
    ) -> reports.OnReport:
        """Clear one scope, and run the follow-ups that it held back.

        Those can take minutes, so `on_cleared` is called as soon as launches are allowed. `of_fleet` clears
        what the fleet or its lease set for the scope, in place of the local switch.
        """
        from agent_run._control import effects, followups, reports, resuming, switching
        from agent_run._state.actions.finishing import finish_ended_runs

        store, actor = self.store, self.actor
        scopes = _to_clear(scope, of_fleet)
        changes = [switching.turn_on(store, new_flip(one, "on", actor, reason)) for one in scopes]
        on_cleared(report := reports.OnReport(scopes[0], any(changes), store.switch.flips()))
        finish_ended_runs(store)
        self._log_machine_flips()
        may_differ: MayDiffer = "all" if allow_changed_secrets else "none"
        report.followups = followups.run_all_pending(store, scope, actor, report.notes, may_differ)
        if resume and os.path.exists(store.history.path):
            resuming.resume_all(store, scope, actor, report, may_differ)
            report.unknown_effects = effects.unknown(store, [*report.resumed, *report.failed])
        return report

    def off_for_all_accounts(
        self, scope: Scope, *, drain: bool = False, reason: str | None = None
    ) -> MachineReport:
        """Root's `off`. The scope's origin says who is behind it."""
        from agent_run._control.accounts import verbs

        wanted = new_flip(scope.for_all_accounts(), "draining" if drain else "off", self.actor, reason)
        return verbs.turn_off(self.store, wanted)

    def on_for_all_accounts(
        self, scope: Scope, *, reason: str | None = None, of_fleet: bool = False
    ) -> reports.OnReport:
        """It starts nothing: each account's own `on` runs its follow-ups, and resumes its runs."""
        from agent_run._control import reports
        from agent_run._control.accounts import verbs

        scopes = _to_clear(scope, of_fleet)
        flips = [new_flip(one.for_all_accounts(), "on", self.actor, reason) for one in scopes]
        changes = [verbs.turn_on(self.store, flip) for flip in flips]
        return reports.OnReport(flips[0].scope, any(changes), self.store.switch.flips())

    def runs_of_all_accounts(self, selection: Selection | None = None) -> MachineReport:
        from agent_run._control.accounts import jobs, verbs
        from agent_run._control.lookup import Selection

        return verbs.carry_out(jobs.Job("list", selection=selection or Selection()))

    def end_in_all_accounts(
        self, selection: Selection, *, is_clean: bool, grace: float | None, reason: str | None
    ) -> MachineReport:
        """Root's `stop` or `kill` of live runs, which it takes by whole id or name."""
        from agent_run._control.accounts import jobs, verbs
        from agent_run._state.actions.stopping import user_cause

        cause = user_cause("clean" if is_clean else "emergency", self.actor, reason)
        return verbs.carry_out(jobs.Job("stop" if is_clean else "kill", None, cause, selection, grace))

    def stop(
        self,
        selection: Selection,
        *,
        grace: float | None = None,
        reason: str | None = None,
        countdown: Countdown = lambda waiting, seconds: None,
    ) -> reports.StopReport:
        """Ask every process to end, and kill what is left after the grace."""
        from agent_run._control import halting

        return halting.end(self.store, selection, self.actor, reason, grace, countdown)

    def kill(self, selection: Selection, *, reason: str | None = None) -> reports.StopReport:
        """Freeze and kill at once."""
        from agent_run._control import halting

        return halting.end(self.store, selection, self.actor, reason, None, None)

    def pause(self, selection: Selection) -> reports.PauseReport:
        """Freeze runs where they are."""
        from agent_run._control import halting

        return halting.pause(self.store, selection, self.actor)

    def unpause(self, selection: Selection) -> reports.PauseReport:
        from agent_run._control import halting

        return halting.unpause(self.store, selection, self.actor)

    def revoke(self, token: str, *, reason: str | None = None) -> reports.RevokeReport:
        """Kill every run that holds the token or one made from it, and refuse them from now on."""
        from agent_run._state import tokens

        return self._revoke(tokens.verify(self.store, token)[1].lineage[-1], reason)

    def revoke_by_id(self, reference: str, *, reason: str | None = None) -> reports.RevokeReport:
        """A whole id is refused from now on even if it is unknown here, as a narrowed token's can be."""
        from agent_run._control import token_list

        token_id, is_known = token_list.find(self.store, reference)
        return replace(self._revoke(token_id, reason), is_known=is_known)

    def _revoke(self, token_id: str, reason: str | None) -> reports.RevokeReport:
        from agent_run._control import switching

        return switching.revoke(self.store, token_id, self.actor, reason or NO_REASON)

    def set_budgets(self, scope: Scope, budgets: Sequence[str]) -> BudgetReport:
        """Cap what the scope's runs spend together, each as KEY=N/WINDOW."""
        from agent_run._control import budgeting

        return budgeting.set_budgets(self.store, scope, budgets, self.actor)

    def remove_budgets(self, scope: Scope, names: Sequence[str] = ()) -> BudgetReport:
        """Remove these standing budgets of the scope, or all of them."""
        from agent_run._control import budgeting

        return budgeting.remove_budgets(self.store, scope, names, self.actor)

    def budgets(self, scope: Scope | None = None) -> list[Balance | Unreadable]:
        """The standing budgets of one scope, or of all."""
        store = self.look()  # a run that has lost its supervisor may have calls to pay for
        return store.budgets.of(scope) if scope else store.budgets.all()

    def allow(self, reference: str, grants: Sequence[str]) -> AllowReport:
        """Let a live run reach more hosts."""
        from agent_run._control import widening

        return widening.allow(self.look(), reference, grants, self.actor)

    def refuse(self, reference: str, host: str) -> RefuseReport:
        """Deny a host that a run asks for, or will."""
        from agent_run._control import widening

        return widening.refuse(self.look(), reference, host, self.actor)

    def resume(
        self, reference: str, *, grants: Sequence[str] = (), allow_changed_secrets: bool = False
    ) -> reports.ResumeReport:
        """Start an ended run again in the background, with these grants too."""
        from agent_run._control import effects, lookup, reports, resuming

        report = reports.ResumeReport(resumed=[run_id := lookup.find(reference, self.look()).id])
        may_differ: MayDiffer = "all" if allow_changed_secrets else "variables"
        resuming.resume(self.store, run_id, self.actor, report.notes, may_differ, grants=grants)
        report.unknown_effects = effects.unknown(self.store, [run_id])
        return report

    def resume_switched_off(self, scope: Scope) -> reports.ResumeReport:
        """The second half of `on --resume`. It clears no switch."""
        from agent_run._control import effects, reports, resuming

        report = reports.ResumeReport()
        resuming.resume_all(self.look(), scope, self.actor, report, "none")
        report.unknown_effects = effects.unknown(self.store, [*report.resumed, *report.failed])
        return report

    def compensate(
        self,
        reference: str,
        *,
        while_off: bool = False,
        retry: bool = False,
        allow_changed_secrets: bool = False,
        on_receipt: Callable[[Effect, bool], object] = lambda effect, is_new: None,
    ) -> list[Effect]:
        """Run an ended run's counter-actions, and release its claims. Returns all that have a receipt."""
        from agent_run._control import followups, lookup
        from agent_run._control.ended_run import locked

        run_id = lookup.find(reference, self.look()).id
        with locked(self.store, run_id, may_differ="all" if allow_changed_secrets else "variables") as ended:
            return followups.compensate(ended, self.actor, on_receipt, while_off=while_off, retry=retry)

    def approve(self, effect: str, *, reason: str | None = None) -> Effect:
        """Let an irreversible effect go ahead."""
        from agent_run._control import effects

        return effects.decide(self.look(), effect, self.actor, reason, approves=True)

    def deny(self, effect: str, *, reason: str | None = None) -> Effect:
        """Refuse an effect that awaits approval, or take a deferred command out of the outbox."""
        from agent_run._control import effects

        return effects.decide(self.look(), effect, self.actor, reason, approves=False)

    def resolve(self, effect: str, result: str) -> Effect:
        """Record what became of an unknown effect."""
        from agent_run._control import effects

        return effects.resolve(self.look(), effect, result, self.actor)

    def learn(self, references: Sequence[str]) -> Learnt:
        """The smallest profile that allows what these runs used and were denied."""
        from agent_run._control.learning import learn_profile

        return learn_profile(self.look(), references)

    def diff(self, reference: str, paths: Sequence[str] = (), *, cwd: str | None = None) -> DiffReport:
        """What a run with a snapshot has changed, or what an undo did."""
        from agent_run._control import diffing, run_changes

        return diffing.diff(self.look(), reference, run_changes.Typed(paths, cwd))

    def undo(
        self,
        reference: str,
        paths: Sequence[str] = (),
        *,
        cwd: str | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> UndoReport:
        """Put that back. A path that has changed since is refused, unless forced."""
        from agent_run._control import run_changes, undoing

        typed = run_changes.Typed(paths, cwd)
        return undoing.undo(self.look(), reference, typed, self.actor, force=force, dry_run=dry_run)

    def gc(self, older_than: float | None = None, *, force: bool = False) -> reports.CleanupReport:
        """Tidy the state directory. Runs are forgotten only if an age is given."""
        from agent_run._control.cleanup import collect_garbage

        return collect_garbage(self.store, older_than, force=force)

    def status(self) -> reports.StatusReport:
        """What is off, and what waits for a person."""
        from agent_run._control.status import read_status

        return read_status(self.store)

    def status_of_machine(self) -> reports.StatusReport:
        """Root's switch, and how many runs all accounts have."""
        from agent_run._control.status import machine_status

        return machine_status(self.store, self.runs_of_all_accounts())

    def look(self) -> Store:
        """The store, ready to be read: a run that is over, or has lost its supervisor, is logged as that."""
        from agent_run._state.actions.finishing import finish_ended_runs

        try:
            self.store.create()
        except Error:
            if not self.store.runs.scan_thoroughly()[0]:  # live runs are shown whatever became of their files
                raise
        finish_ended_runs(self.store)
        self._log_machine_flips()
        return self.store

    def _log_machine_flips(self) -> None:
        if os.path.exists(MACHINE_DIRECTORY) and os.path.exists(self.store.history.path):
            from agent_run._state import machine_switch

            with contextlib.suppress(Error, OSError):
                machine_switch.log_cleared(self.store.history)
