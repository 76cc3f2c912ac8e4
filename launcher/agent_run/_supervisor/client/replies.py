"""The caller's side of an exchange with a supervisor."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from typing import Any

from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.wire import Channel
from agent_run._supervisor.client.capture import Capture
from agent_run._supervisor.client.waiting import Steps
from agent_run._text import printable
from agent_run.errors import LaunchError, PolicyError, Revoked, SandboxClosed, SwitchedOff, Unenforceable

Reply = dict[str, Any]

_ERRORS = {kind.code: kind for kind in (PolicyError, Unenforceable, SwitchedOff, Revoked, SandboxClosed)} | {
    "expired": Revoked
}
_KILL_WAIT_SECONDS = 1.0


def next_reply(
    channel: Channel, capture: Capture | None = None, *, is_launch: bool = False
) -> Steps[Reply | None]:
    """Takes in output meanwhile. None if the supervisor has gone without a word."""
    while True:
        ready = yield [channel.fileno(), *(capture.pipes if capture else ())]
        if capture:
            capture.read(ready)
        if channel.fileno() not in ready:
            continue
        reply: Reply | None = channel.receive_value()[0]
        if reply is None or reply["type"] != "note":
            return reply
        (_warn_once if is_launch else warn)(reply["text"])


def error_for(reply: Reply) -> LaunchError:
    return _ERRORS.get(reply["code"], LaunchError)(reply["reason"])


def warn(text: str) -> None:
    logging.getLogger("agent_run").warning("%s", printable(text))


# What this host lacks would otherwise be said again at every launch.
_warn_once = functools.lru_cache(maxsize=64)(warn)


@contextlib.contextmanager
def killing_if_abandoned(channel: Channel, *, is_detached: bool = False) -> Iterator[None]:
    """On cancellation or any other exception, hang up, and give the supervisor a moment to confirm the kill.

    That wait blocks, since a cancelled task may not be able to await anything.
    """
    try:
        yield
    except BaseException:
        deadline = time.monotonic() + (0 if is_detached else _KILL_WAIT_SECONDS)
        with contextlib.suppress(OSError):
            channel.stop_sending()
            while is_readable(channel.fileno(), deadline - time.monotonic()):
                reply = channel.receive_value()[0]
                if reply is None or reply["type"] in ("result", "refused"):
                    break
        raise
