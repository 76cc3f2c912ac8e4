"""Turns merged options into a Policy."""

from __future__ import annotations

from agent_run._policy import paths
from agent_run._policy.options import DEFAULTS, Settings
from agent_run._policy.policy import Limits, Link, Policy
from agent_run._policy.values import MAX_LABEL_LENGTH
from agent_run._text import printable
from agent_run.errors import PolicyError


def build_policy(
    settings: Settings,
    command: tuple[str, ...],
    *,
    cwd: str,
    profile_name: str | None = None,
    profile_files: tuple[str, ...] = (),
    links: tuple[Link, ...] = (),
) -> Policy:
    """Fill in the defaults. The paths in `settings` are already resolved."""
    if not command or not command[0]:
        raise PolicyError("there is no command to run. Write: agent-run [OPTIONS] -- COMMAND...")
    if any("\0" in word for word in command):
        raise PolicyError("the command holds a NUL character. Remove it")
    values = DEFAULTS | settings
    workspace = values["workspace"] or cwd
    default_agent = printable(profile_name or paths.basename(command[0]) or command[0]).strip()
    # An option goes into the field of its name as it is, unless it is listed here.
    derived = {
        "workspace": workspace,
        "cwd": cwd if paths.within(cwd, workspace) else workspace,
        "agent": values["agent"] or default_agent[:MAX_LABEL_LENGTH],
        "limits": Limits(values["memory"], values["pids"], values["cpus"]),
        "restart": values["restart"] == "on-crash",
        "budgets": tuple({budget.key: budget for budget in values["budget"]}.values()),
        **{name: tuple(dict.fromkeys(values[name])) for name in ("grants", "hide", "publish")},
        # Only the host can resolve these two.
        "on_stop": (),
        "token": None,
    }
    plain = {name: values[name] for name in Policy.__struct_fields__ if name in values}
    return Policy(command=command, profile_files=profile_files, links=links, **plain | derived)
