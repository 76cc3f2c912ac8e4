"""A loop's calls to its model and its tools: letting them through the budgets, and counting them."""

import functools
import importlib
import threading
from collections.abc import Sequence

from agent_run._policy import budgets
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.policy import Budget
from agent_run._state.live import spending
from agent_run._state.live.booking import Booking
from agent_run._supervisor.guest_socket import requests as asked
from agent_run._supervisor.guest_socket.requests import Refusal
from agent_run._supervisor.run_state import RunState


def answer(run: RunState, request: asked.Call | asked.Usage) -> dict[str, object]:
    if isinstance(request, asked.Call):
        _admit(run, request.tool)
    else:
        spending.report(run.open_quota(), _amounts(run, request))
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


def _amounts(run: RunState, usage: asked.Usage) -> dict[str, float]:
    kinds = {"input": usage.input + usage.cache_write, "cached": usage.cache_read, "output": usage.output}
    # The request counts only now, as a proxy that meters the same call must still find room for it.
    amounts = {"requests": 1, "tokens": sum(kinds.values()), **kinds, "usd": _dollars(run, usage)}
    return {key: amount for key, amount in amounts.items() if amount}


def _dollars(run: RunState, usage: asked.Usage) -> float:
    """A profile's prices come first, then the framework's figure, and then the table."""
    if not run.policy.prices and (usage.usd is not None or not _counts_dollars(run)):
        return usage.usd or 0.0
    from agent_run._supervisor.proxy.pricing import dollars_for

    counts = {kind: getattr(usage, kind) for kind in ("input", "cache_read", "cache_write", "output")}
    return dollars_for(run.policy.prices, usage.model or "", **counts)
