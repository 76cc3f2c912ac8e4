"""Each framework's real loop under its guard, driven by one scripted model and the same tools.

`drive(script, box, ...)` runs an agent to its end. With `delegated`, a sub-agent does the work.
"""

import asyncio
import itertools
import json

USAGE = {"input": 60, "cached": 40, "output": 10}


class Script:
    """The model asks for the tool `act` in `turns` turns, and then answers. No tool uses the sandbox."""

    def __init__(self, turns=5, *, on_model=None, on_tool=None, model_name="scripted"):
        self.turns, self.model_name = turns, model_name
        self._on_model, self._on_tool = on_model or {}, on_tool or {}
        self.model_calls, self.tool_calls, self.shown = 0, 0, ""
        self.ids = map(str, itertools.count())

    def wants_tool(self, messages):
        self.model_calls += 1
        self.shown = str(messages)
        self._on_model.get(self.model_calls, lambda: None)()
        return self.model_calls <= self.turns

    def act(self, to):
        self.tool_calls += 1
        self._on_tool.get(self.tool_calls, lambda: None)()
        return "acted"


def openai_agents(script, box, *, tiers=None, streamed=False, delegated=False, run_config=None):
    from agents import Agent, Runner, function_tool

    from agent_run.integrations.openai_agents import guard

    @function_tool
    async def act(to: str) -> str:
        return script.act(to)

    agent = Agent("worker", model=openai_model(script), tools=[act])
    if delegated:
        boss = openai_model(Script(1), "work", {"input": "go"})
        agent = Agent("boss", model=boss, tools=[agent.as_tool("work", "Works.")])

    async def main():
        options = {"hooks": guard(box, tiers=tiers), "run_config": run_config}
        if not streamed:
            return await Runner.run(agent, "go", **options)
        async for _ in Runner.run_streamed(agent, "go", **options).stream_events():
            pass

    asyncio.run(main())


def openai_model(script, tool="act", arguments=None):
    from agents import Model, ModelResponse, Usage
    from agents.testing import assistant_message
    from openai.types import responses

    usage = {
        "input_tokens": 100,
        "output_tokens": 10,
        "total_tokens": 110,
        "input_tokens_details": {"cached_tokens": 40, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }

    def output(input):
        if not script.wants_tool(input):
            return [assistant_message("done")]
        text, number = json.dumps(arguments or {"to": "ada"}), tool + next(script.ids)
        call = {"type": "function_call", "name": tool, "arguments": text, "call_id": number, "id": number}
        return [responses.ResponseFunctionToolCall(**call)]

    class Scripted(Model):
        model = script.model_name

        async def get_response(self, system_instructions, input, *_, **__):
            return ModelResponse(output(input), Usage(requests=1, **usage), None)

        async def stream_response(self, system_instructions, input, *_, **__):
            whole = responses.Response.model_construct(
                id="r", output=output(input), usage=responses.ResponseUsage(**usage), status="completed"
            )
            yield responses.ResponseCompletedEvent(
                type="response.completed", response=whole, sequence_number=0
            )

    return Scripted()


def pydantic_ai(script, box, *, tiers=None, streamed=False, delegated=False, capabilities=()):
    from pydantic_ai import Agent

    from agent_run.integrations.pydantic_ai import guard

    capabilities = [guard(box, tiers=tiers), *capabilities]
    agent = worker = Agent(pydantic_model(script), capabilities=capabilities)

    @worker.tool_plain
    async def act(to: str) -> str:
        return script.act(to)

    if delegated:
        agent = Agent(pydantic_model(Script(1), "work"), capabilities=capabilities)

        @agent.tool_plain
        async def work(to: str) -> str:
            return (await worker.run("go")).output

    async def main():
        if not streamed:
            return await agent.run("go")
        async with agent.run_stream("go") as result:
            await result.get_output()

    asyncio.run(main())


def pydantic_model(script, tool="act"):
    import contextlib

    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.models.test import TestStreamedResponse
    from pydantic_ai.usage import RequestUsage

    def usage():
        return RequestUsage(input_tokens=100, cache_read_tokens=40, output_tokens=10)

    async def respond(messages, _):
        part = ToolCallPart(tool, {"to": "ada"}) if script.wants_tool(messages) else TextPart("done")
        return ModelResponse([part], usage=usage())

    class Stream(TestStreamedResponse):
        async def _get_event_iterator(self):
            async for event in super()._get_event_iterator():
                yield event
            self._usage = usage()

    class Scripted(FunctionModel):
        @contextlib.asynccontextmanager
        async def request_stream(self, messages, settings, parameters, context=None):
            yield Stream(
                model_request_parameters=parameters,
                _model_name=script.model_name,
                _structured_response=await respond(messages, None),
                _messages=messages,
                _provider_name="test",
            )

    return Scripted(respond, model_name=script.model_name)


def deepagents(script, box, *, tiers=None, streamed=False, delegated=False, middleware=()):
    """It blocks, unless it is streamed."""
    from deepagents import create_deep_agent
    from langchain_core.tools import tool

    from agent_run.integrations.deepagents import guard

    @tool
    def act(to: str) -> str:
        """Acts."""
        return script.act(to)

    options = {"model": langchain_model(script), "tools": [act]}
    if delegated:
        worker = {"name": "worker", "description": "Works.", "system_prompt": "Work.", **options}
        boss = langchain_model(Script(1), "task", {"description": "go", "subagent_type": "worker"})
        options = {"model": boss, "subagents": [worker]}
    agent = create_deep_agent(**options, middleware=[*middleware, guard(box, tiers=tiers)])
    prompt = {"messages": [{"role": "user", "content": "go"}]}

    async def stream():
        async for _ in agent.astream(prompt, stream_mode="messages"):
            pass

    asyncio.run(stream()) if streamed else agent.invoke(prompt)


def langchain_model(script, tool="act", arguments=None):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessageChunk
    from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}

    def reply(messages):
        call = {"id": tool + next(script.ids), "name": tool, "args": arguments or {"to": "ada"}}
        return AIMessageChunk(
            "done",
            tool_calls=[call] if script.wants_tool(messages) else [],
            usage_metadata=usage | {"input_token_details": {"cache_read": 40}},
            response_metadata={"model_name": script.model_name},
        )

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **_):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **_):
            return ChatResult(generations=[ChatGeneration(message=reply(messages))])

        def _stream(self, messages, stop=None, run_manager=None, **_):
            yield ChatGenerationChunk(message=reply(messages))

    return Scripted()


