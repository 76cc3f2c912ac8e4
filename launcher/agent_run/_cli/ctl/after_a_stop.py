"""agent-ctl resume, effects, approve, deny, resolve and compensate."""

import shlex
from typing import Any

import click

from agent_run._cli import output
from agent_run._cli.ctl import acting, common
from agent_run._cli.ctl.acting import warn
from agent_run._control import lookup
from agent_run._control.effects import awaiting_approval, of_run
from agent_run._control.followups import summary
from agent_run._control.reports import unknown_notes
from agent_run._state.history.ledger import Effect
from agent_run._text import shorten

_effect = click.argument("effect")


@click.command(short_help="Start an ended run again, from its checkpoint.")
@common.run_argument
@click.option(
    "--grant", "grants", metavar="GRANT", multiple=True, help="Give it this grant too, from now on."
)
@common.changed_secrets_option
@common.json_option
def resume(run: str, grants: tuple[str, ...], as_json: bool, allow_changed_secrets: bool) -> None:
    """Start an ended run again in the background, with its id, policy, checkpoint and spent budgets.

    Variables that it was given are taken from this command's environment. Its credentials must be the same.
    """
    report = acting.operator().resume(run, grants=grants, allow_changed_secrets=allow_changed_secrets)
    for note in (*report.notes, *unknown_notes(report.unknown_effects)):
        warn(note)
    output.document(report.fields()) if as_json else output.lines(report.resumed)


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
@click.argument("run", required=False, shell_complete=common.complete_run)
@common.json_option
def effects(run: str | None, as_json: bool) -> None:
    """List a run's effects, claims and deferred commands, oldest first.

    With no RUN, all that await approval.
    """
    store = acting.look()
    found = awaiting_approval(store) if run is None else of_run(store, lookup.find(run, store))
    (output.document if as_json else _print_effects)(found)


def _print_decision(effect: Effect, sentence: str, as_json: bool) -> None:
    output.document(effect) if as_json else output.line(sentence.replace("EFFECT", effect.title))


@click.command(short_help="Let an irreversible effect go ahead.")
@_effect
@common.reason_option
@common.json_option
def approve(effect: str, reason: str | None, as_json: bool) -> None:
    """Let an irreversible effect go ahead. `agent-ctl effects` lists those that wait."""
    _print_decision(acting.operator().approve(effect, reason=reason), "approved EFFECT", as_json)


@click.command(short_help="Refuse an irreversible effect.")
@_effect
@common.reason_option
@common.json_option
def deny(effect: str, reason: str | None, as_json: bool) -> None:
    """Refuse an effect that awaits approval, or take a deferred command out of the outbox."""
    _print_decision(acting.operator().deny(effect, reason=reason), "denied EFFECT", as_json)


@click.command(short_help="Say what became of an unknown effect.")
@_effect
@click.argument("result", type=click.Choice(["done", "failed"]))
@common.json_option
def resolve(effect: str, result: str, as_json: bool) -> None:
    """Say whether an unknown effect happened. A resumed run then skips it, or tries it again."""
    _print_decision(acting.operator().resolve(effect, result), f"EFFECT is {result}", as_json)


@click.command(short_help="Undo an ended run's effects.")
@common.run_argument
@click.option("--while-off", is_flag=True, help="Run these commands although the switch is off.")
@click.option("--retry", is_flag=True, help="Also repeat those that failed, or were interrupted.")
@common.changed_secrets_option
@common.json_option
def compensate(run: str, as_json: bool, **options: Any) -> int:
    """Run an ended run's counter-actions, newest first and once each, then release its claims.

    They are the agent's own commands, and run with its grants. Exits 1 if any failed, or was interrupted.
    """

    def print_receipt(effect: Effect, is_new: bool) -> None:
        if not as_json:
            output.line(summary(effect) if is_new else f"earlier, {summary(effect)}")

    settled = acting.operator().compensate(run, on_receipt=print_receipt, **options)
    if as_json:
        output.document([effect.receipt for effect in settled])
    elif not settled:
        output.line("nothing to undo.")
    return int(any(effect.has_bad_receipt for effect in settled))
