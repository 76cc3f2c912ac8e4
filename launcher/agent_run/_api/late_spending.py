"""Reporting what a loop has spent. A call that outlasts its sandbox still counts in the wider budgets."""

import contextlib

import msgspec

from agent_run import guest
from agent_run._api.loop_calls import Loop, Request
from agent_run._state.store import Store
from agent_run._supervisor.client.waiting import Steps
from agent_run.errors import Error, SandboxClosed, SwitchedOff


def spend(loop: Loop, op: str, fields: Request) -> Steps[None]:
    """`op` is "report" or "usage". It raises if the sandbox has ended, once the spending is counted."""
    try:
        yield from loop.ask(op, **fields)
    except (SandboxClosed, SwitchedOff):
        # The caller must hear of the stop, whatever else goes wrong.
        with contextlib.suppress(Error, OSError, msgspec.ValidationError, guest.Refused):
            if loop.where["state"]:
                with Store(loop.where["state"]) as store:
                    _charge_standing(store, loop.where["run_id"], {"op": op, **fields})
            else:
                guest._ask(op, **fields)  # the run that this program is in
        raise


def _charge_standing(store: Store, run_id: str, request: Request) -> None:
    if not store.has_budgets():
        return
    from agent_run._control import lookup
    from agent_run._policy.standing import Gain
    from agent_run._state.history import stored_policy
    from agent_run._state.standing import Held
    from agent_run._supervisor.guest_socket import calls
    from agent_run._supervisor.guest_socket.requests import Report, Usage

    family = [lookup.find(run_id, store)]
    while parent := family[-1].parent:
        family.append(lookup.find(parent, store))
    agents, tenant = [run.agent for run in family], family[0].tenant
    stored = store.history.for_reading().stored_policy(run_id)
    prices = stored_policy.decode(stored).policy.prices if stored else ()
    needs_dollars = any(budget.key == "usd" for budget in store.budgets.limits(agents, tenant))
    amounts = calls.amounts_of(msgspec.convert(request, Report | Usage), prices, lambda: needs_dollars)
    gains = {key: Gain(amount, unbilled=amount) for key, amount in amounts.items()}
    held = Held(store.budgets, agents, tenant, family[-1].id)
    with contextlib.ExitStack() as stack:
        held.lock(stack)
        held.book({scope: gains for scope, _ in held.accounts()}, 0.0)
    if held.has_news:
        store.runs.wake_all()
