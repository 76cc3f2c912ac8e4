"""What a Seatbelt profile needs from the host: its fragments, and paths as the kernel spells them."""

from __future__ import annotations

import fcntl
import functools
import os

from msgspec.structs import replace

from agent_run.errors import PolicyError, Unenforceable
from agent_run.policy import paths
from agent_run.policy.facts import Facts, Guarded, Worktree
from agent_run.policy.plan import Plan
from agent_run.policy.policy import Link, Policy
from agent_run.policy.sbpl import FRAGMENTS, Profile, render

_MAXPATHLEN = 1024


def fragment_directory() -> str:
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    in_wheel = f"{package}/seatbelt"
    return in_wheel if os.path.isdir(in_wheel) else os.path.normpath(f"{package}/../../seatbelt")


@functools.cache
def fragments() -> dict[str, str]:
    found = {}
    for name in FRAGMENTS:
        path = f"{fragment_directory()}/{name}.sbpl"
        try:
            with open(path, encoding="utf-8") as file:
                found[name] = file.read()
        except OSError as error:
            raise Unenforceable(f"{path} cannot be read: {error.strerror}. Reinstall agent-run") from None
    return found


def profile_for(plan: Plan) -> Profile:
    return render(plan, fragments())


def spelling(path: str) -> str:
    """On a Mac, letter case, Unicode forms and /System/Volumes/Data give one directory many real paths.

    The kernel takes them for the same, and a Plan would not: it could open a tree and miss the secrets in it.
    """
    request = getattr(fcntl, "F_GETPATH", None)
    if request is None or path == "/":
        return path
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return paths.join(spelling(paths.parent(path)), paths.basename(path))
    try:
        return os.fsdecode(fcntl.fcntl(descriptor, request, bytes(_MAXPATHLEN)).partition(b"\0")[0])
    finally:
        os.close(descriptor)


def refuse_other_spellings(policy: Policy) -> None:
    for path in (*policy.readable, *policy.granted("socket")):
        if (real := spelling(path)) != path:
            raise PolicyError(
                f"{path} is another spelling of a path, which could defeat a guard. Write: {real}"
            )


def respell(facts: Facts) -> Facts:
    def each(found: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(spelling, found))

    def links(found: tuple[Link, ...]) -> tuple[Link, ...]:
        return tuple(Link(spelling(link.path), link.target) for link in found)

    def guards(found: tuple[Guarded, ...]) -> tuple[Guarded, ...]:
        return tuple(replace(one, path=spelling(one.path), links=links(one.links)) for one in found)

    tree = facts.worktree
    return replace(
        facts,
        scratch=spelling(facts.scratch),
        toolchains=each(facts.toolchains),
        links=links(facts.links),
        state=guards(facts.state),
        launcher=guards(facts.launcher),
        hidden=guards(facts.hidden),
        secrets=guards(facts.secrets),
        protected=guards(facts.protected),
        worktree=Worktree(spelling(tree.common), each(tree.changed), each(tree.consulted)) if tree else None,
    )
