"""What the OpenAI Agents SDK tells no hook: which model a turn uses, and that it is about to try again.

Two of its functions are wrapped for that. In a run that has no guard they do only what they did before.
"""

import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from agent_run.integrations._internals import module_with, unsupported

PACKAGE = "openai-agents"


@dataclass
class Turn:
    model: str | None
    before_retry: list[Callable[[], Awaitable[None]]] = field(default_factory=list)


# Hooks run in tasks of their own. They can change the turn that they inherit, but could not set one.
_turn: ContextVar[Turn] = ContextVar("agent_run_turn")


def current_turn() -> Turn:
    if (turn := _turn.get(None)) is None:
        raise unsupported(PACKAGE, "the way that a turn chooses its model")
    return turn


def follow_turns() -> None:
    _wrap(
        module_with(PACKAGE, "agents.run_internal.run_loop", "get_model"),
        module_with(PACKAGE, "agents.run_internal.model_retry", "_sleep_for_retry"),
    )


@functools.cache
def _wrap(run_loop: Any, model_retry: Any) -> None:
    get_model, sleep = run_loop.get_model, model_retry._sleep_for_retry

    def begin_turn(agent: Any, run_config: Any) -> Any:
        model = get_model(agent, run_config)
        names = (getattr(model, "model", None), run_config.model or agent.model)
        _turn.set(Turn(next((name for name in names if isinstance(name, str)), None)))
        return model

    async def wait_for_retry(*arguments: Any, **keywords: Any) -> None:
        await sleep(*arguments, **keywords)
        for admit in turn.before_retry if (turn := _turn.get(None)) else ():
            await admit()

    run_loop.get_model, model_retry._sleep_for_retry = begin_turn, wait_for_retry
