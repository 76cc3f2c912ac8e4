"""Denials, worded for a model: what happened, that retrying is pointless, and what it can do instead."""

from collections.abc import Sequence

from agent_run._policy.known_paths import SCRATCH
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import Denial

_NETWORK_SIGNS = (
    "Network is unreachable", "Temporary failure in name resolution", "Could not resolve", "ENETUNREACH",
    "EAI_AGAIN", "nodename nor servname",
)  # fmt: skip
_USE_THE_PROXY = (
    "This sandbox reaches only the hosts that it was granted, through the proxy in $HTTPS_PROXY. Use a "
    "client that honours it, or ask the operator for the grant `network:HOST:PORT`."
)
# Each stands before a path, or after one, in an error message.
_BEFORE_A_PATH, _AFTER_A_PATH = " \n'\"`\u2018(<>=", " \n'\"`\u2019)/:;\r"
ABOUT_TMP = (
    "The output mentions /tmp, which this sandbox cannot use. Use $TMPDIR, or ask the operator for the "
    "option `--private-tmp` (in Python, `private_tmp=True`)."
)


def advise(denial: Denial) -> str:
    if denial.code == "subprocess":
        return (
            f"{denial.program} tried to start a process, which this sandbox does not allow. Retrying will "
            "not help. Run one program at a time, with no pipes or subshells, or ask the operator for the "
            "grant `subprocess`."
        )
    if denial.code == "network":
        return (
            f"{denial.program} tried to use the network. This sandbox has only TCP on a loopback of its "
            "own. Retrying will not help. Work without it, or ask the operator for the grant `network`."
        )
    if denial.code == "direct":
        return f"{denial.program} tried to connect directly. {_USE_THE_PROXY}"
    if denial.code == "host":
        return (
            f"This sandbox may not connect to {denial.program}. Retrying will not help. Work without it"
            + (f", or ask the operator for the grant `{denial.grant}`." if denial.grant else ".")
        )
    return (
        f"{denial.program} tried to build a sandbox or container of its own, which no grant allows. Run it "
        "with its own sandbox turned off."
    )


def symptoms(
    policy: Policy, write_refusal: Sequence[str], lacks: Sequence[str]
) -> list[tuple[tuple[str, ...], str]]:
    """The kernel does not report these denials. Each has signs to look for in a failed command's output."""
    if policy.writable:
        aside = ", and not git's hooks and configuration or editors' settings there"
        writing = (
            f"Only $TMPDIR, $HOME and {', '.join(policy.writable)} can be written"
            f"{'' if 'protected-paths' in lacks else aside}. Write in those places, or ask the operator "
            "for the grant `write:PATH`."
        )
    else:
        writing = "Only $TMPDIR and $HOME can be written. Use those, or ask the operator for `workspace_rw`."
    phrase, *signs = write_refusal
    found = [(tuple(signs), f"The output mentions {phrase}. {writing}")]
    if policy.has_proxy and not policy.has("network"):
        found.append((_NETWORK_SIGNS, f"The output mentions a network failure. {_USE_THE_PROXY}"))
    elif not policy.has("network"):
        offline = (
            "The output mentions a network failure, and this sandbox has no network. Retrying will not help. "
            "Work with what is already here, or ask the operator for the grant `network`."
        )
        found.append((_NETWORK_SIGNS, offline))
    return found


def trees_beside_closed_tmp(policy: Policy, *, can_serve: bool) -> list[str] | None:
    """None unless --private-tmp would give the run a /tmp. Otherwise, what `names_tmp` must pass over."""
    return policy.readable if can_serve and not policy.private_tmp else None


def names_tmp(text: str, granted: Sequence[str]) -> bool:
    """Whether it names a shared temp directory, or something there that is neither granted nor the run's."""
    for own in sorted((*granted, "/var/tmp/agent-run-", "/tmp/agent-run-"), key=len, reverse=True):
        text = text.replace(own, "?") if own != "/" else text
    text = f" {text} "
    return any(
        f"{a}{path}{b}" in text
        for path in SCRATCH
        if path in text
        for a in _BEFORE_A_PATH
        for b in _AFTER_A_PATH
    )
