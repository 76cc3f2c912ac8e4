"""The git configuration that a run gets in place of the caller's, which may hold credentials."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from agent_run._policy import paths

CARRIED_SETTINGS = (
    "user.name", "user.email", "init.defaultbranch", "core.autocrlf", "pull.rebase", "pull.ff",
)  # fmt: skip


def config_text(settings: Mapping[str, str]) -> str:
    lines = []
    for key, value in settings.items():
        section, _, name = key.partition(".")
        escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        lines.append(f'[{section}]\n\t{name} = "{escaped}"\n')
    return "".join(lines)


def ignore_text(callers_own: str, hidden: Iterable[str], repositories: Sequence[str]) -> str:
    """Without these patterns, `git add -A` would stop at the first unreadable stand-in."""
    lines = callers_own.splitlines()
    for path in hidden:
        for name in (paths.relative(path, top) for top in set(repositories) if paths.within(path, top)):
            lines.append("/" + "".join(_literal(character) for character in name))
    return "".join(line + "\n" for line in lines)


def _literal(character: str) -> str:
    if character in "\r\n":
        return "?"
    return "\\" + character if character in "\\*?[ " else character
