"""Carries the runs' other options into the profile, so that learning drops no limit or protection."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from agent_run._policy import routes
from agent_run._policy.learning.model import PastRun, Setting
from agent_run._policy.options import DEFAULTS, OPTIONS, PROFILE_KEYS
from agent_run._policy.policy import THROWAWAY, Budget, Policy, Route
from agent_run._policy.rules import parsing as rules
from agent_run._policy.values import MAX_LIST_LENGTH, parse_duration_or_zero
from agent_run._text import duration, quoted, size, storable

# These say how one launch was made, and not what the job needs. The first two are worked out elsewhere.
NOT_CARRIED = ("grants", "workspace", "name", "detach", "tty", "log", "trace")
_LIMITS = ("timeout", "memory", "pids", "cpus", "lease", "max_concurrent", "snapshot_max")
_SIZES = ("memory", "snapshot_max")
_WHY = {
    "agent": "as in the runs, so that the switch and a kept home still apply",
    "expected_denials": "as in the runs, or refused by a person. These are never learnt",
    "env": "values are not stored, so each bare name takes yours. To set one, write NAME=VALUE",
}


def carried(
    runs: Sequence[PastRun], secrets: Sequence[str], refused: Sequence[str]
) -> tuple[list[Setting], list[str]]:
    """The settings, and notes on those that the runs disagree about. `runs` has the newest last.

    Hosts that a person `refused` become expected denials, or the next round of learning would grant them.
    """
    settings, notes = [], []
    each = [_options_of(run, secrets) for run in runs]
    for key in (key for key in PROFILE_KEYS if key not in NOT_CARRIED):
        values = [options[key] for options in each]
        value, how = _merged(key, values)
        if how and any(other != value for other in values):
            notes.append(f"The runs differ in {key}, so this is {how}")
        if key == "expected_denials":
            value = tuple(dict.fromkeys([*value, *refused]))[:MAX_LIST_LENGTH]
        if value != DEFAULTS[key] and value not in ((), {}):
            setting = Setting(key, _as_written(key, value), _WHY.get(key, "as in the runs"))
            if not _is_utf8(setting.value):
                notes.append(
                    f"{key} is left out, as a profile cannot hold text that is not UTF-8: {quoted(value)}"
                )
            else:
                settings.append(setting)
    for run in runs:
        if names := _unsafe_variables(run):
            notes.append(
                f"env leaves out {', '.join(names)}, since run {run.id} may not have had your value. To pass "
                "that on, add the name"
            )
        if names := [name for name in run.unset if name not in dict(run.policy.public_env)]:
            notes.append(f"Values are not stored. Set {', '.join(names)} again, in env or with --env")
        ruled = [one.secret for one in run.policy.rules_in_force]
        if names := [name for name in secrets if ruled.count(name) > 1]:
            notes.append(
                f"Run {run.id} had further rules on {', '.join(names)}, from a token or as a sub-agent. A "
                f"profile holds only the first list. See them all: agent-ctl show {run.id}"
            )
        if run.policy.token:
            notes.append(f"Run {run.id} had a token, whose ceiling and expiry no profile holds. Keep --token")
    return settings, notes


def _unsafe_variables(run: PastRun) -> list[str]:
    """An agent chose a sub-agent's names. And a dummy key must not turn into the real one."""
    return [name for name, _ in run.policy.env if run.policy.outer_agents or name in run.other_values]


def _options_of(run: PastRun, secrets: Sequence[str]) -> dict[str, Any]:
    """An option is in the Policy's field of the same name, unless it is listed here."""
    policy, public, unsafe = run.policy, dict(run.policy.public_env), _unsafe_variables(run)
    names = [name for name, _ in policy.env if name not in unsafe]
    return {
        **structs.asdict(policy),
        **structs.asdict(policy.limits),
        "home": policy.home.name if policy.home else THROWAWAY,
        "env": tuple(f"{name}={public[name]}" if name in public else name for name in names),
        # A pattern may match more than it did, but never less.
        "hide": tuple(re.sub("[\udc80-\udcff]", "?", pattern) for pattern in policy.hide),
        "budget": {budget.key: budget for budget in policy.budgets},
        "on_stop": shlex.join(policy.on_stop) or None,
        "restart": "on-crash" if policy.restart else "no",
        "secrets": _secret_tables(policy, secrets),
        "prices": {price.model: _without("model", structs.asdict(price)) for price in policy.prices},
        "credentials": _credentials(policy),
        "home_files": dict(policy.home_files),
    }


