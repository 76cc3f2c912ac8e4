"""The steps of a Plan that give git in a run the caller's settings, and keep hidden files out of commits."""

import itertools
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.git_carried import NAMES_A_FILE, is_optional_program
from agent_run._policy.git_settings import (
    CallersGit,
    Setting,
    command_of,
    config_text,
    failing_command,
    shell_quoted,
)
from agent_run._policy.mount_tree import MountTree
from agent_run._policy.policy import Policy

HIDDEN_FILTER = "agent-run-hidden"
_WHY = "the caller's git settings"
_IGNORE, _ATTRIBUTES = "core.excludesfile", "core.attributesfile"
_MAX_FILTER_LENGTH = 100_000  # the kernel takes no argument over 128 KiB

Pairs = list[tuple[str, str | None]]


def within(own: CallersGit, outer: CallersGit) -> CallersGit:
    """Under a token or a parent, only what that may see is opened."""
    return replace(
        outer, stand_ins=outer.stand_ins | own.stand_ins, local_paths=own.local_paths, notes=own.notes
    )


def show_what_git_needs(view: MountTree, facts: Facts) -> None:
    """Comes before the guards, which then apply to these too."""
    for path in facts.callers_git.hooks:
        if not view.shows(path):
            view.put(path, "read", "the caller's git hooks")
    for borrowed in facts.callers_git.borrowed:
        if view.shows(borrowed.named_in) and not borrowed.doubt:
            if not view.shows(borrowed.directory):
                view.put(borrowed.directory, "read", "objects that the repository borrows")
            for link in () if facts.scratch else borrowed.links:
                view.put_new(link.path, "link", "a link of the host's", link.target)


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

    def add_file(text: str) -> str:
        path = f"{ignore_file.removesuffix('ignore')}-{next(numbers)}"
        view.put_new(path, "file", _WHY, text)
        return path

    covered = _cover(view, git, [guarded.path for guarded in kept_out])
    additions = {
        _IGNORE: "".join(f"{line}\n" for line in _patterns((g.path for g in kept_out), tops)),
        _ATTRIBUTES: "".join(
            f"{_c_quoted(line)} filter={HIDDEN_FILTER}\n" for line in _patterns(covered, tops)
        ),
    }
    given = {setting.key for setting in git.settings if not setting.conditions}
    pairs: Pairs = [(key, add_file(text)) for key, text in additions.items() if text and key not in given]
    for conditions, settings in itertools.groupby(git.settings, lambda setting: setting.conditions):
        group: Pairs = []
        for setting in settings:
            if setting.generic_key in NAMES_A_FILE and setting.value in git.copies:
                text, addition = git.copies[setting.value], additions.get(setting.key)
                group.append((setting.key, add_file(f"{text}\n{addition}" if addition else text)))
            else:
                group += _usable(setting, view, git)
        for condition in reversed(conditions):  # git decides, as it depends on the repository and the branch
            group = [(f"includeif.{condition}.path", add_file(config_text(group)))]
        pairs += group
    pairs = [*_filter_defaults(git.settings), *pairs, *_hidden_filter(covered), *last]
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


def _cover(view: MountTree, git: CallersGit, kept_out: Sequence[str]) -> list[str]:
    """Give tracked files their stand-ins. Returns the hidden paths that the filter answers for."""
    covered, room = [], _MAX_FILTER_LENGTH
    for path in sorted(dict.fromkeys(kept_out), key=lambda path: path not in git.stand_ins):
        mount = view.covering(path)
        room -= len(shell_quoted(path).encode(errors="replace")) + path.count("%") + 1
        if room > 0 and mount.path == path and mount.kind in ("hidden", "empty"):
            covered.append(path)
            if path in git.stand_ins:
                view.put(path, "hidden", mount.why, git.stand_ins[path])
    return covered


def _hidden_filter(covered: Sequence[str]) -> Pairs:
    """Whatever git reads from a stand-in, it is told what the index has. If that is nothing, git stops.

    Attributes hold in every repository, so a file that merely has the same name passes through.
    """
    if not covered:
        return []
    listed = " ".join(map(shell_quoted, covered)).replace("%", "%%")
    refusal = """echo agent-run: %f is hidden from this run, so it cannot be added >&2"""
    answer = f"git cat-file blob :0:%f 2>/dev/null && exit; {refusal}; exit 1"
    clean = f'for path in {listed}; do if [ "$path" -ef ./%f ]; then {answer}; fi; done; cat'
    prefix = f"filter.{HIDDEN_FILTER}"
    return [(f"{prefix}.clean", clean), (f"{prefix}.smudge", "cat"), (f"{prefix}.required", "true")]


def _patterns(hidden: Iterable[str], tops: set[str]) -> list[str]:
    names = (paths.relative(path, top) for path in hidden for top in paths.ancestors(path) if top in tops)
    return ["/" + "".join(map(_literal, name)) for name in names]


def _literal(character: str) -> str:
    if character in "\r\n":
        return "?"
    return "\\" + character if character in "\\*?[ " else character


def _c_quoted(pattern: str) -> str:
    return '"' + pattern.replace("\\", "\\\\").replace('"', '\\"') + '"'


def include_in_kept_home(view: MountTree, throwaway: str, directory: str) -> dict[str, str]:
    """The caller's settings differ from run to run, so they stand in for the system's, outside the home.

    That leaves `~/.gitconfig` to the run, and `git config --global` lasts.
    """
    text = config_text(("include.path", path) for path in ("/etc/gitconfig", f"{throwaway}/.gitconfig"))
    view.put_new(path := f"{directory}/gitconfig", "file", _WHY, text)
    return {"GIT_CONFIG_SYSTEM": path, "GIT_CONFIG_NOSYSTEM": "false"}
