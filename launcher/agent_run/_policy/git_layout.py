"""The steps of a Plan that let git work as it does outside. docs/git.md describes their effect."""

from collections.abc import Sequence

from msgspec.structs import replace

from agent_run._policy import git_hidden, layout, paths
from agent_run._policy.facts import Facts
from agent_run._policy.git_settings import shell_quoted
from agent_run._policy.mount_tree import Kind, Mount, MountTree
from agent_run._policy.policy import Policy

DIRECTORY = "/.agent-run/git"
# Each attempt backs these two with directories of the host's, so that a copy outlasts a dead supervisor.
WRITABLE_COPIES, READ_ONLY_COPIES = f"{DIRECTORY}/config", f"{DIRECTORY}/config-read-only"
COPIES: dict[str, Kind] = {WRITABLE_COPIES: "write", READ_ONLY_COPIES: "read"}
# Why a link lies over one of the host's files.
CONFIG_COPY = "a private copy; only harmless settings are kept"
CONFIG_WITHOUT_CREDENTIALS = "a copy without its credentials"
PACKED_REFS = "git locks it in a private directory"
WRAPPER = "git, behind a check that it can finish"
SYSTEM_GIT = "/usr/bin/git"
_REAL_GIT = f"{DIRECTORY}/real/git"
_SHARED = "the workspace's repository"
_PLACES = {"write": "open", "scratch": "private"}


def add_outer_repository(view: MountTree, policy: Policy, facts: Facts) -> None:
    """For a workspace whose repository lies elsewhere: a linked worktree, or a submodule."""
    if not (tree := facts.worktree):
        return
    if not view.shows(tree.common) and tree.common not in (*tree.changed, *tree.consulted):
        view.put(tree.common, "empty", _SHARED)
    for path in tree.changed if policy.workspace in policy.writable else ():
        if view.covering(path).kind != "write":
            view.put(path, "write", _SHARED)
    for path in (*tree.consulted, *tree.changed):
        if not view.shows(path):
            view.put(path, "read", _SHARED)


def _partly_seen(view: MountTree, facts: Facts) -> str:
    """The top of a repository that the run can commit to, though it sees only some of its files."""
    outer = facts.git.enclosing
    if outer and view.covering(outer.directory).kind == "write" and not view.shows(outer.top):
        return outer.top
    return ""


def is_stand_in(mount: Mount) -> bool:
    """Whether this link shows the host's own file, in another way."""
    return mount.kind == "link" and mount.why in (PACKED_REFS, WRAPPER)


def may_run_git(policy: Policy) -> bool:
    return policy.has("subprocess") or paths.basename(next(iter(policy.command), "")) == "git"


def advice(view: MountTree, policy: Policy, facts: Facts) -> list[str]:
    """Says why git will fail in the workspace, if it will."""
    outer = facts.git.enclosing
    if not outer or not may_run_git(policy) or (view.shows(outer.top) and view.shows(outer.common)):
        return []
    if _partly_seen(view, facts):
        return [
            f"git will not work in this run: it sees only some files of the repository in {outer.top}, and "
            f"would take the rest for deleted. To show them, add: {_grant('read', outer.top)}"
        ]
    grants = [] if view.shows(outer.top) else [_grant("read", outer.top)]
    is_readable = view.shows(outer.common) or paths.within(outer.common, outer.top)
    if policy.workspace in policy.writable:
        grants.append(_grant("write", outer.common))
    elif not is_readable:
        grants.append(_grant("read", outer.common))
    return [
        f"git will not work in this run: the repository {outer.common} is outside the workspace, and its "
        f"history may hold files that were not granted. To open it, add: {' '.join(grants)}"
    ]


def _grant(kind: str, path: str) -> str:
    import shlex

    return "--grant " + shlex.quote(f"{kind}:{path}")


def keep_worktree_records(view: MountTree, facts: Facts) -> None:
    """Git deletes the record of a worktree whose `.git` file it cannot find."""
    for other in facts.git.worktrees:
        if other.is_gone or not view.shows(other.record) or view.shows(other.pointer):
            continue
        if not facts.scratch:
            view.put_new(other.pointer, "file", "another worktree", "This worktree is outside the run.\n")
        if view.covering(other.pointer).kind != "file" and view.covering(other.record).kind == "write":
            view.put(other.record, "read", "the record of a worktree that the run cannot see")


def add_private_copies(view: MountTree, policy: Policy, facts: Facts) -> None:
    """Git takes its lock beside the file that a link leads to, and so works on what we put there."""
    named = set(policy.readable)
    for number, config in enumerate(facts.git.configs):
        if not view.shows(config.path) or config.path in named:
            continue
        if (
            config.may_change
            and view.covering(config.path).kind == "read"
            and _is_open(view, config.path, facts)
        ):
            view.put(WRITABLE_COPIES, "scratch", "private copies of git's configuration")
            view.put(config.path, "link", CONFIG_COPY, f"{WRITABLE_COPIES}/{number}")
        elif config.has_credentials:
            view.put(READ_ONLY_COPIES, "empty", "git's configuration, without credentials")
            view.put(config.path, "link", CONFIG_WITHOUT_CREDENTIALS, f"{READ_ONLY_COPIES}/{number}")
    tree = facts.worktree
    if tree and tree.common in tree.consulted and _is_open(view, f"{tree.common}/config", facts):
        packed = f"{tree.common}/packed-refs"
        if facts.git.has_ref_files and view.covering(packed).kind == "read":
            # Deleting any ref takes this lock. Replacing the file itself still fails, as it is a mount.
            view.put(f"{DIRECTORY}/refs", "scratch", PACKED_REFS)
            view.put(f"{DIRECTORY}/refs/packed-refs", "read", PACKED_REFS, source=packed)
            view.put(packed, "link", PACKED_REFS, f"{DIRECTORY}/refs/packed-refs")


