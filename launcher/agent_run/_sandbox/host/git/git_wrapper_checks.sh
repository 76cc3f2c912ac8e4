# What each git command would change. git_wrapper.sh takes this in, and has sorted the command's words already.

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
        alternative="To stash the rest, put this after the options of git stash push: -- . ':!PATH'"
        require_writable differing --cached -- "$@" $paths
        has -S --staged && return
        require_writable differing -- "$@" $paths
        set -- "$@" $paths
        [ $# != 0 ] || set -- :/
        has -u --include-untracked && require_writable ask ls-files --full-name -o --exclude-standard -- "$@"
        has -a --all && require_writable ask ls-files --full-name -o -- "$@"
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

# Prints the files that `git add` or `git commit` would take out of the index.
removed_by() {
    export LC_ALL=C
    if [ "$command" = commit ]; then
        ask commit --dry-run --porcelain -z "$@" | tr '\0' '\n' | sed -n 's/^D. //p'
    else
        ask add --dry-run "$@" | sed -n "s/^remove '\(.*\)'\$/\1/p"
    fi
}

# Git takes a file that the run cannot see for a deleted one.
check_unseen() {
    [ "$top" = "$wrapper_partly_seen" ] || return 0
    for path in $(removed_by "$@" | only_fixed); do
        [ -z "$(ask ls-files -- ":(top,literal)$path")" ] ||
            refuse "it would delete $path, which this run cannot see. Name the paths to $command, or launch \
with --grant read:$top"
    done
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
            echo "agent-run: this worktree is outside the workspace, and goes when the run ends. Its commits \
stay. Remove it before then, or its branch stays checked out until you run: git worktree prune" >&2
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
Run the command outside the sandbox, or launch with --grant write:$common${alternative:+. $alternative}"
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
        alternative="To delete it here, merged or not, run: git update-ref -d refs/$kind/$1"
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
