import pytest
from deepagents import create_deep_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from agent_run import SwitchedOff, switch
from agent_run.integrations.deepagents import AgentRunSandbox
from frameworks.common import DENIAL, FLOOD, FORKS, Tree, example

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("project")]

PROMPT = {"messages": [{"role": "user", "content": "go"}]}


class Scripted(BaseChatModel):
    """Runs the command, then answers with what it was shown."""

    command: str

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **_):
        if isinstance(messages[-1], ToolMessage):
            reply = AIMessage(messages[-1].text)
        else:
            reply = AIMessage(
                "", tool_calls=[{"id": "1", "name": "execute", "args": {"command": self.command}}]
            )
        return ChatResult(generations=[ChatGeneration(message=reply)])


def agent(backend, command):
    return create_deep_agent(Scripted(command=command), backend=backend)


@pytest.fixture
def backend(project):
    with AgentRunSandbox(profile="coding") as backend:
        yield backend


def test_the_example(project, capsys):
    exec(example("deepagents"), {"model": Scripted(command="echo $((6 * 7)) | tee answer")})
    assert "42" in capsys.readouterr().out
    assert (project / "answer").read_text() == "42\n"


def test_denials_reach_the_model():
    for grants, is_denied in ([], True), (["subprocess"], False):
        with AgentRunSandbox(grants=grants) as backend:
            assert (DENIAL in agent(backend, FORKS).invoke(PROMPT)["messages"][-1].text) == is_denied


def test_a_refused_write_says_why(project):
    with AgentRunSandbox(profile="readonly") as backend:
        assert "ask the operator" in backend.write(str(project / "file"), "text").error
    assert not (project / "file").exists()


async def test_off_ends_the_agent_for_good(backend):
    tree = Tree()
    task = await tree.start(agent(backend, tree.command).ainvoke(PROMPT))
    await switch.aoff()
    with pytest.raises(SwitchedOff):
        await task
    assert not tree.children()
    await switch.aon()
    with pytest.raises(SwitchedOff):
        backend.execute("true")


async def test_cancelling_the_agent_kills(backend):
    tree = Tree()
    await tree.check_that_cancelling_kills(agent(backend, tree.command).ainvoke(PROMPT))


def test_timeouts():
    with AgentRunSandbox(profile="coding", command_timeout=0.5) as backend:
        response = backend.execute("sleep 30")
        assert response.exit_code and "timeout" in response.output
        assert backend.execute("sleep 0.7", timeout=0).exit_code == 0


def test_truncation_is_reported(backend):
    response = backend.execute(FLOOD)
    assert response.truncated and response.output.endswith("left out.\n")


async def test_blocking_calls_work_inside_an_event_loop():
    with AgentRunSandbox() as backend:
        assert backend.execute("printf out; printf err >&2").output == "out\nerr"
