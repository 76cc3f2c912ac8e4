"""The seccomp rules. Whatever is not named here is allowed."""

from typing import Literal

from msgspec import Struct

# "explain" is EPERM too, but by way of init, which has it logged. Only calls that are denied anyway take that
# detour, so it costs ordinary work nothing. With "broker", init decides. With "trace", it only looks.
Verdict = Literal["explain", "broker", "trace", "EPERM", "EACCES", "ENOSYS", "EAFNOSUPPORT"]

# Landlock's versions.
FIRST_USABLE_ABI = 2  # ABI 1 forbids every rename between directories, which breaks git
ABI_WITH_TRUNCATION = 3
ABI_WITH_IOCTL_DEV = 5
ABI_WITH_SCOPES = 6
ABI_WITH_SOCKET_PATHS = 9

CLONE_THREAD = 0x10000
NAMESPACE_FLAGS = (0x80, 0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
_TIOCSTI, _TIOCLINUX, _F_SETLEASE, _F_SETDELEG = 0x5412, 0x541C, 1024, 1040
AF_UNIX, AF_INET, AF_INET6, AF_NETLINK = 1, 2, 10, 16

_NESTING = ("mount", "umount2", "pivot_root", "chroot", "setns")
_ADMINISTRATION = (
    "open_tree", "open_tree_attr", "move_mount", "fsopen", "fsconfig", "fsmount", "fspick", "mount_setattr",
    "bpf", "perf_event_open", "userfaultfd", "keyctl", "add_key", "request_key", "open_by_handle_at",
    "init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "reboot", "syslog",
    "swapon", "swapoff", "acct", "quotactl", "quotactl_fd", "fanotify_init",
)  # fmt: skip
SCHEDULING_CALLS = ("sched_setaffinity", "sched_setscheduler", "sched_setparam", "sched_setattr")
# Their arguments are out of seccomp's sight. ENOSYS makes callers fall back to calls that it can check.
_OPAQUE = ("clone3", "io_uring_setup", "io_uring_enter", "io_uring_register")


class Condition(Struct, frozen=True):
    """`argument & mask == value`; with no mask, `argument >= value`."""

    argument: int
    mask: int | None
    value: int


class Rule(Struct, frozen=True, omit_defaults=True):
    """No two rules with different verdicts may match one call: libseccomp would pick either."""

    syscall: str
    verdict: Verdict
    when: tuple[Condition, ...] = ()  # all must hold


def equals(argument: int, value: int) -> Condition:
    """For an argument that the kernel reads as 32 bits."""
    return Condition(argument, 0xFFFFFFFF, value)


# The limit on file locks, which Linux ignores, marks a process as belonging to a run and a command.
_RLIMIT_LOCKS = 10
SETS_THE_MARKER = (equals(1, _RLIMIT_LOCKS), Condition(2, None, 1))


def common_rules(*, subprocess: bool) -> list[Rule]:
    rules = [Rule(name, "explain") for name in _NESTING]
    rules += [Rule(name, "EPERM") for name in _ADMINISTRATION]
    rules += [Rule(name, "ENOSYS") for name in _OPAQUE]
    for flag in NAMESPACE_FLAGS:
        rules += [Rule(name, "explain", (Condition(0, flag, flag),)) for name in ("clone", "unshare")]
    rules += [Rule("ioctl", "EPERM", (equals(1, code),)) for code in (_TIOCSTI, _TIOCLINUX)]
    # A lease or a delegation makes everyone else's use of that file wait, or fail.
    rules += [Rule("fcntl", "EPERM", (equals(1, code),)) for code in (_F_SETLEASE, _F_SETDELEG)]
    rules.append(Rule("setrlimit", "EPERM", (equals(0, _RLIMIT_LOCKS),)))
    # A network namespace does not contain every family: vsock, for one, reaches the hypervisor.
    for family in range(AF_NETLINK):
        if family not in (AF_UNIX, AF_INET, AF_INET6):
            rules.append(Rule("socket", "EAFNOSUPPORT", (equals(0, family),)))
    rules.append(Rule("socket", "EAFNOSUPPORT", (Condition(0, None, AF_NETLINK + 1),)))
    if not subprocess:
        rules += [Rule("fork", "explain"), Rule("vfork", "explain")]
        rules.append(Rule("clone", "explain", (Condition(0, CLONE_THREAD, 0),)))
    return rules


class Denial(Struct, frozen=True):
    code: str
    program: str
    syscall: str
    grant: str | None
    reason: str  # for whoever launches

    @property
    def kind(self) -> tuple[str, str]:
        return self.program, self.code


def explain_denial(program: str, syscall: str, first_argument: int, *, has_proxy: bool) -> Denial:
    if syscall in ("socket", "listen", "sendto") or (syscall == "connect" and not has_proxy):
        reason = f"{program} tried to use the network, which this run may not. Add: --grant network"
        return Denial("network", program, syscall, "network", reason)
    if syscall == "connect":
        fix = "Add: --grant network:HOST:PORT, or for a port of this host, network:localhost:PORT"
        reason = f"{program} tried to connect past the run's proxy, to an address that is not granted. {fix}"
        return Denial("direct", program, syscall, None, reason)
    wants_namespace = syscall == "clone" and first_argument & sum(NAMESPACE_FLAGS[1:])
    if syscall in ("fork", "vfork", "clone") and not wants_namespace:
        reason = f"{program} tried to start a process, which this run may not. Add: --grant subprocess"
        return Denial("subprocess", program, syscall, "subprocess", reason)
    reason = (
        f"{program} tried to build a sandbox of its own ({syscall}), but namespaces and mounts cannot be "
        "nested in a run. Turn that program's own sandbox off: this run already confines it"
    )
    return Denial("nesting", program, syscall, None, reason)
