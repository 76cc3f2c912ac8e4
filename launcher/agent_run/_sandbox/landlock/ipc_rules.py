"""The landlock backend's seccomp rules for System V IPC and message queues."""

from agent_run._policy.syscalls import Rule

# With no IPC namespace, these reach the objects of the account's other programs. The calls that are not
# listed, such as shmdt and mq_timedsend, act on what the caller holds already.
_HOST_IPC = (
    "shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl",
    "msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink",
)  # fmt: skip


def rules() -> list[Rule]:
    return [Rule(name, "broker") for name in _HOST_IPC]
