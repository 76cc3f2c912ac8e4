"""Reads git configuration. git itself never runs outside a sandbox, as its input may be an agent's."""

import os
import re
from collections.abc import Iterator, Mapping

from agent_run._sandbox.host.files import read_text

_MAX_FILES = 20
_MAX_LINE = 4096
_SECTION = r'\s*\[\s*([\w.-]+)(?:\s+"((?:[^"\\]|\\.)*)")?\s*\]'
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b"}


def parse(text: str) -> Iterator[tuple[str, str]]:
    """(key, value) in file order, with keys like `user.name` and `includeif.gitdir:~/work/.path`."""
    section = ""
    for line in text.lstrip("\ufeff").replace("\r\n", "\n").replace("\\\n", "").split("\n"):
        line = line[:_MAX_LINE]
        if "[" in line and (header := re.match(_SECTION, line)):
            section = header[1].lower() + ("" if header[2] is None else f".{header[2]}")
            line = line[header.end() :]
        name, equals, value = line.partition("=")
        if equals and name.strip()[:1].isalpha():
            yield f"{section}.{name.strip().lower()}", _value(value.strip())


def _value(text: str) -> str:
    value, spaces, in_quotes = "", "", False
    characters = iter(text)
    for character in characters:
        if character in "#;" and not in_quotes:
            break
        if character.isspace() and not in_quotes:
            spaces += " "
            continue
        if character == '"':
            in_quotes, character = not in_quotes, ""
        elif character == "\\":
            escaped = next(characters, "")
            character = _ESCAPES.get(escaped, escaped)
        value, spaces = value + spaces + character, ""
    return value


def read(files: list[str], git_directory: str | None) -> tuple[dict[str, str], list[str]]:
    """The settings in these files, and the further files that they include."""
    settings: dict[str, str] = {}
    included: list[str] = []

    def take(path: str) -> None:
        for key, value in parse(read_text(path)):
            if not (key.startswith("include") and key.endswith(".path")):
                settings[key] = value
            elif len(included) < _MAX_FILES:
                included.append(os.path.join(os.path.dirname(path), os.path.expanduser(value)))
                if key == "include.path" or _holds(key[len("includeif.") : -len(".path")], git_directory):
                    take(included[-1])

    for path in files:
        take(path)
    return settings, included


def _holds(condition: str, git_directory: str | None) -> bool:
    kind, _, pattern = condition.partition(":")
    if git_directory is None or kind not in ("gitdir", "gitdir/i"):
        return False
    import fnmatch

    pattern = os.path.expanduser(pattern)
    pattern = ("" if pattern.startswith("/") else "*/") + pattern + ("*" if pattern.endswith("/") else "")
    if kind == "gitdir/i":
        git_directory, pattern = git_directory.lower(), pattern.lower()
    return fnmatch.fnmatchcase(git_directory, pattern)


def callers_settings(environment: Mapping[str, str], git_directory: str | None) -> tuple[dict[str, str], str]:
    """The caller's global settings, and the text of their global ignore file."""
    home = environment.get("HOME", "")
    directory = f"{environment.get('XDG_CONFIG_HOME') or f'{home}/.config'}/git"
    chosen = environment.get("GIT_CONFIG_GLOBAL")
    settings, _ = read([chosen] if chosen else [f"{directory}/config", f"{home}/.gitconfig"], git_directory)
    return settings, read_text(os.path.expanduser(settings.get("core.excludesfile", f"{directory}/ignore")))