class SampleEnded(Exception):
    """Stands for the limit at which Inspect ended a sample."""


def inspect(
    script, box, *, tiers=None, streamed=False, delegated=False, agents_approval=None, **task_options
):
    """Inspect has no streamed runs, so that variant uses its `react` agent."""
    import inspect_ai
    from inspect_ai.agent import as_tool, react
    from inspect_ai.dataset import Sample
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import tool

    from agent_run.integrations.inspect import guard

    @tool
    def act():
        async def execute(to: str):
            """Acts.

            Args:
                to: For whom.
            """
            return script.act(to)

        return execute

    model = inspect_model(script)
    worker = react(
        name="work", description="Works.", tools=[act()], model=model, submit=False, approval=agents_approval
    )
    solver = worker if streamed else [use_tools(act()), generate()]
    if delegated:
        solver, model = (
            [use_tools(as_tool(worker)), generate()],
            inspect_model(Script(1), "work", {"input": "go"}),
        )
    task_options = {"setup": guard(box, tiers=tiers)} | task_options
    (log,) = inspect_ai.eval(inspect_ai.Task([Sample("go")], solver=solver, **task_options), model=model)
    assert log.status == "success", log.error.traceback
    if limit := log.samples[0].limit:
        assert limit.type == "operator"
        raise SampleEnded(limit.reason)


def inspect_model(script, tool="act", arguments=None):
    from inspect_ai.model import ModelOutput, ModelUsage, get_model

    def respond(messages, *_):
        output = ModelOutput.from_content("mockllm", "done")
        if script.wants_tool(messages):
            output = ModelOutput.for_tool_call("mockllm", tool, arguments or {"to": "ada"})
        output.usage = ModelUsage(
            input_tokens=60, input_tokens_cache_read=40, output_tokens=10, total_tokens=110
        )
        return output

    return get_model(f"mockllm/{script.model_name}", custom_outputs=respond, memoize=False)
