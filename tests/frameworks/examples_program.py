"""A program that runs the example of each adapter, and the MCP server, in the current directory."""

import contextlib
import io
import os
from pathlib import Path

import agent_run.integrations.inspect  # noqa: F401  the checkout has no entry point
import frameworks.conftest  # noqa: F401
from frameworks import inspect_model, test_deepagents, test_mcp, test_openai_agents, test_pydantic_ai
from frameworks.common import example


def writes(name):
    return f"echo $((6 * 7))${{PROGRAMS_OWN:-}} | tee /tmp/answer > {name}"


def printed_by(heading, model):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(example(heading), {"model": model})
    return output.getvalue()


async def conversation(client):
    await client.call_tool("exec", {"command": writes("mcp")})
    assert (await client.call_tool("read_file", {"path": "/tmp/answer"})).content[0].text == "42\n"


os.environ["PROGRAMS_OWN"] = "leaked"
printed_by("pydantic-ai", test_pydantic_ai.scripted(writes("pydantic-ai")))
printed_by("deepagents", test_deepagents.Scripted(command=writes("deepagents")))
printed_by("OpenAI Agents SDK", test_openai_agents.scripted(writes("openai-agents")))
# A sample must not see the program's files, wherever its workspace is made.
sample = inspect_model.scripted(f"cat {Path.cwd()}/deepagents 2>/dev/null || cat notes.txt")
assert printed_by("Inspect", sample) == "1.0\n"
os.environ["AGENT_RUN_HOME"] = "/nonexistent"  # the client passes on only this and PATH
test_mcp.converse(Path.cwd(), ["mcp", "--profile", "coding"], conversation)
