"""The guard for Inspect. Hooks watch a sample's calls to models, and an approver its calls to tools."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from inspect_ai.approval import Approval
from inspect_ai.event import ToolEvent
from inspect_ai.hooks import Hooks, hooks
from inspect_ai.tool import ToolCall
from inspect_ai.util import LimitExceededError

from agent_run import Error
from agent_run.guest import Refused
from agent_run.integrations._guard import Box, Guard, ToolEffect, Usage, refusal_for_the_model
from agent_run.integrations._internals import check_overrides, module_with, unsupported

_PACKAGE = "inspect-ai"


@dataclass
class Watched:
    """The sandbox that a sample obeys."""

    box: Box
    guard: Guard
    is_solved: bool = False  # scorers are not the agent, and a stopped sample is still scored


watched: ContextVar[Watched | None] = ContextVar("agent_run_watched", default=None)
# Each with the id of its sample.
_tool_guards: ContextVar[tuple[tuple[Guard, str], ...]] = ContextVar("agent_run_tool_guards", default=())
# By sample, then by call. Events arrive in a task that may not share the solver's context.
_effects: dict[str, dict[str, ToolEffect]] = {}


@contextlib.contextmanager
def _ending_the_sample() -> Iterator[None]:
    """Inspect lets no other error out of a hook, and it would retry a sample that had an error."""
    try:
        yield
    except Exception as error:
        raise LimitExceededError("operator", value=1, limit=1, message=f"agent-run: {error}") from error


def _guard() -> Guard | None:
    sample = watched.get()
    return sample.guard if sample and not sample.is_solved else None


def watch(box: Box) -> None:
    """Have the sample that runs in this context obey the sandbox."""
    check_overrides(_PACKAGE, _Hooks)
    _register_hooks()
    watched.set(Watched(box, Guard(box, None)))


@functools.cache
def _register_hooks() -> None:
    """Not on import, since Inspect imports this for every evaluation, and would then print a banner."""
    hooks(name="agent-run", description="Ends a sample once its sandbox has been stopped.")(_Hooks)


class _Hooks(Hooks):
    def enabled(self) -> bool:
        return watched.get() is not None or bool(_effects)

    async def on_before_model_generate(self, data: Any) -> None:
        if guard := _guard():
            with _ending_the_sample():
                await guard.aadmit()
                for tool_guard, _ in _tool_guards.get():
                    tool_guard.note_tools(tool.name for tool in data.tools)

    async def on_model_usage(self, data: Any) -> None:
        if guard := _guard():
            with _ending_the_sample():
                await guard.areport(_usage(data.model_name, data.usage))

    async def on_sample_event(self, data: Any) -> None:
        event = data.event
        if isinstance(event, ToolEvent) and (effect := _effects.get(data.sample_id, {}).pop(event.id, None)):
            with contextlib.suppress(Error):  # the sandbox has ended, which left the effect unknown
                effect.end(_state_of(event), event.error.message if event.error else None)

    async def on_sample_scoring(self, data: Any) -> None:
        if sample := watched.get():
            sample.is_solved = True

    async def on_sample_attempt_end(self, data: Any) -> None:
        for effect in _effects.pop(data.sample_id, {}).values():
            effect.abandon()


def _usage(model: str, used: Any) -> Usage:
    return Usage(
        model=model,
        input=used.input_tokens,
        cache_read=used.input_tokens_cache_read or 0,
        cache_write=used.input_tokens_cache_write or 0,
        output=used.output_tokens,
        usd=used.total_cost,
    )


def _state_of(event: ToolEvent) -> str:
    if event.failed or (event.error and event.error.type in ("timeout", "cancelled", "sandbox_unavailable")):
        return "unknown"
    return "failed" if event.error else "done"


def guard_tools(guard: Guard, sample_id: str) -> None:
    """For the rest of this sample. Whatever approval policies are in force at a call are asked first."""
    module = module_with(_PACKAGE, "inspect_ai.approval._apply", "_tool_approver")
    if isinstance(module._tool_approver, ContextVar):
        module._tool_approver = _GuardedApprover(module._tool_approver)
    if not isinstance(module._tool_approver, _GuardedApprover):
        raise unsupported(_PACKAGE, "the way that tools are approved")
    _tool_guards.set((*_tool_guards.get(), (guard, sample_id)))


class _GuardedApprover:
    """Stands in for the variable that holds Inspect's approver, which an agent's `approval=` replaces."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable
        self.set, self.reset = variable.set, variable.reset

    def get(self, *default: Any) -> Any:
        approver = self._variable.get(*default)
        for guard, sample_id in _tool_guards.get():
            approver = functools.partial(_approve, guard, sample_id, approver)
        return approver


async def _approve(guard: Guard, sample_id: str, earlier: Any, *, call: ToolCall, **more: Any) -> Approval:
    approval: Approval = await earlier(call=call, **more) if earlier else Approval(decision="approve")
    if approval.decision not in ("approve", "modify"):
        return approval
    call = (approval.modified if approval.decision == "modify" else None) or call
    effect = guard.effect_of(call.function, call.arguments)
    with _ending_the_sample():
        try:
            if effect:
                await effect.__aenter__()
                _effects.setdefault(sample_id, {})[call.id] = effect
            else:
                await guard.aadmit(call.function)
        except Refused as refused:
            return Approval(decision="reject", explanation=refusal_for_the_model(refused))
    return approval
