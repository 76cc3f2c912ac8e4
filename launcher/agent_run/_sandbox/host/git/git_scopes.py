"""Reads git's configuration from every scope, through every include, whether or not its condition holds.

A condition can come true later, as when someone changes branch. So each setting remembers the conditions that
it depends on, and whoever asks decides whether they matter.
"""

import functools
import os
import pwd
import stat
from collections.abc import Iterable, Mapping

from agent_run._policy import paths
from agent_run._policy.git_settings import NEVER, Setting, is_true
from agent_run._sandbox.host.files import Budget, trace
from agent_run._sandbox.host.git import git_config
from agent_run.errors import PolicyError

MAX_BYTES = 16 << 20  # in all, for one repository or for the caller
_BYTES_PER_SETTING = 100  # what one takes in memory, beside its text
_MAX_BYTES_IN_ALL = 320 << 20  # of the settings and indexes of all repositories together
MAX_PATH = 4096  # git can open no longer path, and following one would be slow
_MAX_INCLUDES = 1000
_MAX_DEPTH = 10  # git's own
_OPTIONAL = ":(optional)"
DEFAULT_SYSTEM_FILE = "/etc/gitconfig"
_APPLES_SYSTEM_FILES = (
    "/Library/Developer/CommandLineTools/usr/share/git-core/gitconfig",
    "/Applications/Xcode.app/Contents/Developer/usr/share/git-core/gitconfig",
)


class Unreadable(Exception):
    """A file of git's exists, and we cannot tell what it says."""


def time_limit() -> Budget:
    return Budget("Shorten git's configuration and attributes there, or choose another --workspace")


def follow(directory: str, path: str) -> str:
    """Where a path in one of git's files leads. Empty if it is no path."""
    return trace(os.path.join(directory, path))[0] if 0 < len(path) <= MAX_PATH else ""


def _is_another_users(path: str) -> bool:
    """Whether the caller may not read this file, and could not change that with chmod."""
    nearest = next(one for one in (path, *paths.ancestors(path)) if os.path.exists(one))
    needed = os.R_OK if nearest == path else os.X_OK
    return not os.access(nearest, needed) and os.stat(nearest).st_uid != os.geteuid()


def read_whole(path: str, limit: int) -> bytes:
    """Empty if there is no such file. Unlike `read_bytes`, it says when there is one that cannot be read."""
    try:
        status = os.stat(path)
        if stat.S_ISCHR(status.st_mode) and os.path.samefile(path, os.devnull):
            return b""
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("it is not a regular file")
        if status.st_size > limit:
            raise Unreadable("it is too large")
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            return file.read(status.st_size) or b""
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise Unreadable((error.strerror or "it cannot be opened").lower()) from None


