"""Each agent is opened in a terminal, and typed at."""

import re

from agents.desk import OTHER_HOST
from support.account import processes_with, succeeded

WIDER = 150


def test_a_day_at_work(desk, tool, backend):
    """One test, as starting an agent is what takes the time. No step answers a question."""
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
    assert OTHER_HOST not in terminal.output
    terminal.press("\x03")
    if desk.tool.interrupted:
        terminal.wait_for(desk.tool.interrupted)
        terminal.wait_for(desk.tool.prompt)
        terminal.enter(desk.tool.quit)
    assert terminal.exit_status() == 0
    assert processes_with(desk.account.marker) == []
    assert terminal.changed_modes() == set()
    assert set(re.findall(r"--grant network:([\w.]+)", terminal.output)) == {OTHER_HOST}


def continue_the_conversation(desk, terminal):
    desk.model.conversations.clear()
    terminal.enter("task-greet")
    terminal.wait_for("Good day")
    said = ["\n".join(turn.text for turn in turns) for turns in desk.model.conversations]
    assert any(re.search("(?s)task-fix.*All fixed.*task-greet", text) for text in said)


def switch_off(desk, terminal):
    desk.start_waiting(terminal)
    assert terminal.changed_modes() or not desk.tool.shell  # aider has none set while a command runs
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
