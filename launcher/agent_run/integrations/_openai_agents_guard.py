"""The guard for the OpenAI Agents SDK, as the hooks of a run."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from agents import Agent, AgentHooks, AgentsException, ModelResponse, RunContextWrapper, RunHooks, Tool
from agents.tool import default_tool_error_function

from agent_run import LaunchError, Revoked, SandboxClosed, SwitchedOff
from agent_run.guest import Refused
from agent_run.integrations._guard import Guard, ToolEffect, Usage
from agent_run.integrations._internals import check_overrides, module_with, unsupported
from agent_run.integrations._openai_agents_turns import PACKAGE, current_turn, follow_turns

Context = RunContextWrapper[Any]
_T = TypeVar("_T")


class _ByIdentity(Generic[_T]):
    """Like a WeakKeyDictionary, for the SDK's objects, which cannot be hashed."""

    def __init__(self, on_dropped: Callable[[_T], None] = lambda value: None) -> None:
        self._values: dict[int, _T] = {}
        self._on_dropped = on_dropped

    def get(self, key: object) -> _T | None:
        return self._values.get(id(key))

    def set(self, key: object, value: _T) -> _T:
        if id(key) not in self._values:
            weakref.finalize(key, self._drop, id(key))
        self._values[id(key)] = value
        return value

    def _drop(self, key: int) -> None:
        self._on_dropped(self._values.pop(key))


# The SDK wraps an error from a tool's hook in its UserError, unless it is an AgentsException too.
_PASSABLE: dict[type, type[Exception]] = {
    kind: type(kind.__name__, (kind, AgentsException), {"__module__": kind.__module__, "run_data": None})
    for kind in (SwitchedOff, Revoked, SandboxClosed, Refused)
}


@contextlib.contextmanager
def _getting_through() -> Iterator[None]:
    try:
        yield
    except (LaunchError, Refused) as error:
        if kind := _PASSABLE.get(type(error)):
            raise kind(*error.args) from None
        raise


class _Calls:
    """What is known about the calls that are made in one context, which is a run's or a single call's."""

    def __init__(self, guard: Guard, source: str) -> None:
        # A sub-agent can be heard through the run's hooks and its own. Only the first of them counts.
        self.guard, self.source = guard, source
        self.model: str | None = None
        self.asked_for: list[Any] = []
        self.effects: dict[str, list[ToolEffect]] = {}

    def abandon(self) -> None:
        while self.effects:
            for effect in self.effects.popitem()[1]:
                effect.abandon()


_calls = _ByIdentity[_Calls](_Calls.abandon)
_guards = _ByIdentity[Guard]()  # by a run's Usage, which its sub-agents share


def hooks_for(guard: Guard) -> "Hooks":
    for ours in (Hooks, _SubAgentHooks):
        check_overrides(PACKAGE, ours)
    if not hasattr(module_with(PACKAGE, "agents.tool", "FunctionTool").FunctionTool, "_agent_instance"):
        raise unsupported(PACKAGE, "Agent.as_tool")
    follow_turns()
    return Hooks(guard)


