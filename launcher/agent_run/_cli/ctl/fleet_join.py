"""agent-ctl fleet join and unit."""

import contextlib
import os
import sys
from typing import Any

import click
from msgspec.structs import replace

from agent_run._cli import streams
from agent_run._cli.ctl.acting import say
from agent_run._policy.values import parse_duration, parse_label
from agent_run._sandbox.host.extras import require_extra
from agent_run._state.history.events import new_id
from agent_run._state.store import Store
from agent_run.errors import Error, PolicyError

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
_SHORTEST_LEASE_SECONDS = 1.0


@click.command(short_help="Run this machine's relay.")
@click.argument("url", required=False)
@click.option("--host", metavar="NAME", help="This machine's name in the fleet. Default: its own.")
@click.option("--lease", metavar="DURATION", help="Switch off after this long without the broker.")
@click.option("--creds", type=_FILE, help="A NATS credentials file.")
@click.option("--nkey", type=_FILE, help="A file with an NKey seed.")
@click.option("--ca", type=_FILE, help="The authority that signed the broker's certificate.")
@click.option("--cert", type=_FILE, help="A client certificate.")
@click.option("--key", type=_FILE, help="Its key.")
@click.option("--no-relay", is_flag=True, help="Only remember the broker, to operate the fleet from here.")
@click.option("--all-accounts", is_flag=True, help="As root: serve every account of this machine.")
def join(
    url: str | None, host: str | None, lease: str | None, no_relay: bool, all_accounts: bool, **files: Any
) -> None:
    """Dial the broker, obey the fleet's switch, and forward events, until interrupted.

    With no URL it uses what it remembers. A URL of - is read from standard input, for one with a password.

    \b
    Example:
      agent-ctl fleet join tls://nats.example.com:4222 --creds ~/.fleet.creds --lease 2m
    """
    require_extra("fleet", "nats")
    import asyncio

    from agent_run._remote.fleet import broker, relay
    from agent_run._state import membership

    store = Store()
    store.create()
    known = membership.load(store, membership.Membership)
    if url is None:
        member = membership.required(store)
    else:
        address = membership.check_url(sys.stdin.readline() if url == "-" else url)
        name, machine = (known.host, known.machine) if known else (os.uname().nodename, new_id())
        member = membership.Membership(
            url=address, host=name, machine=machine, is_percent_encoded="%" in address
        )
    given = {name: path for name, path in files.items() if path}
    if all_accounts:
        from agent_run._control.accounts.verbs import require_root

        require_root()
        given["all_accounts"] = True
    if host is not None:
        given["host"] = parse_label(host, "--host")
    if lease is not None:
        given["lease"] = parse_duration(lease, "--lease")
        if given["lease"] < _SHORTEST_LEASE_SECONDS:
            raise PolicyError("--lease would lapse between two messages. Give 1s or more")
    member = replace(member, **given, has_relay=not no_relay)
    if known and known.all_accounts and not member.all_accounts:
        say("the fleet's switch will no longer hold for other accounts. To keep that, add: --all-accounts")

    if no_relay:
        asyncio.run(broker.join(store, member, known))
        say(f"the broker at {member.broker} is remembered")
        return
    if not member.has_credentials:
        say("no credentials were given, so any run that can reach the broker can work the fleet's switch")
    with store.lock(membership.RELAY_LOCK, 1) as is_ours:
        if not is_ours:
            raise Error(f"a relay is already running for {store.root}. Stop that one first")
        if known and member == replace(known, has_relay=True):  # the broker may be away just now
            with contextlib.suppress(OSError):
                membership.save(store, member)
        else:
            member = asyncio.run(broker.join(store, member, known))
        if url and "@" in url:  # start again without it, or the password would stay in ps
            os.execv(sys.executable, [*sys.orig_argv[: -len(sys.argv[1:])], "fleet", "join"])
        asyncio.run(relay.Relay(store, member, say).run())


@click.command(short_help="Print a unit that keeps the relay running.")
@click.argument("manager", type=click.Choice(["systemd", "launchd"]))
def unit(manager: str) -> None:
    """Print a systemd user unit or a launchd plist for the relay. Its first lines say where it goes."""
    from importlib.resources import files
    from xml.sax.saxutils import escape

    def literal(text: str) -> str:
        if not text.isprintable():
            raise PolicyError("a path with a control character cannot go in a unit. Rename it")
        for_systemd = text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
        return escape(text) if manager == "launchd" else for_systemd

    beside_python = os.path.join(os.path.dirname(sys.executable), "agent-ctl")
    program = next(filter(os.path.isfile, (os.path.abspath(sys.argv[0]), beside_python)), None)
    if program is None:
        raise Error(
            'a unit needs an installed agent-ctl. In a clone of agent-run, run: pipx install ".[operator]"'
        )
    name = "agent-run-fleet." + ("service" if manager == "systemd" else "plist")
    text = files("agent_run._remote.fleet").joinpath(name).read_text()
    text = text.replace("@PROGRAM@", literal(program)).replace("@STATE@", literal(Store().root))
    streams.write(text.encode())
