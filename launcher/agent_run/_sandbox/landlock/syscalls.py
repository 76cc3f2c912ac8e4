"""The seccomp rules of the landlock backend. They close what Landlock leaves open on each of its ABIs."""

import functools

from agent_run._policy import syscalls as common
from agent_run._policy.syscalls import Condition, Rule, equals
from agent_run._sandbox.landlock import file_rules, ipc_rules, socket_rules

_SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
# setxattrat, removexattrat, file_setattr, and room for calls that are newer than this list.
_TOO_NEW = (463, 466, *range(469, 512))

_FIOSETOWN, _SIOCSPGRP = 0x8901, 0x8902
_F_SETOWN, _F_SETSIG, _F_SETOWN_EX = 8, 10, 15
_SIGKILL, _SIGSTOP = 9, 19


def to_broker(
    abi: int, *, is_sandbox: bool, has_listed: bool, has_network: bool = False, is_proxied: bool = False
) -> tuple[str, ...]:
    """A sandbox's commands may signal each other but not init, which no Landlock scope can express."""
    return (
        *file_rules.to_broker(abi, has_listed=has_listed),
        *("scheduling", "ipc"),
        *(["signals"] if abi < common.ABI_WITH_SCOPES or is_sandbox else []),
        *socket_rules.to_broker(abi, has_network=has_network, is_proxied=is_proxied),
    )


@functools.cache
def rules(machine: str, brokered: tuple[str, ...], *, subprocess: bool) -> tuple[Rule, ...]:
    return (
        *common.common_rules(subprocess=subprocess),
        *ipc_rules.rules(),
        *(Rule(str(number), "ENOSYS") for number in _TOO_NEW),
        *file_rules.rules(machine, brokered),
        *_process_rules(brokered),
        *socket_rules.rules(brokered),
    )


def _process_rules(brokered: tuple[str, ...]) -> list[Rule]:
    of_another, is_setting = Condition(0, None, 1), Condition(2, None, 1)
    found = [Rule(name, "broker", (of_another,)) for name in common.SCHEDULING_CALLS]
    found += [Rule("setpriority", "broker"), Rule("ioprio_set", "broker")]
    found.append(Rule("prlimit64", "broker", (of_another, is_setting)))
    found.append(Rule("prlimit64", "broker", common.SETS_THE_MARKER))
    found += [Rule("setsid", "broker"), Rule("setpgid", "broker")]  # see dead_man.py
    if "signals" in brokered:
        found += [Rule(name, "broker") for name in _SIGNAL_CALLS]
        found.append(Rule("pidfd_send_signal", "ENOSYS"))  # the descriptor could be swapped after a check
        # A descriptor's owner is signalled when there is input, and its user picks the signal.
        found.append(Rule("fcntl", "broker", (equals(1, _F_SETOWN),)))
        found.append(Rule("fcntl", "EPERM", (equals(1, _F_SETOWN_EX),)))
        found += [Rule("ioctl", "EPERM", (equals(1, code),)) for code in (_FIOSETOWN, _SIOCSPGRP)]
        found += [Rule("fcntl", "EPERM", (equals(1, _F_SETSIG), equals(2, n))) for n in (_SIGKILL, _SIGSTOP)]
    return found
