"""Finds an entrypoint that is installed, but is not on PATH."""

import glob
import os
import re
from collections.abc import Iterator, Mapping

from agent_run._policy.environment import DEFAULT_PATH
from agent_run._sandbox.host import account
from agent_run._sandbox.host.files import read_bytes

# The variables that tell an installer where to put programs, each with the directories beneath it.
_BY_VARIABLE = {
    "PIPX_BIN_DIR": ("",),
    "UV_TOOL_BIN_DIR": ("",),
    "XDG_BIN_HOME": ("",),
    "NPM_CONFIG_PREFIX": ("bin",),
    "npm_config_prefix": ("bin",),
    "PNPM_HOME": ("bin", ""),
    "BUN_INSTALL": ("bin",),
    "VOLTA_HOME": ("bin",),
    "NVM_BIN": ("",),
    "NVM_DIR": ("versions/node/*/bin",),
    "N_PREFIX": ("bin",),
    "FNM_DIR": ("node-versions/*/installation/bin",),
    "PIPX_HOME": ("venvs/*/bin",),
    "UV_TOOL_DIR": ("*/bin",),
    "XDG_DATA_HOME": ("../bin", "pnpm/bin", "pnpm"),
}
_IN_HOME = (
    ".local/bin", ".claude/local", ".opencode/bin", "bin", ".npm-global/bin", ".npm-packages/bin",
    ".local/share/pnpm/bin", ".local/share/pnpm", "Library/pnpm/bin", "Library/pnpm", ".bun/bin",
    ".volta/bin", ".yarn/bin", ".deno/bin", ".cargo/bin", "go/bin",
    ".nvm/versions/node/*/bin", ".config/nvm/versions/node/*/bin",
    ".local/share/fnm/node-versions/*/installation/bin", ".fnm/node-versions/*/installation/bin",
    ".local/share/mise/installs/node/*/bin", ".asdf/installs/nodejs/*/bin", "n/bin", "Library/Python/*/bin",
)  # fmt: skip
_IN_SYSTEM = ("/usr/local/bin", "/opt/homebrew/bin", "/home/linuxbrew/.linuxbrew/bin", "/snap/bin")
_MAX_NPMRC_BYTES = 1 << 20


def with_program_on_path(name: str, caller: dict[str, str]) -> dict[str, str]:
    """The caller's environment, with the program's directory added to PATH if that is what it takes."""
    search_path = caller.get("PATH", DEFAULT_PATH)
    if "/" in name or any(_has_program(directory, name) for directory in search_path.split(":")):
        return caller
    for directory in _usual_directories(caller):
        if ":" not in directory and _has_program(directory, name):
            # A program that was installed for one version of Node may not run on another.
            order = (directory, search_path) if _has_program(directory, "node") else (search_path, directory)
            return {**caller, "PATH": ":".join(filter(None, order))}
    return caller


def _has_program(directory: str, name: str) -> bool:
    path = os.path.join(directory, name)
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _usual_directories(caller: Mapping[str, str]) -> Iterator[str]:
    for variable, patterns in _BY_VARIABLE.items():
        yield from _matches(caller.get(variable, ""), patterns)
    for home in account.homes(caller):
        yield from _matches(_npm_prefix(home), ("bin",))
        yield from _matches(home, _IN_HOME)
    yield from _IN_SYSTEM


def _matches(top: str, patterns: tuple[str, ...]) -> Iterator[str]:
    """Of several versions, the newest comes first."""
    for pattern in patterns if top.startswith("/") else ():
        found = glob.glob(os.path.join(glob.escape(top), pattern))
        yield from sorted(map(os.path.normpath, found), key=_numbers_in, reverse=True)


def _numbers_in(path: str) -> list[int]:
    return [int(digits) for digits in re.findall("[0-9]+", path)]


def _npm_prefix(home: str) -> str:
    """What `npm config set prefix` has stored."""
    prefix = ""
    for line in read_bytes(f"{home}/.npmrc", _MAX_NPMRC_BYTES).decode("utf-8-sig", "replace").splitlines():
        key, _, value = line.partition("=")
        if key.strip() == "prefix":
            prefix = value.strip().strip("\"'")
    first, slash, rest = prefix.partition("/")
    return home + slash + rest if first in ("~", "${HOME}") else prefix
