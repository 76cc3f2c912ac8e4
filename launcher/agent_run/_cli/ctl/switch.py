"""agent-ctl off, on and status."""

from typing import Any

import click

from agent_run._cli import output
from agent_run._cli.ctl import acting, common, emergency
from agent_run._cli.ctl.acting import warn
from agent_run._control.reports import unknown_notes
from agent_run._state.store import Store
from agent_run._state.switch import Scope, scope_of
from agent_run.errors import PolicyError


@click.command(short_help="The master switch: block launches, and kill what runs.")
@common.agent_option
@common.tenant_option
@click.option("--drain", is_flag=True, help="Let what is running finish.")
@common.reason_option
@common.all_accounts_option
@common.json_option
def off(**options: Any) -> int:
    """Block launches and restarts, and kill what runs. It stays off until `on`, across reboots.

    Exits 0 only once every process is seen to be gone.

    \b
    Examples:
      agent-ctl off --reason "bad prompt shipped"
      agent-ctl off --tenant acme --drain
      sudo agent-ctl off --all-accounts
    """
    return emergency.off(**options)


def _check_broker(store: Store, scope: Scope) -> None:
    import asyncio

    from agent_run._remote.fleet import switching

    asyncio.run(switching.check_may_clear(store, scope))


@click.command(short_help="Allow launches again.")
@common.agent_option
@common.tenant_option
@common.reason_option
@click.option("--resume", is_flag=True, help="Bring back the detached runs that the switch killed.")
@common.changed_secrets_option
@click.option(
    "--fleet", "of_fleet", is_flag=True, help="With the broker gone: clear what the fleet set here."
)
@common.all_accounts_option
@common.json_option
def on(agent: str | None, tenant: str | None, all_accounts: bool, as_json: bool, **options: Any) -> int:
    """Allow launches again, and release parked claims. Other scopes stay off.

    Nothing that a person stopped comes back, even with --resume.

    \b
    Examples:
      agent-ctl on
      agent-ctl on --agent crawler --resume
    """
    from agent_run._control.followups import summary

    scope, operator = scope_of(agent, tenant), acting.operator(all_accounts)
    if all_accounts and options["resume"]:
        raise PolicyError(
            "root resumes nobody's runs. Leave out --resume. Each account can run: agent-ctl on --resume"
        )
    if options["of_fleet"]:
        _check_broker(operator.store, scope)
    if all_accounts:
        report = operator.on_for_all_accounts(scope, reason=options["reason"], of_fleet=options["of_fleet"])
    else:
        report = operator.on(scope, **options)
    for note in (*report.notes, *unknown_notes(report.unknown_effects)):
        warn(note)
    if as_json:
        fields = {"scope": str(report.scope), "state": "on", "changed": report.changed, **report.fields()}
        fields["receipts"] = [effect.receipt for effect in report.followups]
        output.document(fields | {"switches": [flip.fields() for flip in report.still_off]})
        return int(bool(report.failed))
    output.line(f"{report.scope.title} is {'' if report.changed else 'already '}on.")
    output.lines(
        f"But {emergency.flip_line(flip)}. To clear that: {flip.scope.remedy}" for flip in report.still_off
    )
    output.lines([*map(summary, report.followups), *(f"resumed {run_id}" for run_id in report.resumed)])
    if options["resume"] and not (report.resumed or report.failed):
        output.line("no detached run was left to resume.")
    return int(bool(report.failed))


@click.command(short_help="What is off, since when, by whom, and why.")
@click.option("--check", is_flag=True, help="Exit 1 if something needs a person.")
@common.all_accounts_option
@common.json_option
def status(**options: Any) -> int:
    """Show what is off, since when, by whom, and why, and what waits for a person."""
    return emergency.status(**options)
