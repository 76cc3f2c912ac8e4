#!/bin/sh
# agent-run puts this in front of git. Git goes on when it cannot replace a file, and leaves the tree half on
# one commit and half on another. So a command that would meet a read-only file is refused before it starts.
# This prevents accidents. It is no protection: the mounts are.

# The launcher defines these here:
#   wrapper_directory   the directory that holds this file
#   wrapper_system_git  where /usr/bin/git has gone, if this file has taken its place
#   locate PATH         sets `place` to open (writable), fixed (the run cannot replace it) or private
#   guard_hidden_files keeps hidden files out of commits (see _policy/git_hidden.py)
# DEFINITIONS

REFUSED=77
case $0 in "$wrapper_directory"/*) wrapper_git=git ;; *) wrapper_git=$wrapper_system_git ;; esac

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
${alternative}Run the command outside the sandbox${grants:+, or launch with ${grants% }}"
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

# Reads a listing of a tree or of the index, and prints what checking out its submodules would change.
changed_in_submodules() {
    ask "$@" | sed -n "s/^160000 \(commit \)*\([0-9a-f]*\)[ 0-9]*$TAB/\2 /p" | while IFS=' ' read -r id module; do
        [ -e "$top/$module/.git" ] || continue
        (cd "$top/$module" && differing HEAD "$id" --) | while IFS= read -r path; do
            printf '%s\n' "$module/$path"
        done
    done
}

check_recursion() {
    has --no-recurse-submodules && return
    if has --recurse-submodules || [ "$(ask config --type=bool submodule.recurse)" = true ]; then
        require_writable changed_in_submodules ls-tree -r --full-tree "$1"
    fi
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

check_autostash() {
    has --no-autostash && return
    if has --autostash || [ "$(ask config --type=bool "$command.autoStash")" = true ]; then
        require_writable differing HEAD --
    fi
}

check_checkout() {
    has -p --patch && return
    [ "$command" = switch ] && has --orphan && require_writable ask ls-tree -r --full-tree --name-only HEAD
    set -- $operands
    target=${1-HEAD}
    if ! is_commit "$target"; then # git makes a local branch from a remote one of that name
        target=$(ask for-each-ref --count=1 --format='%(refname)' "refs/remotes/*/$target")
    fi
    if [ -z "$target" ] || { [ $# = 0 ] && [ -n "$paths" ]; }; then
        [ "$command" = switch ] || require_writable differing -- "$@" $paths
    elif [ $# -gt 1 ] || [ -n "$paths" ]; then
        shift
        require_writable differing --diff-filter=a "$target" -- "$@" $paths
    elif has -f --force --discard-changes; then
        require_writable differing "$target" --
        check_recursion "$target"
    else
        require_writable differing HEAD "$target" --
        check_recursion "$target"
    fi
}

check_restore() {
    has -p --patch && return
    source=
    if has -S --staged; then has -W --worktree || return 0 && source=HEAD; fi
    has -s --source && source=$value
    require_writable differing $source -- $operands $paths
}

check_reset() {
    set -- $operands
    if has --hard; then require_writable differing "${1-HEAD}" --; fi
    if has --merge --keep; then require_writable differing HEAD "${1-HEAD}" --; fi
    if has --hard --merge --keep; then check_recursion "${1-HEAD}"; fi
}

# What the other side has changed, unless this side has the same content already.
brought_by() {
    { differing "HEAD...$1" -- || differing --diff-filter=d HEAD "$1" --; } | only_fixed |
        while IFS= read -r path; do differing HEAD "$1" -- ":(top,literal)$path"; done
}

check_merge() {
    has -s --strategy && [ "$value" = ours ] && return
    check_autostash
    for other in ${operands:-@{upstream\}}; do require_writable brought_by "$other"; done
}

check_rebase() {
    set -- $operands
    if has --root; then
        require_writable changed_by "${1-HEAD}" --
        return
    fi
    upstream=${1-@{upstream\}} branch=${2-HEAD}
    onto=$upstream
    has --onto && onto=$value
    has --keep-base && onto=$upstream...$branch
    case $onto in *...*) onto=$(ask merge-base "${onto%...*}" "${onto#*...}") ;; esac
    check_autostash
    require_writable differing HEAD "$branch" --
    if ! has --onto -i --interactive -f --force-rebase --no-ff -x --exec --signoff --autosquash; then
        ask merge-base --is-ancestor "$onto" "$branch" && return
    fi
    require_writable differing HEAD "$onto" --
    require_writable changed_by "$upstream..$branch" --
}

check_stash() {
    set -- $operands
    action=${1-push}
    [ $# = 0 ] || shift
    case $action in
    push | save)
        has -p --patch && return
        [ "$action" = push ] || set --
        alternative="To stash the rest, leave it out: git stash push -- . ':!PATH'. "
        require_writable differing --cached -- "$@" $paths
        has -S --staged && return
        require_writable differing -- "$@" $paths
        set -- "$@" $paths
        has -u --include-untracked && require_writable ask ls-files --full-name -o --exclude-standard -- "${@-:/}"
        has -a --all && require_writable ask ls-files --full-name -o -- "${@-:/}"
        ;;
    pop | apply | branch)
        [ "$action" != branch ] || [ $# = 0 ] || shift
        stash=${1-0}
        case $stash in *[!0-9]*) ;; *) stash="stash@{$stash}" ;; esac
        [ "$action" != branch ] || require_writable differing HEAD "$stash^" --
        require_writable differing "$stash^" "$stash" --
        require_writable ask ls-tree -r --full-tree --name-only "$stash^3"
        ;;
    esac
}

