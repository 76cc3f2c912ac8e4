"""Which cause a command gets, when its sandbox goes while the command is being swept."""

import os
from unittest.mock import MagicMock

import pytest

from agent_run._policy.lifecycle.model import Cause
from agent_run._supervisor.worker import commands, sandbox

SWITCH = Cause("toggle-killed", "switch-off", "the switch is off", 123)


@pytest.mark.parametrize(
    ("has_timed_out", "of_the_run", "of_the_sandbox", "expected"),
    [
        (True, None, sandbox._CLOSED, "timeout"),
        (True, None, sandbox._BROKEN, "timeout"),
        (False, None, sandbox._CLOSED, "closed"),
        (False, None, sandbox._BROKEN, "launcher-failed"),
        (True, SWITCH, SWITCH, "switch-off"),
    ],
)
def test_a_stop_of_the_run_wins_and_then_the_commands_own_cause(
    monkeypatch, has_timed_out, of_the_run, of_the_sandbox, expected
):
    monkeypatch.setattr(commands, "result_reply", lambda cause, *_: {"code": cause.code})
    run, process, channel = MagicMock(), MagicMock(), MagicMock()
    run.lifecycle.cause = process.attempt.prepared.policy.limits.memory = None
    channel.fileno.return_value = 3
    caller = os.open(os.devnull, os.O_RDONLY)
    command = commands.Command(run, 1, process, channel, {"timeout": 1}, [caller], lambda _: None)
    command._started_at = 0.0
    if has_timed_out:
        command._time_out()
        command.on_exit(-9)
    channel.send_value.assert_not_called()  # this init never answers
    run.lifecycle.cause = of_the_run
    command.on_sandbox_gone(of_the_sandbox)
    assert channel.send_value.call_args.args[0]["code"] == run.log.call_args.args[0].code == expected
