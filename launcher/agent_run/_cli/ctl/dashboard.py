"""agent-ctl dashboard."""

from __future__ import annotations

import click

from agent_run._cli.ctl.common import require_extra


@click.command(short_help="Serve a live view for a browser.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="On the loopback. Default: any free one."
)
@click.option("--allow-host", "hosts", metavar="NAME[:PORT]", multiple=True, help="A tunnel's name for it.")
def dashboard(port: int, hosts: tuple[str, ...]) -> None:
    """Serve one page with every run, its output, the events, approvals and the switch.

    It prints its address, with a secret that is new each time. Keep that from agents.
    """
    require_extra("dashboard", "starlette", "uvicorn")
    from agent_run._remote.dashboard.server import serve

    serve(port, hosts)


COMMANDS = (dashboard,)
