"""The Plan: what the kernel will be told. The launch, `--dry-run` and `why` all read the same one."""

from __future__ import annotations

from msgspec import Struct

from agent_run.errors import Unenforceable
from agent_run.policy import paths
from agent_run.policy.facts import Facts
from agent_run.policy.layout import lay_out
from agent_run.policy.policy import Limits, Policy
from agent_run.policy.syscalls import Rule, syscall_rules
from agent_run.policy.view import Mount

# ABI 1 forbids every rename between directories, which breaks git.
FIRST_USABLE_LANDLOCK_ABI = 2
LANDLOCK_ABI_WITH_SCOPES = 6
LANDLOCK_ABI_WITH_SOCKET_PATHS = 9


class Plan(Struct, frozen=True):
    isolation: str
    namespaces: tuple[str, ...]
    mounts: tuple[Mount, ...]
    landlock_abi: int  # 0: not used
    syscalls: tuple[Rule, ...]
    cwd: str
    home: str
    tmp: str
    cgroup: bool
    limits: Limits
    missing: tuple[str, ...]  # secondary protections
    warnings: tuple[str, ...]


def namespaces_for(policy: Policy) -> tuple[str, ...]:
    return ("user", "mount", "pid", "ipc", "uts", *(() if policy.has("network") else ("network",)))


def check_cgroup(policy: Policy, problem: str | None) -> None:
    needed_by = [*policy.limits.requested(), *(["strict"] if policy.strict else [])]
    if problem and needed_by:
        raise Unenforceable(f"--{needed_by[0]} needs a cgroup, but {problem}")


def compile_plan(policy: Policy, facts: Facts) -> Plan:
    layout = lay_out(policy, facts)
    warnings = _warnings(policy, facts)
    check_cgroup(policy, facts.cgroup_problem)
    if policy.strict and warnings:
        raise Unenforceable(f"--strict refuses this launch: {warnings[0]}")
    return Plan(
        isolation="namespaces",
        namespaces=namespaces_for(policy),
        mounts=layout.mounts,
        landlock_abi=facts.landlock_abi if facts.landlock_abi >= FIRST_USABLE_LANDLOCK_ABI else 0,
        syscalls=syscall_rules(subprocess=policy.has("subprocess")),
        cwd=layout.cwd,
        home=layout.home,
        tmp=layout.tmp,
        cgroup=facts.cgroup_problem is None,
        limits=policy.limits,
        missing=("cgroup",) if facts.cgroup_problem else (),
        warnings=warnings,
    )


def _warnings(policy: Policy, facts: Facts) -> tuple[str, ...]:
    found = []
    if policy.has("network") and facts.landlock_abi < LANDLOCK_ABI_WITH_SCOPES:
        found.append(
            "on this kernel the network grant also opens the host's abstract Unix sockets, such as X11's. "
            "Use Linux 6.12 or later with Landlock"
        )
    for directory in facts.import_path:
        if paths.within_any(directory, policy.writable):
            found.append(
                f"PYTHONPATH makes agent-run itself load code from {directory}, which this run can write. "
                "Unset it, and give it to the command alone with --env PYTHONPATH=..."
            )
    return tuple(found)
