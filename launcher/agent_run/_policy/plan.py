"""The Plan: what the kernel will be told. The launch, `--dry-run` and `why` all read the same one."""

from collections.abc import Sequence

from msgspec import Struct

from agent_run._policy.mount_tree import Mount
from agent_run._policy.policy import Limits, Policy
from agent_run._policy.syscalls import Rule
from agent_run._policy.upkeep import Upkeep
from agent_run.errors import Unenforceable


class Plan(Struct, frozen=True, kw_only=True):
    isolation: str
    network: bool  # the host's
    subprocess: bool
    mounts: tuple[Mount, ...]  # real ones only with namespaces; the other backends make rules of them
    cwd: str
    home: str
    tmp: str
    cgroup: bool
    limits: Limits
    missing: tuple[str, ...]  # secondary protections
    warnings: tuple[str, ...]
    namespaces: tuple[str, ...] = ()
    landlock_abi: int = 0  # 0: not used
    syscalls: tuple[Rule, ...] = ()
    brokered: tuple[str, ...] = ()  # the kinds of call that init checks, or makes for the run
    listed: tuple[str, ...] = ()  # the directories that init opens for it
    upkeep: Upkeep | None = None  # where guards are mounts
    proxy: bool = False  # without `network`, it is the only way out
    hosts: tuple[str, ...] = ()
    forwarded: tuple[int, ...] = ()
    published: tuple[int, ...] = ()
    guest_socket: str = ""
    guest_modules: str = ""  # for PYTHONPATH
    variables: dict[str, str] = {}  # that lead programs to the Plan's own files
    in_kept_home: tuple[Mount, ...] = ()  # files and links to add, by their paths from the home


CLOSED_TMP = "shared with the host; the run has $TMPDIR, or add --private-tmp"  # where that would help

# The secondary protections, and what it means to be without each. A backend may lack these, and must then
# say so. It may lack nothing else.
WITHOUT = {
    "protected-paths": "git hooks and other files that the host executes can be changed in a writable tree",
    "workspace-secrets": ".env files and the like can be read in a writable tree",
    "private-tmp": "/tmp is closed; only $TMPDIR and $HOME are private (on Linux, see --private-tmp)",
    "hidden-processes": "other processes' command lines, and the host's /proc, can be seen",
    "private-loopback": "there is no loopback without the network grant",
    "cgroup": "there are no limits, and a pause is only SIGSTOP",
}


def missing_protections(lacks: Sequence[str], cgroup_problem: str | None) -> tuple[str, ...]:
    """What a run is without, given what its backend lacks."""
    return (*lacks, *(["cgroup"] if cgroup_problem else []))


def notice_of_missing(backend: str, lacking: Sequence[str], *, can_serve_tmp: bool = False) -> str | None:
    """Having no cgroup alone takes nothing from a run that was let start, so that goes unsaid."""
    if not set(lacking) - {"cgroup"}:
        return None
    fix = " For a /tmp, add --private-tmp." if can_serve_tmp and "private-tmp" in lacking else ""
    return (
        f"the {backend} backend lacks {', '.join(lacking)}.{fix} For what that means, run: agent-ctl doctor"
    )


def check_cgroup(policy: Policy, problem: str | None) -> None:
    if problem and (limits := policy.limits.requested()):
        raise Unenforceable(f"--{limits[0]} needs a cgroup, but {problem}")


def check_protections(policy: Policy, backend: str, lacks: Sequence[str], cgroup_problem: str | None) -> None:
    """Refuse limits that cannot be enforced and, under --strict, any missing protection."""
    check_cgroup(policy, cgroup_problem)
    if policy.strict and (text := notice_of_missing(backend, missing_protections(lacks, cgroup_problem))):
        raise Unenforceable(f"--strict refuses this launch: {text}")
    if policy.strict and cgroup_problem:
        raise Unenforceable(f"--strict needs a cgroup, but {cgroup_problem}")
