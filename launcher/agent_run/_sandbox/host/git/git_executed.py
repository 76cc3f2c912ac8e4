"""The files that git's settings make the host execute, or read as further settings."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from agent_run._policy import paths
from agent_run._policy.git_settings import Setting, command_of
from agent_run._policy.names import fold
from agent_run._sandbox.host.files import Budget, entries, is_closed, trace
from agent_run._sandbox.host.git.git_scopes import MAX_PATH, UserConfig, time_limit

HOOKS = (
    "applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit",
    "prepare-commit-msg", "commit-msg", "post-commit", "pre-rebase", "post-checkout", "post-merge",
    "pre-push", "pre-receive", "update", "proc-receive", "post-receive", "post-update",
    "reference-transaction", "push-to-checkout", "pre-auto-gc", "post-rewrite", "sendemail-validate",
    "fsmonitor-watchman", "p4-changelist", "p4-prepare-changelist", "p4-post-changelist", "p4-pre-submit",
    "post-index-change",
)  # fmt: skip
# Variables that stand for a setting.
_VARIABLES = {
    "GIT_EDITOR": "core.editor",
    "GIT_SEQUENCE_EDITOR": "core.editor",
    "EDITOR": "core.editor",
    "VISUAL": "core.editor",
    "GIT_PAGER": "core.pager",
    "PAGER": "core.pager",
    "GIT_SSH": "core.sshcommand",
    "GIT_SSH_COMMAND": "core.sshcommand",
    "GIT_ASKPASS": "core.askpass",
    "SSH_ASKPASS": "core.askpass",
    "GIT_PROXY_COMMAND": "core.gitproxy",
    "GIT_EXTERNAL_DIFF": "diff.external",
    "GIT_TEMPLATE_DIR": "init.templatedir",
}
_MAX_COMMAND = 1 << 16


def callers_settings(user: UserConfig) -> list[Setting]:
    variables = (Setting(key, user.environment.get(name, "")) for name, key in _VARIABLES.items())
    return user.settings + [setting for setting in variables if "/" in (setting.value or "")]


def variables_read(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that decide what is found here."""
    names = ("HOME", "PATH", "XDG_CONFIG_HOME", *_VARIABLES)
    return {
        name: text for name, text in environment.items() if name in names or name.startswith("GIT_CONFIG")
    }


def outside_repositories(user: UserConfig, trees: Sequence[str] = ()) -> list[str]:
    """The caller's own configuration may lie in a writable tree, as when that tree holds their dot files."""
    return existing([*user.files, *named_by(callers_settings(user), user, time_limit(), trees=trees)])


def existing(candidates: Iterable[str]) -> list[str]:
    """With those that may exist behind a directory that cannot be searched."""
    return [path for path in dict.fromkeys(candidates) if _may_exist(path)]


def _may_exist(path: str) -> bool:
    try:
        os.lstat(path)
    except PermissionError:
        return any(map(is_closed, paths.ancestors(os.path.normpath(path))))
    except (OSError, ValueError):
        return False
    return True


def named_by(
    settings: Iterable[Setting],
    user: UserConfig,
    budget: Budget,
    top: str | None = None,
    git_directory: str | None = None,
    trees: Sequence[str] = (),
) -> Iterator[str]:
    """Every value counts, even one that another overrides. Relative paths count only in a repository."""
    budget.check()
    # The hooks that receive a push run in the git directory, and the others at the top.
    starts = list(dict.fromkeys(filter(None, (top, git_directory))))
    for setting in settings:
        if not setting.value:
            continue
        if setting.key in ("core.hookspath", "init.templatedir"):
            budget.check()
            in_directory = hooks_in if setting.key == "core.hookspath" else _template_in
            for value in _spellings(setting.value):
                for directory in _from_each(starts, user.expand(value)):
                    yield from in_directory(directory, [*starts, *trees])
        elif command := command_of(setting):
            budget.check()
            for value in _spellings(command):
                yield from programs_of(value, user, top)


def _spellings(value: str) -> set[str]:
    """Before release 2.45, git read a tab in a value as a space."""
    return {value, value.replace("\t", " ")}


def _from_each(starts: Iterable[str], path: str) -> list[str]:
    if len(path) > MAX_PATH:
        return []
    return [path] if path.startswith("/") else [f"{start}/{path}" for start in starts]


def hooks_in(directory: str, trees: Sequence[str] = ()) -> list[str]:
    """The directory, and the hooks that lead out of it. If it holds one of the trees too, only the hooks."""
    real = trace(directory)[0]
    if any(paths.within(path, real) for path in trees):
        return [f"{real}/{name}" for name in HOOKS]
    if real == os.devnull:
        return []
    return [_tidy(directory), *_links_in(directory)]


def _template_in(directory: str, trees: Sequence[str]) -> list[str]:
    """What `git init` would copy from this directory into a new repository, and later execute."""
    real = trace(directory)[0]
    holds_a_tree = any(paths.within(path, real) for path in trees)
    parts = [f"{real}/config", *hooks_in(f"{real}/hooks", trees)]
    return parts if holds_a_tree else [*hooks_in(directory), *_links_in(f"{directory}/hooks")]


def _links_in(directory: str) -> list[str]:
    return [entry.path for entry in entries(directory) if entry.is_symlink()]


def programs_of(command: str, user: UserConfig, top: str | None) -> Iterator[str]:
    """The files that a command runs. Of its arguments, those count that can be executed."""
    from agent_run._sandbox.host.git.git_commands import files_named

    starts = [top] if top else []
    run, others = files_named(command[:_MAX_COMMAND])
    # Some settings are the name of a program, spaces and all, and go through no shell.
    for word in dict.fromkeys((command, *run)):
        if "/" in word:
            candidates = _from_each(starts, user.expand(word))
        else:
            candidates = [f"{directory}/{word}" for directory in _on_path(user, top)]
        yield from (_tidy(path) for path in candidates if _may_exist(path) and not os.path.isdir(path))
    for word in dict.fromkeys(others):
        for path in _from_each(starts, user.expand(word)):
            if os.path.isfile(path) and os.access(path, os.X_OK):
                yield _tidy(path)


def _on_path(user: UserConfig, top: str | None) -> list[str]:
    """The directories on the caller's PATH that lie in the repository or, without one, in their home."""
    if not (tree := top or user.home):
        return []
    searched = (path for one in user.search_path for path in _from_each([top] if top else [], one))
    return [path for path in searched if paths.within(fold(path), fold(tree))]


def _tidy(path: str) -> str:
    """Unlike normpath it keeps `..`, whose meaning depends on links."""
    return "/" + "/".join(step for step in path.split("/") if step not in ("", "."))
