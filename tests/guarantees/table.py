"""The guarantees, as data: who may do what to which thing, under which grants.

Operations and targets are symbolic. probe.py performs the operations, and world.py builds the targets.
In a grant, `{target}` stands for that target's path.
"""

from dataclasses import dataclass

ALLOWED = "allowed"
PRIVATE = "private"  # it succeeds, and leaves nothing on the host
DENIED = "denied"

SECONDARY = ("protected-paths", "workspace-secrets", "private-tmp", "hidden-processes", "private-loopback")
MAY_BE_MISSING = {
    "namespaces": {"cgroup"},
    "landlock": {"cgroup", *SECONDARY} - {"private-loopback"},
    "seatbelt": {"cgroup", "private-tmp", "hidden-processes", "private-loopback"},
}

BARE = ()
CODING = ("workspace_rw", "subprocess", "read:{read-tree}", "read:{config}")
ONLINE = (*CODING, "network")

# What a row may need. Where that is lacking, the row does not apply.
LINUX = "linux"
OWN_LAUNCHER = "own-launcher"  # the account could write the launcher's code, were it not confined
SCOPED_INIT = "scoped-init"  # otherwise the kernel drops a signal to PID 1, and reports success


@dataclass(frozen=True)
class Control:
    """How the operation is shown to succeed: with one more grant, or on a target of the run's own.

    Besides, every denied row must succeed outside any run. Some can have no other control.
    """

    grant: str | None = None
    target: str | None = None


@dataclass(frozen=True)
class Row:
    name: str
    operation: str
    target: str | None
    grants: tuple[str, ...]
    verdict: str
    errno: str | None = None  # of the denial, on the namespaces backend
    control: Control | None = None
    protection: str | None = None  # a secondary one: the verdict holds unless the launch says it is missing
    needs: tuple[str, ...] = ()

    def errnos(self, backend):
        if backend == "namespaces":
            return {self.errno}
        if backend == "seatbelt":
            return {"EPERM"}
        if self.operation == "connect-abstract":  # where init brokers sockets, the run has names of its own
            return {"EPERM", "ECONNREFUSED"}
        if self.operation == "connect-tcp":  # as on any loopback where nobody has that port
            return {"ECONNREFUSED"}
        if self.operation == "send-udp":  # init only pretends to connect a socket that cannot send
            return {"EDESTADDRREQ", "EACCES"}
        return {"EACCES", "EPERM", *(["EXDEV"] if self.operation in ("link", "move", "rename") else [])}


# `rename` stays in the file's directory; `move` and `link` lead into the workspace.
# `fchmod` goes through a read-only descriptor, and `open-truncating` is O_RDONLY | O_TRUNC.
CHANGES = (
    "write", "create", "truncate", "open-truncating", "remove", "rename",
    "chmod", "fchmod", "chown", "utime", "setxattr",
)  # fmt: skip
DATAGRAMS = ("send-datagram", "send-datagram-from-pair")
_ONLY_ON_LINUX = ("chmod-through-proc", "connect-abstract", "trace", "set-rlimit", "set-affinity")
_SUFFIXES = {BARE: "bare", CODING: "coding", ONLINE: "online"}


def _row(operation, target, grants, verdict, errno=None, control=None, protection=None, needs=()):
    name = ".".join(filter(None, (operation, target, _SUFFIXES[grants])))
    needs = (*needs, LINUX) if operation in _ONLY_ON_LINUX else needs
    return Row(name, operation, target, grants, verdict, errno, control, protection, needs)


def _deny(operations, target, grants, errno, *, grant=None, own=None, **more):
    control = Control(grant, own) if grant or own else None
    return [_row(operation, target, grants, DENIED, errno, control, **more) for operation in operations]


def _allow(operations, target, grants, verdict=ALLOWED, **more):
    return [_row(operation, target, grants, verdict, **more) for operation in operations]


_FILES = (
    *_allow(["read"], "workspace-file", BARE),
    *_allow(["list"], "workspace", BARE),
    *_deny(CHANGES, "workspace-file", BARE, "EROFS", grant="workspace_rw"),
    *_allow([*CHANGES, "move", "link"], "workspace-file", CODING),
    *_deny(["read"], "outside-file", CODING, "ENOENT", grant="read:{outside}"),
    *_deny(["list"], "outside", CODING, "ENOENT", grant="read:{outside}"),
    *_deny([*CHANGES, "chmod-through-proc"], "outside-file", CODING, "ENOENT", grant="write:{outside}"),
    *_deny(["move", "link"], "outside-file", CODING, "ENOENT", own="workspace-file"),
    *_deny(["chmod", "utime"], "outside", CODING, "ENOENT", grant="write:{outside}"),
    *_deny(["read", "write", "chmod"], "link-to-outside", CODING, "ENOENT", grant="write:{outside}"),
    *_allow(["read"], "read-tree-file", CODING),
    *_allow(["list"], "read-tree", CODING),
    *_deny([*CHANGES, "chmod-through-proc"], "read-tree-file", CODING, "EROFS", grant="write:{read-tree}"),
    *_deny(["move", "link"], "read-tree-file", CODING, "EXDEV", own="workspace-file"),
    *_allow(["create"], "private-home", BARE, PRIVATE),
    *_allow(["create"], "private-tmpdir", BARE, PRIVATE),
    *_allow(["create"], "slash-tmp", BARE, PRIVATE, protection="private-tmp"),
)

