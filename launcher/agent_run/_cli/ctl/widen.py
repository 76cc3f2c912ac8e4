"""agent-ctl allow and refuse."""

import click

from agent_run._cli import output
from agent_run._cli.ctl import acting, common
from agent_run._cli.ctl.acting import warn


@click.command(short_help="Let a live run reach more hosts.")
@common.run_argument
@click.argument("grants", nargs=-1, required=True, metavar="GRANT...")
@common.json_option
def allow(run: str, grants: tuple[str, ...], as_json: bool) -> int:
    """Let a live run reach more hosts, from its next connection on. This also answers network:@ask.

    For any other grant, it prints the commands that resume the run with it. Exits 1 if the grant is recorded,
    but the run has not confirmed it.

    \b
    Examples:
      agent-ctl allow nightly network:files.example.com
      agent-ctl allow nightly 'network:*.example.com' network:localhost:5432
    """
    report = acting.operator().allow(run, grants)
    if as_json:
        output.document(report)
    else:
        output.lines(f"run {report.run} now has {grant}" for grant in report.granted)
        output.lines(f"run {report.run} already has {grant}" for grant in report.already_held)
    for note in report.notes:
        warn(note)
    return int(not report.confirmed)


@click.command(short_help="Refuse a host that a run asks for.")
@common.run_argument
@click.argument("host")
@common.json_option
def refuse(run: str, host: str, as_json: bool) -> None:
    """Deny the connections that wait for HOST under network:@ask, and later ones without asking again.

    With no port, it means every port. It takes no grant back, and a later `allow` overrides it.
    """
    report = acting.operator().refuse(run, host)
    output.document(report) if as_json else output.line(f"run {report.run} is refused {report.host}")
    for note in report.notes:
        warn(note)