class Reader:
    """Collects settings in the order in which git meets them."""

    def __init__(self, user: "UserConfig") -> None:
        self.settings: list[Setting] = []
        self.files: list[str] = []  # with those that do not exist yet
        self.problems: list[str] = []
        self._user = user
        self._bytes_left, self._includes_left = MAX_BYTES, _MAX_INCLUDES

    def read(self, path: str, conditions: tuple[str, ...] = (), depth: int = 0) -> None:
        if os.path.isdir(path):  # Docker leaves one where it was told to mount a missing file
            return
        self.files.append(path)
        try:
            data = read_whole(path, self._bytes_left)
        except Unreadable as error:
            if not _is_another_users(path):  # the caller's git cannot read that either
                self._complain(path, str(error), conditions)
            return
        pairs, bad_line = git_config.parse_what_is_valid(os.fsdecode(data))
        size = len(data) + sum(len(key) + _BYTES_PER_SETTING for key, _ in pairs)
        self._user.count_read(size, path)
        self._bytes_left = max(self._bytes_left - size, 0)
        if bad_line:
            self._complain(path, f"line {bad_line} is not valid, or too far down", conditions)
        self.add(pairs, path, conditions, depth)

    def add(
        self, pairs: Iterable[tuple[str, str | None]], file: str, conditions: tuple[str, ...], depth: int = 0
    ) -> None:
        for key, value in pairs:
            self.settings.append(Setting(key, value, file, conditions))
            if value and key == "include.path":
                self._include(value, file, conditions, depth)
            elif (
                value and key.startswith("includeif.") and key.endswith(".path") and self._includes_left >= 0
            ):
                condition = self._absolute(key[len("includeif.") : -len(".path")], file)
                self._include(value, file, (*conditions, condition), depth)

    def _include(self, value: str, file: str, conditions: tuple[str, ...], depth: int) -> None:
        self._includes_left -= 1
        if depth == _MAX_DEPTH or self._includes_left < 0:
            self._complain(file, "it has too many includes, or they form a circle", conditions)
            return
        path = os.path.join(os.path.dirname(file), self._user.expand(value))
        if path.startswith("/") and len(value) <= MAX_PATH:
            self.read(path, conditions, depth + 1)

    def _absolute(self, condition: str, file: str) -> str:
        """The same condition, in words that mean the same in any file and with any $HOME."""
        kind, _, pattern = condition.partition(":")
        if kind not in ("gitdir", "gitdir/i", "worktree", "worktree/i"):
            return condition
        if pattern.partition("/")[0] == "~":
            pattern = trace(self._user.home)[0] + pattern[1:]
        elif pattern.startswith("./"):
            from agent_run._sandbox.host.git.git_wildmatch import escape

            pattern = escape(paths.parent(trace(file)[0])) + pattern[1:]
        elif not pattern.startswith(_OPTIONAL):
            pattern = self._user.expand(pattern)
        return f"{kind}:{pattern}"

    def _complain(self, path: str, why: str, conditions: tuple[str, ...]) -> None:
        if not self.problems and NEVER not in conditions:
            self.problems.append(
                f"the git configuration {path} cannot be read in full ({why}), so hooks and programs that it "
                "names may not be protected. Repair or remove it"
            )


