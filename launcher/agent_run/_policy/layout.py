"""Decides what a run sees of the file system: nothing, then what is allowed, less what is guarded."""

from __future__ import annotations

from msgspec import Struct

from agent_run._policy import gitfiles, known_paths, paths
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.mount_tree import FROM_HOST, Mount, MountTree
from agent_run._policy.policy import Policy
from agent_run._sandbox.landlock import layout
from agent_run._sandbox.seatbelt import macos_paths
from agent_run.errors import PolicyError

# For the private home and temp directory when a grant has taken their usual places.
OWN_DIRECTORY = "/.agent-run"
GUEST_MODULE = "agent_run.guest"


class Layout(Struct, frozen=True):
    mounts: tuple[Mount, ...]
    cwd: str
    home: str
    tmp: str
    guest_socket: str
    guest_modules: str


def lay_out(policy: Policy, facts: Facts) -> Layout:
    _refuse_dangerous_grants(policy, facts)
    view = _base(facts)
    _add_grants(view, policy, facts)
    for path in facts.toolchains:
        if not view.shows(path):
            view.put(path, "read", "a toolchain")
    if facts.isolation == "seatbelt":
        _show_launcher(view, facts)
    if facts.isolation == "landlock":
        layout.refuse_hide_patterns(view, facts)
        layout.refuse_replaceable_state(view, facts)
    fixed = [] if facts.isolation == "landlock" else _protect(view, policy, facts)
    hidden = _hide(view, policy, facts)
    if paths.within_any(policy.cwd, [guarded.path for guarded in facts.hidden]):
        raise PolicyError(f"--hide covers the working directory {policy.cwd}. Use a narrower pattern")
    fixed += [path for guarded in (*hidden, *facts.state) for path in _route(guarded)]
    cwd = policy.cwd if view.shows(policy.cwd) else policy.workspace
    if facts.isolation == "namespaces":
        for link in (*facts.links, *policy.links):
            view.put_new(link.path, "link", "a link of the host's", link.target)
        home = _private(view, facts.homes[0] if facts.homes else None, "home")
        tmp = _private(view, "/tmp", "tmp")
        ignore_file = f"{OWN_DIRECTORY}/gitignore"
    else:
        home, tmp = _add_scratch(view, facts)
        ignore_file = f"{home}/.agent-run-gitignore"
    if facts.isolation == "seatbelt":
        _refuse_hidden_launcher(view, facts)
        for link in (*facts.links, *policy.links, *(link for code in facts.launcher for link in code.links)):
            view.put_new(link.path, "link", "a link of the host's", link.target)
    # A secret that the backend cannot hide should at least stay out of commits.
    exposed = [g for g in facts.secrets if g.is_secondary and view.shows(g.path)]
    ignored = hidden + [g for g in exposed if g.path not in policy.readable]
    _furnish_home(view, home, ignore_file, policy.workspace, facts, ignored)
    guest = _add_guest(view, facts, home)
    return Layout(view.finish(() if facts.isolation == "landlock" else fixed), cwd, home, tmp, *guest)


def _add_guest(view: MountTree, facts: Facts, home: str) -> tuple[str, str]:
    """With no __init__.py beside the module, a whole installation of agent-run goes before it."""
    has_mounts = facts.isolation == "namespaces"
    socket = f"{OWN_DIRECTORY if has_mounts else facts.scratch}/guest.sock"
    modules = f"{OWN_DIRECTORY}/python" if has_mounts else f"{home}/.agent-run-python"
    view.put(socket, "guest" if has_mounts else "socket", "the run's supervisor")
    view.put_new(f"{modules}/agent_run/guest.py", "file", GUEST_MODULE, facts.guest_module)
    return socket, modules


def _refuse_dangerous_grants(policy: Policy, facts: Facts) -> None:
    for path in policy.writable:
        if path == "/" or any(paths.within(home, path) for home in facts.homes):
            raise PolicyError(
                f"{path} is the home directory or above it, so it cannot be made writable. "
                "Work in a project's directory, or name one with --workspace DIR"
            )
        for code in facts.launcher:
            if paths.within(path, code.path):
                raise PolicyError(
                    f"{path} is part of the launcher's own installation, so it cannot be made writable. "
                    "Install agent-run in a virtual environment of its own"
                )
        if paths.within(path, "/sys"):
            raise PolicyError(f"{path} controls the kernel, so it cannot be made writable. Remove the grant")
    for path in (*policy.readable, *policy.granted("socket")):
        for state in facts.state:
            if paths.within(path, state.path):
                raise PolicyError(f"{path} is {state.why}, which no run may see. Use another path")
        if path == "/dev" or paths.within_any(path, ("/proc", "/dev/pts", OWN_DIRECTORY)):
            raise PolicyError(f"a run has its own {path}, so the host's cannot be granted. Use another path")


