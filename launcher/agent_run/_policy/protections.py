"""The secondary protections: a backend may lack these, and must then say so. It may lack nothing else."""

from __future__ import annotations

from collections.abc import Sequence

# What it means to be without each.
WITHOUT = {
    "protected-paths": "git hooks and other files that the host executes can be changed in a writable tree",
    "workspace-secrets": ".env files and the like can be read in a writable tree",
    "private-tmp": "/tmp is closed; only $TMPDIR and $HOME are private",
    "hidden-processes": "other processes' command lines, and the host's /proc, can be seen",
    "private-loopback": "there is no loopback without the network grant",
    "cgroup": "there are no limits, and a pause is only SIGSTOP",
}
_UNSHARED = ("private-tmp", "hidden-processes", "private-loopback")
_LACKED_BY = {
    "namespaces": (),
    "landlock": ("protected-paths", "workspace-secrets", *_UNSHARED),
    "seatbelt": _UNSHARED,
}


def missing(isolation: str, *, has_cgroup: bool) -> tuple[str, ...]:
    return (*_LACKED_BY[isolation], *(() if has_cgroup else ("cgroup",)))


def notice(isolation: str, lacking: Sequence[str]) -> str | None:
    """Having no cgroup alone takes nothing from a run that was let start, so that goes unsaid."""
    if not _LACKED_BY[isolation]:
        return None
    return f"the {isolation} backend lacks {', '.join(lacking)}. For what that means, run: agent-ctl doctor"
