"""Denials, worded for a model: what happened, that retrying is pointless, and what it can do instead."""

from __future__ import annotations

from agent_run.policy.policy import Policy
from agent_run.policy.syscalls import Denial

_NETWORK_SIGNS = (
    "Network is unreachable", "Temporary failure in name resolution", "Could not resolve", "ENETUNREACH",
    "EAI_AGAIN",
)  # fmt: skip
_READ_ONLY_SIGNS = ("Read-only file system", "EROFS")


def advise(denial: Denial) -> str:
    if denial.code == "subprocess":
        return (
            f"{denial.program} tried to start a process, which this sandbox does not allow. Retrying will "
            "not help. Run one program at a time, with no pipes or subshells, or ask the operator for the "
            "grant `subprocess`."
        )
    return (
        f"{denial.program} tried to build a sandbox or container of its own, which no grant allows. Run it "
        "with its own sandbox turned off."
    )


def symptoms(policy: Policy) -> list[tuple[tuple[str, ...], str]]:
    """The kernel does not report these denials. Each has signs to look for in a failed command's output."""
    if policy.writable:
        writing = (
            f"Only $TMPDIR, $HOME and {', '.join(policy.writable)} can be written, and not git's hooks and "
            "configuration or editors' settings there. Write in those places, or ask the operator for the "
            "grant `write:PATH`."
        )
    else:
        writing = "Only $TMPDIR and $HOME can be written. Use those, or ask the operator for `workspace_rw`."
    found: list[tuple[tuple[str, ...], str]] = [
        (_READ_ONLY_SIGNS, f"The output mentions a read-only file system. {writing}")
    ]
    if not policy.has("network"):
        offline = (
            "The output mentions a network failure, and this sandbox has no network. Retrying will not help. "
            "Work with what is already here, or ask the operator for the grant `network`."
        )
        found.append((_NETWORK_SIGNS, offline))
    return found
