"""Denials that ordinary tools meet on every start and do without. They are logged, and kept in the back."""

from collections.abc import Sequence

from agent_run._policy import caches, paths
from agent_run._policy.tracing.access import Access

_SYSTEM = (
    "/sys", "/run/systemd", "/run/nscd", "/run/dbus", "/run/udev", "/run/utmp", "/var/lib/sss", "/dev/log",
    "/var/cache/ldconfig", "/var/mail",
)  # fmt: skip
# Settings that tools look for in the home directory, and have defaults for.
_SETTINGS = (
    ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".profile", ".zshrc", ".zshenv", ".zprofile",
    ".inputrc", ".editrc", ".terminfo", ".curlrc", ".wgetrc", ".netrc", ".npmrc", ".yarnrc", ".yarnrc.yml",
    ".node_modules", ".node_libraries", ".pip", ".pydistutils.cfg", ".gitconfig", ".gitignore", ".vimrc",
    ".config/git", ".config/pip", ".config/uv", ".config/go", ".config/fontconfig", ".fonts",
    ".cargo/config", ".cargo/config.toml",
)  # fmt: skip
_CONTAINERS = (".config", ".local", ".local/share", ".cargo")
# Tools search each folder above the workspace for these.
_MARKERS = frozenset({
    ".git", ".hg", "HEAD", ".gitignore", ".ignore", ".editorconfig", "package.json", "node_modules", ".npmrc",
    "pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "Cargo.toml", ".cargo", "go.work", ".tool-versions",
})  # fmt: skip
_REFRESH_THE_INDEX = frozenset({"status", "diff", "describe"})  # if they can
# These touch a file only because they were told to.
_PLAIN_TOOLS = frozenset({
    "agent-run", "cat", "head", "tail", "ls", "find", "grep", "sed", "cp", "mv", "rm", "mkdir", "touch",
    "tee", "stat", "wc", "diff", "tar", "chmod", "ln",
})  # fmt: skip


def is_routine(access: Access, path: str, workspace: str, homes: Sequence[str]) -> bool:
    if paths.within_any(path, _SYSTEM):
        return access.program != "cat"
    if access.action == "probe-write":
        return True
    if access.program == "git" and paths.basename(path) == "index.lock":
        return not _REFRESH_THE_INDEX.isdisjoint(access.detail.partition(" -m ")[0].split())
    if access.program in _PLAIN_TOOLS:
        return False
    home = homes[0] if homes else "/"
    steps = (path, *paths.ancestors(path))
    if access.code == "write":
        return any(_is_disposable(step, home) for step in steps if not paths.within(workspace, step))
    if paths.within(workspace, path):
        return True
    if paths.basename(path) in _MARKERS and paths.within(workspace, paths.parent(path)):
        return True
    inside = paths.relative(path, home) if paths.within(path, home) else ""
    if inside in _CONTAINERS or paths.within_any(inside, _SETTINGS):
        return True
    return inside.startswith(".") and any(
        caches.is_cache(s, home) for s in steps if paths.within(s, home) and s != home
    )


def _is_disposable(path: str, home: str) -> bool:
    """A program that cannot write its temp files or its packages fails, so those are no routine."""
    return caches.is_cache(path, home) and paths.basename(path) not in ("tmp", "temp", "node_modules")
