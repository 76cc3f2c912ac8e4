"""agent-ctl token."""

import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import click
from msgspec.structs import replace

from agent_run._cli import output
from agent_run._cli.ctl import acting, common
from agent_run._cli.ctl.acting import warn
from agent_run._cli.run.parser import flags_named, given
from agent_run._control import token_list
from agent_run._policy import budgets, routes, token_rules
from agent_run._policy.caveats import LIMITS, Caveat
from agent_run._policy.grants import Grant
from agent_run._policy.options import DEFAULTS, Settings, parse_options
from agent_run._policy.policy import Route, RuleList
from agent_run._policy.rules import parsing
from agent_run._policy.values import parse_duration
from agent_run._sandbox.host import token_file
from agent_run._sandbox.host.files import current_directory, real_path
from agent_run._sandbox.host.profiles import load_profile
from agent_run._sandbox.host.resolve import resolve_policy
from agent_run._state import revocations, tokens
from agent_run._state.history.events import timestamp
from agent_run._state.store import Store
from agent_run._text import shorten
from agent_run.errors import Error, PolicyError

_TERMS = ("grants", "workspace", "home", "tenant", "publish", "timeout", "memory", "pids", "cpus", "budget")
LIST_HEADINGS = ("ID", "STATUS", "MINTED", "EXPIRES", "LIVE", "TENANT", "GRANTS")
_UNSAID: Settings = DEFAULTS | {"home": None}
_file = click.argument("file", metavar="FILE|-")
_rules = click.option("--rules", metavar="PROFILE", help="Bind its secrets by the rules in this profile.")


@click.group(short_help="Mint, narrow, list and revoke capability tokens.")
def token() -> None:
    """A token caps the launch that presents it. The account itself can still launch without one.

    \b
    Examples:
      agent-ctl token mint --grant workspace_rw,subprocess --ttl 8h > ci.token
      agent-ctl token attenuate ci.token --grant subprocess --ttl 10m > job.token
      agent-run --token job.token -- pytest
      agent-ctl token revoke ci.token
    """


def _caveat(settings: Settings, ttl: str | None, workspace: str | None, grants: list[Grant] | None) -> Caveat:
    return Caveat(
        grants=None if grants is None else tuple(map(str, grants)),
        workspace=workspace,
        home=settings["home"],
        tenant=settings["tenant"],
        publish=settings["publish"] or None,
        expires=None if ttl is None else round(time.time() + parse_duration(ttl, "--ttl"), 3),
        budget=tuple(map(budgets.spell, settings["budget"])),
        **{name: settings[name] for name in LIMITS},
    )


def _with_rules(
    caveat: Caveat, profile: str | None, grants: Iterable[Grant], held: Sequence[RuleList] = ()
) -> Caveat:
    """`grants` are those that the token will have, and `held` the rules that it has."""
    if profile is None:
        return caveat
    granted = [grant.target for grant in grants if grant.kind == "secret" and grant.target]
    said = load_profile(profile, current_directory()).settings.get("secrets", ())
    lists = [one for one in routes.rules_in(said, "token", granted) if one.secret in granted]
    if not lists:
        raise PolicyError(
            f"--rules: {profile} has no rules on a secret that the token grants. "
            "Add [[secrets.NAME.rules]] to it, and --grant secret:NAME"
        )
    upstreams = {one.secret: token_rules.upstream_for(one.secret, said, held, os.environ) for one in lists}
    routes.check_rules([Route(*pair) for pair in upstreams.items()], lists)
    rules = {one.secret: list(map(parsing.as_table, one.rules)) for one in lists}
    return replace(caveat, rules=rules, upstreams=upstreams)


@token.command(params=flags_named(*_TERMS), short_help="Print a new token.")
@click.option("--ttl", metavar="DURATION", default="24h", help="How long it lasts. Default: 24h.")
@click.option("--prices", metavar="PROFILE", help="Fix the prices in this profile, for a budget in usd.")
@_rules
def mint(ttl: str, prices: str | None, rules: str | None, **options: Any) -> None:
    """Print a token for these grants, this workspace and these limits."""
    settings = _UNSAID | parse_options(given(options), as_flags=True)
    with_paths = tuple(grant for grant in settings["grants"] if grant.path)
    on_disk = {"workspace": settings["workspace"] or ".", "grants": with_paths}
    resolved = resolve_policy(on_disk, None, ["true"], current_directory())
    grants = [*(grant for grant in settings["grants"] if not grant.path), *resolved.grants]
    fixed = load_profile(prices, current_directory()).settings.get("prices", ()) if prices else ()
    caveat = replace(_caveat(settings, ttl, resolved.workspace, grants), prices=fixed)
    output.line(tokens.mint(Store(), _with_rules(caveat, rules, grants)))


