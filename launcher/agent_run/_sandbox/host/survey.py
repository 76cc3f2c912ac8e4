"""Gathers the facts about this host that a Policy's Plan depends on."""

import os
import stat
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct, structs

from agent_run._policy import known_paths, paths
from agent_run._policy.environment import inherited_environment
from agent_run._policy.facts import LAUNCHER, STATE, Facts, Guarded, Kernel
from agent_run._policy.known_paths import PlatformPaths
from agent_run._policy.layout import refuse_dangerous_grants
from agent_run._policy.names import fold
from agent_run._policy.policy import Link, Policy
from agent_run._policy.secret_names import is_env_file
from agent_run._sandbox.host import account, installation
from agent_run._sandbox.host.files import entries, guard, guard_existing, is_of_kind, trace
from agent_run._sandbox.host.git.git_directories import with_git
from agent_run._sandbox.host.owners import notes_on_owners
from agent_run._sandbox.host.toolchains import Toolchains
from agent_run._sandbox.host.workspace import Search, came_with_a_package
from agent_run.errors import PolicyError

_EXECUTED = "the host may execute it later"
_SURELY_FEW_MOUNTS = 1000
_NOT_HOMES = ("/usr", "/bin", "/sbin", "/etc", "/dev", "/proc")


def executed_paths(policy: Policy, homes: Sequence[str], search: Search, known: PlatformPaths) -> list[str]:
    """What the host may execute, or launch the next run from."""
    in_homes = [paths.join(home, name) for home in homes for name in known.home_protected]
    writable = paths.Trees(map(fold, policy.writable))
    in_homes = [path for path in in_homes if writable.hold(fold(path))]
    return [*search.executed, *filter(os.path.lexists, in_homes), *policy.profile_files]


class Surroundings(Struct, frozen=True):
    """What a survey is told, beside the policy."""

    caller: Mapping[str, str]  # the caller's environment
    kernel: Kernel
    state_directories: Sequence[str] = ()
    scratch: str = ""
    credentials: Sequence[str] = ()  # files that no run may read
    cache: str = ""  # a directory that no run can reach
    by_a_run: Callable[[str], bool | None] | None = None  # whether an earlier run may have written a path
    private_in_home: Sequence[str] = ()  # the platform's, which are neither shown nor searched


def trees_to_search(policy: Policy, around: Surroundings | None) -> tuple[list[str], list[str]]:
    """Returns what to skip in them too."""
    above = (path for path in policy.granted("read") if paths.within(policy.workspace, path))
    repository_tops = [path for path in above if os.path.lexists(paths.join(path, ".git"))]
    trees = [policy.workspace, *policy.granted("write"), *repository_tops]
    # Where a tree holds these, the run sees them only if a grant names them.
    unseen = [f"/{name}" for name in known_paths.PRIVATE_TOP_DIRECTORIES]
    for home in _homes(around.caller)[0] if around else ():
        if paths.within_any(home, trees):
            private = around.private_in_home if around else ()
            unseen += [e.path for e in entries(home) if _is_private(e.name, private) and e.is_dir()]
    skipped = [path for path in unseen if not any(paths.within(named, path) for named in policy.readable)]
    skipped += [path for path in ("/proc", "/sys", "/dev", "/usr") if path not in trees]
    skipped += [trace(path)[0] for path in around.state_directories] if around else []
    return trees, skipped


def search_trees(policy: Policy, around: Surroundings | None = None) -> Search:
    trees, skipped = trees_to_search(policy, around)
    caller, cache = (around.caller, around.cache) if around else (os.environ, "")
    writes = bool(policy.writable)
    return Search(
        trees, caller=caller, skipped=skipped, cache=cache, must_finish=writes, with_programs=writes
    )


def survey(
    policy: Policy,
    around: Surroundings,
    known: PlatformPaths,
    real_homes: Callable[[list[str]], list[str]] = list,
    *,
    can_show_empty_files: bool = False,
) -> Facts:
    caller, kernel = around.caller, around.kernel
    homes, links = _homes(caller)
    homes = real_homes(homes)
    system = known.system_trees if known.are_real else _system(policy, known, links)
    variables = inherited_environment(policy, caller)
    toolchains = Toolchains(policy, variables, homes, known, around.state_directories, around.by_a_run)
    state = _state(around.state_directories, kernel)
    launcher = tuple(guard(path, LAUNCHER) for path in installation.launcher_paths())
    # Before the search, which takes longest in just such trees.
    refuse_dangerous_grants(policy, Facts(homes=tuple(homes), state=state, launcher=launcher))
    search = search_trees(policy, around)
    if path := next(filter(set(search.closed).__contains__, policy.readable), None):
        raise PolicyError(f"{path} cannot be searched for secrets. Make it readable: chmod u+rx {path}")
    executed = executed_paths(policy, homes, search, known)
    found, matched = search.secrets(), list[str]()
    if policy.hide:
        from agent_run._sandbox.host.hide_patterns import match_hide_patterns

        matched = match_hide_patterns(policy.hide, policy.workspace)
    if not around.scratch and len(found) + len(matched) > _SURELY_FEW_MOUNTS:
        from agent_run._sandbox.host.mount_limit import refuse_too_many

        refuse_too_many(found, matched, policy)
    secrets = _secrets(found, homes, search, toolchains, known) + _system_secrets(known)
    named = {policy.token_file: "the run's token"}
    named |= dict.fromkeys(around.credentials, "the fleet's credentials")
    for path, what in named.items():
        if path and os.path.isfile(path):
            secrets.append(structs.replace(guard(path, what), is_secondary=True))
    hidden = [_hidden(path, search) for path in matched]
    if can_show_empty_files:
        secrets = [_shown_empty(secret, search) for secret in secrets]
        hidden = [_shown_empty(guarded, search) for guarded in hidden]
    facts = Facts(
        machine=kernel.machine,
        scratch=around.scratch,
        is_root=os.geteuid() == 0,
        homes=tuple(homes),
        system=system,
        toolchains=tuple(toolchains.trees),
        entries=_shown_one_by_one(policy, homes, links, known),
        links=tuple(dict.fromkeys([*links, *toolchains.links])),
        devices=tuple(path for path in policy.granted("write") if is_of_kind(stat.S_IFCHR, path)),
        state=state,
        launcher=launcher,
        hidden=tuple(hidden),
        secrets=tuple(secrets),
        protected=_protected(executed),
        executed=tuple(executed),
        repositories=tuple(repository.top for repository in search.repositories),
        guest_module=installation.guest_module(),
        import_path=installation.import_path(),
        landlock_abi=kernel.landlock_abi,
        cgroup_problem=kernel.cgroup_problem,
        warnings=tuple(search.warnings),
        notes=tuple(notes_on_owners(policy.writable)),
    )
    return with_git(facts, policy, (*search.repositories, *search.bare), variables)


