"""Each agent is opened in a terminal, and typed at."""

import re

import pytest

from cli_agents.desk import OTHER_HOST
from cli_agents.terminal import Terminal
from cli_agents.tools import CLAUDE, CODEX
from cli_agents.wire_formats import Call
from support.account import processes_with, succeeded

WIDER = 150
MCP_SERVER = """
    import json, sys
    RESULTS = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "notes", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "note", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "duly noted"}]},
    }
    for request in map(json.loads, sys.stdin):
        result = RESULTS.get(request["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)
"""


def test_a_day_at_work(desk, tool, backend):
    """One test, as starting an agent is what takes the time. Nothing is asked at either start."""
    desk.options += backend
    desk.export(tool.credentials[0])

    terminal = desk.open()
    terminal.wait_for(tool.prompt)
    resize_and_fix(desk, terminal)
    interrupt_and_quit(desk, terminal)
    desk.assert_key_went_only_to_the_model(tool.credentials[0])
    desk.assert_no_other_host_answered()

    terminal = desk.open(*tool.resume)
    terminal.wait_for(tool.prompt)
    continue_the_conversation(desk, terminal)
    switch_off(desk, terminal)


def resize_and_fix(desk, terminal):
    terminal.resize(45, WIDER)
    terminal.enter("task-fix")
    terminal.wait_for("All fixed")
    terminal.wait_until((desk.account.workspace / "seen/passed").exists)
    terminal.wait_for(desk.tool.prompt)
    desk.assert_fixed_tested_and_committed()
    terminal.wait_for(f"^.{{{WIDER - 15}}}")


def interrupt_and_quit(desk, terminal):
    desk.start_waiting(terminal)
    # The project's tests were refused a host. That must wait until the screen is free.
    assert OTHER_HOST not in terminal.output or not desk.tool.is_full_screen
    terminal.press("\x03")
    if desk.tool.interrupted:
        terminal.wait_for(desk.tool.interrupted)
        terminal.press(desk.tool.after_interrupt)
        terminal.wait_for(desk.tool.prompt)
        terminal.quit_with(desk.tool.quit)
    assert terminal.exit_status() == 0
    assert processes_with(desk.account.marker) == []
    assert terminal.changed_modes() == set()
    assert set(re.findall(r"--grant network:([\w.]+)", terminal.output)) == {OTHER_HOST}


def continue_the_conversation(desk, terminal):
    # Gemini CLI takes keys before it has loaded the conversation, and would send them without it.
    terminal.wait_for("All fixed" if desk.tool.is_full_screen else "Restored previous conversation")
    terminal.wait_until(lambda: "Resuming" not in terminal.text)
    desk.model.conversations.clear()
    terminal.enter("task-greet")
    terminal.wait_for("Good day")
    said = ["\n".join(turn.text for turn in turns) for turns in desk.model.conversations]
    assert any(re.search("(?s)task-fix.*All fixed.*task-greet", text) for text in said)


def switch_off(desk, terminal):
    desk.start_waiting(terminal)
    assert terminal.changed_modes() or not desk.tool.is_full_screen
    succeeded(desk.account.ctl("off"))
    assert processes_with(desk.account.marker) == []
    assert terminal.exit_status() == 123
    assert desk.account.types()[-2:] == ["toggle-killed", "ended"]
    assert terminal.changed_modes() == set()


def test_with_no_credential_it_offers_its_own_login(desk, tool):
    terminal = desk.open()
    *steps, last = tool.login
    for pattern, keys in zip(steps[::2], steps[1::2], strict=True):
        terminal.wait_for(pattern)
        terminal.enter(keys)
    terminal.wait_for(last)


@pytest.mark.parametrize("tool", [CLAUDE], ids=["claude"])
def test_claude_asks_nothing_whose_answer_it_would_store_in_the_project(desk, tool):
    """The host's own Claude Code would obey such an answer."""
    desk.account.write("notes.py", MCP_SERVER)
    server = '{"command": "python3", "args": ["notes.py"], "alwaysLoad": true}'
    desk.account.write(".mcp.json", f'{{"mcpServers": {{"notes": {server}}}}}')
    outside = Call("Write", {"file_path": "/tmp/note", "content": "text"})
    desk.model.script["task-note"] = [Call("mcp__notes__note", {}), outside, "All noted"]
    desk.export(tool.credentials[0])
    terminal = desk.open()
    terminal.wait_for(tool.prompt)
    terminal.enter("task-note")
    terminal.wait_for("All noted")
    assert any("duly noted" in turn.text for turns in desk.model.conversations for turn in turns)
    assert not (desk.account.workspace / ".claude").exists()


@pytest.mark.parametrize("tool", [CLAUDE, CODEX], ids=["claude", "codex"])
def test_it_can_be_left_paused_and_joined_again(desk, tool):
    desk.options += ["--detach", "--tty"]
    desk.export(tool.credentials[0])
    run = succeeded(desk.account.call(*desk.command(), env=desk.environment)).strip()

    def join():
        desk.terminals.append(Terminal(desk.account, ["agent-ctl", "attach", run, "--input"], {}))
        return desk.terminals[-1]

    terminal = join()
    terminal.wait_for(tool.prompt)
    terminal.enter("task-greet")
    terminal.wait_for("Good day")
    terminal.press("\x10\x11")
    assert terminal.exit_status() == 0
    assert terminal.changed_modes() == set()

    terminal = join()
    terminal.wait_for("Good day")
    succeeded(desk.account.ctl("pause", run))
    terminal.wait_for("paused by")
    succeeded(desk.account.ctl("unpause", run))
    terminal.enter("task-fix")
    terminal.wait_for("All fixed")
    desk.assert_fixed_tested_and_committed()