patched_by() { ask apply --numstat "$1" </dev/null | cut -f3-; }

check_patches() {
    has --cached --check --stat --numstat --summary && return
    for patch in $operands; do
        if [ -f "$patch" ]; then require_writable patched_by "$patch"; fi
    done
}

check_worktree() {
    set -- $operands
    case ${1-} in
    add)
        check_shared_directory
        locate "$(cd "$(dirname "${2-.}")" 2>/dev/null && pwd -P)/$(basename "${2-.}")"
        [ "$place" != private ] ||
            echo "agent-run: this worktree is outside the workspace, and goes when the run ends. Commits stay" >&2
        ;;
    remove | move)
        if [ -e "${2-}/.git" ] && is_fixed "$(cd "$2" && pwd -P)/.git"; then
            refuse "this run cannot remove or move the worktree $2. Run the command outside the sandbox"
        fi
        ;;
    prune) # a worktree that the host has added since the run began looks deleted from here
        has -n --dry-run && return
        for tree in $(ask worktree list --porcelain | sed -n -e '/^worktree /h' -e '/^prunable/{g;s/^worktree //p;}'); do
            locate "$tree/.git"
            [ "$place" != fixed ] || refuse "this run cannot delete the record of $tree. Prune outside the sandbox"
            [ "$place" = open ] || refuse "this run cannot see whether the worktree $tree still exists. \
Prune outside the sandbox or, if you deleted it here, run: git worktree remove $tree"
        done
        ;;
    esac
}

check_shared_directory() {
    is_fixed "$common/gc.pid" || return 0
    refuse "it would write in $common, which other worktrees share. \
${alternative}Run the command outside the sandbox, or launch with --grant write:$common"
}

# A packed branch or tag is deleted by writing the file that holds them all.
check_deletion() {
    has -d -D --delete -m -M --move || return 0
    [ -n "$operands" ] && is_fixed "$common/gc.pid" || return 0
    set -- $operands
    if has -m -M --move; then
        if [ $# = 1 ]; then set -- "$(ask branch --show-current)"; else set -- "$1"; fi
    fi
    has -r --remotes && kind=remotes || kind=$kind_of_ref
    for name; do
        if cut -s -d' ' -f2 "$common/packed-refs" 2>/dev/null | grep -qxF "refs/$kind/$name"; then
            check_shared_directory
        fi
    done
    [ -L "$common/packed-refs" ] || [ -d "$common/reftable" ] || check_shared_directory
    has -d -D --delete && [ -L "$common/packed-refs" ] || return 0
    case $(real version) in *' 2.'[1-3]?.* | *' 2.4'[0-3].*) # these write it for any ref
        alternative="This works here, but does not check that it is merged: git update-ref -d refs/$kind/$1. "
        check_shared_directory
        ;;
    esac
}

not_cloned() {
    for module in $(ask submodule status -- "$@" | sed -n 's/^-[0-9a-f]* //p'); do
        [ -e "$module/.git" ] || printf '%s\n' "$module"
    done
}

check_submodule() {
    set -- $operands
    action=${1-}
    [ $# = 0 ] || shift
    modules=$(ask rev-parse --absolute-git-dir)/modules
    case $action in
    deinit)
        if has --all; then set -- :/; fi
        require_writable ask ls-files --full-name -- "$@" $paths
        return
        ;;
    update)
        has --remote || require_writable changed_in_submodules ls-files --stage --full-name -- "$@" $paths
        has --init && [ -n "$(not_cloned "$@" $paths)" ] || return 0
        ;;
    add) ;;
    *) return 0 ;;
    esac
    is_fixed "$modules/." || return 0
    refuse "a new submodule's hooks and configuration would be put in $modules, where your own git trusts them. \
Run the command outside the sandbox, or launch with --grant write:$modules"
}

# Runs in a subshell, and exits with $REFUSED to stop the command.
check() {
    NEWLINE='
'
    IFS=$NEWLINE TAB=$(printf '\t') alternative=
    set -f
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

# Git starts `git merge` and the like from its exec path. With ours in that place, they are checked too.
check_what_it_starts() {
    wrapper_programs=$(real --exec-path) || return 0
    export PATH="$wrapper_programs:$PATH" GIT_EXEC_PATH="$wrapper_directory"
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
while :; do
    case $PATH in
    "$wrapper_directory":*) PATH=${PATH#*:} ;;
    *:"$wrapper_directory":*) PATH=${PATH%%:"$wrapper_directory":*}:${PATH#*:"$wrapper_directory":} ;;
    *) break ;;
    esac
done
case ${0##*/} in git-*) set -- "${0##*/git-}" "$@" ;; esac # git-upload-pack is a link to git

find_command "$@"
guard_hidden_files "$@"
case $wrapper_command in
checkout | switch | restore | reset | merge | rebase | cherry-pick | revert | stash | apply | am | rm | \
    worktree | submodule | branch | tag | gc | pack-refs | maintenance | refs)
    (check "$@") </dev/null
    [ $? != $REFUSED ] || exit 1
    ;;
pull | bisect) check_what_it_starts ;;
'' | status | diff | log | show | add | commit | config | fetch | push | grep | rev-* | ls-* | cat-file | *-pack) ;;
*) ask config "alias.$wrapper_command" >/dev/null && check_what_it_starts ;;
esac
exec "$wrapper_git" "$@"
