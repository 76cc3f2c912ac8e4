#!/bin/sh
# agent-run puts this in front of git. Git goes on when it cannot replace a file, and leaves the tree half on
# one commit and half on another. So a command that would meet a read-only file is refused before it starts.
# This prevents accidents. It is no protection: the mounts are.

# The launcher defines these here:
#   wrapper_directory    the directory that holds this file
#   wrapper_real_git     git itself, for when PATH did not lead here
#   wrapper_partly_seen  the top of a repository whose files the run sees only in part, if there is one
#   locate PATH          sets `place` to open (writable), fixed (the run cannot replace it) or private
#   guard_hidden_files   keeps hidden files out of commits (see _policy/git_hidden.py)
# DEFINITIONS

REFUSED=77

real() { "$wrapper_git" "$@"; }
ask() { real -c core.quotePath=false -c diff.relative=false -c log.showSignature=false "$@" 2>/dev/null; }
is_fixed() { locate "$1"; [ "$place" = fixed ]; }
is_commit() { ask rev-parse --quiet --verify "$1^{commit}" >/dev/null; }
differing() { ask diff --name-only --no-renames --ignore-submodules "$@"; }
changed_by() { ask log --format= --name-only --no-renames --ignore-submodules "$@"; }

refuse() {
    printf 'agent-run: git %s was not started, and nothing has changed: %s\n' "$command" "$1" |
        tr '\001-\011\013-\037\177' '?' >&2
    exit $REFUSED
}

# Reads paths from the top of the tree, and passes on those that the run cannot replace.
only_fixed() {
    while IFS= read -r path; do
        if [ -n "$path" ] && is_fixed "$top/${path#\"}"; then printf '%s\n' "$path"; fi
    done
}

# require_writable COMMAND...: the command lists the paths that git is about to change.
require_writable() {
    found=$("$@" | only_fixed | sort -u)
    [ -n "$found" ] || return 0
    names=$(printf '%s\n' "$found" | sed -e '6,$d' -e '$!s/$/,/' | tr '\n' ' ')
    grants=$(grants_for $found | sort -u | tr '\n' ' ')
    refuse "it would change ${names% }, which this run cannot write. \
Run the command outside the sandbox${grants:+, or launch with ${grants% }}${alternative:+. $alternative}"
}

