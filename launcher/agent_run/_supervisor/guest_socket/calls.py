"""A loop's calls to its model and its tools: letting them through the budgets, and counting them."""

import functools
import importlib
import threading
from collections.abc import Callable, Sequence

import msgspec

from agent_run._policy import budgets
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.policy import Budget, Price
from agent_run._state.live import spending
from agent_run._state.live.booking import Booking
from agent_run._supervisor.guest_socket import requests as asked
from agent_run._supervisor.guest_socket.requests import Refusal
from agent_run._supervisor.run_state import RunState

_MEASURED = (*budgets.METERED, *budgets.TOKEN_KINDS)


def answer(
    run: RunState, request: asked.Call | asked.Usage | asked.Report, *, is_from_caller: bool = False
) -> dict[str, object]:
    if isinstance(request, asked.Call):
        _admit(run, request.tool)
    else:
        _count(run, request, is_from_caller)
    run.refresh()
    return {"stop": run.lifecycle.cause is not None}


def _admit(run: RunState, tool: str | None) -> None:
    run.refresh()
    if run.lifecycle.cause:
        raise Refusal("stopping", "the run is being stopped, so no new call may start")
    quotas = run.open_quota()
    if budget := spending.use(quotas, f"tool:{tool}") if tool else _take_turn(quotas):
        what, reason = f"the tool {tool}" if tool else "a call to the model", budgets.refusal(budget)
        run.log(Log("denied", "budget", f"{what} was refused: {reason}", {"name": tool} if tool else {}))
        run.refresh()  # so that whoever is refused finds the run's ending in its record
        raise Refusal("budget", reason)
    if tool is None and not run.policy.prices and _counts_dollars(run):
        _load_price_table()


def _counts_dollars(run: RunState) -> bool:
    return "usd" in Booking(run.open_quota()).limits()


@functools.cache
def _load_price_table() -> None:
    """While the model answers, since on the supervisor's loop it would hold up every deadline."""
    table = "agent_run._supervisor.proxy.price_table"
    threading.Thread(target=importlib.import_module, args=(table,), daemon=True).start()


def _take_turn(quotas: Sequence[spending.Quota]) -> Budget | None:
    """Returns a budget that has no room for another call to a model."""
    with spending.changing(quotas) as tallies:
        if not (refused := spending.refusal(quotas, tallies, ("turns", *budgets.METERED))):
            for tally in tallies:
                budgets.add(tally.reported, {"turns": 1})
    return refused


def _count(run: RunState, request: asked.Report | asked.Usage, is_from_caller: bool) -> None:
    """An agent may report calls that the run's proxy has metered, so the larger figure counts.

    The calls of the program that has the run open as a sandbox never pass that proxy. They raise both
    figures, and so add to what the commands spend. A parent's proxy may have metered them.
    """
    quotas = run.open_quota()
    amounts = amounts_of(request, run.policy.prices, lambda: _counts_dollars(run))
    with spending.changing(quotas) as tallies:
        spending.add_report(quotas, tallies, amounts)
        if is_from_caller and not _is_under_chosen_type(quotas[0], tallies):
            spending.charge(tallies[:1], {key: amounts[key] for key in _MEASURED if key in amounts})


def _is_under_chosen_type(quota: spending.Quota, tallies: spending.Tallies) -> bool:
    """An agent must not use up another type's standing budget by reporting for a sandbox of that type."""
    if tallies.standing is None:
        return False
    from agent_run._state.standing import is_agents_choice

    return any(is_agents_choice(scope, quota.agents) for scope, _ in tallies.standing.accounts())


def amounts_of(
    request: asked.Report | asked.Usage, prices: Sequence[Price], counts_dollars: Callable[[], bool]
) -> dict[str, float]:
    amounts: dict[str, float]
    if isinstance(request, asked.Report):
        amounts = msgspec.structs.asdict(request)
    else:
        fresh = request.input + request.cache_write
        kinds = {"input": fresh, "cached": request.cache_read, "output": request.output}
        # The request counts only now, as a proxy that meters the same call must still find room for it.
        amounts = {"requests": 1, "tokens": sum(kinds.values()), **kinds}
        amounts["usd"] = _dollars(request, prices, counts_dollars)
    return {key: amount for key, amount in amounts.items() if amount}


def _dollars(usage: asked.Usage, prices: Sequence[Price], counts_dollars: Callable[[], bool]) -> float:
    """A profile's prices come first, then the framework's figure, and then the table."""
    if not prices and (usage.usd is not None or not counts_dollars()):
        return usage.usd or 0.0
    from agent_run._supervisor.proxy.pricing import dollars_for

    counts = {kind: getattr(usage, kind) for kind in ("input", "cache_read", "cache_write", "output")}
    return dollars_for(prices, usage.model or "", **counts)
