"""What a run reads in place of a hidden file that git tracks.

Git stops at a file that it cannot read, and would commit an empty one. So the run reads blank lines, and a
filter (see `_policy/git_files.py`) tells git that they are what the index has. Where that filter would not be
asked, the file stays unreadable.
"""

import os
import re
import shlex
import stat
from collections.abc import Sequence

from agent_run._policy import paths
from agent_run._policy.policy import Policy
from agent_run._sandbox.host.files import Budget, read_text
from agent_run._sandbox.host.git import git_wildmatch
from agent_run._sandbox.host.git.git_scopes import UserConfig, time_limit
from agent_run._sandbox.host.git.repository import Repository

_MAX_FILE_BYTES, _MAX_TOTAL_BYTES = 64 << 10, 256 << 10
_CONVERSIONS = ("filter", "working-tree-encoding")
_BYPASSING_VARIABLES = ("HOME", "GIT_CONFIG_GLOBAL")


def for_tracked(
    hidden: Sequence[str], tops: Sequence[str], user: UserConfig, policy: Policy
) -> tuple[dict[str, str], list[str]]:
    """The stand-ins by path, and advice about a tracked file that cannot have one."""
    repositories = {top: Repository(top, user) for top in tops}
    stand_ins, left_out, room = {}, [], _MAX_TOTAL_BYTES
    has_our_settings = not any(name in _BYPASSING_VARIABLES for name, _ in policy.env)
    budget = time_limit()
    for path in hidden:
        budget.check()
        repository = next(repositories[top] for top in paths.ancestors(path) if top in repositories)
        entry = repository.index_entry(path)
        if entry is None:
            continue
        is_plain = (
            entry.has_content and stat.S_ISREG(entry.mode) and not _is_converted(path, repository, budget)
        )
        if is_plain and has_our_settings:
            # With another size than the index has, git calls a file modified without asking the filter.
            size = entry.size if 0 < entry.size <= min(_MAX_FILE_BYTES, room) else 1
            stand_ins[path], room = "\n" * size, room - size
        elif not entry.is_passed_over:
            left_out.append(path)
    advice = [
        f"git tracks the hidden file {path}, and `git add -A` will stop at it. Commit or unstage it, or have "
        f"git pass over it: git update-index --assume-unchanged {shlex.quote(path)}"
        for path in left_out[:3]
    ]
    return stand_ins, advice


def _is_converted(path: str, repository: Repository, budget: Budget) -> bool:
    """Whether the repository's own attributes may override ours, as they do for an encrypted file."""
    own = (
        setting.file not in ("", *repository.user.files)
        for setting in repository.config.in_force("core.attributesfile")
    )
    if any(own):
        return True
    folders = [folder for folder in paths.ancestors(path) if paths.within(folder, repository.top)]
    files = [(folder, f"{folder}/.gitattributes") for folder in folders]
    files.append((repository.top, f"{repository.common}/info/attributes"))
    rules = []
    for folder, file in files:
        budget.check()
        rules += [(folder, pattern, names) for pattern, names in _rules(read_text(file))]
    macros = {pattern.removeprefix("[attr]") for _, pattern, _ in rules if pattern.startswith("[attr]")}
    converting = {*_CONVERSIONS, *macros}
    return any(
        not names.isdisjoint(converting) and _matches(pattern, paths.relative(path, folder), budget)
        for folder, pattern, names in rules
        if not pattern.startswith("[attr]")
    )


def _rules(text: str) -> list[tuple[str, set[str]]]:
    """Each line's pattern, with the names of the attributes that it decides."""
    lines = re.findall(r'(?m)^[ \t]*+("(?:[^"\\\n]|\\.)*+"|[^#\s]\S*+)(.*)', text.removeprefix("\ufeff"))
    return [
        (pattern, {word.lstrip("-!").partition("=")[0] for word in rest.split()}) for pattern, rest in lines
    ]


def _matches(pattern: str, name: str, budget: Budget) -> bool:
    """It errs toward a match: case does not count, and a pattern with escapes in quotes matches anything."""
    if pattern.startswith('"') and "\\" in pattern:
        return True
    pattern = pattern.strip('"').lower()
    subject = name if "/" in pattern else os.path.basename(name)
    return git_wildmatch.matches(pattern.removeprefix("/"), subject.lower(), budget)
