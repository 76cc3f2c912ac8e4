"""The guard for pydantic-ai, as a capability.

It wraps the model and the toolset from the inside. So it sees each attempt and each tool's final arguments,
whatever other capabilities retry, change or recover from.
"""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

import anyio
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from agent_run.guest import Refused
from agent_run.integrations._guard import Guard, Usage, refusal_for_the_model
from agent_run.integrations._internals import check_overrides


def capability_for(guard: Guard) -> "Capability":
    for ours in (Capability, _GuardedModel, _GuardedToolset):
        check_overrides("pydantic-ai-slim", ours)
    return Capability(guard)


@dataclass
class Capability(AbstractCapability[Any]):
    guard: Guard

    @classmethod
    def get_serialization_name(cls) -> None:
        return None  # a spec cannot hold a sandbox

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return _GuardedModel(model, self.guard)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _GuardedToolset(toolset, self.guard)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        offered = request_context.model_request_parameters.function_tools
        self.guard.note_tools(tool.name for tool in offered)
        await self.guard.acheck()  # unlike the model's errors, this one cannot be recovered from
        return request_context

    async def before_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any
    ) -> Any:
        if output_context.has_function:  # which can act, like any tool
            await self.guard.acheck()
        return output


class _GuardedModel(WrapperModel):
    def __init__(self, wrapped: Model, guard: Guard) -> None:
        super().__init__(wrapped)
        self._guard = guard

    async def request(self, *arguments: Any, **keywords: Any) -> ModelResponse:
        await self._guard.aadmit()
        return await self._report(await super().request(*arguments, **keywords))

    async def compact_messages(self, *arguments: Any, **keywords: Any) -> ModelResponse:
        await self._guard.aadmit()
        return await self._report(await super().compact_messages(*arguments, **keywords))

    @contextlib.asynccontextmanager
    async def request_stream(self, *arguments: Any, **keywords: Any) -> AsyncGenerator[StreamedResponse]:
        await self._guard.aadmit()
        async with super().request_stream(*arguments, **keywords) as stream:
            try:
                yield stream
            finally:
                with anyio.CancelScope(shield=True):  # a stream that is cut short is billed too
                    await self._report(stream.get())

    async def _report(self, response: ModelResponse) -> ModelResponse:
        used = response.usage
        counts = used.input_tokens, used.cache_read_tokens, used.cache_write_tokens, used.output_tokens
        usd = None if used.cost is None else float(used.cost)
        await self._guard.areport(Usage.from_totals(response.model_name, *counts, usd))
        return response


@dataclass
class _GuardedToolset(WrapperToolset[Any]):
    guard: Guard

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self.guard.acalling(name, tool_args))
            except Refused as refused:
                raise ToolFailed(refusal_for_the_model(refused)) from None
            return await super().call_tool(name, tool_args, ctx, tool)
