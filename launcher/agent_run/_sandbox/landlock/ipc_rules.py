"""The landlock backend's seccomp rules for System V IPC and message queues."""

from agent_run._policy.syscalls import Rule

# With no IPC namespace, these reach the objects of the account's other programs.
_HOST_IPC = (
    "shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl",
    "msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink",
)  # fmt: skip


def rules() -> list[Rule]:
    return [Rule(name, "EPERM") for name in _HOST_IPC]
