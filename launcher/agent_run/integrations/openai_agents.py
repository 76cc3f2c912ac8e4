"""A sandbox as the executor of the OpenAI Agents SDK's ShellTool, and as the guard of its loop."""

from collections.abc import Awaitable, Callable
from typing import Any

from agent_run import AsyncSandbox, Error
from agent_run._api.sandbox import for_an_adapter
from agent_run.integrations import _results
from agent_run.integrations._guard import Box, Guard, Tiers

with _results.needs_extra("openai-agents"):
    from agents import RunHooks, ShellCallOutcome, ShellCommandOutput, ShellCommandRequest, ShellResult

    from agent_run.integrations._openai_agents_guard import hooks_for

__all__ = ["guard", "shell_executor"]

_GAP = "\n[agent-run: middle left out]\n"


def guard(box: Box, *, tiers: Tiers | None = None) -> RunHooks[Any]:
    """For `Runner.run(..., hooks=)`. The run ends with SwitchedOff or SandboxClosed once the sandbox has.

    It checks the switch and the budgets before each call to a model or a tool, and reports turns and tokens.
    `tiers` gives tools a tier by name, or all others with "*". A tier 3 tool waits for `agent-ctl approve`.
    """
    return hooks_for(Guard(box, tiers))


def shell_executor(
    sandbox: AsyncSandbox, *, command_timeout: float | None = _results.DEFAULT_COMMAND_SECONDS
) -> Callable[[ShellCommandRequest], Awaitable[ShellResult]]:
    """For `ShellTool(executor=...)`. `command_timeout` is for commands that the model gives no timeout.

    It never closes the sandbox. Once that has ended, every command fails with the reason.
    """
    if not isinstance(sandbox, AsyncSandbox):
        raise TypeError(f"{sandbox!r} will not do. Give an agent_run.AsyncSandbox")
    for_an_adapter(sandbox)

    async def execute(request: ShellCommandRequest) -> ShellResult:
        action = request.data.action
        timeout = action.timeout_ms / 1000 if action.timeout_ms else command_timeout
        room, outputs = action.max_output_length, list[ShellCommandOutput]()
        for index, command in enumerate(action.commands):
            share = None if room is None else room // (len(action.commands) - index)
            outputs.append(output := await _run(sandbox, command, timeout, share))
            if room is not None:
                room -= len(output.stdout) + len(output.stderr)
        return ShellResult(outputs)

    return execute


async def _run(
    sandbox: AsyncSandbox, command: str, timeout: float | None, room: int | None
) -> ShellCommandOutput:
    try:
        result = await sandbox.exec([_results.SHELL, "-c", command], timeout=timeout)
        _results.raise_if_ended(result)
    except Error as error:
        # Raising would lose the output of the call's earlier commands, and the SDK goes on regardless.
        return ShellCommandOutput(
            "", f"agent-run: {error}\n", ShellCallOutcome("exit", error.exit_status), command
        )
    stdout, stderr = _results.decoded(result.stdout), _results.decoded(result.stderr)
    notes = _results.notes(result)
    if room is not None:
        # Left to the SDK, the cut would be unmarked, and would take the notes first.
        room -= len(notes) + bool(notes)
        stderr = _shortened(stderr, max(room // 2, room - len(stdout)))
        stdout = _shortened(stdout, room - len(stderr))
    outcome = ShellCallOutcome("exit", _results.exit_code(result))
    if result.code == "timeout":
        outcome = ShellCallOutcome("timeout")
    return ShellCommandOutput(stdout, _results.joined(stderr, notes), outcome, command)


def _shortened(text: str, room: int) -> str:
    if len(text) <= max(room, len(_GAP)):
        return text
    half = max(0, room - len(_GAP)) // 2
    return text[:half] + _GAP + text[len(text) - half :]
