"""The seccomp rules of the landlock backend. They close what Landlock leaves open on each of its ABIs."""

import functools

from agent_run._policy import syscalls as common
from agent_run._policy.syscalls import AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, Condition, Rule, equals

_ATTRIBUTE_CALLS = (
    "chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat",
    "utime", "utimes", "futimesat", "utimensat",
    "setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr",
)  # fmt: skip
# These change a file or a file system through a descriptor that is open only for reading. By type and number.
_ATTRIBUTE_IOCTLS = (
    0x6602, 0x6604, 0x6609, 0x6613, 0x6685,  # flags, ext4's version and migration, encryption, verity
    0x7602, 0x5820, 0x7211, 0xF50D,  # version, extended flags, FAT's attributes, f2fs's pinning
    0x9401, 0x940E, 0x940F, 0x9417, 0x9418, 0x941A, 0x9425, 0x943F,  # btrfs's subvolumes
)  # fmt: skip
# With no IPC namespace, these reach the objects of the account's other programs.
_HOST_IPC = (
    "shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl",
    "msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink",
)  # fmt: skip
_SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
# setxattrat, removexattrat, file_setattr, and room for calls that are newer than this list.
_TOO_NEW = (463, 466, *range(469, 512))

_TIOCGPTPEER, _FIOSETOWN, _SIOCSPGRP = 0x5441, 0x8901, 0x8902
_F_SETOWN, _F_SETSIG, _F_SETOWN_EX = 8, 10, 15
_SIGKILL, _SIGSTOP = 9, 19
_SOCKET_TYPE, _SOCK_STREAM, _SOCK_DGRAM, _SOCK_RAW = 0xF, 1, 2, 3
_IPPROTO_TCP, _MSG_FASTOPEN = 6, 0x20000000
_O_ACCMODE, _O_RDWR, _O_EXCL, _O_TRUNC, _O_PATH = 3, 2, 0o200, 0o1000, 0o10000000
_O_DIRECTORY = {"x86_64": 0o200000, "aarch64": 0o40000}
_O_NOFOLLOW = {"x86_64": 0o400000, "aarch64": 0o100000}
_AT_FDCWD = 2**32 - 100


def to_broker(abi: int, *, is_sandbox: bool, has_listed: bool, is_proxied: bool = False) -> tuple[str, ...]:
    """A sandbox's commands may signal each other but not init, which no Landlock scope can express."""
    return (
        *("attributes", "scheduling", "terminals", "shared-memory"),
        *(["truncation"] if abi < common.ABI_WITH_TRUNCATION else []),
        *(["signals"] if abi < common.ABI_WITH_SCOPES or is_sandbox else []),
        *(["sockets"] if abi < common.ABI_WITH_SOCKET_PATHS or is_proxied else []),
        *(["proxy"] if is_proxied else []),
        *(["listing"] if has_listed else []),
    )


@functools.cache
def rules(machine: str, brokered: tuple[str, ...], *, subprocess: bool, network: bool) -> tuple[Rule, ...]:
    return (
        *common.common_rules(subprocess=subprocess),
        *(Rule(name, "EPERM") for name in _HOST_IPC),
        *(Rule(str(number), "ENOSYS") for number in _TOO_NEW),
        *_file_rules(machine, brokered),
        *_process_rules(brokered),
        *_socket_rules(brokered, network),
    )


def _file_rules(machine: str, brokered: tuple[str, ...]) -> list[Rule]:
    found = [Rule(name, "broker") for name in _ATTRIBUTE_CALLS]
    found += [Rule("ioctl", "EPERM", (Condition(1, 0xFFFF, code),)) for code in _ATTRIBUTE_IOCTLS]
    found.append(Rule("ioctl", "broker", (equals(1, _TIOCGPTPEER),)))
    # The C library's ways to a semaphore or to shared memory, which init keeps out of the host's /dev/shm.
    found += [Rule("link", "broker"), Rule("linkat", "broker"), Rule("unlink", "broker")]
    if machine == "aarch64":
        found.append(Rule("unlinkat", "broker", (equals(0, _AT_FDCWD),)))
    for call, flags in (("open", 1), ("openat", 2)):
        for flag in (_O_EXCL, _O_NOFOLLOW[machine]):
            found.append(Rule(call, "broker", (Condition(flags, _O_ACCMODE | flag, _O_RDWR | flag),)))
        if "listing" in brokered:
            mask = _O_ACCMODE | _O_TRUNC | _O_PATH | _O_DIRECTORY[machine]
            found.append(Rule(call, "broker", (Condition(flags, mask, _O_DIRECTORY[machine]),)))
        if "truncation" in brokered:  # opening for reading can truncate
            found.append(Rule(call, "broker", (Condition(flags, _O_ACCMODE | _O_TRUNC, _O_TRUNC),)))
        # Mode 3 is neither reading nor writing, so Landlock would ask for no right at all.
        found.append(Rule(call, "EACCES", (Condition(flags, _O_ACCMODE, _O_ACCMODE),)))
    found.append(Rule("openat2", "ENOSYS"))  # its flags are out of seccomp's sight
    if "truncation" in brokered:
        found.append(Rule("truncate", "broker"))
    return found