def _homes(caller: Mapping[str, str]) -> tuple[list[str], list[Link]]:
    """Service accounts have homes such as / or /usr/sbin, which must not be covered."""
    homes, links = [], list[Link]()
    for home, route in map(trace, account.homes(caller)):
        is_shared = home == "/" or home in known_paths.SCRATCH or paths.within_any(home, _NOT_HOMES)
        if not is_shared and home not in homes and os.path.isdir(home):
            homes.append(home)
            links += route
    return homes, links


def _system(policy: Policy, known: PlatformPaths, links: list[Link]) -> tuple[str, ...]:
    trees: list[str] = []
    resolver = known_paths.RESOLVER if policy.has("network") else ()
    for path in (*known.system_trees, *resolver):
        if os.access(path, os.F_OK):
            real, route = trace(path)
            links += route
            if not paths.within_any(real, trees):
                trees.append(real)
    return tuple(trees)


def _shown_one_by_one(
    policy: Policy, homes: list[str], links: list[Link], known: PlatformPaths
) -> dict[str, tuple[str, ...]]:
    """A readable root or home directory is shown without the entries that would give too much away."""
    shown = {}
    for directory in sorted(["/", *homes]):
        if paths.within_any(directory, policy.readable):
            private = known_paths.PRIVATE_TOP_DIRECTORIES if directory == "/" else known.private_in_home
            wanted = [e for e in entries(directory) if not _is_private(e.name, private)]
            links += [Link(entry.path, os.readlink(entry)) for entry in wanted if entry.is_symlink()]
            shown[directory] = tuple(e.path for e in wanted if not e.is_symlink() and e.path not in homes)
    return shown


def _is_private(name: str, private: Sequence[str]) -> bool:
    """On a Mac, `library` is the Library."""
    return name[0] == "." or fold(name) in map(fold, private)


def _state(directories: Sequence[str], kernel: Kernel) -> tuple[Guarded, ...]:
    found = filter(os.path.exists, (*directories, *kernel.state_aliases))
    controls = (Guarded(point, "a control of the host's kernel") for point in kernel.controls)
    return (*(guard(path, STATE) for path in found), *controls)


def _hidden(path: str, search: Search) -> Guarded:
    guarded = guard(path, "hidden by --hide")
    # In an empty directory git would see tracked files as deleted, and commit that.
    if guarded.as_empty and search.is_tracked(guarded.path):
        return structs.replace(guarded, as_empty=False)
    return guarded


def _shown_empty(guarded: Guarded, search: Search) -> Guarded:
    """A program that finds an env file loads it. Git would commit a tracked one that looked empty."""
    route = [guarded.path, *(link.path for link in guarded.links)]
    is_loaded = any(is_env_file(paths.basename(path)) for path in route) and os.path.isfile(guarded.path)
    if is_loaded and not search.is_tracked(guarded.path):
        return structs.replace(guarded, as_empty=True)
    return guarded


def _secrets(
    files: list[str], homes: list[str], search: Search, toolchains: Toolchains, known: PlatformPaths
) -> list[Guarded]:
    found = [guard(path, "a secret in the workspace") for path in files]
    closed = (guard(path, "it cannot be searched for secrets") for path in search.closed)
    found += [structs.replace(guarded, as_empty=False) for guarded in closed]
    found += [guard(path, "a credential beside a toolchain") for path in toolchains.credentials()]
    found = [structs.replace(guarded, is_secondary=True) for guarded in found]
    for home in homes:
        found += guard_existing(home, known.home_secrets, "a secret in the home directory")
    return found


def _system_secrets(known: PlatformPaths) -> list[Guarded]:
    found = guard_existing("/", known.system_secrets, "a secret of the system")
    if os.geteuid() == 0:
        found += _private_files(known.etc)
    return [structs.replace(secret, is_name_public=True) for secret in found]


def _private_files(directory: str) -> list[Guarded]:
    """Root owns these, so it could read them without any capability."""
    found = []
    for entry in entries(directory):
        if entry.is_symlink():
            continue
        try:
            mode = entry.stat().st_mode
        except OSError:
            continue
        if not mode & stat.S_IROTH:
            found.append(Guarded(entry.path, "a secret of the system", as_empty=stat.S_ISDIR(mode)))
        elif stat.S_ISDIR(mode):
            found += _private_files(entry.path)
    return found


def _protected(executed: list[str]) -> tuple[Guarded, ...]:
    found = [guard(path, _EXECUTED) for path in executed if not came_with_a_package(path)]
    found += [guard(path, "the launcher's own environment") for path in installation.environment_root()]
    return tuple(guarded for guarded in found if os.path.exists(guarded.path))
