"""What the host looks like, as far as a Plan depends on it. Paths have no symbolic links in them."""

from msgspec import Struct

from agent_run._policy.git_settings import CallersGit
from agent_run._policy.policy import Link
from agent_run._policy.system_files import SystemFiles

STATE = "the launcher's state"
LAUNCHER = "the launcher's own code"
HOST_SOCKET = "a socket of the host's"
SCRATCHES = "where runs have their private directories"
GUARDS = ("state", "launcher", "hidden", "secrets", "protected")  # the Facts that list guarded paths


class Guarded(Struct, frozen=True):
    """A path to hide or to keep read-only."""

    path: str
    why: str
    links: tuple[Link, ...] = ()  # replacing one of these would sidestep the guard
    as_empty: bool = False  # a directory that can be shown empty, rather than unreadable
    is_secondary: bool = False  # one of `workspace-secrets`, which a backend may lack
    is_name_public: bool = False  # the names of the files in it give nothing away


class Worktree(Struct, frozen=True):
    """The parts of the repository that a linked worktree, or a submodule, needs from outside itself."""

    common: str
    changed: tuple[str, ...]
    consulted: tuple[str, ...]


class GitConfig(Struct, frozen=True):
    """A repository's configuration file, of which a run can be given a copy."""

    path: str
    has_credentials: bool = False  # ones that this run has no use for
    may_change: bool = True


class OtherWorktree(Struct, frozen=True):
    record: str  # the directory that holds its HEAD and its index
    pointer: str  # its `.git` file
    is_gone: bool


class Enclosing(Struct, frozen=True):
    """A repository that the workspace belongs to, and that only a grant opens."""

    top: str
    directory: str
    common: str


class GitFacts(Struct, frozen=True, kw_only=True):
    configs: tuple[GitConfig, ...] = ()
    directories: tuple[str, ...] = ()  # the git directory of each repository that was found
    submodules: tuple[str, ...] = ()  # those of them that belong to a submodule
    worktrees: tuple[OtherWorktree, ...] = ()
    enclosing: Enclosing | None = None
    has_ref_files: bool = False  # `Facts.worktree` keeps its refs in files, and not in a reftable
    program: str = ""  # the git on the run's PATH
    has_system_git: bool = False
    wrapper: str = ""  # the text of the script to put in front of it


class Kernel(Struct, frozen=True, kw_only=True):
    """What only the platform's own code can find out."""

    machine: str = "x86_64"
    landlock_abi: int = 0
    cgroup_problem: str | None = None
    forbids_tracing: bool = False  # no process may read another's memory
    state_aliases: tuple[str, ...] = ()  # other paths to the launcher's state
    controls: tuple[str, ...] = ()  # mounts through which the kernel is steered


class Facts(Struct, frozen=True, kw_only=True):
    machine: str = "x86_64"
    scratch: str = ""  # holds the private directories, where no mount can make them
    kept_home: str = ""
    is_root: bool = False
    homes: tuple[str, ...] = ()  # $HOME first, then the account's own if that differs
    system: tuple[str, ...] = ()
    system_files: SystemFiles | None = None  # only where mounts can cover them
    toolchains: tuple[str, ...] = ()
    links: tuple[Link, ...] = ()
    entries: dict[str, tuple[str, ...]] = {}  # of directories that are shown entry by entry
    devices: tuple[str, ...] = ()  # granted paths that are character devices
    state: tuple[Guarded, ...] = ()
    launcher: tuple[Guarded, ...] = ()
    hidden: tuple[Guarded, ...] = ()  # by --hide
    secrets: tuple[Guarded, ...] = ()
    protected: tuple[Guarded, ...] = ()
    executed: tuple[str, ...] = ()  # what the host may execute, to compare with when the attempt ends
    repositories: tuple[str, ...] = ()
    worktree: Worktree | None = None
    git: GitFacts = GitFacts()
    callers_git: CallersGit = CallersGit()
    guest_module: str = ""  # the text of agent_run.guest
    import_path: tuple[str, ...] = ()  # where $PYTHONPATH makes the launcher look for code
    second_names: tuple[str, ...] = ()  # paths that can be spelt so as to lead past a mount on them
    certificates: str = ""  # a file of trusted roots, where the run must be told of one
    uses_bun: bool = False
    landlock_abi: int = 0
    cgroup_problem: str | None = None  # why no cgroup can be had
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # warnings that weaken nothing, so --strict lets them pass