def _without(key: str, table: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name != key}


def _secret_tables(policy: Policy, secrets: Sequence[str]) -> dict[str, dict[str, Any]]:
    """A profile holds one list of rules for a secret, so this has the first."""
    tables: dict[str, dict[str, Any]] = {r.name: _route_table(r) for r in policy.routes if r.name in secrets}
    for one in (one for one in policy.rules if one.secret in tables):
        tables[one.secret].setdefault("rules", [*map(rules.as_table, one.rules)])
    return {name: table for name, table in tables.items() if table}


def _route_table(route: Route) -> dict[str, str | None]:
    """Of a built-in secret that goes where it always does, only what was changed."""
    table = {"upstream": route.upstream, "header": route.header, "base_url_env": route.base_url_env}
    usual = routes.BUILT_IN.get(route.name)
    if usual and (usual.upstream, usual.serves_git) == (route.upstream, route.serves_git):
        return {key: value for key, value in table.items() if value != getattr(usual, key)}
    return table


def _credentials(policy: Policy) -> tuple[dict[str, list[str]], ...]:
    """What the credential that applied gave the tool. With no `secret`, it always applies."""
    if policy.templates is None:
        return ()
    env = [f"{name}={template}" for name, template in policy.templates.env]
    return ({"env": env, "arguments": [policy.command[index] for index in policy.templates.words]},)


def _merged(key: str, values: list[Any]) -> tuple[Any, str | None]:
    """One value for all the runs and, unless that is all that each had, how it was chosen."""
    given = [value for value in values if value != DEFAULTS[key]] or values
    if key == "budget":
        alike = {name: [table[name] for table in values if name in table] for one in values for name in one}
        highest = {name: max(budgets, key=lambda budget: budget.limit) for name, budgets in alike.items()}
        return highest, "the highest of each that any had"
    if key in _LIMITS and given[0] is not None:
        return max(given), "the highest that any had"
    if key == "secrets":  # a newer run without rules must not drop those of an older one
        newest = {name: table for tables in values for name, table in tables.items()}
        ruled = {
            name: {"rules": t["rules"]} for tables in values for name, t in tables.items() if "rules" in t
        }
        return {name: newest[name] | ruled.get(name, {}) for name in newest}, "all of them, the newest first"
    if isinstance(given[-1], dict):
        return {name: one for table in values for name, one in table.items()}, "all of them, the newest first"
    if (OPTIONS[key].adds_up and key != "credentials") or key == "allow_irreversible":
        return tuple(dict.fromkeys(item for items in values for item in items)), "all that any had"
    return given[-1], "from the newest that set it"


def _as_written(key: str, value: Any) -> object:
    if key == "budget":
        return [_budget(budget) for budget in value.values()]
    if key in _SIZES:
        is_round = value % (1 << 20) == 0 and value < 1 << 30
        return size(value) if is_round or value % (1 << 30) == 0 else value
    return _duration(value) if isinstance(value, float) and key != "cpus" else value


def _budget(budget: Budget) -> str:
    return f"{budget.key}={_number(budget.limit)}" + (f"/{_duration(budget.window)}" if budget.window else "")


def _duration(seconds: float) -> str:
    short = duration(seconds)
    return short if parse_duration_or_zero(short, "") == seconds else f"{_number(seconds)}s"


def _number(value: float) -> str:
    return f"{value:.9f}".rstrip("0").rstrip(".")


def _is_utf8(value: object) -> bool:
    if isinstance(value, dict):
        return _is_utf8([*value, *value.values()])
    if isinstance(value, list | tuple):
        return all(map(_is_utf8, value))
    return not isinstance(value, str) or storable(value) == value