class Hooks(RunHooks[Any]):
    def __init__(self, guard: Guard, source: str = "run") -> None:
        self._guard, self._source = guard, source

    def _own_calls(self, context: Context) -> _Calls | None:
        calls = _calls.get(context) or _calls.set(context, _Calls(self._guard, self._source))
        return calls if calls.guard is not self._guard or calls.source == self._source else None

    async def on_llm_start(self, context: Context, agent: Agent[Any], *_: Any, **__: Any) -> None:
        if calls := self._own_calls(context):
            turn = current_turn()
            calls.model = turn.model
            turn.before_retry.append(self._admit_model)
            self._guard.note_tools(tool.name for tool in agent.tools)
            await self._admit_model()

    async def _admit_model(self) -> None:
        with _getting_through():
            await self._guard.aadmit()

    async def on_llm_end(self, context: Context, agent: Agent[Any], response: ModelResponse) -> None:
        if calls := self._own_calls(context):
            calls.asked_for = list(response.output)
            with _getting_through():
                await self._guard.areport(_usage(calls.model, response))

    async def on_handoff(self, context: Context, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        with _getting_through():
            await self._guard.acheck()

    async def on_tool_start(self, context: Context, agent: Agent[Any], tool: Tool) -> None:
        if (calls := self._own_calls(context)) is None:
            return
        if sub_agent := getattr(tool, "_agent_instance", None):
            _guards.set(context.usage, self._guard)
            _watch(sub_agent)
        with _getting_through():
            if effect := self._guard.effect_of(tool.name, _arguments(context, tool, calls)):
                await effect.__aenter__()
                calls.effects.setdefault(tool.name, []).append(effect)
            else:
                await self._guard.aadmit(tool.name)

    async def on_tool_end(self, context: Context, agent: Agent[Any], tool: Tool, result: object) -> None:
        if (calls := self._own_calls(context)) is None:
            return
        with _getting_through():
            if effects := calls.effects.get(tool.name):
                # The SDK has swallowed the exception, so nothing says whether the other side acted.
                has_raised = isinstance(result, str) and result == default_tool_error_function(
                    context, Exception()
                )
                effects.pop(0).end("unknown" if has_raised else "done")
            await self._guard.acheck()  # the SDK also swallows what a stop made the tool raise


def _usage(model: str | None, response: ModelResponse) -> Usage:
    usage = response.usage
    read = usage.input_tokens_details.cached_tokens or 0
    write = getattr(usage.input_tokens_details, "cache_write_tokens", None) or 0
    output = max(usage.output_tokens, usage.total_tokens - usage.input_tokens)
    return Usage.from_totals(model, usage.input_tokens, read, write, output)


def _arguments(context: Context, tool: Tool, calls: _Calls) -> object:
    """A hook is not told which call of a built-in tool it is for, so a person is shown all of the turn's."""
    if getattr(context, "tool_name", None) == tool.name:
        return getattr(context, "tool_arguments", "")
    items = [
        item if isinstance(item, dict) else item.model_dump(exclude_none=True) for item in calls.asked_for
    ]
    kind = f"{getattr(tool, 'type', None) or tool.name}_call".replace("_use_preview", "")
    fields = ("action", "actions", "operation", "operations")
    return [item[field] for item in items if item.get("type") == kind for field in fields if field in item]


def _watch(agent: Agent[Any]) -> None:
    if not isinstance(agent.hooks, _SubAgentHooks):
        agent.hooks = _SubAgentHooks(agent.hooks or AgentHooks())


class _SubAgentHooks(AgentHooks[Any]):
    """`Agent.as_tool` starts a run without its caller's hooks, so the agent's own have to stand in.

    They do nothing more than its earlier hooks did, except beneath a guarded run.
    """

    def __init__(self, earlier: AgentHooks[Any]) -> None:
        self._earlier = earlier

    async def _tell_guard(self, hook: str, context: Context, *arguments: Any) -> None:
        if guard := _guards.get(context.usage):
            await getattr(Hooks(guard, "agent"), hook)(context, *arguments)

    async def on_start(self, context: Any, agent: Agent[Any]) -> None:
        await self._earlier.on_start(context, agent)

    async def on_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await self._earlier.on_end(context, agent, output)

    async def on_handoff(self, context: Context, agent: Agent[Any], source: Agent[Any]) -> None:
        if _guards.get(context.usage):
            _watch(agent)
        await self._earlier.on_handoff(context, agent=agent, source=source)

    async def on_llm_start(self, context: Context, agent: Agent[Any], *more: Any) -> None:
        await self._tell_guard("on_llm_start", context, agent)
        await self._earlier.on_llm_start(context, agent, *more)

    async def on_llm_end(self, context: Context, agent: Agent[Any], response: ModelResponse) -> None:
        await self._tell_guard("on_llm_end", context, agent, response)
        await self._earlier.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Context, agent: Agent[Any], tool: Tool) -> None:
        await self._tell_guard("on_tool_start", context, agent, tool)
        await self._earlier.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Context, agent: Agent[Any], tool: Tool, result: object) -> None:
        await self._tell_guard("on_tool_end", context, agent, tool, result)
        await self._earlier.on_tool_end(context, agent, tool, result)