def _is_open(view: MountTree, config: str, facts: Facts) -> bool:
    """Whether the run may change the repository that this file configures."""
    directory = paths.parent(config)
    if facts.worktree and directory == facts.worktree.common:
        directory = f"{directory}/refs"
    return view.covering(directory).kind == "write"


def settings(view: MountTree, facts: Facts) -> list[tuple[str, str]]:
    """Where git cannot tidy the repository, it should not try to after each commit."""
    found = [("gc.worktreepruneexpire", "never")] if facts.git.worktrees else []
    if (tree := facts.worktree) and view.covering(tree.common).kind != "write":
        found += [("gc.auto", "0"), ("maintenance.auto", "false")]
        if {f"{tree.common}/logs", f"{tree.common}/reftable"}.isdisjoint(tree.changed):
            # A bare repository, in which `logs` cannot be made.
            found.append(("core.logallrefupdates", "false"))
    return found


def as_if_protected(view: MountTree, policy: Policy, facts: Facts) -> MountTree:
    """Where protected files are put back afterwards, that too would leave a checkout half done."""
    in_git = paths.Trees([*facts.git.directories, *(f"{top}/.git" for top in facts.repositories)])
    trackable = tuple(one for one in facts.protected if not in_git.hold(one.path))
    guarded = MountTree([view.covering("/"), *view.beneath("/")])
    layout.protect(guarded, policy, replace(facts, launcher=(), protected=trackable))
    return guarded


def add_wrapper(view: MountTree, guarded: MountTree, facts: Facts, fixed: Sequence[str]) -> None:
    """Put a script in front of git, which refuses a command that could not finish in `guarded`."""
    git = facts.git
    if not git.wrapper or not view.shows(git.program):
        return
    if facts.scratch:
        view.put(f"{facts.scratch}/git", "scratch", WRAPPER)
    directory = f"{facts.scratch}/git" if facts.scratch else f"{DIRECTORY}/bin"
    # A login shell resets PATH, so the system's git is covered itself. Any other may find its libraries by
    # its own path, and must stay there.
    covers_system_git = git.has_system_git and not facts.scratch and view.covering(SYSTEM_GIT).kind == "read"
    variables = {
        "wrapper_directory": directory,
        "wrapper_real_git": _REAL_GIT if covers_system_git else git.program,
        "wrapper_partly_seen": _partly_seen(view, facts),
    }
    definitions = "".join(f"{name}={shell_quoted(value)}\n" for name, value in variables.items())
    definitions += _locator(guarded, facts, fixed)
    definitions += git_hidden.wrapper_function(view, facts.callers_git)
    view.put(f"{directory}/git", "file", WRAPPER, git.wrapper.replace("# DEFINITIONS\n", definitions, 1))
    if covers_system_git:
        view.put(_REAL_GIT, "read", WRAPPER, source=SYSTEM_GIT)
        view.put(SYSTEM_GIT, "link", WRAPPER, f"{directory}/git")


def first_on_path(mounts: Sequence[Mount], facts: Facts) -> list[str]:
    """The wrapper's directory, unless PATH leads to the wrapper already."""
    own = {mount.kind: mount.path for mount in mounts if mount.why == WRAPPER}
    return [paths.parent(own["file"])] if own and own.get("link") != facts.git.program else []


def _locator(view: MountTree, facts: Facts, fixed: Sequence[str]) -> str:
    """A shell function that says what the run can do with a path. The first pattern that matches decides."""
    trees = {*facts.repositories, *facts.git.directories}
    above = {path for tree in trees for path in paths.ancestors(tree)} | trees
    places = {}
    for other in (other for other in facts.git.worktrees if other.is_gone):
        places[f"{shell_quoted(other.pointer)}/"] = "fixed" if f"{other.record}/gitdir" in fixed else "open"
    for pointer in (path for path in fixed if paths.basename(path) == ".git"):
        places[f"{shell_quoted(paths.parent(pointer))}/"] = "fixed"  # a submodule cannot be removed
    places |= {f"{shell_quoted(path)}/": "fixed" for path in fixed if view.covering(path).kind == "write"}
    beneath = {
        mount.path: _PLACES.get(mount.kind, "fixed")
        for mount in view.beneath("/")
        if mount.kind in _PLACES or mount.path in above or not trees.isdisjoint(paths.ancestors(mount.path))
    }
    if top := _partly_seen(view, facts):
        beneath[top] = "fixed"
    places |= {f"{shell_quoted(path)}/*": beneath[path] for path in sorted(beneath, reverse=True)}
    rows = "".join(f"    {pattern}) place={place} ;;\n" for pattern, place in places.items())
    return f"locate() {{\n    case $1/ in\n{rows}    *) place=fixed ;;\n    esac\n}}\n"
