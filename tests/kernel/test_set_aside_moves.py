"""Putting protected paths back leaves moved and deleted repositories whole, and is not led astray."""

import os

import pytest

from support.set_aside import PLANT, contents, events, git_runs_a_plant, kept, run, with_repository

SUBMODULE = """git clone -q . ../library; git -c protocol.file.allow=always submodule add -q ../library sub
    git commit -qm sub"""
NESTED = """git clone -q . nested; cd nested; mkdir .vscode own; echo task >.vscode/tasks.json
    echo : >own/pre-push; git config core.hooksPath own"""


@pytest.fixture
def repository(me):
    return with_repository(me)


def test_what_git_moves_stays_moved_and_works(repository):
    repository.shell(f"{SUBMODULE}; git worktree add -q linked; git init -q --bare a.git")
    moving = "mkdir deep; git mv sub deep/sub; git worktree move linked deep/linked; mv a.git b.git"
    run(repository, moving)
    assert sorted(os.listdir(repository.workspace)) == [".git", ".gitmodules", "a", "b.git", "deep"]
    assert not repository.events("--type", "protected-path-changed")
    assert (
        repository.shell("git worktree prune; git -C deep/linked status -s; git -C deep/sub status -s") == ""
    )


def test_a_move_hides_no_plant_and_takes_no_protected_place(repository):
    repository.shell(f"{SUBMODULE}; mkdir -p src/.vscode; echo own >src/.vscode/tasks.json; {NESTED}")
    before = contents(repository.workspace / "src/.vscode")
    script = """git mv sub moved; plant x; git -C moved config core.fsmonitor ../x
        mv nested/.git src; rm -r nested; plant src/.vscode/tasks.json"""
    run(repository, script)
    assert contents(repository.workspace / "src/.vscode") == before
    assert not git_runs_a_plant(repository, "moved")
    assert repository.shell("git -C moved rev-parse --show-toplevel") == f"{repository.workspace}/moved\n"


def test_a_working_tree_takes_its_protected_paths_along(repository):
    repository.shell(f"{SUBMODULE}; {NESTED}")
    run(repository, "mv nested moved; plant moved/own/post-commit; git submodule deinit -q sub")
    assert not (repository.workspace / "nested").exists() and not os.listdir(repository.workspace / "sub")
    assert os.listdir(repository.workspace / "moved/own") == ["pre-push"]
    run(repository, "rm -rf moved")
    assert not (repository.workspace / "moved").exists()
    assert "task\n" in [path.read_text() for path in kept(repository)]


def test_a_repository_that_is_made_anew_keeps_its_format(repository):
    repository.shell("git clone -q . nested")
    anew = "rm -rf nested; git init -q --object-format=sha256 nested"
    run(repository, f"{anew}; git -C nested commit -qm new --allow-empty")
    assert repository.shell("git -C nested log --format=%s") == "new\n"


def test_old_files_that_are_renamed_into_place_are_set_aside(repository):
    repository.shell(f"{PLANT} git config core.hooksPath tools/hooks; plant staged/hooks/post-commit")
    run(repository, "mv staged tools")
    assert not git_runs_a_plant(repository)


def test_a_planted_include_cannot_have_other_files_set_aside(repository):
    repository.shell("git config include.path ../local.inc; mkdir src")
    run(repository, r"echo work >src/a; printf '[core]\nhooksPath = src\n' >local.inc")
    assert repository.shell("cat src/a; test ! -e local.inc") == "work\n"


def test_a_submodules_repository_behind_a_false_one(repository):
    script = """git clone -q --bare . .git/modules/a/b; touch .git/modules/a/HEAD
        git -C .git/modules/a/b config core.bare false; plant .git/modules/a/b/hooks/post-checkout
        git config -f .gitmodules submodule.a/b.path sub; git config -f .gitmodules submodule.a/b.url $PWD
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub; git add .gitmodules"""
    run(repository, script)
    repository.shell("git submodule update -q --init; test -e sub/a")
    assert not git_runs_a_plant(repository)


def test_a_new_repository_cannot_check_out_into_the_hooks(repository):
    script = """git clone -q . new; cd new; plant post-commit; git add .; git commit -qm hook
        git config core.worktree ../../.git/hooks"""
    run(repository, script)
    repository.shell("git -C new reset -q --hard")
    assert not git_runs_a_plant(repository)


def test_broken_repositories_are_no_shelter_and_no_flood(repository):
    script = r"""mkdir b c d e; printf 'gitdir: a\0b' >b/.git; mkfifo c/.git; ln -s .git d/.git
        git init -q f; printf 'a\0' >f/.git/commondir
        git init -q g; printf '[core]\nworktree=a\0b' >g/.git/config
        for n in $(seq 80); do mkdir -p r$n/.git; echo '[core]fsmonitor=x' >r$n/.git/config; done
        git init -q new; plant new/.git/hooks/post-commit"""
    assert len(run(repository, script).stderr.splitlines()) < 60
    assert not git_runs_a_plant(repository, "new") and not events(repository, "unsearched")


def test_a_directory_that_git_can_enter_but_not_list_is_no_shelter(user):
    script = """git clone -q . closed/new; plant x; git add closed/new 2>/dev/null
        git -C closed/new config core.fsmonitor $PWD/x; chmod 111 closed/new closed"""
    run(with_repository(user), script)
    assert not git_runs_a_plant(user) and not events(user, "unsearched")


def test_settings_too_large_for_the_search_are_no_shelter(repository):
    repository.shell("git config core.hooksPath not-yet")
    script = """for n in $(seq 24); do git init -q r$n; truncate -s 15M r$n/.git/config; done
        plant not-yet/post-commit"""
    run(repository, script)
    assert not git_runs_a_plant(repository) and not events(repository, "unsearched")


def test_nothing_is_left_in_the_state_directory_if_nothing_is_kept(repository):
    run(repository, "rm .git/hooks/pre-commit")
    assert events(repository) and not list(repository.state.glob("v1/*/set-aside/*"))
