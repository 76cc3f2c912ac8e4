import pytest
from agents import Agent, Runner, ShellTool
from agents.testing import ScriptedModel, assistant_message
from openai.types.responses import ResponseFunctionShellToolCall

from agent_run import AsyncSandbox, switch
from agent_run.integrations.openai_agents import shell_executor
from frameworks.common import DENIAL, FLOOD, FORKS, Tree, example

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("project")]


def scripted(*commands, **limits):
    action = {"commands": list(commands), **limits}
    call = ResponseFunctionShellToolCall(
        id="1", call_id="1", type="shell_call", status="completed", action=action
    )
    return ScriptedModel([[call], [assistant_message("done")]])


def shown_to(model):
    return model.calls[-1].input[-1]["output"]


async def run(sandbox, *commands, **limits):
    model = scripted(*commands, **limits)
    await Runner.run(Agent("coder", model=model, tools=[ShellTool(executor=shell_executor(sandbox))]), "go")
    return shown_to(model)


@pytest.fixture
async def sandbox(project):
    async with AsyncSandbox(profile="coding") as sandbox:
        yield sandbox


def test_the_example(project, capsys):
    model = scripted("echo $((6 * 7)) > answer", "cat answer; exit 3")
    exec(example("OpenAI Agents SDK"), {"model": model})
    assert capsys.readouterr().out == "done\n"
    assert shown_to(model)[1] == {"stdout": "42\n", "stderr": "", "outcome": {"type": "exit", "exit_code": 3}}
    assert (project / "answer").exists()


async def test_denials_reach_the_model():
    for grants, is_denied in ([], True), (["subprocess"], False):
        async with AsyncSandbox(grants=grants) as sandbox:
            (output,) = await run(sandbox, FORKS)
        assert (DENIAL in output["stderr"]) == is_denied


async def test_the_models_output_limit_is_marked_and_spares_denials():
    noisy = "printf 'head%09000dtail' 0"
    async with AsyncSandbox() as sandbox:
        first, second = await run(sandbox, noisy, f"{noisy}; {noisy} >&2; {FORKS}", max_output_length=1000)
    for output in first, second:
        assert output["stdout"].startswith("head") and output["stdout"].endswith("tail")
        assert "left out" in output["stdout"]
    assert DENIAL in second["stderr"]


async def test_truncation_is_reported(sandbox):
    (output,) = await run(sandbox, FLOOD)
    assert "left out" in output["stderr"]


async def test_a_timeout_is_for_each_command(sandbox):
    slow, quick = await run(sandbox, "sleep 30", "echo next", timeout_ms=1000)
    assert slow["outcome"]["type"] == "timeout" and quick["stdout"] == "next\n"


async def test_off_ends_it_for_good(sandbox, project):
    tree = Tree()
    task = await tree.start(run(sandbox, "echo before", tree.command, "touch after"))
    await switch.aoff()
    before, *stopped = await task
    assert before["stdout"] == "before\n" and not tree.children()
    await switch.aon()
    for output in [*stopped, *await run(sandbox, "touch after")]:
        assert "toggle-killed" in output["stderr"] and output["outcome"]["exit_code"] == 123
    assert not (project / "after").exists()


async def test_cancelling_the_agent_kills(sandbox):
    tree = Tree()
    await tree.check_that_cancelling_kills(run(sandbox, tree.command))