def _base(facts: Facts) -> MountTree:
    view = MountTree([Mount("/", "empty", "not granted")])
    for path in facts.system:
        view.put(path, "read", "the system")
    for path in macos_paths.DEVICES if facts.isolation == "seatbelt" else known_paths.DEVICES:
        view.put(path, "device", "a harmless device")
    (_add_private_places if facts.isolation == "namespaces" else _close_shared_places)(view, facts)
    return view


def _close_shared_places(view: MountTree, facts: Facts) -> None:
    if facts.isolation == "landlock":
        view.put("/proc", "proc-read", "the host's processes, without their memory or environment")
    else:
        view.put(macos_paths.DATA_VOLUME, "empty", "a second path to the host's files")
    for path in known_paths.SCRATCH if facts.isolation == "landlock" else macos_paths.SCRATCH:
        view.put(path, "empty", "shared with the host; the run has $TMPDIR")
    for home in facts.homes:
        view.put(home, "empty", "the home directory; the run has a $HOME of its own")


def _add_private_places(view: MountTree, facts: Facts) -> None:
    # uid 0 owns /proc/sys and can change modes in /proc, with no capability at all.
    view.put("/proc", "proc-read" if facts.is_root else "proc", "the run's own processes")
    for name in known_paths.ROOT_ONLY_PROC if facts.is_root else ():
        view.put(f"/proc/{name}", "hidden", "the host's kernel state")
    view.put("/dev/pts", "devpts", "the run's own terminals")
    for path, target in known_paths.DEVICE_LINKS.items():
        view.put(path, "link", "a harmless device", target)
    for path in known_paths.SCRATCH:
        view.put(path, "scratch", "a private temp directory")
    for index, home in enumerate(facts.homes):
        view.put(home, "empty" if index else "scratch", "the private home")


def _add_grants(view: MountTree, policy: Policy, facts: Facts) -> None:
    def why(path: str) -> str:
        return "the workspace" if path == policy.workspace else "granted"

    for path in sorted(policy.writable):
        if view.covering(path).kind != "write":
            # Without mounts, a closed temp directory cannot stay closed inside a writable tree.
            opened = ("read",) if facts.isolation == "namespaces" else ("read", "empty")
            view.remove(mount for mount in view.beneath(path) if mount.kind in opened)
            view.put(path, "device" if path in facts.devices else "write", why(path))
    for path in sorted(policy.readable):
        _add_readable(view, path, why(path), facts)
    for path in policy.granted("socket"):
        view.put(path, "socket", "granted")
    if facts.worktree and not view.shows(facts.worktree.common):
        # Read-only, or `git pack-refs` would move refs into a file that is thrown away.
        view.put(facts.worktree.common, "empty", "the worktree's repository")
    if facts.worktree:
        for path in facts.worktree.changed if policy.workspace in policy.writable else ():
            view.put(path, "write", "the worktree's repository")
        for path in (*facts.worktree.changed, *facts.worktree.consulted):
            _add_readable(view, path, "the worktree's repository", facts)


def _add_readable(view: MountTree, path: str, why: str, facts: Facts) -> None:
    if path not in facts.entries and not view.shows(path) and view.covering(path).kind != "device":
        view.put(path, "read", why)
    for directory, entries in facts.entries.items():
        if paths.within(directory, path):
            if directory != "/":
                view.put(directory, "empty", "dot files in a home directory need a grant of their own")
            for entry in entries:
                if view.covering(entry).path != entry:
                    view.put(entry, "read", why)


def _show_launcher(view: MountTree, facts: Facts) -> None:
    """Under Seatbelt each command starts as a program of the launcher's, which is already confined."""
    for code in sorted(facts.launcher, key=lambda code: code.path):
        if not view.shows(code.path):
            view.put(code.path, "read", code.why)


