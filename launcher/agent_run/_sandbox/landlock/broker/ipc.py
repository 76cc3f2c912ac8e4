"""Says which part of the broker answers each IPC call. A part is loaded when the run first needs it."""

from __future__ import annotations

import os

from agent_run._sandbox.landlock.broker.call import Call, Handler
from agent_run._sandbox.posix import wire
from agent_run._sandbox.system import left_ipc

_CALLS = (
    "shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl",
    "msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink",
)  # fmt: skip


def handlers(spec: wire.SandboxSpec) -> dict[str, Handler]:
    by_prefix: dict[str, Handler] = {}

    def answer(call: Call) -> None:
        if not by_prefix:
            by_prefix.update(_load(left_ipc.journal_path(_scratch(spec))))
        by_prefix[call.name[:3]](call)

    return dict.fromkeys(_CALLS, answer)


def remove_objects(spec: wire.SandboxSpec) -> None:
    """For init's end. Its supervisor would do this too, but may be dead."""
    left_ipc.remove(_scratch(spec))


def _scratch(spec: wire.SandboxSpec) -> str:
    private = (mount["path"] for mount in spec["mounts"] if mount["kind"] == "scratch")
    return os.path.dirname(next(path for path in private if path.endswith("/shm")))


def _load(journal_path: str) -> dict[str, Handler]:
    from agent_run._sandbox.landlock.broker.posix_queues import Queues
    from agent_run._sandbox.landlock.broker.system_v import Table
    from agent_run._sandbox.linux.ipc_calls import MESSAGES, SEGMENTS, SEMAPHORES
    from agent_run._sandbox.linux.ipc_journal import Journal

    journal = Journal(journal_path)
    tables = {kind.name: Table(kind, journal).answer for kind in (SEGMENTS, SEMAPHORES, MESSAGES)}
    return {**tables, "mq_": Queues(journal).answer}
