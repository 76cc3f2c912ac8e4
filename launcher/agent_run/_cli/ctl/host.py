"""agent-ctl why, profiles, gc, mcp and dashboard."""

import os
import re
from typing import Any, cast

import click

from agent_run._cli import output
from agent_run._cli.ctl import acting, common
from agent_run._cli.flags import FLAGS
from agent_run._cli.run.parser import GroupedOptions, flags_named, given
from agent_run._policy.options import Options, parse_options
from agent_run._policy.values import parse_duration, parse_text
from agent_run._sandbox.host.extras import require_extra
from agent_run._sandbox.host.files import current_directory, is_socket, real_path
from agent_run._state.store import Store
from agent_run._text import plural, size

_NOT_FOR_A_SERVER = (
    "restart",
    "max_restarts",
    "backoff",
    "detach",
    "tty",
    "entrypoint",
    "dry_run",
    "platform",
    "json",
)
_REACH = ("grants", "profile", "workspace", "hide", "isolation", "token")
_HOST = r"(?i)[a-z][a-z0-9+.-]*://.*|(localhost|\[[0-9a-f:.]+\]|[a-z0-9][a-z0-9-]*(\.[a-z0-9-]+)+\.?)(:\d+)?"
_FILE_NAME = (
    r"(?i)[^:]*\.([a-z]|txt|md|py|rs|go|sh|[jt]sx?|json|toml|ya?ml|ini|cfg|log|lock|csv|html|pem|key|db)"
)


@click.command(params=flags_named(*_REACH), short_help="Why a run can or cannot reach something.")
@click.argument("target", metavar="PATH|HOST", type=click.Path(readable=False))
@common.json_option
def why(target: str, as_json: bool, **options: Any) -> None:
    """Say whether a run with these options could reach a path or a host, and what would let it.

    A word like example.com is taken for a host unless there is such a file; write ./NAME for a path.

    \b
    Examples:
      agent-ctl why ~/.ssh/id_ed25519
      agent-ctl why .git/hooks/pre-commit --profile coding
      agent-ctl why example.com --grant network
    """
    from agent_run._cli.run.launching import request_from
    from agent_run._policy.explain import explain_host, explain_path
    from agent_run._supervisor.admission import resolve
    from agent_run._supervisor.preparation import preview

    path = real_path(parse_text(target, "the path or host"), current_directory())
    request, store = request_from(given(options), ["true"]), Store()
    prepared = preview(resolve(request, store, is_preview=True)[0], request, store)
    plan = prepared.plan
    if re.fullmatch(_HOST, target) and not re.fullmatch(_FILE_NAME, target) and not os.path.exists(path):
        kind, answers = "host", explain_host(target, plan, prepared.policy)
    else:
        kind, target = "path", path
        answers = explain_path(path, plan, prepared.policy, prepared.facts, is_socket=is_socket(path))
    if as_json:
        output.document({"target": target, "kind": kind, "answers": answers})
        return
    is_absent = kind == "path" and not os.path.exists(path)
    remark = " (does not exist; only what exists can be granted or protected)" if is_absent else ""
    output.line(target + remark)
    for answer in answers:
        fix = f". Add: {answer.fix}" if answer.fix else ""
        output.line(f"  {answer.access}: {'allowed' if answer.allowed else 'denied'} ({answer.reason}){fix}")


@click.command(short_help="List the built-in profiles.")
@common.json_option
def profiles(as_json: bool) -> None:
    """List the built-in profiles."""
    from agent_run._sandbox.host.profiles import builtin_names, load_profile

    loaded = [load_profile(name, "/") for name in builtin_names()]
    found = [(one.name, list(map(str, one.settings["grants"])), one.description) for one in loaded]
    if as_json:
        output.document([dict(zip(("name", "grants", "description"), row, strict=True)) for row in found])
    else:
        rows = [(name, ",".join(grants), description) for name, grants, description in found]
        output.table([("NAME", "GRANTS", "DESCRIPTION"), *rows])


@click.command(short_help="Tidy up, and forget old runs.")
@click.option("--older-than", metavar="DURATION", help="Also delete runs this old, like 30d.")
@click.option("--force", is_flag=True, help="Delete them even if they have something unsettled.")
@common.json_option
def gc(older_than: str | None, force: bool, as_json: bool) -> None:
    """End runs whose supervisor died, remove stray files, and set a damaged history aside.

    It keeps snapshots within their cap. Only --older-than deletes a run's history, log and snapshots.
    A run stays while it has an unknown effect, a parked approval, a failed counter-action, an unreleased
    claim or an unsent outbox, or waits for `on --resume`.
    """
    seconds = None if older_than is None else parse_duration(older_than, "--older-than", allow_zero=True)
    tidied = acting.operator().gc(seconds, force=force)
    if as_json:
        output.document(tidied)
        return
    if tidied.damaged_history:
        output.line(f"The history was damaged. A new one is started, and the old is {tidied.damaged_history}")
    output.line(
        f"{plural(len(tidied.lost), 'lost run')} ended, {plural(tidied.forgotten, 'old run')} forgotten, "
        f"{plural(tidied.stray_files, 'stray file')} removed."
    )
    if tidied.snapshots_dropped or tidied.snapshot_bytes:
        dropped = f" Those of {plural(tidied.snapshots_dropped, 'run')} were dropped."
        output.line(
            f"Snapshots take {size(tidied.snapshot_bytes)}." + dropped * bool(tidied.snapshots_dropped)
        )
    for run_id in tidied.kept:
        output.line(f"kept {run_id} for `on --resume`, or for what it has in: agent-ctl effects {run_id}")


@click.command(
    cls=GroupedOptions,
    params=flags_named(*(name for name in FLAGS if name not in _NOT_FOR_A_SERVER)),
    short_help="Serve a sandbox to an MCP client.",
)
def mcp(**options: Any) -> None:
    """Serve tools for commands and files over standard input and output.

    They act in one sandbox, whose grants are fixed now. It shows in `ps`, and once it is stopped or switched
    off, every call fails until the server is started again.

    \b
    Example:
      agent-ctl mcp --profile coding --workspace ~/project
    """
    require_extra("mcp", "mcp")
    from agent_run._cli.run.launching import request_from
    from agent_run._remote.mcp_server import serve
    from agent_run._supervisor.client import inside

    inside.recover_socket()
    said = given(options)
    request = request_from(said, [])
    parse_options(request.options, as_flags=True)
    if token := request.token:
        said["token"] = token[1] or token[0]
    default_agent = {} if "profile" in said else {"agent": "mcp"}
    serve(cast(Options, default_agent | said | {"detach": False}))


@click.command(short_help="Serve a live view for a browser.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free loopback port.")
@click.option("--allow-host", "hosts", metavar="NAME[:PORT]", multiple=True, help="A tunnel's name for it.")
def dashboard(port: int, hosts: tuple[str, ...]) -> None:
    """Serve one page with every run, its output, the events, approvals and the switch.

    It prints its address, with a secret that is new each time. Keep that from agents.
    """
    require_extra("dashboard", "starlette", "uvicorn")
    from agent_run._remote.dashboard.server import serve

    serve(port, hosts, output.line)
