"""The secondary protections: a backend may lack these, and must then say so. It may lack nothing else."""

from __future__ import annotations

from collections.abc import Sequence

from agent_run._policy.policy import Policy
from agent_run.errors import Unenforceable

# What it means to be without each.
WITHOUT = {
    "protected-paths": "git hooks and other files that the host executes can be changed in a writable tree",
    "workspace-secrets": ".env files and the like can be read in a writable tree",
    "private-tmp": "/tmp is closed; only $TMPDIR and $HOME are private",
    "hidden-processes": "other processes' command lines, and the host's /proc, can be seen",
    "private-loopback": "there is no loopback without the network grant",
    "cgroup": "there are no limits, and a pause is only SIGSTOP",
}


def missing(lacks: Sequence[str], cgroup_problem: str | None) -> tuple[str, ...]:
    """What a run is without, given what its backend lacks."""
    return (*lacks, *(["cgroup"] if cgroup_problem else []))


def notice(backend: str, lacking: Sequence[str]) -> str | None:
    """Having no cgroup alone takes nothing from a run that was let start, so that goes unsaid."""
    if not set(lacking) - {"cgroup"}:
        return None
    return f"the {backend} backend lacks {', '.join(lacking)}. For what that means, run: agent-ctl doctor"


def check_cgroup(policy: Policy, problem: str | None) -> None:
    if problem and (limits := policy.limits.requested()):
        raise Unenforceable(f"--{limits[0]} needs a cgroup, but {problem}")


def check(policy: Policy, backend: str, lacks: Sequence[str], cgroup_problem: str | None) -> None:
    """Refuse limits that cannot be enforced and, under --strict, any missing protection."""
    check_cgroup(policy, cgroup_problem)
    if policy.strict and (text := notice(backend, missing(lacks, cgroup_problem))):
        raise Unenforceable(f"--strict refuses this launch: {text}")
    if policy.strict and cgroup_problem:
        raise Unenforceable(f"--strict needs a cgroup, but {cgroup_problem}")
