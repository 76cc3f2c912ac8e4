"""What a Seatbelt profile needs from the host: its fragments, and the facts that rules by path depend on."""

import fcntl
import functools
import os
import sys
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.facts import GUARDS, Facts, Guarded, Worktree
from agent_run._policy.names import fold
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Link, Policy
from agent_run._sandbox.host.files import Budget, entries, guard, is_socket, trace
from agent_run._sandbox.host.installation import data_directory
from agent_run._sandbox.posix.wire import closing
from agent_run._sandbox.seatbelt import macos_paths
from agent_run._sandbox.seatbelt.sbpl import FRAGMENTS, Profile, render
from agent_run.errors import PolicyError, Unenforceable

_MAXPATHLEN = 1024

_OF_A_BUN_PROJECT = ("bun.lock", "bun.lockb", "bunfig.toml")

_SOCKET_SEARCH_DEPTH = 3
_WITHOUT_SOCKETS = frozenset({
    "node_modules", ".venv", "venv", "site-packages", "__pycache__", ".tox", ".nox", ".cache",
    ".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis",
})  # fmt: skip


@functools.cache
def fragments() -> dict[str, str]:
    found = {}
    for name in FRAGMENTS:
        path = f"{data_directory('seatbelt')}/{name}.sbpl"
        try:
            with open(path, encoding="utf-8") as file:
                found[name] = file.read()
        except OSError as error:
            raise Unenforceable(f"{path} cannot be read: {error.strerror}. Reinstall agent-run") from None
    return found


def profile_for(plan: Plan, proxy_port: int = 0) -> Profile:
    return render(plan, fragments(), proxy_port)


def launcher_paths() -> tuple[str, ...]:
    """Besides those of every platform."""
    framework = [paths.join(sys.base_prefix, part) for part in macos_paths.FRAMEWORK_PARTS]
    return (data_directory("seatbelt"), *filter(os.path.exists, framework))


def sockets_in(trees: Iterable[str]) -> tuple[str, ...]:
    """A run may connect to what is in its temp directory, so it must not be able to move these there."""
    found, budget = set(), Budget("Choose a smaller one with --workspace")
    pending = [(tree, _SOCKET_SEARCH_DEPTH) for tree in trees]
    while pending:
        budget.check()
        directory, depth = pending.pop()
        for entry in entries(directory):
            if not entry.is_dir(follow_symlinks=False):
                if not (entry.is_file() or entry.is_symlink()) and is_socket(entry.path):
                    found.add(entry.path)
            elif depth and entry.name not in _WITHOUT_SOCKETS:
                # git's file monitor listens at the top of .git.
                pending.append((entry.path, 0 if fold(entry.name) == ".git" else depth - 1))
    return tuple(sorted(found))


def absent_credential_stores(policy: Policy, homes: Iterable[str]) -> tuple[Guarded, ...]:
    """Logging in to a tool makes one. In a writable tree, it may be the run that does so."""
    stores = (paths.join(home, name) for home in homes for name in macos_paths.MACOS.home_secrets)
    absent = (guard(path, "a secret in the home directory") for path in stores if not os.path.lexists(path))
    readable = (store for store in absent if paths.within_any(store.path, policy.readable))
    return tuple(store for store in readable if not paths.within_any(store.path, policy.writable))


def certificates(variables: Mapping[str, str]) -> str:
    """A file of trusted roots, unless the run's environment names its own."""
    if "SSL_CERT_FILE" in variables or "SSL_CERT_DIR" in variables:
        return ""
    return next(filter(os.path.isfile, macos_paths.CERTIFICATES), macos_paths.CERTIFICATES[-1])


def uses_bun(policy: Policy, variables: Mapping[str, str]) -> bool:
    """A run could plant a project's files for the next, so the caller must have Bun too."""
    if policy.command and paths.basename(policy.command[0]) in ("bun", "bunx"):
        return True
    if not any(os.path.exists(paths.join(policy.workspace, name)) for name in _OF_A_BUN_PROJECT):
        return False
    places = (path for path in variables["PATH"].split(":") if path.startswith("/"))
    found = (trace(f"{path}/bun")[0] for path in places if os.access(f"{path}/bun", os.X_OK))
    return any(not paths.within_any(program, [policy.workspace, *policy.writable]) for program in found)


def real_homes(homes: Iterable[str]) -> list[str]:
    return [home for home in dict.fromkeys(map(spelling, homes)) if home not in macos_paths.SCRATCH]


def spelling(path: str) -> str:
    """The kernel's own path for a directory. /System/Volumes/Data gives most of them a second one.

    The kernel takes them for the same, and a Plan would not: it could open a tree and miss the secrets in it.
    """
    request = getattr(fcntl, "F_GETPATH", None)
    if request is None or path == "/":
        return path
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return paths.join(spelling(paths.parent(path)), paths.basename(path))
    with closing([descriptor]):
        return os.fsdecode(fcntl.fcntl(descriptor, request, bytes(_MAXPATHLEN)).partition(b"\0")[0])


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
    worktree = Worktree(spelling(tree.common), each(tree.changed), each(tree.consulted)) if tree else None
    facts = replace(facts, scratch=spelling(facts.scratch), toolchains=each(facts.toolchains))
    guarded = {kind: guards(getattr(facts, kind)) for kind in GUARDS}
    return replace(facts, links=links(facts.links), worktree=worktree, **guarded)
