"""Paths that no grant can name, and paths that an agent must not get only by asking for them."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from agent_run._policy import known_paths, layout, paths
from agent_run._policy.grants import Grant
from agent_run._policy.learning.model import Host
from agent_run._policy.names import fold
from agent_run._policy.policy import Policy
from agent_run._policy.secret_names import is_secret_name
from agent_run._text import storable
from agent_run.errors import PolicyError

CREDENTIALS = "this is where credentials are kept"
PROTECTED = "this is a protected path: the host may run what is written there"

# Folders that many programs or people share. So are homes, temp directories, and all above them.
_SHARED = (
    "/etc", "/usr", "/usr/local", "/opt", "/srv", "/mnt", "/media", "/run", "/run/user", "/sys", "/boot",
    "/var", "/var/lib", "/var/log", "/var/cache", "/var/spool", "/root", "/home", "/Users", "/Volumes",
    "/Library", "/Applications", "/private/etc", "/private/var",
)  # fmt: skip
_ONE_FOR_EACH_ACCOUNT = ("/home", "/Users", "/run/user")
_SHARED_IN_HOME = (
    ".config", ".cache", ".local", ".local/share", ".local/state", "Desktop", "Documents", "Downloads",
    "Library", "Library/Application Support", "Library/Caches",
)  # fmt: skip
_EXECUTED = ("/boot", "/var/spool/cron", "/run/systemd", "/Library/LaunchAgents", "/Library/LaunchDaemons")
_EXECUTED_IN_HOME = (
    "bin", ".bashrc.d", ".profile.d", ".zsh", ".oh-my-zsh", ".vim", ".emacs.d", ".ipython", ".config/zsh",
    ".config/nvim", ".config/emacs", ".config/direnv", ".config/tmux", ".config/Code",
    ".local/share/bash-completion",
)  # fmt: skip
# The launcher hides none of these in a workspace, but they are worth a look before they are granted.
_KEY_FILE = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(env|key|p12|pfx|kdbx|keytab)|.*key\.pem|\..*_history", re.S
)
_COMMAND_SOCKET = re.compile(
    r"docker|podman|containerd|crio|buildkit|lxd|incus|libvirt|systemd|dbus|/bus$|agent|tmux|X11|wayland"
)
_IN_GIT = re.compile(rf"/\.git/(.*/)?({'|'.join(map(re.escape, known_paths.PROTECTED_IN_GIT))})/", re.S)
_PACKAGES = re.compile("/(node_modules|site-packages)/")


class PathRisks:
    """Every path here is a real one."""

    def __init__(self, host: Host, policies: Sequence[Policy]) -> None:
        self._host, self._policy, facts, known = host, policies[-1], host.facts, host.known
        self._workspaces = [policy.workspace for policy in policies]
        # In these, the launcher's own search says what is secret or protected.
        self._projects = [path for path in self._workspaces if not _first_within(path, facts.homes)]

        def in_homes(*names: str) -> list[str]:
            return [host.look(paths.join(home, name)).real for home in facts.homes for name in names]

        self._stores = {*(secret.path for secret in facts.secrets), *in_homes(*known.home_secrets)}
        existing = (secret.path for secret in facts.secrets)
        self._existing_stores = [path for path in existing if not paths.within_any(path, self._projects)]
        self._store_names = re.compile(f"/({'|'.join(map(re.escape, known.home_secrets))})/")
        self._shared = [*_SHARED, *in_homes(*_SHARED_IN_HOME)]
        self._never_whole = [*facts.homes, *known.scratch, *(g.path for g in (*facts.state, *facts.launcher))]
        self._protected = [guarded.path for guarded in facts.protected]
        # People keep data in /opt too. What is installed there is found by way of PATH.
        system = [tree for tree in facts.system if tree != "/opt"]
        executed = [*host.executed, *system, *facts.toolchains, *_EXECUTED]
        executed += in_homes(*known.home_protected, *_EXECUTED_IN_HOME)
        self._executed = [path for path in executed if not paths.within_any(path, self._projects)]

    def refusal(self, grant: Grant) -> str | None:
        """Why a launch would refuse it, or why it would open nothing."""
        path, facts = grant.path or "", self._host.facts
        try:
            layout.refuse_dangerous_grants(replace(self._policy, workspace="/", grants=(grant,)), facts)
        except PolicyError as error:
            return str(error).partition(". ")[0]
        if paths.within_any(path, (guarded.path for guarded in facts.hidden)):
            return "it is hidden by `hide`, whatever is granted"
        if self._host.look(path).kind == "disk":
            return "it is a disk, which would open every file on it"
        return "its name is not UTF-8, which a profile cannot hold" if storable(path) != path else None

    def guard(self, kind: str, path: str) -> str | None:
        """What a launch keeps from a run even inside a granted tree, and what is like it."""
        if path in self._stores or not self._stores.isdisjoint(paths.ancestors(path)) or self._is_key(path):
            return CREDENTIALS
        if kind == "write" and (
            _is_executed_by_name(path)
            or paths.within_any(path, self._protected)
            or paths.within_any(path, self._host.run_by_git(path))
        ):
            return PROTECTED
        return None

    def danger(self, kind: str, path: str) -> str | None:
        """What keeps a grant commented out, even if a run had it."""
        place = self._host.look(path)
        if place.kind == "socket":
            return "this socket can act for you outside the sandbox" if _COMMAND_SOCKET.search(path) else None
        if guarded := self.guard(kind, path):
            return guarded
        if paths.within_any(path, self._projects):
            return None
        if store := _first_within(path, self._existing_stores):
            return f"it holds {store}, where credentials are kept"
        if kind != "write":
            return None
        is_dot_file = paths.basename(path).startswith(".") and paths.parent(path) in self._host.facts.homes
        if paths.within_any(path, self._executed) or (is_dot_file and place.kind != "folder"):
            return "the host may run what is written there"
        if executed := _first_within(path, self._executed):
            return f"it holds {executed}, and the host may run what is written there"
        return None

    def doubt(self, kind: str, path: str) -> str | None:
        """What keeps a grant commented out until a person has given it to a run."""
        place = self._host.look(path)
        if place.kind in ("socket", "pipe", "device"):
            return f"this {place.kind} leads out of the sandbox"
        if place.kind != "folder":
            return None
        if self.is_wide(path):
            return "this folder holds much more than one job needs"
        if hidden := _first_within(path, [guarded.path for guarded in self._host.facts.hidden]):
            return f"it holds {hidden}, which you hide"
        if self._host.contents(path) is None:
            return "it is too large to search for credentials"
        return self.worst_inside(kind, path)

    def worst_inside(self, kind: str, path: str) -> str | None:
        """A credential in this folder, or what the host may run from it."""
        if self._host.look(path).kind != "folder":
            return None
        contents = self._host.contents(path) or ()
        # Packages often ship their authors' settings, and keys for their tests.
        own = [inside for inside in contents if not _PACKAGES.search(inside)]
        if secret := next((inside for inside in own if inside in self._stores or self._is_key(inside)), None):
            return f"it holds {secret}, which may be a credential"
        if kind == "write":
            executed = [*filter(_is_executed_by_name, own), *self._protected, *self._host.run_by_git(path)]
            if found := _first_within(path, executed):
                return f"it holds {found}, which the host may run"
        return None

    def is_wide(self, folder: str) -> bool:
        is_an_accounts = paths.parent(folder) in _ONE_FOR_EACH_ACCOUNT
        holds = _first_within(folder, [*self._shared, *self._never_whole, *self._workspaces])
        return is_an_accounts or holds is not None

    def _is_key(self, path: str) -> bool:
        """By its name alone, so also in a backup or in another account's home."""
        name = paths.basename(path)
        is_named = (
            is_secret_name(name)
            or fold(name) in known_paths.TOOLCHAIN_CREDENTIALS
            or _KEY_FILE.fullmatch(name)
        )
        return bool(is_named or self._store_names.search(f"{path}/"))


def _first_within(folder: str, candidates: Sequence[str]) -> str | None:
    return next((path for path in candidates if paths.within(path, folder)), None)


def _is_executed_by_name(path: str) -> bool:
    if _PACKAGES.search(path):
        return False
    path = fold(path)
    return not known_paths.PROTECTED_NAMES.isdisjoint(path.split("/")) or bool(_IN_GIT.search(f"{path}/"))
