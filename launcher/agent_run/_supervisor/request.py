"""What a supervisor is asked to launch. Every front builds one of these."""

from typing import Any

from msgspec import Struct

from agent_run._policy.lifecycle.model import Usage
from agent_run._policy.policy import Policy


class Relaunch(Struct, frozen=True):
    """A launch from a stored policy: a resume, or a follow-up that an ended run left."""

    policy: Policy
    run_id: str
    actor: str
    attempts: int = 0
    usage: Usage = Usage()
    spent: dict[str, float] = {}
    has_ledger: bool = False
    despite: tuple[str, ...] = ()  # the flips that `compensate --while-off` sets aside
    is_deferred: bool = False
    ancestors: tuple[str, ...] = ()  # a sub-agent's outbox stops when they do
    granted: tuple[str, ...] = ()  # those of the policy's grants that this resume adds
    refused: tuple[str, ...] = ()  # the hosts that an operator has refused the run


MAX_CHILDREN, MAX_IN_ALL, MAX_DEPTH = 16, 64, 4  # of a run's sub-agents
# Of what the Python API inside a run says to that run's supervisor. The two can be separate installations.
INSIDE_VERSION = 1


class FromInside(Struct, frozen=True):
    """What the Python API inside a run has read there, since its supervisor reads nothing on its behalf."""

    profile_files: list[
        tuple[str, str]
    ]  # each path, and its bytes as Latin-1; the one that was named is last
    variables: dict[str, str]


class LaunchRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    cwd: str
    environment: dict[str, str]
    umask: int
    command: list[str] = []
    options: dict[str, Any] = {}  # as they were typed; the supervisor checks them
    are_flags: bool = False  # so that errors name --max-restarts and not max_restarts
    token: tuple[str, str | None] | None = None  # the token itself, and the file that it came from
    is_sandbox: bool = False
    is_for_an_adapter: bool = False  # then --private-tmp is the default
    idle_timeout: Any = None
    parent: dict[str, Any] | None = None  # of a sub-agent: a `Parent`, whose code other launches never load
    inside: FromInside | None = None  # of a sub-agent that the Python API asked for
    relaunch: Relaunch | None = None
