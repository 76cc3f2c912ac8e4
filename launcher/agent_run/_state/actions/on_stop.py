"""--on-stop: run once, by whoever finishes the run, before its last event."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Mapping

from agent_run._policy import paths
from agent_run._policy.lifecycle.model import Log
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.posix import portable, wire
from agent_run._sandbox.posix.polling import is_readable
from agent_run._state import slots
from agent_run._state.live.record import Hook, Record
from agent_run._state.live.run import LiveRun
from agent_run._text import duration
from agent_run.errors import describe

TIMEOUT_SECONDS = 30.0
_TURN_BYTE = 1
_KEPT_BYTES, _SHOWN_CHARACTERS = 1 << 16, 500
_FROM_THE_ROOT = ("/bin/sh", "-c", 'cd / && exec "$@"', "on-stop")


@contextlib.contextmanager
def turn(run: LiveRun, *, wait: bool) -> Iterator[bool]:
    """False if another process has run the hook, or still is at it. Remove the record before leaving."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(slots.opened(run.path, os.O_WRONLY))
        except OSError:
            yield run.exists()  # on a read-only disk, better twice than never
        else:
            yield slots.try_lock(descriptor, (TIMEOUT_SECONDS + 3) * wait, byte=_TURN_BYTE) and run.exists()


def carry_out(record: Record, caller: Mapping[str, str]) -> Log:
    identity, cause = record.identity, record.status.lifecycle.cause
    assert identity.hook and cause
    about = {"AGENT_RUN_ID": identity.id, "AGENT_RUN_OUTCOME": cause.outcome, "PWD": "/"}
    about |= {"AGENT_RUN_NAME": identity.name or "", "AGENT_RUN_TENANT": identity.tenant or ""}
    try:
        status, output = _execute(identity.hook.words, _environment(identity.hook, caller) | about)
    except OSError as error:
        status, output = 126, describe(error)
    for secret in filter(None, (caller.get(name, "").strip() for name in identity.hook.secrets)):
        output = output.replace(secret, "[secret]")
    output = output[-_SHOWN_CHARACTERS:].strip()
    fields = {"command": identity.hook.words, "exit_code": status, "output": output}
    if status == 0:
        return Log("on-stop", "ok", "the --on-stop command succeeded", fields)
    how = f"took over {duration(TIMEOUT_SECONDS)}" if status is None else f"exited with status {status}"
    said = f": {output}" if output else ""
    reason = f"--on-stop FAILED for run {identity.id}, so what it revokes may still work. It {how}{said}"
    return Log("on-stop", "failed", reason, fields)


def _environment(hook: Hook, caller: Mapping[str, str]) -> dict[str, str]:
    """PATH, PYTHONPATH and their kin must not lead it to what the run wrote."""

    def is_safe(entry: str) -> bool:
        return not (entry.startswith("/") and paths.within_any(trace(entry)[0], hook.writable))

    kept = {name: list(filter(is_safe, value.split(":"))) for name, value in caller.items()}
    return {name: ":".join(entries) for name, entries in kept.items() if entries}


def _execute(words: tuple[str, ...], environment: dict[str, str]) -> tuple[int | None, str]:
    """The status is None if it had to be killed."""
    with wire.closing([*os.pipe()]) as (reader, writer):
        command, streams = [*_FROM_THE_ROOT, *words], (None, writer, writer)
        pid = portable.spawn(command, environment, streams, new_session=True, reset_signals=True)
        deadline, output, status = time.monotonic() + TIMEOUT_SECONDS, b"", None
        while status is None and time.monotonic() < deadline:
            if (exited := os.waitpid(pid, os.WNOHANG))[0]:
                status = os.waitstatus_to_exitcode(exited[1])
            if is_readable(reader, 0.005 * (status is None)):
                output = (output + os.read(reader, _KEPT_BYTES))[-_KEPT_BYTES:]
        if status is None:
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return (128 - status if status and status < 0 else status), output.decode(errors="replace")
