"""The master switch, as `agent-ctl off` and `agent-ctl on` work it."""

from __future__ import annotations

from agent_run._api import control as _control
from agent_run._control import followups as _errands
from agent_run._state.switch import scope_of as _scope_of
from agent_run._supervisor.client.waiting import in_thread as _in_thread

__all__ = ["aoff", "aon", "astate", "off", "on", "state"]


def off(
    *, reason: str | None = None, agent: str | None = None, tenant: str | None = None, drain: bool = False
) -> list[str]:
    """Block launches and kill what runs. Returns the ended runs' ids, once every process is gone."""
    return _control.turn_off(agent, tenant, drain, reason)


def on(*, reason: str | None = None, agent: str | None = None, tenant: str | None = None) -> None:
    """Clear this one scope, and release the claims that it parked. Nothing that was stopped comes back."""
    _control.turn_on(agent, tenant, reason)
    _errands.settle_all_here(_scope_of(agent, tenant))


def state(*, agent: str | None = None, tenant: str | None = None) -> str:
    """What a launch of this agent type and tenant would meet: `on`, `draining` or `off`."""
    return _control.switch_state(agent, tenant)


async def aoff(
    *, reason: str | None = None, agent: str | None = None, tenant: str | None = None, drain: bool = False
) -> list[str]:
    return await _in_thread(off, reason=reason, agent=agent, tenant=tenant, drain=drain)


async def aon(*, reason: str | None = None, agent: str | None = None, tenant: str | None = None) -> None:
    await _in_thread(on, reason=reason, agent=agent, tenant=tenant)


async def astate(*, agent: str | None = None, tenant: str | None = None) -> str:
    return await _in_thread(state, agent=agent, tenant=tenant)
