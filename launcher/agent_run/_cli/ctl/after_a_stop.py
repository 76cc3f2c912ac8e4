"""agent-ctl resume, effects, approve, deny, resolve and compensate.

Each imports what it needs, so that `off` never has to.
"""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

import click

from agent_run._cli import output
from agent_run._cli.ctl.common import complete_run, json_option, open_settled_state, warn
from agent_run._control import lookup
from agent_run._sandbox.host.account import actor
from agent_run._text import shorten
from agent_run.errors import SwitchedOff

if TYPE_CHECKING:
    from agent_run._state.history.ledger import Effect

_run = click.argument("run", shell_complete=complete_run)
_effect = click.argument("effect")
_reason = click.option("--reason", metavar="TEXT", help="Why, for the log and for the agent.")


@click.command(short_help="Start an ended run again, from its checkpoint.")
@_run
@json_option
def resume(run: str, as_json: bool) -> None:
    """Start an ended run again in the background, with its id, policy, checkpoint and spent budgets.

    Variables that it was given are taken from this command's environment.
    """
    from agent_run._control import resuming

    state, journal = open_settled_state()
    resuming.resume(state, journal, run_id := lookup.find(run, state, journal).id, actor(), warn)
    output.document({"resumed": [run_id]}) if as_json else output.line(run_id)


def _print_effects(found: list[Effect]) -> None:
    def remark(effect: Effect) -> str:
        receipt = effect.receipt
        undone = receipt and effect.kind == "effect" and f"counter-action: {receipt.result}"
        residue = receipt and receipt.residue and f"residue: {receipt.residue}"
        command = effect.kind != "effect" and shorten(shlex.join(effect.command), 60)
        return "; ".join(str(part) for part in (effect.note, effect.detail, command, undone, residue) if part)

    rows = [
        (e.id, e.run, e.kind, e.name, None if e.key == e.id else e.key, e.tier, e.state, remark(e))
        for e in found
    ]
    output.table([("ID", "RUN", "KIND", "NAME", "KEY", "TIER", "STATE", ""), *rows])


@click.command(short_help="What a run did, or what awaits approval.")
@click.argument("run", required=False, shell_complete=complete_run)
@json_option
def effects(run: str | None, as_json: bool) -> None:
    """List a run's effects, claims and deferred commands, oldest first.

    With no RUN, all that await approval.
    """
    from agent_run._control import effects

    state, journal = open_settled_state()
    if run is None:
        found = effects.awaiting_approval(state, journal)
    else:
        found = effects.of_run(state, journal, lookup.find(run, state, journal))
    (output.document if as_json else _print_effects)(found)


def _decide(reference: str, reason: str | None, as_json: bool, *, approves: bool) -> None:
    from agent_run._control import effects

    effect = effects.decide(*open_settled_state(), reference, actor(), reason, approves=approves)
    output.document(effect) if as_json else output.line(
        f"{'approved' if approves else 'denied'} {effects.title(effect)}"
    )


@click.command(short_help="Let an irreversible effect go ahead.")
@_effect
@_reason
@json_option
def approve(effect: str, reason: str | None, as_json: bool) -> None:
    """Let an irreversible effect go ahead. `agent-ctl effects` lists those that wait."""
    _decide(effect, reason, as_json, approves=True)


@click.command(short_help="Refuse an irreversible effect.")
@_effect
@_reason
@json_option
def deny(effect: str, reason: str | None, as_json: bool) -> None:
    """Refuse an effect that awaits approval, or take a deferred command out of the outbox."""
    _decide(effect, reason, as_json, approves=False)


@click.command(short_help="Say what became of an unknown effect.")
@_effect
@click.argument("result", type=click.Choice(["done", "failed"]))
@json_option
def resolve(effect: str, result: str, as_json: bool) -> None:
    """Say whether an unknown effect happened. A resumed run then skips it, or tries it again."""
    from agent_run._control import effects

    found = effects.resolve(*open_settled_state(), effect, result, actor())
    output.document(found) if as_json else output.line(f"{effects.title(found)} is {result}")


@click.command(short_help="Undo an ended run's effects.")
@_run
@click.option("--while-off", is_flag=True, help="Run these commands although the switch is off.")
@click.option("--retry", is_flag=True, help="Also repeat those that failed, or were interrupted.")
@json_option
def compensate(run: str, while_off: bool, retry: bool, as_json: bool) -> int:
    """Run an ended run's counter-actions, newest first and once each, then release its claims.

    They are the agent's own commands, and run with its grants. Exits 1 if any failed, or was interrupted.
    """
    from agent_run._control import followups
    from agent_run._control.ended_run import taken

    state, journal = open_settled_state()
    with taken(state, journal, lookup.find(run, state, journal).id) as ended:
        if not while_off and (flip := ended.blocking()):
            raise SwitchedOff(f"{flip.refusal()}. To run the agent's commands all the same, add: --while-off")
        followups.withdraw_outbox(ended, "its run was compensated")
        claims = [effect for effect in followups.debts(ended, retry=retry) if effect.kind == "claim"]
        wanted = followups.to_undo(ended, retry=retry) + claims
        earlier = [e for e in ended.ledger.of_run(ended.view.id) if e.receipt and e not in wanted]
        for effect in [] if as_json else earlier[::-1]:
            output.line(f"earlier, {followups.summary(effect)}")
        for effect in followups.carry_out(ended, wanted, actor(), while_off=while_off):
            if not as_json:
                output.line(followups.summary(effect))
        settled = [effect for effect in reversed(ended.ledger.of_run(ended.view.id)) if effect.receipt]
    if as_json:
        output.document([effect.receipt for effect in settled])
    elif not settled:
        output.line("nothing to undo.")
    return int(any(map(followups.is_unsuccessful, settled)))


COMMANDS = (resume, effects, approve, deny, resolve, compensate)
