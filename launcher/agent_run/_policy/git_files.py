"""The steps of a Plan that give git in a run the caller's settings, and keep hidden files out of commits."""

import itertools
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from agent_run._policy import git_hidden, paths
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.git_carried import NAMES_A_FILE, is_optional_program
from agent_run._policy.git_settings import (
    CallersGit,
    Pairs,
    Setting,
    command_of,
    config_text,
    failing_command,
)
from agent_run._policy.mount_tree import MountTree
from agent_run._policy.policy import Policy

_WHY = "the caller's git settings"
_IGNORE, _ATTRIBUTES = "core.excludesfile", "core.attributesfile"


def within(own: CallersGit, outer: CallersGit) -> CallersGit:
    """Under a token or a parent, only what that may see is opened."""
    return replace(
        outer,
        stand_ins=outer.stand_ins | own.stand_ins,
        hidden_folders=outer.hidden_folders + own.hidden_folders,
        local_paths=own.local_paths,
        remote_urls=own.remote_urls,
        notes=own.notes,
    )


def show_what_git_needs(view: MountTree, facts: Facts) -> None:
    """Comes before the guards, which then apply to these too."""
    for path in facts.callers_git.hooks:
        if not view.shows(path):
            view.put(path, "read", "the caller's git hooks")
    for path in filter(view.shows, facts.callers_git.system_secrets):
        view.put(path, "hidden", "git settings with a credential", "" if facts.scratch else "\n")
    for borrowed in facts.callers_git.borrowed:
        if view.shows(borrowed.named_in) and not borrowed.doubt:
            if not view.shows(borrowed.directory):
                view.put(borrowed.directory, "read", "objects that the repository borrows")
            for link in () if facts.scratch else borrowed.links:
                view.put_new(link.path, "link", "a link of the host's", link.target)


def variables(facts: Facts) -> dict[str, str]:
    return {"GIT_CONFIG_SYSTEM": "/dev/null"} if facts.callers_git.skips_system else {}


def notes(view: MountTree, policy: Policy, facts: Facts) -> list[str]:
    """What git will do otherwise than outside. None of it weakens the sandbox, so --strict lets it pass."""
    git = facts.callers_git
    if not (policy.has("subprocess") or paths.basename(next(iter(policy.command), "")) == "git"):
        return []
    found = [
        f"git will miss the objects in {one.directory}, which {one.named_in} names, as {one.doubt}. "
        f"If you trust it, add: {_grant(one.directory)}"
        for one in git.borrowed
        if view.shows(one.named_in) and not view.shows(one.directory) and one.doubt
    ]
    if policy.writable:
        found += [
            f"git will go without {path}, which the repository's {key} names. Add: {_grant(path)}"
            for path, key in git.local_paths.items()
            if not view.shows(path)
        ]
        found += git.notes
    return found


def _grant(path: str) -> str:
    import shlex

    return "--grant " + shlex.quote(f"read:{path}")


def add_settings(
    view: MountTree,
    home: str,
    ignore_file: str,
    workspace: str,
    facts: Facts,
    kept_out: Sequence[Guarded],
    last: Iterable[tuple[str, str]] = (),
) -> None:
    """Write the run's `~/.gitconfig`, and beside `ignore_file` the files that it names."""
    git, tops = facts.callers_git, {workspace, *facts.repositories}
    numbers = itertools.count(1)

    def add_file(text: str, why: str = _WHY) -> str:
        path = f"{ignore_file.removesuffix('ignore')}-{next(numbers)}"
        view.put_new(path, "file", why, text)
        return path

    hidden = [guarded.path for guarded in kept_out]
    covered = git_hidden.cover(view, git, list(filter(paths.Trees(tops).hold, hidden)))
    hidden_filter = git_hidden.filter_settings(covered)
    additions = {
        _IGNORE: git_hidden.ignore_text(hidden, tops),
        _ATTRIBUTES: git_hidden.attributes_text(covered, tops),
    }
    own: Pairs = [(key, add_file(text)) for key, text in additions.items() if text]
    if covered:
        add_file(config_text(own + hidden_filter), git_hidden.FALLBACK)
    pairs = _filter_defaults(git.settings) + own
    for conditions, settings in itertools.groupby(git.settings, lambda setting: setting.conditions):
        group: Pairs = []
        for setting in settings:
            if setting.generic_key in NAMES_A_FILE and setting.value in git.copies:
                text, addition = git.copies[setting.value], additions.get(setting.key)
                if addition:
                    group.append((setting.key, add_file(f"{text}\n{addition}")))
                else:
                    group.append(
                        (setting.key, setting.value if view.shows(setting.value) else add_file(text))
                    )
            else:
                group += _usable(setting, view, git)
        for condition in reversed(conditions):  # git decides, as it depends on the repository and the branch
            group = [(f"includeif.{condition}.path", add_file(config_text(group)))]
        pairs += group
    pairs += [*hidden_filter, *last]
    view.put_new(paths.join(home, ".gitconfig"), "file", _WHY, config_text(pairs))


def _usable(setting: Setting, view: MountTree, git: CallersGit) -> Pairs:
    needed = git.programs.get(command_of(setting) or "", ())
    unseen = next((path for path in needed if not view.shows(path)), None)
    if unseen is None:
        return [(setting.key, setting.value)]
    if is_optional_program(setting):
        return []
    why = f"needs {unseen}, which this run cannot see. Add: {_grant(unseen)}"
    return [(setting.key, failing_command(setting, why))]


def _filter_defaults(settings: Iterable[Setting]) -> Pairs:
    """Unless a filter is required, git commits the raw file when it fails, as it may in a run."""
    pairs: Pairs = []
    for one in settings:
        if one.generic_key in ("filter.*.clean", "filter.*.process") and one.value:
            prefix = f"filter.{one.subsection}"
            pairs += [(f"{prefix}.required", "true"), (f"{prefix}.clean", "cat"), (f"{prefix}.smudge", "cat")]
    return list(dict.fromkeys(pairs))


def include_in_kept_home(view: MountTree, throwaway: str, directory: str) -> dict[str, str]:
    """The caller's settings differ from run to run, so they stand in for the system's, outside the home.

    That leaves `~/.gitconfig` to the run, and `git config --global` lasts.
    """
    system = ["/etc/gitconfig"] if view.shows("/etc/gitconfig") else []
    text = config_text(("include.path", path) for path in (*system, f"{throwaway}/.gitconfig"))
    view.put_new(path := f"{directory}/gitconfig", "file", _WHY, text)
    return {"GIT_CONFIG_SYSTEM": path, "GIT_CONFIG_NOSYSTEM": "false"}
