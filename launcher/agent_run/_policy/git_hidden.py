"""Keeps hidden files out of commits: git must not record one as added, emptied, changed or deleted."""

from collections.abc import Iterable, Sequence

from agent_run._policy import paths
from agent_run._policy.git_settings import CallersGit, Pairs, shell_quoted
from agent_run._policy.mount_tree import MountTree

HIDDEN_FILTER = "agent-run-hidden"
FALLBACK = "for a git that does not read the run's settings"
_MAX_FILTER_LENGTH = 100_000  # the kernel takes no argument over 128 KiB

# A tool may give git another $HOME, or no global configuration. Git would then commit the stand-ins.
_RESTORE_SETTINGS = """
    case $wrapper_command in {commands})
        real config filter.{name}.required >/dev/null 2>&1 ||
            export GIT_CONFIG_PARAMETERS="${{GIT_CONFIG_PARAMETERS:+$GIT_CONFIG_PARAMETERS }}"{include} ;;
    esac
"""
# The repository's attributes override ours, and they can change during the run, as with a checkout.
_CHECK_ATTRIBUTES = """
    case $wrapper_command in add | stage | commit | update-index)
        (
            command=$wrapper_command
            while [ "$1" != "$command" ]; do
                [ "$1" != -C ] || cd -P "${{2:-.}}" 2>/dev/null
                shift
            done
            top=$(ask rev-parse --show-toplevel) && cd "$top" || exit 0
            set --
            for path in {stand_ins}; do
                case $path in "$top"/*) set -- "$@" ":(literal)${{path#"$top"/}}" ;; esac
            done
            [ $# != 0 ] || exit 0
            path=$(ask ls-files -- "$@" | ask check-attr --stdin filter |
                sed -e '/: filter: {name}$/d' -e 's/: filter: .*//' -e q)
            [ -z "$path" ] || refuse "the hidden file $path has been given another filter, so git could \\
record it as blank. Undo that change to the attributes, or run the command outside the sandbox"
        )
        [ $? != $REFUSED ] || exit 1
    esac
"""
# `git commit PATH` takes a file that it may not look at for a deleted one. A dry run shows whether it would.
_CHECK_COMMIT = """
    [ "$wrapper_command" = commit ] || return 0
    (
        command=commit count=$# is_found= previous= directory=.
        for word; do
            [ "$previous" = -C ] && [ -z "$is_found" ] && directory=$(cd "$directory" && cd "$word" && pwd)
            set -- "$@" "$word"
            [ -z "$is_found" ] && [ "$word" = commit ] && is_found=yes && set -- "$@" --dry-run --porcelain -z
            previous=$word
        done
        shift "$count"
        top=$(ask -C "$directory" rev-parse --show-toplevel)
        ask "$@" </dev/null | tr '\\0' '\\n' | sed -n 's/^D. //p' | while IFS= read -r path; do
            case $top/$path in {folders}) ;; *) continue ;; esac
            [ -z "$(ask -C "$top" ls-files -- ":(literal)$path")" ] ||
                refuse "it would delete $path, which is hidden here. Use git add, and commit with no path"
        done
    )
    [ $? != $REFUSED ] || exit 1
"""


def wrapper_function(view: MountTree, git: CallersGit) -> str:
    """The shell function that git_wrapper.sh calls, with git's arguments, before it starts git."""
    body = ""
    for mount in (mount for mount in view.beneath("/") if mount.why == FALLBACK):
        commands = "*" if git.stand_ins else "add | stage | commit | stash | update-index"
        include = shell_quoted(shell_quoted(f"include.path={mount.path}"))
        body += _RESTORE_SETTINGS.format(commands=commands, name=HIDDEN_FILTER, include=include)
    if stand_ins := [path for path, text in git.stand_ins.items() if view.covering(path).content == text]:
        body += _CHECK_ATTRIBUTES.format(stand_ins=" ".join(map(shell_quoted, stand_ins)), name=HIDDEN_FILTER)
    if git.hidden_folders:
        folders = " | ".join(f"{shell_quoted(path)}/*" for path in git.hidden_folders)
        body += _CHECK_COMMIT.format(folders=folders)
    return f"guard_hidden_files() {{{body or ' :; '}}}\n"


def ignore_text(hidden: Iterable[str], tops: set[str]) -> str:
    return "".join(f"{pattern}\n" for pattern in _patterns(hidden, tops))


def attributes_text(covered: Iterable[str], tops: set[str]) -> str:
    return "".join(f"{_c_quoted(pattern)} filter={HIDDEN_FILTER}\n" for pattern in _patterns(covered, tops))


def cover(view: MountTree, git: CallersGit, kept_out: Sequence[str]) -> list[str]:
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


def filter_settings(covered: Sequence[str]) -> Pairs:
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
