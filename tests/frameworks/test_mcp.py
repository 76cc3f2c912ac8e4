"""agent-ctl mcp, through the real client, over stdio."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

import agent_run
from support.account import SECRET, processes_with, wait_until

LAUNCHER = str(Path(agent_run.__file__).parents[1])
CTL = ["-c", f"import sys; sys.path.append({LAUNCHER!r}); from agent_run._cli.ctl.main import main; main()"]


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def converse(workspace, arguments, conversation):
    async def main():
        environment = {"AGENT_RUN_HOME": os.environ["AGENT_RUN_HOME"], "PATH": "/usr/bin:/bin"}
        server = StdioServerParameters(
            command=sys.executable, args=[*CTL, *arguments], env=environment, cwd=workspace
        )
        async with Client(server) as client:
            await conversation(client)

    asyncio.run(main())


def test_the_documented_configuration(workspace):
    page = (Path(__file__).parents[2] / "docs/mcp.md").read_text()
    (server,) = json.loads(re.search(r"```json\n(.*?)```", page, re.S)[1])["mcpServers"].values()
    assert server["command"] == "agent-ctl"

    async def conversation(client):
        tools = {
            tool.name: set(tool.input_schema["properties"]) for tool in (await client.list_tools()).tools
        }
        assert tools == {
            "exec": {"command", "cwd", "timeout", "input"},
            "read_file": {"path", "offset"},
            "write_file": {"path", "content"},
        }
        await client.call_tool("write_file", {"path": "a/b.txt", "content": "é" * 70_000})
        page = (await client.call_tool("read_file", {"path": "a/b.txt"})).content[0].text
        assert page.endswith("offset=64000]")
        rest = await client.call_tool("read_file", {"path": "a/b.txt", "offset": 64000})
        assert rest.content[0].text == "é" * 6000
        done = (await client.call_tool("exec", {"command": "cat a/b.txt | cat"})).structured_content
        assert (done["exit_code"], done["truncated"]) == (0, True)

    converse(
        workspace, [word.replace("/path/to/project", str(workspace)) for word in server["args"]], conversation
    )
    assert (workspace / "a/b.txt").stat().st_size == 140_000


def test_no_tool_widens_the_grants(workspace, tmp_path):
    (tmp_path / "secret").write_text(SECRET)
    (workspace / "link").symlink_to(tmp_path / "secret")

    async def conversation(client):
        for tool, arguments, error in (
            ("read_file", {"path": "link"}, "No such file"),
            ("write_file", {"path": "new", "content": ""}, "Read-only"),
        ):
            answer = await client.call_tool(tool, arguments)
            assert answer.is_error and error in answer.content[0].text
        done = await client.call_tool("exec", {"command": "ls | cat", "grants": ["subprocess"]})
        assert "`subprocess`" in done.structured_content["denials"][0]

    converse(workspace, ["mcp"], conversation)


def test_cancelling_kills_and_off_ends_it_for_good(workspace):
    marker = f"marker-{os.urandom(6).hex()}"

    async def conversation(client):
        call = asyncio.ensure_future(
            client.call_tool("exec", {"command": ["sh", "-c", "sleep 60; :", marker]})
        )
        await asyncio.to_thread(wait_until, lambda: processes_with(marker))
        call.cancel()
        await asyncio.to_thread(wait_until, lambda: not processes_with(marker), 20)
        assert len(await agent_run.switch.aoff(reason="enough")) == 1
        await agent_run.switch.aon()
        answer = await client.call_tool("exec", {"command": "touch ran"})
        assert answer.is_error and "enough" in answer.content[0].text

    converse(workspace, ["mcp", "--profile", "coding"], conversation)
    assert not (workspace / "ran").exists()


def test_it_does_not_start_with_bad_options_or_the_switch_off(workspace):
    def status(*options):
        command = [sys.executable, *CTL, "mcp", *options]
        done = subprocess.run(command, cwd=workspace, stdin=subprocess.DEVNULL, capture_output=True)
        assert done.stdout == b"" and len(done.stderr.splitlines()) == (done.returncode != 0)
        return done.returncode

    assert (status(), status("--grant", "everything")) == (0, 125)
    agent_run.switch.off()
    assert status() == 123
