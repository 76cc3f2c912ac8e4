"""The calls that show init a new signal handler, an exec, and a debugger."""

from agent_run._policy.syscalls import Condition, Rule, equals

# These come in the midst of work that is meant to go on, or to end cleanly: HUP, INT, USR1, USR2, ALRM, TERM,
# CHLD, VTALRM, PROF, WINCH, IO, and the first real-time signal of glibc and of musl.
_ROUTINE_SIGNALS = (1, 2, 10, 12, 14, 15, 17, 26, 27, 28, 29, 34, 35)
_ATTACHING = (0, 16, 0x4206)  # the requests with which a debugger begins: TRACEME, ATTACH and SEIZE
_SETS_AN_ACTION, _ASKS_FOR_THE_OLD_ONE = Condition(1, None, 1), Condition(2, None, 1)

RULES = (
    *(Rule("rt_sigaction", "trace", (equals(0, number), _SETS_AN_ACTION)) for number in _ROUTINE_SIGNALS),
    # For any signal: signal(3), and interpreters. This spares posix_spawn, which resets all 64 each time.
    Rule("rt_sigaction", "trace", (_SETS_AN_ACTION, _ASKS_FOR_THE_OLD_ONE)),
    *(Rule("ptrace", "trace", (Condition(0, 2**64 - 1, request),)) for request in _ATTACHING),
    Rule("execve", "trace"),
    Rule("execveat", "trace"),
)