class UserConfig:
    """What the caller's git reads in every repository: the system's, the global, and the environment's."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.home = environment.get("HOME", "")
        self.xdg_directory = f"{environment.get('XDG_CONFIG_HOME') or f'{self.home}/.config'}/git"
        self._bytes_read = 0

    def count_read(self, size: int, path: str) -> None:
        """Repositories share this count, so that many of them together cannot fill the memory."""
        self._bytes_read += size
        if self._bytes_read > _MAX_BYTES_IN_ALL:
            raise PolicyError(
                f"git's own files in the workspace come to over {_MAX_BYTES_IN_ALL >> 20} MB, counting "
                f"{path}. Remove the repositories that you do not need, or choose another --workspace"
            )

    def expand(self, value: str) -> str:
        """A setting that is a path, as git understands it. The result may be relative."""
        path = value.removeprefix(_OPTIONAL)
        first, slash, rest = path.partition("/")
        if first == "%(prefix)" and slash:
            return os.path.join(self._prefixes[0], rest)
        if first == "~":
            return self.home + slash + rest
        if first.startswith("~"):
            try:
                return pwd.getpwnam(first[1:]).pw_dir + slash + rest
            except (KeyError, ValueError):
                return path
        return path

    @functools.cached_property
    def search_path(self) -> list[str]:
        return list(dict.fromkeys(self.environment.get("PATH", "").split(":")))

    @functools.cached_property
    def _prefixes(self) -> list[str]:
        """Where the caller's git is installed. Homebrew's keeps its settings beside the link to it."""
        programs = (f"{directory}/git" for directory in self.search_path if directory.startswith("/"))
        program = next((path for path in programs if os.access(path, os.X_OK)), "/usr/bin/git")
        found = (paths.parent(paths.parent(path)) for path in (os.path.realpath(program), program))
        return list(dict.fromkeys(found))

    @functools.cached_property
    def system_files(self) -> list[str]:
        """Those that git finds by itself."""
        own = [f"{prefix}/etc/gitconfig" for prefix in self._prefixes if prefix not in ("/", "/usr")]
        if self._prefixes[0] == "/usr" or not any(map(os.path.exists, own)):
            return [*filter(os.path.exists, _APPLES_SYSTEM_FILES), DEFAULT_SYSTEM_FILE]
        return own

    @functools.cached_property
    def of_system(self) -> list[Setting]:
        """The settings in those files, and in the files that they include."""
        reader = Reader(self)
        for path in self.system_files:
            reader.read(path)
        return reader.settings

    @functools.cached_property
    def before_local(self) -> Reader:
        environment, reader = self.environment, Reader(self)
        system, usual = self.system_files, [f"{self.xdg_directory}/config", f"{self.home}/.gitconfig"]
        if is_true(environment.get("GIT_CONFIG_NOSYSTEM", "")):
            system = []
        elif "GIT_CONFIG_SYSTEM" in environment:
            system = [environment["GIT_CONFIG_SYSTEM"]]
        chosen = [environment["GIT_CONFIG_GLOBAL"]] if "GIT_CONFIG_GLOBAL" in environment else usual
        in_use = [os.path.abspath(path) for path in (*system, *chosen) if path]
        for path in in_use:
            reader.read(path)
        # The caller's other shells may have none of these variables, and another git.
        for path in dict.fromkeys((DEFAULT_SYSTEM_FILE, *self.system_files, *usual)):
            if path not in in_use:
                reader.read(path, (NEVER,))
        return reader

    @functools.cached_property
    def after_local(self) -> Reader:
        environment, reader = self.environment, Reader(self)
        count = environment.get("GIT_CONFIG_COUNT", "").strip().removeprefix("+")
        for index in range(min(int(count[:9]), len(environment)) if count.isdecimal() else 0):
            key, value = (environment.get(f"GIT_CONFIG_{part}_{index}", "") for part in ("KEY", "VALUE"))
            reader.add([(git_config.canonical_key(key), value)], "", ())
        if parameters := environment.get("GIT_CONFIG_PARAMETERS"):
            reader.add(git_config.parse_parameters(parameters), "", ())
        return reader

    @functools.cached_property
    def settings(self) -> list[Setting]:
        return self.before_local.settings + self.after_local.settings

    @property
    def files(self) -> list[str]:
        return self.before_local.files + self.after_local.files

    @property
    def problems(self) -> list[str]:
        return self.before_local.problems + self.after_local.problems


class Config:
    """The settings that are in force in one repository, or with no `git_directory` outside any."""

    def __init__(
        self, settings: list[Setting], git_directory: str | None = None, top: str | None = None
    ) -> None:
        self._settings, self._git_directory, self._top = settings, git_directory, top
        self._verdicts = {NEVER: False}
        self._budget = time_limit()

    def in_force(self, key: str | None = None) -> list[Setting]:
        named = (setting for setting in self._settings if key in (None, setting.key))
        return [setting for setting in named if all(map(self._holds, setting.conditions))]

    def get_all(self, key: str) -> list[str | None]:
        return [setting.value for setting in self.in_force(key)]

    def get(self, key: str) -> str | None:
        return next(reversed(self.get_all(key)), None)

    def is_on(self, key: str) -> bool:
        values = self.get_all(key)
        return bool(values) and is_true(values[-1])

    def _holds(self, condition: str) -> bool:
        if condition not in self._verdicts:
            from agent_run._sandbox.host.git.git_conditions import holds

            self._budget.check()
            self._verdicts[condition] = holds(
                condition, self._git_directory, self._top, self._remote_urls, self._budget
            )
        return self._verdicts[condition]

    def _remote_urls(self) -> list[str]:
        """git forbids these in a file whose own inclusion depends on them."""
        return [
            setting.value
            for setting in self._settings
            if setting.value is not None
            and setting.generic_key == "remote.*.url"
            and all(not one.startswith("hasconfig:") and self._holds(one) for one in setting.conditions)
        ]