@token.command(params=flags_named(*_TERMS), short_help="Print a narrower token.")
@_file
@click.option("--ttl", metavar="DURATION", help="How long it lasts, at most as long as the original.")
@click.option("--no-grants", is_flag=True, help="Keep none of its grants.")
@_rules
def attenuate(file: str, ttl: str | None, no_grants: bool, rules: str | None, **options: Any) -> None:
    """Print a narrower token.

    This needs no key, and works on any machine. What you leave out stays as it is.
    """

    def real(path: str | None) -> str | None:
        return path and real_path(path, current_directory())

    settings = _UNSAID | parse_options(given(options), as_flags=True)
    grants = [Grant(grant.kind, real(grant.path), grant.target) for grant in settings["grants"]]
    caveat = _caveat(settings, ttl, real(settings["workspace"]), grants if grants or no_grants else None)
    text = token_file.read(file)
    terms = tokens.open_token(None, text).terms
    narrower = tokens.attenuate(text, _with_rules(caveat, rules, terms.ceilings[-1].grants, terms.rules))
    with contextlib.suppress(Error, OSError):  # this may be another machine, or a run
        tokens.note(Store(), narrower)
    output.line(narrower)


def list_row(found: dict[str, Any]) -> tuple[object, ...]:
    """Under LIST_HEADINGS."""
    minted, expires = (found[name] and found[name][:19] + "Z" for name in ("minted", "expires"))
    grants = None if found["grants"] is None else shorten(", ".join(found["grants"]), 50) or "none"
    return found["id"], found["status"], minted, expires, found["live_runs"], found["tenant"], grants


@token.command("list", short_help="List the tokens that this machine knows.")
@common.json_option
def list_tokens(as_json: bool) -> None:
    """List the tokens that were minted, narrowed, used or revoked here, oldest first."""
    found = token_list.known(acting.look())
    output.document(found) if as_json else output.table([LIST_HEADINGS, *map(list_row, found)])


@token.command(short_help="Explain a token.")
@_file
@common.json_option
def inspect(file: str, as_json: bool) -> int:
    """Say what a token allows, and whether this host would take it. Exits 1 if it would not."""
    try:
        store = Store()
    except Error:
        store = None
    found = tokens.open_token(store, token_file.read(file))
    cause = revocations.standing(store, found.held) if store and found.held else None
    status, terms = "unverified" if found.held is None else cause.code if cause else "valid", found.terms
    fields: dict[str, Any] = {"id": found.id, "status": status, "expires": timestamp(terms.expires)}
    fields |= {"workspace": terms.ceilings[-1].workspace, "home": terms.home, "tenant": terms.tenant}
    fields |= {"grants": list(map(str, terms.ceilings[-1].grants)), "publish": list(terms.publish)}
    fields |= terms.limits | {"budgets": list(map(budgets.spell, terms.budgets))}
    fields |= {"ancestors": list(found.held.lineage[:-1]) if found.held else None}
    if as_json:
        output.document(fields | {"rules": parsing.as_json(terms.rules)})
    else:
        cells = {name: ", ".join(map(str, v)) if isinstance(v, list) else v for name, v in fields.items()}
        rows = [(name, value or "none") for name, value in cells.items() if value or name == "grants"]
        output.table([*rows, *parsing.as_rows(terms.rules)])
    if found.held is None:
        warn(f"it was altered, or was not minted by this account on {os.uname().nodename}")
    return int(status != "valid")


@token.command(short_help="Kill a token's runs, and refuse it from now on.")
@click.argument("file", metavar="FILE|ID|-")
@common.reason_option
@common.json_option
def revoke(file: str, reason: str | None, as_json: bool) -> int:
    """Kill every run that holds this token or one made from it, and refuse them all from now on.

    If its file is gone, give the id that `token list` shows. Exits 0 only once every process is seen to be
    gone.
    """
    is_id = token_list.is_id(file) and not os.path.lexists(file)
    text = file if is_id else token_file.read(file)
    operator = acting.operator()
    with acting.uninterrupted():
        report = (operator.revoke_by_id if is_id else operator.revoke)(text, reason=reason)
    more = {"token": report.token, "revoked": report.is_recorded}
    status = acting.print_report(operator.store, report, "killed", as_json, **more)
    if not report.is_known:
        warn(f"no token {report.token} is known here, but it is now refused. See: agent-ctl token list")
        return 1
    if report.is_recorded and not as_json:
        output.line(f"the token {report.token} is revoked, with all that were made from it.")
    return status if report.is_recorded else 1