def _process_rules(brokered: tuple[str, ...]) -> list[Rule]:
    of_another, is_setting = Condition(0, None, 1), Condition(2, None, 1)
    found = [Rule(name, "broker", (of_another,)) for name in common.SCHEDULING_CALLS]
    found += [Rule("setpriority", "broker"), Rule("ioprio_set", "broker")]
    found.append(Rule("prlimit64", "broker", (of_another, is_setting)))
    found.append(Rule("prlimit64", "broker", common.SETS_THE_MARKER))
    if "signals" in brokered:
        found += [Rule(name, "broker") for name in _SIGNAL_CALLS]
        found.append(Rule("pidfd_send_signal", "ENOSYS"))  # the descriptor could be swapped after a check
        # A descriptor's owner is signalled when there is input, and its user picks the signal.
        found.append(Rule("fcntl", "broker", (equals(1, _F_SETOWN),)))
        found.append(Rule("fcntl", "EPERM", (equals(1, _F_SETOWN_EX),)))
        found += [Rule("ioctl", "EPERM", (equals(1, code),)) for code in (_FIOSETOWN, _SIOCSPGRP)]
        found += [Rule("fcntl", "EPERM", (equals(1, _F_SETSIG), equals(2, n))) for n in (_SIGKILL, _SIGSTOP)]
    return found


def _socket_rules(brokered: tuple[str, ...], network: bool) -> list[Rule]:
    # Of netlink, only the routing protocol: the others can talk to processes.
    found = [Rule("socket", "EAFNOSUPPORT", (equals(0, AF_NETLINK), Condition(2, None, 1)))]
    found.append(Rule("socketpair", "EAFNOSUPPORT", (Condition(0, None, AF_UNIX + 1),)))
    if "proxy" in brokered:
        found += _proxy_rules()
    elif not network:
        # Libraries try IPv6 just to see whether it exists, so that is not worth a line in the log.
        found += [Rule("socket", "explain", (equals(0, AF_INET),))]
        found += [Rule("socket", "EPERM", (equals(0, AF_INET6),))]
    if "sockets" in brokered:
        found += [Rule("socket", "broker", (equals(0, AF_UNIX),))]
        found += [Rule("bind", "broker"), Rule("connect", "broker")]
        for kind in (_SOCK_DGRAM, _SOCK_RAW):  # even one of a pair can send to any address
            is_datagram = Condition(1, _SOCKET_TYPE, kind)
            found.append(Rule("socketpair", "EACCES", (Condition(0, 2**64 - 1, AF_UNIX), is_datagram)))
    return found


def _proxy_rules() -> list[Rule]:
    """Landlock's TCP rules know only ports. So a run gets TCP sockets, and no way to connect one but init."""
    found = [Rule("listen", "broker")]
    for family in (equals(0, AF_INET), equals(0, AF_INET6)):
        found.append(Rule("socket", "EPERM", (family, Condition(2, None, _IPPROTO_TCP + 1))))
        for kind in (kind for kind in range(_SOCKET_TYPE + 1) if kind != _SOCK_STREAM):
            found.append(Rule("socket", "EPERM", (family, Condition(1, _SOCKET_TYPE, kind))))
    for call, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):  # this flag connects too
        found.append(Rule(call, "EPERM", (Condition(flags, _MSG_FASTOPEN, _MSG_FASTOPEN),)))
    return found
