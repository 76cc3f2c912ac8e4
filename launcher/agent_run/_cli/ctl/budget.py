"""agent-ctl budget."""

from collections.abc import Sequence
from typing import Any

import click

from agent_run._cli import output
from agent_run._cli.ctl import acting, common
from agent_run._control.operator import Operator
from agent_run._policy import budgets
from agent_run._sandbox.host.account import actor
from agent_run._state.standing import Balance, Unreadable, whose
from agent_run._state.switch import Scope, scope_of
from agent_run.errors import PolicyError


def _scope(agent: str | None, tenant: str | None) -> Scope:
    if agent is not None and tenant is not None:
        raise PolicyError(
            "a standing budget has one scope. Give --agent or --tenant, or neither for all runs"
        )
    return scope_of(agent, tenant)


def _row(one: dict[str, Any]) -> tuple[object, ...]:
    until = f" until {one['frees_at'][:19]}Z" if one["frees_at"] else ""
    spent = None if one["key"] is None else budgets.amount(one["key"], one["spent"])
    return one["scope"], one["budget"], spent, one["state"] + until


def _print(found: Sequence[Balance | Unreadable]) -> None:
    if found:
        output.table([("SCOPE", "BUDGET", "USED", "STATE"), *(_row(one.fields()) for one in found)])
    output.lines(one.refusal() for one in found if isinstance(one, Unreadable) or one.stops_only_subagents)


@click.group(invoke_without_command=True, short_help="Cap what many runs spend, across launches.")
@click.pass_context
def budget(context: click.Context) -> None:
    """Standing budgets cap what many runs spend together, within a window that moves with the clock.

    When one is spent, its runs end as limit-exceeded, and launches exit 124 until the window frees.

    \b
    Examples:
      agent-ctl budget set --tenant acme usd=50/1d
      agent-ctl budget set --agent crawler tokens=2m/1h requests=500/1h
      agent-ctl budget ls
      agent-ctl budget rm --tenant acme
    """
    if not context.invoked_subcommand:
        context.invoke(ls)


@budget.command("set", short_help="Set a standing budget, or change its limit.")
@common.agent_option
@common.tenant_option
@click.argument("texts", metavar="KEY=N/WINDOW...", nargs=-1, required=True)
@common.json_option
def set_(agent: str | None, tenant: str | None, texts: tuple[str, ...], as_json: bool) -> None:
    """Set standing budgets, such as usd=50/1d. With no --agent or --tenant, they cover all runs.

    KEY is usd, tokens, requests, turns, errors or tool:NAME. A new budget counts from now on, in live runs
    too. Setting the same key and window again changes the limit, and keeps the count.
    """
    report = acting.operator().set_budgets(_scope(agent, tenant), texts)
    for note in report.notes:
        acting.warn(note)
    if as_json:
        output.document([one.fields() for one in report.standing])
    else:
        _print(report.standing)


@budget.command(short_help="List the standing budgets, and what is spent.")
@common.agent_option
@common.tenant_option
@common.json_option
def ls(agent: str | None, tenant: str | None, as_json: bool) -> None:
    """List the standing budgets, each with what was spent in its window."""
    scope = None if agent is None and tenant is None else _scope(agent, tenant)
    found = Operator(acting.open_store(), actor()).budgets(scope)
    if as_json:
        output.document([one.fields() for one in found])
    elif found:
        _print(found)
    else:
        of = f" for {whose(scope)}" if scope else ""
        output.line(f"No standing budget is set{of}. To set one: agent-ctl budget set --tenant T usd=50/1d")


@budget.command(short_help="Remove standing budgets.")
@common.agent_option
@common.tenant_option
@click.argument("texts", metavar="[KEY]...", nargs=-1)
@common.json_option
def rm(agent: str | None, tenant: str | None, texts: tuple[str, ...], as_json: bool) -> None:
    """Remove a scope's standing budgets, with their counts.

    A KEY such as usd removes only the budgets in that key, and usd/1d only the one with that window.
    """
    report = acting.operator().remove_budgets(_scope(agent, tenant), texts)
    if as_json:
        output.document({"scope": str(report.scope), "removed": report.changed})
    else:
        removed = ", ".join(report.changed) or "the budgets that could not be read"
        output.line(f"removed {removed} for {whose(report.scope)}.")
