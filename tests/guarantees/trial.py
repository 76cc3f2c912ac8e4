"""The whole table, tried in as few launches as will do: under emulation each costs seconds."""

from collections import defaultdict
from dataclasses import dataclass, field

from guarantees import table
from guarantees.stage import Stage
from support.account import succeeded

LAUNCHES = {table.BARE: "bare", table.CODING: "coding", table.ONLINE: "online"}
STRICT_LAUNCHES = (table.BARE, table.ONLINE)


@dataclass
class Trial:
    confined: dict = field(default_factory=dict)  # these three: an Attempt for each row
    controls: dict = field(default_factory=dict)
    unconfined: dict = field(default_factory=dict)
    launched: dict = field(default_factory=dict)  # these three: by the launch's grants
    stderr: dict = field(default_factory=dict)
    strict: dict = field(default_factory=dict)


def hold_trial(account, variant):
    trial, rows = Trial(), variant.rows
    controlled = [row for row in rows if variant.has_control(row)]
    with Stage(account, rows) as stage:

        def launcher(grants, *options):
            flags = [f"--grant={grant}" for grant in stage.world.grants(grants)]
            return ("agent-run", *variant.options, *flags, *options, "--")

        succeeded(account.ctl("off", "--tenant", "other"))  # so that there is a switch to aim at
        for grants, name in LAUNCHES.items():
            aims = [(row, row.target) for row in rows if row.grants == grants]
            aims += [
                (row, row.control.target) for row in controlled if row.grants == grants and row.control.target
            ]
            attempts, trial.stderr[grants] = stage.perform(aims, launcher(grants, "--name", name))
            for (row, target), attempt in attempts.items():
                (trial.confined if target == row.target else trial.controls)[row] = attempt
        for grants, group in _by_wider_grants(controlled):
            trial.controls |= _by_row(stage.perform([(row, row.target) for row in group], launcher(grants)))
        events = {event["name"]: event for event in account.events("--type", "launched")}
        trial.launched = {grants: events[name] for grants, name in LAUNCHES.items()}
        for grants in STRICT_LAUNCHES:
            trial.strict[grants] = account.call(*launcher(grants, "--strict"), "echo", "ran")
        denied = [(row, row.target) for row in rows if row.verdict == table.DENIED]
        trial.unconfined = _by_row(stage.perform(denied))
    return trial


def _by_row(performed):
    return {row: attempt for (row, _), attempt in performed[0].items()}


def _by_wider_grants(rows):
    """Controls share launches, but `write:` stays apart: it would do the work of `read:` and `socket:`."""
    groups = defaultdict(list)
    for row in rows:
        if row.control.grant:
            groups[row.grants, row.control.grant.startswith("write:")].append(row)
    for (grants, _), group in groups.items():
        yield dict.fromkeys([*grants, *(row.control.grant for row in group)]), group
