import re
from pathlib import Path

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import (
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from agent_run import AsyncSandbox, switch
from agent_run.integrations.pydantic_ai import AgentRunWorkspace
from frameworks.common import DENIAL, FLOOD, FORKS, Tree, example
from support.account import succeeded
from support.installation import pip_install

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("project")]


def scripted(command):
    """Runs the command, then answers with what it was shown."""

    def respond(messages, _):
        if isinstance(part := messages[-1].parts[-1], ToolReturnPart):
            return ModelResponse([TextPart(part.model_response_str())])
        return ModelResponse([ToolCallPart("shell", {"command": command})])

    return FunctionModel(respond)


@pytest.fixture
async def backend(project):
    async with AsyncSandbox(profile="coding") as sandbox:
        yield AgentRunWorkspace(sandbox)


@pytest.fixture(scope="session")
def _installed(venv):
    succeeded(pip_install(venv, "--no-compile", "pydantic-ai-slim"))


@pytest.mark.usefixtures("_installed")
def test_conformance(account, isolation):
    suite = account.write("test_suite.py", Path(__file__).with_name("pydantic_ai_suite.py").read_text())
    # The suite skips this case for root.
    selection = ["-k", "not test_permission_denied_uses_builtin_error"] if account.uid == 0 else []
    command = [account.python, "-m", "pytest", "-q", "-ra", "--basetemp", account.outside / "temp", suite]
    variables = {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "SUITE_ISOLATION": isolation}
    report = succeeded(account.call(*command, *selection, env=variables))
    assert re.search(r"^47 passed, 1 deselected" if selection else r"^48 passed", report, re.M), report


def test_the_example(project, capsys):
    exec(example("pydantic-ai"), {"model": scripted("echo $((6 * 7)) | tee answer")})
    assert "42" in capsys.readouterr().out
    assert (project / "answer").read_text() == "42\n"


async def test_denials_reach_the_model():
    agent = Agent(scripted(FORKS))

    @agent.tool
    async def shell(context: RunContext, command: str):
        return await context.workspace.run(command, shell=True)

    for grants, is_denied in ([], True), (["subprocess"], False):
        async with AsyncSandbox(grants=grants) as sandbox:
            result = await agent.run("go", workspace=AgentRunWorkspace(sandbox))
        assert (DENIAL in result.output) == is_denied


async def test_a_refused_write_is_a_permission_error(project):
    async with AsyncSandbox() as sandbox:
        with pytest.raises(PermissionError, match="ask the operator"):
            await AgentRunWorkspace(sandbox).write_bytes(str(project / "file"), b"")
    assert not (project / "file").exists()


async def test_off_ends_it_for_good(backend):
    tree = Tree()
    task = await tree.start(backend.run(tree.command, shell=True))
    await switch.aoff(reason="enough")
    with pytest.raises(WorkspaceUnavailableError, match="toggle-killed"):
        await task
    assert not tree.children()
    await switch.aon()
    for stopped in backend, AgentRunWorkspace(backend.ref):
        with pytest.raises(WorkspaceUnavailableError, match="toggle-killed"):
            await stopped.run(["true"])


async def test_cancelling_kills(backend):
    tree = Tree()
    await tree.check_that_cancelling_kills(backend.run(tree.command, shell=True))


async def test_the_sandboxs_own_timeout_is_not_the_commands():
    async with AsyncSandbox(timeout=2) as sandbox:
        with pytest.raises(WorkspaceUnavailableError):
            await AgentRunWorkspace(sandbox).run(["sleep", "30"])


async def test_limits_raise_with_the_output_so_far(backend):
    with pytest.raises(WorkspaceTimeoutError) as timeout:
        await backend.run("echo begun; sleep 30", shell=True, timeout=1)
    assert timeout.value.stdout == "begun\n"
    with pytest.raises(WorkspaceOutputLimitError) as flood:
        await backend.run(f"{FLOOD}; echo end", shell=True)
    assert set(flood.value.stdout) == {"x"}


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf")])
async def test_a_bad_timeout_is_a_value_error(backend, timeout):
    with pytest.raises(ValueError):
        await backend.run(["true"], timeout=timeout)


async def test_a_ref_is_the_whole_id_of_a_detached_sandbox(backend):
    await AsyncSandbox(name="named", detach=True, timeout=60)
    for reference in "named", "unknown", backend.ref.id:
        with pytest.raises(WorkspaceUnavailableError):
            await AgentRunWorkspace(WorkspaceRef(provider="agent-run", id=reference)).working_dir()
    with pytest.raises(ValueError, match="local"):
        AgentRunWorkspace(WorkspaceRef(provider="local", id="named"))