def _refuse_hidden_launcher(view: MountTree, facts: Facts) -> None:
    for code in facts.launcher:
        if not view.shows(code.path):
            cover = view.covering(code.path)
            raise PolicyError(
                f"on macOS a run must read the launcher's code in {code.path}, which is closed "
                f"({cover.why}). Install agent-run elsewhere, or use a narrower --hide"
            )


def _route(guarded: Guarded) -> list[str]:
    return [guarded.path, *(link.path for link in guarded.links)]


def _protect(view: MountTree, policy: Policy, facts: Facts) -> list[str]:
    """Returns the paths that must stay where they are."""
    opened = policy.writable  # naming a protected path itself opens it
    guards = [*facts.launcher, *(g for g in facts.protected if g.path not in opened)]
    for guarded in sorted(guards, key=lambda guarded: guarded.path):
        if view.covering(guarded.path).kind == "write":
            view.put(guarded.path, "read", guarded.why)
            for path in opened:
                if paths.within(path, guarded.path):
                    view.put(path, "write", "granted")
    return [path for guarded in guards for path in _route(guarded)]


def _hide(view: MountTree, policy: Policy, facts: Facts) -> list[Guarded]:
    """Returns what had to be hidden; the rest was out of sight anyway."""
    named = [*policy.readable, *policy.granted("socket")]
    hidden = []

    def can_hide(guarded: Guarded) -> bool:
        return facts.isolation != "landlock" or layout.can_hide(view, guarded)

    for secret in facts.secrets:
        if secret.path not in named and view.shows(secret.path) and can_hide(secret):
            opened = [path for path in named if paths.within(path, secret.path)]
            for path in opened:
                view.put(path, view.covering(path).kind, "granted")
            view.remove(m for m in view.beneath(secret.path) if not paths.within_any(m.path, opened))
            view.put(secret.path, "empty" if opened or secret.as_empty else "hidden", secret.why)
            hidden.append(secret)
    for guarded in (*facts.hidden, *facts.state):
        view.remove(m for m in view.beneath(guarded.path) if m.kind in (*FROM_HOST, "socket", "hidden"))
        if view.covering(guarded.path).kind in (*FROM_HOST, "socket") and can_hide(guarded):
            view.put(guarded.path, "empty" if guarded.as_empty else "hidden", guarded.why)
            hidden.append(guarded)
    return hidden


def _private(view: MountTree, usual: str | None, name: str) -> str:
    if usual and view.covering(usual).kind == "scratch":
        return usual
    spare = f"{OWN_DIRECTORY}/{name}"
    view.put(spare, "scratch", f"the private {name} directory")
    return spare


def _add_scratch(view: MountTree, facts: Facts) -> tuple[str, str]:
    """The private home and temp directory. What is allowed in the real home is linked to, so `~` works."""
    home, tmp = f"{facts.scratch}/home", f"{facts.scratch}/tmp"
    allowed = [
        m.path for real in facts.homes[:1] for m in view.beneath(real) if m.kind in (*FROM_HOST, "socket")
    ]
    view.put(home, "scratch", "the private home")
    view.put(tmp, "scratch", "the private temp directory")
    if facts.isolation == "landlock":
        view.put(f"{facts.scratch}/shm", "scratch", "private semaphores and shared memory")
    for path in sorted(allowed):
        view.put_new(paths.join(home, paths.relative(path, facts.homes[0])), "link", "allowed", path)
    return home, tmp


def _furnish_home(
    view: MountTree, home: str, ignore_file: str, workspace: str, facts: Facts, hidden: list[Guarded]
) -> None:
    if facts.homes and home != facts.homes[0]:
        for name in known_paths.HOME_TOOLCHAINS:
            if (path := paths.join(facts.homes[0], name)) in facts.toolchains:
                view.put_new(paths.join(home, name), "link", "a toolchain", path)
    ignore = gitfiles.ignore_text(
        facts.git_ignore, [g.path for g in hidden], (workspace, *facts.repositories)
    )
    view.put_new(ignore_file, "file", "keeps hidden files out of commits", ignore)
    config = gitfiles.config_text({**facts.git_settings, "core.excludesfile": ignore_file})
    view.put_new(paths.join(home, ".gitconfig"), "file", "the caller's git identity", config)
