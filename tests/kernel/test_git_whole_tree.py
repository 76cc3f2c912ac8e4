"""A git command that would change a protected file fails before it has changed anything."""

import pytest

from support.account import succeeded
from support.repositories import LOCAL, quietly, with_repository

# `other` changes protected files and `plain` does not. `main` has moved on from both.
BRANCHES = """
    mkdir .vscode src; echo 1 | tee .mcp.json .vscode/tasks.json src/b z; git add -A; git commit -qm base
    git checkout -qb other; echo 2 | tee a .mcp.json .vscode/tasks.json z; git commit -qam other
    git format-patch -1 --stdout >../other.patch; mv ../other.patch .git
    git checkout -qb plain main; echo 3 >z; git commit -qam plain
    git checkout -qb adds main; touch .vscode/new; echo 4 >z; git add -A; git commit -qm adds
    git checkout -q main; echo 5 >src/b; git commit -qam main
    git update-ref refs/remotes/origin/far other; git remote add origin .; git config alias.co checkout
"""
STATE = "git status --porcelain -b; git for-each-ref; git stash list; cat a z .mcp.json; ls .git .vscode"


@pytest.fixture
def repository(me):
    return with_repository(me, BRANCHES + "git fetch -q . main; git update-ref ORIG_HEAD HEAD")


def each_is_refused(repository, commands):
    before = repository.shell(STATE)
    script = "".join(
        f"( {command} ) >out 2>&1 && echo passed; grep -c 'was not started' out || :\n"
        for command in commands
    )
    results = succeeded(
        repository.run_shell(script.replace(">out", ">/tmp/out").replace(" out", " /tmp/out"))
    )
    assert dict(zip(commands, results.splitlines(), strict=False)) == dict.fromkeys(commands, "1")
    assert repository.shell(STATE) == before


def test_commands_that_would_change_a_protected_file(repository):
    each_is_refused(
        repository,
        [
            "git checkout other", "git checkout -qf other", "git checkout -bnew other", "git checkout far",
            "git checkout adds", "git checkout other -- .", "git checkout --track origin/far",
            "git switch -c new other", "git switch --orphan new", "git switch --detach other",
            "git merge other", "git merge -m message --no-ff other", "git pull --no-rebase . other",
            "git rebase other", "git rebase main other", "git rebase --onto other HEAD~",
            "git pull -r . other",
            "git reset --hard other", "git reset --keep other", "git restore -s other .",
            "git cherry-pick other", "git cherry-pick main..other", "git revert HEAD~", "git rm -rq .",
            "git am .git/other.patch", "git apply .git/other.patch",
            "git co other", "git -C src -c a.b=c checkout other", "cd src; /usr/bin/git checkout other",
            "bash -lc 'git checkout other'",
        ],
    )  # fmt: skip


def test_a_protected_file_with_the_persons_own_edits(repository):
    repository.shell("echo stashed | tee a .mcp.json; git stash -q; echo mine | tee a .vscode/tasks.json")
    commands = ["git stash", "git stash push -m text", "git stash pop", "git reset --hard", "git checkout ."]
    each_is_refused(repository, [*commands, "git restore .", "git rebase --autostash plain"])
    quietly(
        repository.run_shell(
            "git stash push -q -- . ':!.vscode'; git checkout -q plain; git stash pop -q >/dev/null"
        )
    )
    assert repository.shell("git status --porcelain") == " M .vscode/tasks.json\n M a\n"


def test_a_protected_directory_that_git_does_not_track(repository):
    repository.shell("mkdir .claude; echo mine | tee .claude/settings.json a new")
    each_is_refused(repository, ["git stash -u", "cd src; git stash push --all"])
    quietly(repository.run_shell("git stash push -qu -- . ':!.claude'"))
    assert repository.shell("git status --porcelain") == "?? .claude/\n"


def test_the_advice_names_the_files_and_a_grant_that_works(repository):
    done = repository.run_shell("git checkout adds")
    grant = f"write:{repository.workspace}/.vscode"
    assert done.returncode == 1 and ".vscode/new" in done.stderr and f"--grant {grant}" in done.stderr
    succeeded(repository.run_shell("git checkout adds", "--grant", grant))
    assert repository.shell("git status --porcelain -b") == "## adds\n"


def test_other_commands_behave_as_outside(repository):
    script = """
        git checkout -q plain; git co -q -; git switch -qc work; git checkout other -- a; git restore -SW a
        echo x >a; git stash -q; git stash pop -q >/dev/null; git reset -q --hard; git rebase -q plain
        git checkout -q main; git pull -q --no-rebase . work >/dev/null; git reset -q --hard HEAD~
        git cherry-pick plain >/dev/null; git revert --no-edit HEAD >/dev/null; git rm -q z; git commit -qm rm
        git reset -q other; git reset -q ORIG_HEAD; git clone -q --no-local . /tmp/clone
        name='a b' git -c alias.show-name='!echo "$name" "$PATH"' show-name | cut -c1-3
        echo hello | git hash-object --stdin; git nonsense 2>/dev/null || echo $?
    """
    assert quietly(repository.run_shell(script)) == "a b\nce013625030ba8dba906f756967f9e9ca394464a\n1\n"
    assert repository.shell("git status --porcelain") == ""


def test_a_git_from_elsewhere_on_the_path_is_checked_too(repository):
    repository.write(repository.outside / "bin/git", '#!/bin/sh\nexec /usr/bin/git "$@"\n', mode=0o755)
    repository.environment["PATH"] = f"{repository.outside}/bin:{repository.environment['PATH']}"
    each_is_refused(
        repository, ["git checkout other", "git pull --no-rebase . other", "/usr/bin/git co other"]
    )
    quietly(repository.run_shell("git checkout -q plain"))


def test_git_is_found_however_a_tool_starts_it(repository, backend):
    script = """
        git=$(command -v git); ln -s "$git" "$TMPDIR/git"
        "$TMPDIR/git" branch --show-current
        timeout 20 env PATH="${git%/git}" git checkout -q plain
        env PATH=/nowhere "$git" branch --show-current
        env PATH=/nowhere "$git" checkout -q main
    """
    assert quietly(repository.run_shell(script, *backend)) == "main\nplain\n"


def test_odd_names_stay_text(me):
    me.workspace = me.workspace.rename(me.home / "it's $(a) *")
    with_repository(
        me, "mkdir .vscode; git checkout -qb b; echo >'.vscode/\"é\n'; git add -A; git commit -qm b"
    )
    assert "was not started" in me.run_shell("git checkout main").stderr


def test_a_submodule_is_not_half_removed(repository):
    repository.shell(f"git {LOCAL} submodule -q add ./ lib; git commit -qm lib")
    each_is_refused(repository, ["git rm lib", "git submodule deinit -f lib", "git submodule deinit --all"])


def test_a_protected_file_in_a_submodule(repository):
    repository.shell(f"git {LOCAL} submodule -q add ./ lib; git commit -qm lib; git branch before")
    repository.shell(
        "git -C lib checkout -q other; git commit -qam bump; git checkout -q --recurse-submodules before"
    )
    each_is_refused(repository, ["git checkout --recurse-submodules main"])
    quietly(repository.run_shell("git checkout -q main"))
    each_is_refused(repository, ["git submodule update"])
