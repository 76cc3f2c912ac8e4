"""The guard for deepagents, as middleware.

Sub-agents do not inherit middleware, and other middleware can call a model or a tool again. So this one also
puts a callback handler in force, which LangChain tells of every such call beneath it.
"""

import contextlib
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, cast
from uuid import UUID

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.messages import ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.config import get_config
from langgraph.runtime import get_runtime

from agent_run.guest import Refused
from agent_run.integrations._guard import Guard, ToolEffect, Usage, refusal_for_the_model
from agent_run.integrations._internals import check_overrides, unsupported


class _Handler(BaseCallbackHandler):
    """It blocks, as LangChain drops the errors of a coroutine that a blocking call leads to."""

    raise_error = ignore_chain = ignore_retriever = ignore_custom_event = True

    def __init__(self, guard: Guard, admitted_tool: str | None) -> None:
        self._guard, self._admitted_tool = guard, admitted_tool
        self._models: dict[UUID, str | None] = {}
        self._effects: dict[UUID, ToolEffect] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **more: Any) -> None:
        self._guard.admit()
        self._models[run_id] = (more.get("metadata") or {}).get("ls_model_name")

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **more: Any) -> None:
        self.on_chat_model_start(serialized, prompts, run_id=run_id, **more)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        asked = self._models.pop(run_id, None)
        for choices in filter(None, response.generations):  # each choice has the whole call's usage
            message: Any = getattr(choices[0], "message", None)
            if used := getattr(message, "usage_metadata", None):
                cache = used.get("input_token_details") or {}
                read, write = cache.get("cache_read") or 0, cache.get("cache_creation") or 0
                model = message.response_metadata.get("model_name") or asked
                self._guard.report(
                    Usage.from_totals(model, used["input_tokens"], read, write, used["output_tokens"])
                )

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        if partial := more.get("response"):  # a stream that is cut short is billed too
            self.on_llm_end(partial, run_id=run_id)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **more: Any) -> None:
        name = serialized["name"]
        if name == self._admitted_tool:
            self._admitted_tool = None
        elif effect := self._guard.effect_of(name, more.get("inputs") or input_str):
            self._effects[run_id] = effect
            effect.__enter__()
        else:
            self._guard.admit(name)

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if effect := self._effects.pop(run_id, None):
            effect.end("failed" if _is_error(output) else "done")

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if effect := self._effects.pop(run_id, None):
            effect.__exit__(type(error), error, None)

    def abandon(self) -> None:
        while self._effects:
            self._effects.popitem()[1].abandon()


class _HandlerInForce:
    """LangChain asks this for a handler at the start of each call, as it would ask a context variable.

    Middleware that stands outside the guard, as summarization does, is out of any variable's reach. So a
    handler is also kept for each run of a guarded graph, for as long as that run's stream writer lives.
    """

    def __init__(self) -> None:
        self.beneath: ContextVar[_Handler | None] = ContextVar("agent_run_guard", default=None)
        self._of_graphs = weakref.WeakKeyDictionary[object, dict[str, _Handler]]()

    def watch_this_graph(self, guard: Guard) -> None:
        if (place := _running_graph()) is None:
            raise unsupported("langgraph", "the way to find the running graph")
        self._of_graphs.setdefault(place[0], {}).setdefault(place[1], _Handler(guard, None))

    def get(self) -> _Handler | None:
        if (handler := self.beneath.get()) or not (self._of_graphs and (place := _running_graph())):
            return handler
        return self._of_graphs.get(place[0], {}).get(place[1])


def _running_graph() -> tuple[object, str] | None:
    """Its run's stream writer, which subgraphs can share, and its namespace."""
    try:
        runtime, namespace = get_runtime(), get_config()["configurable"]["checkpoint_ns"]
    except (RuntimeError, KeyError):
        return None
    return (runtime.stream_writer, namespace.rpartition("|")[0]) if runtime else None


_in_force = _HandlerInForce()
register_configure_hook(cast(Any, _in_force), inheritable=False)


class _ToolFailed(Exception):
    """Carries a tool's error message through its effect, which is then recorded as failed."""


def _is_error(output: object) -> bool:
    return isinstance(output, ToolMessage) and output.status == "error"


class AgentRunGuard(AgentMiddleware[Any, Any, Any]):
    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard
        check_overrides("langchain", AgentRunGuard)
        check_overrides("langchain-core", _Handler, "abandon")
        with self._watching():
            if _in_force.get() not in CallbackManager.configure().handlers:
                raise unsupported("langchain-core", "register_configure_hook")

    @contextlib.contextmanager
    def _watching(self, admitted_tool: str | None = None) -> Iterator[None]:
        token = _in_force.beneath.set(handler := _Handler(self._guard, admitted_tool))
        try:
            yield
        finally:
            _in_force.beneath.reset(token)
            handler.abandon()

    # These are steps of the graph, so no middleware that retries or recovers can swallow their errors.

    def before_model(self, state: Any, runtime: Any) -> None:
        _in_force.watch_this_graph(self._guard)
        self._guard.check()

    async def abefore_model(self, state: Any, runtime: Any) -> None:
        _in_force.watch_this_graph(self._guard)
        await self._guard.acheck()

    def after_model(self, state: Any, runtime: Any) -> None:
        if self._guard.has_refused:
            self._guard.check()

    async def aafter_model(self, state: Any, runtime: Any) -> None:
        if self._guard.has_refused:
            await self._guard.acheck()

    def wrap_model_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        self._guard.note_tools(getattr(tool, "name", "") for tool in request.tools)
        with self._watching():
            return handler(request)

    async def awrap_model_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        self._guard.note_tools(getattr(tool, "name", "") for tool in request.tools)
        with self._watching():
            return await handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        name, arguments = request.tool_call["name"], request.tool_call["args"]
        try:
            with self._guard.calling(name, arguments), self._watching(name):
                return _unless_failed(handler(request))
        except (_ToolFailed, Refused) as error:
            return _message_for(error, request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        name, arguments = request.tool_call["name"], request.tool_call["args"]
        try:
            async with self._guard.acalling(name, arguments):
                with self._watching(name):
                    return _unless_failed(await handler(request))
        except (_ToolFailed, Refused) as error:
            return _message_for(error, request)


def _unless_failed(output: object) -> object:
    if _is_error(output):
        raise _ToolFailed(output)
    return output


def _message_for(error: _ToolFailed | Refused, request: ToolCallRequest) -> object:
    if isinstance(error, _ToolFailed):
        return error.args[0]
    call = request.tool_call
    return ToolMessage(
        refusal_for_the_model(error), tool_call_id=call["id"], name=call["name"], status="error"
    )
