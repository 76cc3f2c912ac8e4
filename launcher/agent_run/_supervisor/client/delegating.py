"""A launch by the Python API inside a run. The run's supervisor starts the worker, and stands in for it."""

import json
import os
from collections.abc import Sequence
from typing import Any

from agent_run._policy.environment import ALLOWED
from agent_run._policy.options import merge, parse_options
from agent_run._policy.profile import MAX_PROFILE_BYTES
from agent_run._sandbox.host.installation import data_directory
from agent_run._sandbox.host.profiles import load_profile
from agent_run._sandbox.posix import wire
from agent_run._sandbox.system import caller
from agent_run._supervisor.client.inside import GuestChannel
from agent_run._supervisor.client.workers import Worker
from agent_run._supervisor.request import INSIDE_VERSION, LaunchRequest
from agent_run.errors import PolicyError


class DelegatedWorker(Worker):
    channel: GuestChannel

    def __init__(self) -> None:
        self.channel = GuestChannel()

    def send(self, request: LaunchRequest, streams: Sequence[int]) -> None:
        message = json.dumps(_as_asked_from_inside(request))
        with wire.closing(caller.introduction()) as ourselves:
            launch = {"op": "launch", "version": INSIDE_VERSION, "message": message}
            self.channel.ask(launch, [*streams, *ourselves])

    def reap_starter(self) -> None:
        """That is the child of another process."""

    def close(self) -> None:
        self.channel.close()


def _as_asked_from_inside(request: LaunchRequest) -> dict[str, Any]:
    """The supervisor opens no file and reads no variable on a run's behalf, so both are sent to it."""
    if request.token or "AGENT_RUN_TOKEN" in request.environment:
        raise PolicyError("inside a run, a launch takes no token. Give it to the outer run: --token FILE")
    options, files = dict(request.options), list[tuple[str, str]]()
    settings = parse_options(options)
    if "profile" in options:
        profile = load_profile(settings["profile"], request.cwd)
        settings = merge(profile.settings, settings)
        del options["profile"]
        for path in profile.files:
            if os.path.dirname(path) == data_directory("profiles"):
                options["profile"] = os.path.basename(path).removesuffix(".toml")
            else:
                with open(path, "rb") as file:
                    files.append((path, file.read(MAX_PROFILE_BYTES + 1).decode("latin-1")))
    values = dict.fromkeys(ALLOWED) | dict(settings.get("env", ()))
    variables = {name: own for name, own in request.environment.items() if values.get(name, "") is None}
    same = ("command", "cwd", "umask", "is_sandbox", "is_for_an_adapter", "idle_timeout")
    more = {"options": options, "profile_files": files, "variables": variables}
    return {name: getattr(request, name) for name in same} | more