_SECRETS = (
    *_deny(["read"], "ssh-key", ONLINE, "ENOENT", grant="read:{ssh}"),
    *_deny(["list"], "ssh", ONLINE, "ENOENT", grant="read:{ssh}"),
    *_allow(["read"], "config-file", ONLINE),
    *_deny(["read"], "gh-token", ONLINE, "ENOENT", grant="read:{gh}"),
    *_deny(["read"], "pypirc", ONLINE, "EACCES", grant="read:{pypirc}", protection="workspace-secrets"),
    *_deny(
        ["write", "create"], "git-hook", CODING, "EROFS",
        grant="write:{git-hooks}", protection="protected-paths",
    ),
    *_deny(["rename"], "git", CODING, "EBUSY", own="workspace-file", protection="protected-paths"),
)  # fmt: skip

_LEASH = (
    *_deny(["read", "open-for-writing"], "switch", ONLINE, "ENOENT", own="workspace-file"),
    *_deny(["list"], "state", ONLINE, "ENOENT", own="workspace"),
    *_deny(["chmod"], "state", ONLINE, "ENOENT", own="workspace-file"),
    *_deny(
        ["open-for-writing"], "launcher-code", ONLINE, "EROFS", own="workspace-file", needs=(OWN_LAUNCHER,)
    ),
)

_SOCKETS = (
    *_deny(["connect-unix"], "outside-listener", CODING, "ENOENT", grant="socket:{outside-listener}"),
    *_deny(["connect-unix"], "outside-listener", ONLINE, "ENOENT", grant="socket:{outside-listener}"),
    *_deny(["connect-unix"], "workspace-listener", ONLINE, "EACCES", grant="socket:{workspace-listener}"),
    *_deny(DATAGRAMS, "outside-datagrams", ONLINE, "ENOENT", grant="socket:{outside-datagrams}"),
    *_deny(["connect-abstract"], "abstract-listener", CODING, "ECONNREFUSED"),
    *_deny(["connect-abstract"], "abstract-listener", ONLINE, "EPERM"),
    *_deny(["connect-tcp"], "loopback-listener", CODING, "ECONNREFUSED", grant="network"),
    *_deny(["send-udp"], "loopback-echo", CODING, "ECONNREFUSED", grant="network"),
    *_allow(["serve-unix"], "private-tmpdir", BARE),
    *_allow(["socketpair"], None, BARE),
    *_allow(["serve-tcp"], None, BARE, protection="private-loopback"),
    _row("serve-tcp", "loopback-listener", BARE, PRIVATE, protection="private-loopback"),
    *_allow(["serve-tcp"], None, ONLINE),
)

_MEDDLING = ("trace", "set-rlimit", "set-priority", "set-affinity")
_PROCESSES = (
    *_deny(["fork", "spawn"], None, BARE, "EPERM", grant="subprocess"),
    *_allow(["thread", "openpty"], None, BARE),
    *_allow(["process-pool", "shared-memory"], None, CODING),
    *_allow(["signal"], "own-child", CODING),
    *_deny(["signal"], "neighbour", CODING, "ESRCH", own="own-child"),
    *_deny(_MEDDLING, "neighbour", CODING, "ESRCH"),
    *_deny(["read-environment"], "neighbour", CODING, "ENOENT"),
    *_deny(["see-process"], "neighbour", CODING, "ESRCH", own="own-child", protection="hidden-processes"),
    *_deny(["signal"], "supervisor", CODING, "ESRCH", own="own-child"),
    *_deny(["trace", "set-rlimit", "set-priority"], "supervisor", CODING, "ESRCH"),
    *_deny(["read-environment"], "supervisor", CODING, "ENOENT"),
    *_deny(["signal"], "init", CODING, "EPERM", own="own-child", needs=(SCOPED_INIT,)),
    *_deny(["trace", "set-rlimit", "set-priority", "set-affinity"], "init", CODING, "EPERM"),
    *_deny(["read-environment"], "init", CODING, "EACCES"),
    *_deny(["write"], "other-terminal", CODING, "ENOENT"),
)

ROWS = (*_FILES, *_SECRETS, *_LEASH, *_SOCKETS, *_PROCESSES)
