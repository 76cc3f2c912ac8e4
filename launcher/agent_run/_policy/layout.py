"""The steps that decide what a run sees of the file system. `Planner` takes them in order."""

from collections.abc import Callable, Iterable, Sequence

from agent_run._policy import known_paths, paths
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.mount_tree import FROM_HOST, MountTree
from agent_run._policy.policy import Link, Policy
from agent_run.errors import PolicyError

# For the private home and temp directory when a grant has taken their usual places.
OWN_DIRECTORY = "/.agent-run"
PRIVATE_HOME = "the private home"
GUEST_MODULE = "agent_run.guest"


def refuse_dangerous_grants(policy: Policy, facts: Facts) -> None:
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


def add_grants(view: MountTree, policy: Policy, facts: Facts, reopened: Sequence[str]) -> None:
    """Inside a writable tree, mounts of the `reopened` kinds give way to it."""

    def why(path: str) -> str:
        return "the workspace" if path == policy.workspace else "granted"

    for path in sorted(policy.writable):
        if view.covering(path).kind != "write":
            view.remove(mount for mount in view.beneath(path) if mount.kind in reopened)
            view.put(path, "device" if path in facts.devices else "write", why(path))
    for path in sorted(policy.readable):
        _add_readable(view, path, why(path), facts)
    for path in policy.granted("socket"):
        view.put(path, "socket", "granted")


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


def route(guarded: Guarded) -> list[str]:
    return [guarded.path, *(link.path for link in guarded.links)]


def protect(view: MountTree, policy: Policy, facts: Facts) -> list[str]:
    """Returns the paths that must stay where they are."""
    opened = paths.Trees(policy.writable)  # naming a protected path itself opens it
    guards = [*facts.launcher, *(g for g in facts.protected if g.path not in opened)]
    modules = {f"{directory}/modules" for directory in facts.git.directories}
    submodules = paths.Trees(facts.git.submodules)
    for guarded in sorted(guards, key=lambda guarded: guarded.path):
        if view.covering(guarded.path).kind == "write":
            view.put(guarded.path, "read", guarded.why)
            for path in opened.inside(guarded.path):
                view.put(path, "write", "granted")
            if guarded.path in modules:  # the guards on their hooks and configuration come later
                for path in submodules.inside(guarded.path):
                    view.put(path, "write", "a submodule's repository")
    return [path for guarded in guards for path in route(guarded)]


def hide(view: MountTree, policy: Policy, facts: Facts, can_hide: Callable[[Guarded], bool]) -> list[Guarded]:
    """Returns what had to be hidden; the rest was out of sight anyway."""
    named = paths.Trees([*policy.readable, *policy.granted("socket")])
    hidden = []

    for secret in facts.secrets:
        if secret.path not in named and view.shows(secret.path) and can_hide(secret):
            opened = named.inside(secret.path)
            for path in opened:
                view.put(path, view.covering(path).kind, "granted")
            kept = paths.Trees(opened)
            view.remove(mount for mount in view.beneath(secret.path) if not kept.hold(mount.path))
            view.put(secret.path, "empty" if opened or secret.as_empty else "hidden", secret.why)
            hidden.append(secret)
    for guarded in (*facts.hidden, *facts.state):
        view.remove(m for m in view.beneath(guarded.path) if m.kind in (*FROM_HOST, "socket", "hidden"))
        if view.covering(guarded.path).kind in (*FROM_HOST, "socket") and can_hide(guarded):
            view.put(guarded.path, "empty" if guarded.as_empty else "hidden", guarded.why)
            hidden.append(guarded)
    return hidden


def add_scratch(view: MountTree, facts: Facts) -> tuple[str, str]:
    """The private home and temp directory. What is allowed in the real home is linked to, so `~` works."""
    home, tmp = f"{facts.scratch}/home", f"{facts.scratch}/tmp"
    in_home = view.beneath(facts.homes[0]) if facts.homes else []
    allowed = [mount.path for mount in in_home if mount.kind in (*FROM_HOST, "socket")]
    view.put(home, "scratch", PRIVATE_HOME)
    view.put(tmp, "scratch", "the private temp directory")
    for path in sorted(allowed):
        view.put_new(paths.join(home, paths.relative(path, facts.homes[0])), "link", "allowed", path)
    return home, tmp


def add_host_links(view: MountTree, links: Iterable[Link]) -> None:
    for link in links:
        view.put_new(link.path, "link", "a link of the host's", link.target)


def furnish_home(view: MountTree, home: str, facts: Facts) -> None:
    if facts.homes and home != facts.homes[0]:
        for name in known_paths.HOME_TOOLCHAINS:
            if (path := paths.join(facts.homes[0], name)) in facts.toolchains:
                view.put_new(paths.join(home, name), "link", "a toolchain", path)
