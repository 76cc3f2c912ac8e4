"""agent-ctl mcp, through the real client, over stdio."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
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


async def call(client, tool, *, is_error=False, **arguments):
    """The structured result, or else the text. Either must fit in the smallest of the clients' limits."""
    answer = await client.call_tool(tool, arguments)
    (block,), report = answer.content, answer.structured_content
    assert answer.is_error == is_error, block.text
    assert len(json.dumps(report or block.text, ensure_ascii=False).encode()) < 10_000
    assert report is None or json.loads(block.text) == report
    return report or block.text


async def read_until(client, report, text, stream="stdout"):
    seen, deadline = report[stream], time.monotonic() + 60
    while text not in seen:
        assert time.monotonic() < deadline, seen
        seen += (await call(client, "read_output", id=report["id"]))[stream]
    return seen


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
            "start": {"command", "cwd", "timeout", "tty", "wait"},
            "read_output": {"id", "wait", "latest"},
            "write_input": {"id", "text", "close", "wait"},
            "kill": {"id"},
        }
        hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
        harmless = {"read_file", "read_output"}
        assert {name for name, hint in hints.items() if hint.read_only_hint} == harmless
        assert {name for name, hint in hints.items() if hint.destructive_hint is False} == harmless
        closed = {name for name, hint in hints.items() if hint.open_world_hint is False}
        assert closed == harmless | {"write_file", "kill"}
        await client.call_tool("write_file", {"path": "a/b.txt", "content": "é" * 70_000})
        done = (await client.call_tool("exec", {"command": "cat a/b.txt | cat"})).structured_content
        assert (done["exit_code"], done["truncated"]) == (0, True)

    converse(
        workspace, [word.replace("/path/to/project", str(workspace)) for word in server["args"]], conversation
    )
    assert (workspace / "a/b.txt").stat().st_size == 140_000


def test_every_result_fits_and_the_pages_add_up(workspace):
    text = "".join(f'{number} é漢😀\x01"\\\n' for number in range(2000))
    (workspace / "text").write_text(text)

    async def conversation(client):
        seen, offset = "", 0
        while offset is not None:
            page = await call(client, "read_file", path="text", offset=offset)
            more = re.search(r"\n\[\d+ more characters: read again with offset=(\d+)]\Z", page)
            seen, offset = seen + page[: more and more.start()], more and int(more[1])
        assert seen == text

        report = await call(client, "exec", command="cat text; cat text >&2")
        seen = {}
        for stream in ("stdout", "stderr"):
            seen[stream], last = re.split(r"\n\[\d+ bytes left out.*]\n", report[stream])
            assert report["truncated"] and len(last) > 500 and text.endswith(last)
        while report.get("more", True):
            report = await call(client, "read_output", id=report["id"])
            seen = {stream: seen[stream] + report[stream] for stream in seen}
        assert seen == {"stdout": text, "stderr": text}

        report = await call(client, "exec", command="head -c 3000000 /dev/urandom; echo end; echo brief >&2")
        assert report["stdout"].endswith("end\n") and report["stderr"] == "brief\n"
        report = await call(client, "read_output", id=report["id"], latest=True)
        assert report["stdout"].endswith("end\n") and not report["more"]

        assert "too long" in await call(client, "read_file", path="x" * 100_000, is_error=True)
        assert (await call(client, "exec", command=["x" * 100_000]))["outcome"] == "crashed"
        await call(client, "x" * 100_000, is_error=True)

    converse(workspace, ["mcp", "--profile", "coding"], conversation)


def test_a_timeout_is_an_error_and_an_exit_status_is_not(workspace):
    async def conversation(client):
        assert (await call(client, "exec", command="exit 124"))["exit_code"] == 124
        report = await call(client, "exec", command=["sleep", "60"], timeout=0.1, is_error=True)
        assert report["outcome"] == "limit-exceeded" and "timeout" in report["reason"]
        report = await call(client, "start", command=["sleep", "60"], timeout=0.1, wait=50, is_error=True)
        assert report["outcome"] == "limit-exceeded"

    converse(workspace, ["mcp"], conversation)


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_a_dev_server_and_a_repl(workspace, isolation):
    (workspace / "index.html").write_text("hello")

    async def conversation(client):
        server = await call(client, "start", command="python3 -um http.server 8000 --bind 127.0.0.1")
        await read_until(client, server, "Serving HTTP")
        repl = await call(client, "start", command=["python3", "-q"], tty=True)
        await read_until(client, repl, ">>> ")
        fetch = "import urllib.request as r; page = r.urlopen('http://127.0.0.1:8000').read().decode()\n"
        await call(client, "write_input", id=repl["id"], text=fetch, wait=0)
        report = await call(client, "write_input", id=repl["id"], text="print('\\033[1m' + page.upper())\n")
        seen = await read_until(client, report, "HELLO\n")
        assert "\x1b" not in seen and report["outcome"] == "running"
        await read_until(client, server, "GET /", "stderr")

        assert (await call(client, "kill", id=server["id"]))["outcome"] == "user-killed"
        assert (await call(client, "exec", command="curl -s http://127.0.0.1:8000"))["exit_code"] == 7
        assert "has ended" in await call(client, "write_input", id=server["id"], text="x", is_error=True)
        assert f"id={repl['id']}: python3 -q" in await call(client, "kill", id=99, is_error=True)
        report = await call(client, "write_input", id=repl["id"], close=True)
        while report["outcome"] == "running":
            report = await call(client, "read_output", id=repl["id"])
        assert report["exit_code"] == 0

        marker = f"marker-{os.urandom(6).hex()}"
        daemon = await call(client, "start", command=f"setsid sh -c 'sleep 60; :' {marker} &", wait=50)
        await asyncio.to_thread(wait_until, lambda: processes_with(marker))
        assert (await call(client, "kill", id=daemon["id"]))["outcome"] == daemon["outcome"] == "exited"
        assert not processes_with(marker)

        sleeper = await call(client, "start", command=["sleep", "60"], wait=0)
        await agent_run.switch.aoff(reason="enough")
        for tool, arguments in (("read_output", {"id": sleeper["id"]}), ("start", {"command": "true"})):
            assert re.search("enough.*Do not retry", await call(client, tool, is_error=True, **arguments))

    converse(workspace, ["mcp", "--profile", "coding", "--isolation", isolation], conversation)


@pytest.mark.parametrize("how", ["sigint", "end-of-input"])
def test_it_exits_and_takes_its_commands_along(workspace, how):
    marker = f"marker-{os.urandom(6).hex()}"
    sleeper = {"command": ["sh", "-c", "sleep 60; :", marker]}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "start", "arguments": sleeper | {"wait": 0}}},
        {"id": 3, "method": "tools/call", "params": {"name": "exec", "arguments": sleeper}},
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, *CTL, "mcp", "--profile", "coding"]
    with subprocess.Popen(command, cwd=workspace, text=True, **pipes) as server:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)
        wait_until(lambda: len(processes_with(marker)) >= 2)
        if how == "sigint":
            server.send_signal(signal.SIGINT)
        else:
            server.stdin.close()
        assert server.wait(60) == (130 if how == "sigint" else 0)
        assert not processes_with(marker) and "Traceback" not in server.stderr.read()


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
