"""The real agents as clients of `agent-ctl mcp`. Each must hand its model a full page uncut."""

import json
import re

import pytest

from cli_agents.tools import CLAUDE, CODEX, GEMINI, _codex_call
from cli_agents.wire_formats import Call
from support.account import succeeded
from support.installation import pip_install

SERVER = {"command": "agent-ctl", "args": ["mcp", "--grant", "subprocess"]}
CALLS = {
    "claude": lambda name, arguments: Call(f"mcp__box__{name}", arguments),
    "codex": lambda name, arguments: _codex_call(f"mcp__box__{name}", arguments),
    "gemini": lambda name, arguments: Call(f"mcp_box_{name}", arguments),
}


@pytest.fixture(scope="module")
def _mcp_extra(venv):
    succeeded(pip_install(venv, "mcp"))


def configure(desk):
    if desk.tool is CODEX:
        lines = [f"{key} = {json.dumps(value)}" for key, value in SERVER.items()]
        more = ["required = true", "startup_timeout_sec = 120"]
        desk.account.write(".codex/config.toml", "\n".join(["[mcp_servers.box]", *lines, *more]))
    elif desk.tool is CLAUDE:
        desk.account.write(".mcp.json", json.dumps({"mcpServers": {"box": SERVER | {"alwaysLoad": True}}}))
        desk.options += ["--env", "MCP_TIMEOUT=120000", "--env", "MCP_CONNECT_TIMEOUT_MS=120000"]
    else:
        desk.account.write(".gemini/settings.json", json.dumps({"mcpServers": {"box": SERVER}}))


@pytest.mark.xdist_group("mcp-extra")
@pytest.mark.usefixtures("_mcp_extra")
@pytest.mark.parametrize("tool", [CLAUDE, CODEX, GEMINI], ids=lambda tool: tool.name)
def test_a_page_reaches_the_model_whole(desk, tool):
    desk.account.write("long", "".join(f'<{number}>\t"\n' for number in range(20_000)))
    configure(desk)
    desk.options += ["--grant", "delegate"]
    desk.export(tool.credentials[0])
    call = CALLS[tool.name]
    desk.model.script["task-read"] = [
        call("read_file", {"path": "long"}),
        call("exec", {"command": "cat long; sleep 100", "timeout": 3}),
        "All read",
    ]
    assert "All read" in succeeded(desk.one_shot("task-read"))
    turns = max(desk.model.conversations, key=len)
    page, error = (turn.text for turn in turns if turn.role == "tool")
    assert "read again with offset" in page and "read_output" in error and "limit-exceeded" in error
    for text, gaps in ((page, 0), (error, 1)):  # the one that the server has marked
        numbers = set(map(int, re.findall(r"<(\d+)>", text)))
        assert len(numbers) > 600 and sum(number + 1 not in numbers for number in numbers) == gaps + 1