# A grant helps where a whole directory is read-only. Git cannot replace a file that is a mount of its own.
grants_for() {
    directories=
    for path; do
        directory=$top/${path#\"}
        while directory=${directory%/*} && [ ! -d "$directory/" ]; do :; done
        [ "$directory" != "$top" ] && [ -x "$directory" ] && is_fixed "$directory/." || return 0
        directories=$directories$directory$NEWLINE
    done
    printf -- '--grant write:%s\n' $directories
}

# Sorts a command's words into $options and $operands, one on each line. $1 lists the options that take a value.
read_words() {
    takes_value=" $1 " options=$NEWLINE operands= paths= has_dashes=
    shift
    while [ $# -gt 0 ]; do
        case $has_dashes$1 in
        --) has_dashes=yes ;;
        yes*) if [ -n "$has_dashes" ]; then paths=$paths$1$NEWLINE; else operands=$operands$1$NEWLINE; fi ;;
        -) operands=$operands@{-1}$NEWLINE ;;
        --* | -?)
            case $takes_value in
            *" $1 "*) options=$options$1=${2-}$NEWLINE && [ $# -gt 1 ] && shift ;;
            *) options=$options$1$NEWLINE ;;
            esac
            ;;
        -*) # -qb is -q -b, and -bname is -b name
            rest=${1#-?} && letter=${1%"$rest"} && shift
            case $takes_value in
            *" $letter "*) set -- "$letter" "$rest" "$@" ;;
            *) set -- "$letter" "-$rest" "$@" ;;
            esac
            continue
            ;;
        *) operands=$operands$1$NEWLINE ;;
        esac
        shift
    done
}

# has OPTION...: whether any of them was given. Sets $value.
has() {
    for option; do
        case $options in
        *"$NEWLINE$option$NEWLINE"*) value= && return 0 ;;
        *"$NEWLINE$option="*) value=${options#*"$NEWLINE$option="} && value=${value%%"$NEWLINE"*} && return 0 ;;
        esac
    done
    return 1
}

# The launcher puts git_wrapper_checks.sh here.
# CHECKS

# Runs in a subshell, and exits with $REFUSED to stop the command.
check() {
    NEWLINE='
'
    IFS=$NEWLINE TAB=$(printf '\t') alternative=
    set -f
    PATH=$PATH:/usr/bin:/bin # for sed and the like
    while [ "$1" != "$wrapper_command" ]; do
        case $1 in
        -C) cd -P "${2:-.}" 2>/dev/null && shift || return 0 ;;
        --git-dir) export GIT_DIR="$2" && shift ;;
        --git-dir=*) export GIT_DIR="${1#*=}" ;;
        --work-tree) export GIT_WORK_TREE="$2" && shift ;;
        --work-tree=*) export GIT_WORK_TREE="${1#*=}" ;;
        esac
        shift
    done
    command=$1
    shift
    top=$(ask rev-parse --show-toplevel) || return 0
    common=$(cd -P "$(ask rev-parse --git-common-dir)" && pwd)
    case $command in
    add | stage | commit) check_unseen "$@"; return ;;
    checkout | switch) read_words '-b -B -c -C --create --force-create --orphan --conflict' "$@" ;;
    merge) read_words '-m -F -s -X --message --file --strategy --strategy-option --into-name' "$@" ;;
    rebase) read_words '-s -X -x -C --onto --exec --strategy --strategy-option' "$@" ;;
    cherry-pick | revert) read_words '-m -X --mainline --strategy --strategy-option' "$@" ;;
    stash) read_words '-m --message' "$@" ;;
    restore) read_words '-s --source' "$@" ;;
    worktree) read_words '-b -B --reason --expire' "$@" ;;
    submodule) read_words '-j --jobs --depth --reference' "$@" ;;
    *) read_words '' "$@" ;;
    esac
    has -h --help --abort --continue --skip --quit --edit-todo --show-current-patch --pathspec-from-file && return
    case $command in
    checkout | switch) check_checkout ;;
    restore | reset | merge | rebase | stash | worktree | submodule) "check_$command" ;;
    cherry-pick | revert) require_writable changed_by --no-walk --first-parent -m $operands -- ;;
    apply | am) check_patches ;;
    rm) has --cached -n --dry-run || [ -z "$operands$paths" ] ||
        require_writable ask ls-files --full-name -- $operands $paths ;;
    branch) kind_of_ref=heads && check_deletion ;;
    tag) kind_of_ref=tags && ! has -m && check_deletion ;;
    gc | pack-refs | maintenance) has --auto || check_shared_directory ;;
    refs) [ "${operands%%"$NEWLINE"*}" = migrate ] && is_fixed "$common/config" &&
        refuse "the new format would not reach the repository's configuration. Run the command outside the sandbox" ;;
    esac
}

check_or_exit() {
    (check "$@") </dev/null
    [ $? != $REFUSED ] || exit 1
}

# Git starts `git merge` and the like from its exec path. With ours in that place, they are checked too.
check_what_it_starts() {
    wrapper_programs=$(real --exec-path) || return 0
    export PATH="$wrapper_programs:$PATH" GIT_EXEC_PATH="$wrapper_directory"
}

# `git init` learns whether files can be executable by changing the mode of .git/config. If that is a link to
# the run's copy, it concludes that they cannot.
init_and_exit() {
    wrapper_config=$(ask rev-parse --git-path config) && [ -L "$wrapper_config" ] || return 0
    wrapper_mode=$(ask config --local core.filemode) || return 0
    real "$@"
    wrapper_status=$?
    ask config --local core.filemode "$wrapper_mode"
    exit $wrapper_status
}

find_command() {
    wrapper_command=
    while [ $# -gt 0 ]; do
        case $1 in
        -C | -c | --git-dir | --work-tree | --namespace | --config-env | --attr-source) [ $# = 1 ] || shift ;;
        -*) ;;
        *) wrapper_command=$1 && return ;;
        esac
        shift
    done
}

# Whatever git starts must not find this file again, unless we arrange that.
[ "${GIT_EXEC_PATH-}" != "$wrapper_directory" ] || unset GIT_EXEC_PATH
PATH=:$PATH:
while [ "${PATH#*:"$wrapper_directory":}" != "$PATH" ]; do
    PATH=${PATH%%:"$wrapper_directory":*}:${PATH#*:"$wrapper_directory":}
done
PATH=${PATH#:}
PATH=${PATH%:}
PATH=${PATH:-/usr/bin:/bin}

# If PATH led here, the next git on it is the one that was meant.
wrapper_git=$wrapper_real_git
case $0 in "$wrapper_directory"/*) command -v git >/dev/null && wrapper_git=git ;; esac
case ${0##*/} in git-*) set -- "${0##*/git-}" "$@" ;; esac # git-upload-pack is a link to git

find_command "$@"
guard_hidden_files "$@"
case $wrapper_command in
checkout | switch | restore | reset | merge | rebase | cherry-pick | revert | stash | apply | am | rm | \
    worktree | submodule | branch | tag | gc | pack-refs | maintenance | refs)
    check_or_exit "$@"
    ;;
add | stage | commit) [ -z "$wrapper_partly_seen" ] || check_or_exit "$@" ;;
init) init_and_exit "$@" ;;
pull | bisect) check_what_it_starts ;;
'' | status | diff | log | show | config | fetch | push | grep | rev-* | ls-* | cat-file | *-pack) ;;
*) ask config "alias.$wrapper_command" >/dev/null && check_what_it_starts ;;
esac
exec "$wrapper_git" "$@"
