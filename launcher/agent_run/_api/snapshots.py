"""A sandbox's snapshots. The calls block, so `AsyncSandbox` makes them in a thread."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from agent_run._api import sandbox_calls as calls
from agent_run._api.handle import operating
from agent_run._control.operator import Operator
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.system import caller
from agent_run._supervisor.client.launching import Reply, error_for, next_reply
from agent_run._supervisor.client.waiting import block, in_thread
from agent_run._text import quoted
from agent_run.errors import Error, PolicyError

T = TypeVar("T")

_THAW_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The files of a sandbox at one moment. Only that sandbox can restore it, as often as it likes."""

    run_id: str
    id: str


def take(where: Reply, is_cancelled: Callable[[], bool] = bool) -> Snapshot:
    from agent_run._control import sandbox_snapshots

    with _turn(where) as (operator, scope):
        label = sandbox_snapshots.take(operator.store, where["run_id"], operator.actor, scope, is_cancelled)
    return Snapshot(where["run_id"], label)


def restore(where: Reply, snapshot: Snapshot, is_cancelled: Callable[[], bool] = bool) -> None:
    from agent_run._control import sandbox_snapshots

    if not (isinstance(snapshot, Snapshot) and isinstance(snapshot.id, str)):
        raise PolicyError(f"{quoted(snapshot)} is not a snapshot. Give what snapshot() returned")
    if snapshot.run_id != where["run_id"]:
        raise PolicyError(f"that snapshot is of the sandbox {snapshot.run_id}. Give one that this one took")
    with _turn(where) as (operator, _):
        sandbox_snapshots.restore(operator.store, where["run_id"], operator.actor, snapshot.id, is_cancelled)


async def cancellable(call: Callable[..., T], *arguments: object) -> T:
    is_cancelled = threading.Event()
    try:
        return await in_thread(call, *arguments, is_cancelled.is_set)
    finally:
        is_cancelled.set()


@contextlib.contextmanager
def _turn(where: Reply) -> Iterator[tuple[Operator, Any]]:
    """Yields once no other caller is at it, with what the sandbox's snapshots cover."""
    if not where["state"]:  # a snapshot is written to the state directory, and restored unconfined
        raise PolicyError("inside a run, a sandbox takes no snapshots. Start the outer run with: --snapshot")
    if (channel := calls.connect(where)) is None:
        raise calls.closed_error(where)
    with contextlib.closing(channel), operating(where["state"]) as operator:
        with wire.closing(caller.introduction()) as descriptors:
            channel.send_value({"action": "hold", "caller": os.getpid()}, descriptors)
        reply = block(next_reply(channel))
        if reply is None or reply["type"] == "refused":
            raise error_for(reply) if reply else calls.closed_error(where)
        try:
            yield operator, reply["scope"]
        except Error:
            record = operator.store.runs[where["run_id"]].read()
            if record is None or record.is_stopping:
                raise calls.closed_error(where) from None
            raise
        finally:
            with contextlib.suppress(OSError):
                channel.stop_sending()
            is_readable(channel.fileno(), _THAW_SECONDS)  # it hangs up once the sandbox goes on
