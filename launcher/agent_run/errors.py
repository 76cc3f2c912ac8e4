"""Failures that a user can act on. Each message names the cause and the fix, on one line."""

STOPPED_BY_OPERATOR = 123
LIMIT_EXCEEDED = 124
LAUNCHER_FAILED = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127

SEE_DOCTOR = ". For the fix, run: agent-ctl doctor"


class Error(Exception):
    """The base of every error that agent-run raises of its own."""

    exit_status = LAUNCHER_FAILED
    code = "launcher-failed"


class LaunchError(Error):
    """The launch did not happen."""


class PolicyError(LaunchError):
    """An option, grant or profile is wrong."""

    code = "policy"


class Unenforceable(LaunchError):
    """This host cannot enforce what was asked for."""

    code = "unenforceable"


class SwitchedOff(LaunchError):
    """The master switch blocks this launch."""

    exit_status = STOPPED_BY_OPERATOR
    code = "switch"


class Revoked(SwitchedOff):
    """The launch's token was revoked, or has expired."""

    code = "revoked"


class BudgetSpent(LaunchError):
    """A standing budget that covers this launch has nothing left."""

    exit_status = LIMIT_EXCEEDED
    code = "budget"


class SandboxClosed(LaunchError):
    """The sandbox has ended, or is ending, so it takes no more commands."""

    code = "closed"


REFUSALS = (PolicyError, Unenforceable, SwitchedOff, Revoked, BudgetSpent, SandboxClosed)


def sandbox_ended(run_id: str, outcome: str, reason: str, fix: str = ". Open a new one") -> LaunchError:
    kind = {"toggle-killed": SwitchedOff, "revoked": Revoked}.get(outcome, SandboxClosed)
    return kind(f"the sandbox {run_id} has ended ({outcome}: {reason}){fix}")


def describe(error: BaseException) -> str:
    """One line for an error of any kind."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
