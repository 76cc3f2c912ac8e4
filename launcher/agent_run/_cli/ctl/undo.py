"""agent-ctl diff and undo."""

import contextlib
import os
import stat

import click

from agent_run._cli import output, streams
from agent_run._cli.ctl import acting, common
from agent_run._control.operator import Operator
from agent_run._sandbox.host.account import actor
from agent_run._text import plural

_paths_argument = click.argument("paths", nargs=-1, metavar="[PATH]...", type=click.UNPROCESSED)
_VERBS = {"added": "restored", "modified": "restored", "deleted": "removed"}
_IF_DRY = {"restored": "would restore", "removed": "would remove"}


def _here() -> str | None:
    """For before the store is opened, which on macOS changes it. The run may have deleted it."""
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return None


@click.command(short_help="Show what a run changed.")
@common.run_argument
@_paths_argument
@click.option("--stat", "as_stat", is_flag=True, help="Print one line for each path.")
@common.json_option
def diff(run: str, paths: tuple[str, ...], as_stat: bool, as_json: bool) -> None:
    """Show what a run with --snapshot changed, as a unified diff. For a live run, that is so far.

    \b
    Examples:
      agent-ctl diff nightly --stat
      agent-ctl diff nightly src/
      agent-ctl diff nightly > changes.patch
    """
    cwd = _here()
    report = Operator(acting.open_store(), actor()).diff(run, paths, cwd=cwd)
    if as_json:
        output.document(report.fields())
    elif not report.rows:
        acting.warn(f"{report.id} changed nothing" + (" there" if paths else ""))
    elif as_stat:
        output.table((row.change, row.path, patch.summary) for row, patch in report.patches(is_raw=True))
    else:
        # A pipe may end at a terminal too.
        is_to_a_file, inexact = stat.S_ISREG(os.fstat(1).st_mode), 0
        for _, patch in report.patches(is_raw=is_to_a_file):
            streams.write(patch.text)
            inexact += not patch.is_exact
        if inexact:
            acting.warn(
                f"control characters or stray bytes in {plural(inexact, 'file')} are spelled out, in lines "
                "that start with #. For a patch that applies them, write the diff to a file"
            )
    for note in report.notes:
        acting.warn(note)


@click.command(short_help="Put back what a run changed.")
@common.run_argument
@_paths_argument
@click.option("--force", is_flag=True, help="Also put back what has changed since the run ended.")
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@common.json_option
def undo(run: str, paths: tuple[str, ...], force: bool, dry_run: bool, as_json: bool) -> int:
    """Put back what an ended run with --snapshot changed, or only these paths.

    A path that has changed since the run ended is left alone and named, and the exit status is then 1. What
    an undo replaces is kept: it prints an id, which takes the place of RUN to undo the undo.

    \b
    Examples:
      agent-ctl undo nightly
      agent-ctl undo nightly src/parser.py --dry-run
    """
    cwd = _here()
    operator = Operator(acting.open_store(), actor()) if dry_run else acting.operator()
    report = operator.undo(run, paths, cwd=cwd, force=force, dry_run=dry_run)
    if as_json:
        output.document(report.fields() | {"dry_run": dry_run})
    else:
        verbs = {change: _IF_DRY[verb] if dry_run else verb for change, verb in _VERBS.items()}
        output.lines(
            f"{verbs[row.change]} {row.path}" + (f" ({row.tally})" if row.kind == "repository" else "")
            for row in report.rows
        )
        if report.undo_id:
            output.line(f"To undo this undo: agent-ctl undo {report.undo_id}")
        elif not (report.rows or report.refused):
            output.line("Nothing to undo.")
    for note in report.notes:
        acting.warn(note)
    for refusal in [] if as_json else report.refused:
        acting.say(f"refused {report.found.name(refusal.path)}: {refusal.why}")
    if not as_json and (count := sum(refusal.can_force for refusal in report.refused)):
        acting.say(f"to put back {plural(count, 'refused path')} all the same, add: --force")
    return 1 if report.refused else 0
