"""The master switch, as `agent-ctl off` and `agent-ctl on` work it."""

from agent_run._api import handle as _handle
from agent_run._state.switch import scope_of as _scope_of
from agent_run._supervisor.client.launching import warn as _warn
from agent_run._supervisor.client.waiting import in_thread as _in_thread
from agent_run.errors import Error as _Error

__all__ = ["aoff", "aon", "astate", "off", "on", "state"]


def off(
    *, reason: str | None = None, agent: str | None = None, tenant: str | None = None, drain: bool = False
) -> list[str]:
    """Block launches and kill what runs. Returns the ended runs' ids, once every process is gone."""
    with _handle.operating() as operator:
        report = operator.off(_scope_of(agent, tenant), drain=drain, reason=reason)
    _handle.check(report)
    if report.flip is None:
        raise _Error("; ".join(report.problems))
    return [record.identity.id for record in report.stopped]


def on(*, reason: str | None = None, agent: str | None = None, tenant: str | None = None) -> None:
    """Clear this one scope, and release the claims that it parked. Nothing that was stopped comes back."""
    with _handle.operating() as operator:
        for note in operator.on(_scope_of(agent, tenant), reason=reason).notes:
            _warn(note)


def state(*, agent: str | None = None, tenant: str | None = None) -> str:
    """What a launch of this agent type and tenant would meet: `on`, `draining` or `off`."""
    with _handle.operating() as operator:
        flip = operator.store.switch.blocking((agent or "",), tenant)
    return flip.state if flip else "on"


async def aoff(
    *, reason: str | None = None, agent: str | None = None, tenant: str | None = None, drain: bool = False
) -> list[str]:
    return await _in_thread(off, reason=reason, agent=agent, tenant=tenant, drain=drain)


async def aon(*, reason: str | None = None, agent: str | None = None, tenant: str | None = None) -> None:
    await _in_thread(on, reason=reason, agent=agent, tenant=tenant)


async def astate(*, agent: str | None = None, tenant: str | None = None) -> str:
    return await _in_thread(state, agent=agent, tenant=tenant)
