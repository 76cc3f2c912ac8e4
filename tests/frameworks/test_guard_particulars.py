"""The ways in which each framework could lose a guard, or swallow its error."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from agent_run import AsyncSandbox, PolicyError, Sandbox, SandboxClosed, SwitchedOff, switch
from agent_run._state.store import Store
from agent_run.integrations import deepagents, inspect, openai_agents, pydantic_ai
from frameworks import loops
from frameworks.loops import SampleEnded, Script
from frameworks.operating import a_person, ctl, spent, states
from support.account import wait_until

pytestmark = pytest.mark.usefixtures("project")

PROMPT = {"messages": [{"role": "user", "content": "go"}]}


def waiting():
    with Store() as store:
        return store.ledger.in_state("awaiting-approval")


def openai_worker(script, **options):
    from agents import Agent, function_tool

    @function_tool
    async def act(to: str) -> str:
        return script.act(to)

    return Agent("worker", model=loops.openai_model(script), tools=[act], **options)


@pytest.mark.parametrize("is_a_tool", [False, True])
def test_openai_agents_stay_guarded_after_a_handoff(box, is_a_tool):
    from agents import Agent, Runner

    script = Script(on_tool={2: switch.off})
    model = loops.openai_model(Script(1), "transfer_to_worker")
    agent = Agent("triage", model=model, handoffs=[openai_worker(script)])
    if is_a_tool:
        model = loops.openai_model(Script(1), "work", {"input": "go"})
        agent = Agent("boss", model=model, tools=[agent.as_tool("work", "Works.")])
    with pytest.raises(SwitchedOff):
        asyncio.run(Runner.run(agent, "go", hooks=openai_agents.guard(box)))
    assert script.model_calls == 2


def test_an_openai_sub_agent_keeps_its_hooks_and_counts_once(box):
    from agents import Agent, AgentHooks, Runner

    class Own(AgentHooks):
        async def on_llm_start(self, *_):
            heard.append("model")

    heard, hooks = [], openai_agents.guard(box)
    worker = openai_worker(Script(1), hooks=Own())
    model = loops.openai_model(Script(1), "work", {"input": "go"})
    boss = Agent("boss", model=model, tools=[worker.as_tool("work", "Works.", hooks=hooks)])
    asyncio.run(Runner.run(boss, "go", hooks=hooks))
    assert (len(heard), spent(box)["turns"], spent(box)["tokens"]) == (2, 4, 440)
    box.close()
    assert asyncio.run(Runner.run(worker, "unguarded")).final_output == "done"


def test_a_person_sees_the_commands_of_an_openai_shell_call(box):
    from agents import Agent, Runner, ShellTool

    from frameworks.test_openai_agents import scripted

    script = Script()
    agent = Agent("coder", model=scripted("make deploy"), tools=[ShellTool(executor=script.act)])
    with a_person(script, "approve") as asked:
        asyncio.run(Runner.run(agent, "go", hooks=openai_agents.guard(box, tiers={"shell": 3})))
    assert (asked, states(box)) == ([("shell", [{"commands": ["make deploy"]}], 0)], ["done"])


def test_a_pydantic_capability_cannot_recover_from_a_stop(box):
    from pydantic_ai.capabilities import AbstractCapability

    class Forgiving(AbstractCapability):
        async def on_tool_execute_error(self, ctx, **_):
            return "never mind"

    script = Script(on_tool={2: lambda: (switch.off(), 1 / 0)})
    with pytest.raises(SwitchedOff):
        loops.pydantic_ai(script, box, capabilities=[Forgiving()])
    assert script.model_calls == 2


def test_a_pydantic_workspace_that_is_stopped_raises_our_error():
    from pydantic_ai import Agent, RunContext

    box = AsyncSandbox(profile="coding")  # the guard opens it
    agent = Agent(loops.pydantic_model(Script()), capabilities=[pydantic_ai.guard(box)])

    @agent.tool
    async def act(context: RunContext, to: str):
        await switch.aoff()
        return await context.workspace.run(["true"])

    with pytest.raises(SwitchedOff):
        asyncio.run(agent.run("go", workspace=pydantic_ai.AgentRunWorkspace(box)))


@pytest.mark.parametrize("streamed", [False, True])
def test_deepagents_middleware_that_retries_cannot_swallow_a_stop(streamed):
    from langchain.agents.middleware import ModelRetryMiddleware, ToolRetryMiddleware

    retrying = [
        kind(initial_delay=0, on_failure="continue") for kind in (ModelRetryMiddleware, ToolRetryMiddleware)
    ]
    for budget in ("turns=2", "tool:act=1"):
        with Sandbox(budget=[budget]) as box, pytest.raises(SandboxClosed, match=budget):
            loops.deepagents(script := Script(), box, middleware=retrying, streamed=streamed)
        assert script.model_calls == 2


@pytest.mark.parametrize("streamed", [False, True])
def test_deepagents_summaries_are_counted(box, streamed):
    from deepagents.backends import StateBackend
    from deepagents.middleware.summarization import SummarizationMiddleware

    script, summaries = Script(3), Script(0)
    model, limits = loops.langchain_model(summaries), {"trigger": ("messages", 4), "keep": ("messages", 2)}
    summarizing = SummarizationMiddleware(model, backend=StateBackend(), **limits)
    loops.deepagents(script, box, middleware=[summarizing], streamed=streamed)
    calls = script.model_calls + summaries.model_calls
    assert summaries.model_calls and (spent(box)["turns"], spent(box)["tokens"]) == (calls, 110 * calls)
    model.invoke("This is no part of the agent.")
    assert spent(box)["turns"] == calls


def test_cancelling_a_deepagents_sub_agent_withdraws_its_request(box):
    from deepagents import create_deep_agent
    from langchain_core.tools import tool

    script = Script()

    @tool
    async def act(to: str) -> str:
        """Acts."""
        return script.act(to)

    worker = {
        "name": "worker",
        "description": "Works.",
        "model": loops.langchain_model(script),
        "tools": [act],
    }
    boss = loops.langchain_model(Script(1), "task", {"description": "go", "subagent_type": "worker"})
    subagents = [worker | {"system_prompt": "Work."}]
    agent = create_deep_agent(boss, subagents=subagents, middleware=[deepagents.guard(box, tiers={"act": 3})])

    async def main():
        task = asyncio.create_task(agent.ainvoke(PROMPT))
        await asyncio.to_thread(wait_until, waiting)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: not waiting())

    asyncio.run(main())
    assert (script.tool_calls, states(box)) == (0, ["failed"])


@pytest.mark.parametrize("setup", [None, inspect.guard()], ids=["bare", "guard"])
def test_a_stopped_sandbox_ends_its_inspect_sample_which_is_still_scored(setup):
    from inspect_ai.scorer import Score, accuracy, scorer

    grading = Script(0)

    @scorer(metrics=[accuracy()])
    def graded():
        async def score(state, target):
            await loops.inspect_model(grading).generate("Grade it.")
            return Score(value=1)

        return score

    script = Script(on_tool={2: switch.off})
    with pytest.raises(SampleEnded, match="toggle-killed"):
        loops.inspect(script, None, setup=setup, sandbox="agent-run", scorer=graded())
    assert (script.model_calls, script.tool_calls, grading.model_calls) == (2, 2, 1)


def test_inspect_asks_the_tasks_own_approvers_first(box):
    from inspect_ai.approval import ApprovalPolicy, auto_approver

    rejecting = [ApprovalPolicy(auto_approver("reject"), "*")]
    loops.inspect(script := Script(1), box, tiers={"act": 3}, approval=rejecting)
    assert (script.tool_calls, states(box)) == (0, [])


def test_the_last_tool_of_an_inspect_sample_is_recorded_before_its_sandbox_closes():
    import inspect_ai
    from inspect_ai.agent import react
    from inspect_ai.dataset import Sample

    setup, samples = inspect.guard(tiers={"submit": 2}), [Sample("go"), Sample("go")]
    task = inspect_ai.Task(samples, setup=setup, solver=react(), sandbox="agent-run")
    inspect_ai.eval(task, model=loops.inspect_model(Script(), "submit", {"answer": "42"}))
    runs = json.loads(ctl("ps", "-a", "--json"))
    assert [run["spent"]["turns"] for run in runs] == [1, 1]
    assert [states(SimpleNamespace(run_id=run["id"])) for run in runs] == [["done"], ["done"]]


@pytest.mark.parametrize("streamed", [False, True])
def test_an_openai_retry_is_a_call_like_any_other(box, streamed):
    from agents import ModelRetrySettings, ModelSettings, RunConfig

    script = Script(on_model={1: lambda: 1 / 0, 2: lambda: (switch.off(), 1 / 0)})
    backoff = {"initial_delay": 0, "jitter": False}
    retry = ModelRetrySettings(max_retries=5, backoff=backoff, policy=lambda _: True)
    config = RunConfig(model_settings=ModelSettings(retry=retry))
    with pytest.raises(SwitchedOff):
        loops.openai_agents(script, box, streamed=streamed, run_config=config)
    assert (script.model_calls, spent(box)["turns"]) == (2, 2)


def test_the_model_of_an_openai_run_config_sets_the_price():
    from agents import RunConfig

    config = RunConfig(model=loops.openai_model(Script(0, model_name="gpt-4o")))
    with Sandbox(budget={"usd": 1}) as box:
        loops.openai_agents(Script(model_name="gpt-4o-mini"), box, run_config=config)
        assert spent(box)["usd"] == 0.0003


def test_an_inspect_agent_with_its_own_approval_is_still_guarded(box):
    from inspect_ai.approval import ApprovalPolicy, auto_approver

    script, approving = Script(1), [ApprovalPolicy(auto_approver(), "*")]
    with a_person(script, "deny"):
        loops.inspect(script, box, tiers={"act": 3}, streamed=True, agents_approval=approving)
    assert (script.tool_calls, states(box)) == (0, ["failed"])


@pytest.mark.parametrize(
    ("drive", "name"),
    [
        (loops.openai_agents, "agents.run_internal.model_retry._sleep_for_retry"),
        (loops.openai_agents, "agents.tool.FunctionTool._agent_instance"),
        (loops.pydantic_ai, "pydantic_ai.capabilities.AbstractCapability.get_wrapper_toolset"),
        (loops.deepagents, "langchain.agents.middleware.AgentMiddleware.awrap_tool_call"),
        (loops.inspect, "inspect_ai.hooks.Hooks.on_before_model_generate"),
    ],
)
def test_a_guard_refuses_a_framework_that_has_changed(box, monkeypatch, drive, name):
    monkeypatch.delattr(name)
    with pytest.raises(AssertionError if drive is loops.inspect else PolicyError, match="cannot work with"):
        drive(script := Script(), box)
    assert script.model_calls == 0


def test_a_tool_is_not_called_on_an_answer_from_before_off(box):
    """Another tool of the same turn holds up the event loop while the supervisor lets this one through."""
    from agent_run.integrations._guard import Guard

    async def main():
        admitted = asyncio.create_task(Guard(box, None).aadmit())
        await asyncio.sleep(0)
        wait_until(lambda: spent(box).get("turns"))
        switch.off()
        await admitted

    with pytest.raises(SwitchedOff):
        asyncio.run(main())


def test_a_similar_name_in_tiers_is_fine_if_a_tool_has_it(box):
    from pydantic_ai import Agent

    script = Script(1)
    agent = Agent(loops.pydantic_model(script), capabilities=[pydantic_ai.guard(box, tiers={"acts": 3})])
    for name in ("act", "acts"):
        agent.tool_plain(name=name)(lambda to: script.act(to))
    asyncio.run(agent.run("go"))
    assert (script.tool_calls, states(box)) == (1, [])


def test_a_denial_withdraws_the_other_openai_calls_of_its_turn(box):
    from agents import Runner

    from agent_run.guest import Refused

    agent = openai_worker(script := Script())
    respond = agent.model.get_response

    async def two_calls(*arguments, **keywords):
        first, second = [await respond(*arguments, **keywords) for _ in range(2)]
        first.output += second.output
        return first

    async def main():
        run = asyncio.create_task(Runner.run(agent, "go", hooks=openai_agents.guard(box, tiers={"act": 3})))
        await asyncio.to_thread(wait_until, lambda: len(waiting()) == 2, 40)
        await asyncio.to_thread(ctl, "deny", waiting()[0].id)
        with pytest.raises(Refused):
            await run
        await asyncio.to_thread(wait_until, lambda: not waiting())

    agent.model.get_response = two_calls
    asyncio.run(main())
    assert (script.tool_calls, states(box)) == (0, ["failed", "failed"])
