"""A launch that has been admitted."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from agent_run._policy.policy import Policy
from agent_run._sandbox.backend import Backend
from agent_run._sandbox.system.factory import SandboxFactory
from agent_run._state.live.record import Identity
from agent_run._state.store import Store
from agent_run._supervisor.request import LaunchRequest, Relaunch

if TYPE_CHECKING:
    from socket import socket

    from agent_run._supervisor.subagent_policy import Parent


class Launch(Struct, frozen=True, kw_only=True):
    """What stays the same for every attempt of a run."""

    request: LaunchRequest
    policy: Policy
    identity: Identity
    store: Store
    backend: Backend
    factory: SandboxFactory
    published: dict[int, socket]
    parent: Parent | None
    stored_policy: str | None

    @property
    def relaunch(self) -> Relaunch:
        """What it carries over from an earlier run. For a new run that is nothing."""
        return self.request.relaunch or Relaunch(self.policy, "", "")
