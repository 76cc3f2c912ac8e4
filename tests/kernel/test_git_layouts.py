"""Git in worktrees, submodules, subfolders and the other ways in which repositories nest."""

import re
import shlex
import subprocess

import pytest

from support.account import CODING, SECRET, succeeded
from support.repositories import LOCAL, local_settings, quietly, with_remote, with_repository

COMMIT = "echo more >>a; git commit -qam work"


@pytest.fixture
def repository(account):
    return with_repository(account)


@pytest.fixture
def linked(repository):
    repository.shell("git worktree add -q ../linked")
    return repository.home / "linked"


def advised_grants(done):
    return shlex.split(re.search(r"(?i)add: (.*)", done.stderr)[1])


def test_another_worktrees_record_survives(repository, linked, backend):
    repository.shell("git worktree add -q ../dead; rm -r ../dead; cd ../linked; echo 2 >a; git add a")
    repository.shell("cd .git/worktrees/linked; touch -d '100 days ago' index gitdir")
    listed = quietly(repository.run_shell("git worktree list --porcelain", *backend))
    assert listed.count("prunable") == 1
    succeeded(repository.run_shell("git gc -q --prune=now; ! git worktree remove -f ../linked", *backend))
    assert repository.shell("cd ../linked; git status --porcelain; git show :a") == "M  a\n2\n"


def test_what_another_worktrees_own_settings_name_is_protected(repository, linked):
    repository.shell("git config extensions.worktreeConfig true; mkdir hooks; touch included")
    repository.shell(f"git -C {linked} config --worktree include.path $PWD/included")
    repository.shell(f"git -C {linked} config --worktree core.hooksPath ../project/hooks")
    for path, errno in {"included": "EROFS", "hooks/pre-commit": "EROFS", "a": "OK"}.items():
        assert repository.errno_of(f"open('{path}', 'a')", *CODING) == errno


def test_prune_leaves_every_record_whole(repository, linked):
    quietly(repository.run_shell("git worktree prune"))
    repository.shell("git worktree add -q ../dead; rm -r ../dead; touch -d '1 year ago' .git/worktrees/*/*")
    before = repository.shell("ls .git/worktrees/*")
    assert "Prune outside the sandbox" in repository.run_shell("git gc -q; git worktree prune").stderr
    assert repository.shell("ls .git/worktrees/*") == before


def test_a_worktree_that_the_host_adds_during_the_run_survives(repository):
    command = ("--", "sh", "-c", "echo up; read -r word; git gc -q; git worktree prune")
    wrapper, _ = repository.start(*CODING, *command, stdin=subprocess.PIPE)
    repository.shell("git worktree add -q ../late")
    assert "cannot see whether" in wrapper.communicate("\n")[1]
    assert repository.shell("git -C ../late status --porcelain -b") == "## late\n"


def test_worktrees_that_the_run_adds(repository):
    script = f"git worktree add -q .trees/x; (cd .trees/x; {COMMIT}); git worktree remove .trees/x"
    quietly(repository.run_shell(f"{script}; git worktree prune"))
    assert "goes when the run ends" in repository.run_shell("git worktree add -q ../lost").stderr


def test_everyday_work_in_a_linked_worktree(repository, linked):
    push = with_remote(repository)
    repository.shell("touch b; git add b; git commit -qm b")
    script = f"""
        {COMMIT}; git rebase -q main; echo x >a; git stash -q; git stash drop -q
        git branch old; git branch -m old new
        git branch -qd new 2>/tmp/advice || git update-ref -d refs/heads/new
        test ! -s /tmp/advice || grep -q "git update-ref -d refs/heads/new" /tmp/advice
        git push -qu origin linked
    """
    quietly(repository.run_shell(script, *push, cwd=linked))
    assert local_settings(repository)["branch.linked.remote"] == "origin"
    assert repository.shell("git branch --format='%(refname:short)'; git stash list") == "linked\nmain\n"
    assert repository.run_shell("git branch -D main", cwd=linked).returncode == 1  # it is checked out


def test_shared_files_are_changed_only_with_the_grant(repository, linked, backend):
    repository.shell("git branch packed; git pack-refs --all; echo staged >a; git add a")
    before = repository.shell("git for-each-ref; git reflog packed")
    for command in ("gc", "pack-refs --all", "branch -d packed", "worktree add x"):
        done = repository.run_shell(f"git {command}", *backend, cwd=linked)
        assert done.returncode == 1 and f"--grant write:{repository.workspace}/.git" in done.stderr
    succeeded(repository.run_shell("git prune", *backend, cwd=linked))
    assert repository.shell("git for-each-ref; git reflog packed") == before
    granted = ("--grant", f"write:{repository.workspace}/.git")
    succeeded(
        repository.run_shell("git branch -d packed; git gc --prune=now", *granted, *backend, cwd=linked)
    )
    assert repository.shell("git show :a; git fsck --no-dangling") == "staged\n"
    hook = f"open('{repository.workspace}/.git/hooks/pre-commit', 'w')"
    assert repository.errno_of(hook, *CODING, *granted, cwd=linked) == "EROFS"


def test_a_linked_worktree_follows_the_hosts_gc(repository, linked):
    command = ("--", "sh", "-ec", f"{COMMIT}; echo up; read -r word; {COMMIT}")
    wrapper, _ = repository.start(*CODING, *command, stdin=subprocess.PIPE, cwd=linked)
    repository.shell("git gc -q")
    wrapper.communicate("\n")
    assert repository.shell("git log --format=%s linked") == "work\nwork\nfirst\n"


def test_worktrees_inside_a_bare_repository(repository):
    repository.shell(
        "git clone -q --bare . ../bare; cd ../bare; git worktree add -q x; git worktree add -q y"
    )
    succeeded(repository.run_shell(f"{COMMIT}; test ! -e ../y/a", cwd=repository.home / "bare/x"))
    assert repository.shell("git -C ../bare log -1 --format=%s x") == "work\n"


@pytest.fixture
def with_submodule(repository):
    repository.shell(
        f"git clone -q . ../source; git {LOCAL} submodule -q add ../source lib; git commit -qm lib"
    )
    return repository


def test_commit_in_a_submodule(with_submodule):
    script = f"cd lib; git checkout -qb fix --track origin/main; {COMMIT}; cd ..; git commit -qam bump"
    quietly(with_submodule.run_shell(script))
    assert with_submodule.shell("git status --porcelain; git -C lib log -1 --format=%s") == "work\n"
    assert local_settings(with_submodule, "lib")["branch.fix.remote"] == "origin"
    for path in ("lib/hooks/pre-commit", "planted"):
        assert with_submodule.errno_of(f"open('.git/modules/{path}', 'w')", *CODING) == "EROFS"
    succeeded(with_submodule.run_shell("git -C lib config core.fsmonitor planted"))
    assert "core.fsmonitor" not in local_settings(with_submodule, "lib")


def test_another_worktrees_submodules_are_protected(with_submodule):
    with_submodule.shell(
        f"git worktree add -q ../linked; git -C ../linked {LOCAL} submodule -q update --init"
    )
    for name in ("config", "hooks/pre-commit"):
        statement = f"open('.git/worktrees/linked/modules/lib/{name}', 'a')"
        assert with_submodule.errno_of(statement, *CODING) == "EROFS"
    quietly(with_submodule.run_shell(f"cd lib; {COMMIT}", cwd=with_submodule.home / "linked"))


def test_a_submodule_as_the_workspace(with_submodule, backend):
    main = with_submodule.workspace
    quietly(with_submodule.run_shell(f"{COMMIT}; ! cat ../.git/HEAD 2>/dev/null", *backend, cwd=main / "lib"))
    assert with_submodule.shell("git -C lib log -1 --format=%s") == "work\n"
    with_submodule.write(with_submodule.outside / ".git", f"gitdir: {main}/.git/modules/lib")
    peek = f"open('{main}/.git/modules/lib/HEAD')"
    assert with_submodule.errno_of(peek, cwd=with_submodule.outside) == "ENOENT"


def test_a_new_submodule_beside_others_needs_the_grant(with_submodule):
    with_submodule.shell(f"git {LOCAL} submodule -q add ../source two; git commit -qm two")
    with_submodule.shell("git submodule -q deinit two; rm -rf .git/modules/two")
    update, source = f"git {LOCAL} submodule -q update --init", ("--grant", "read:../source")
    assert "--grant write:" in with_submodule.run_shell(update, *source).stderr
    assert with_submodule.shell("ls two; git status --porcelain") == ""
    done = with_submodule.run_shell(update, *source, "--grant", "write:.git/modules")
    assert done.returncode == 0 and "submodule.two.url" in done.stderr and "two/hooks" in done.stderr
    succeeded(with_submodule.run_shell(f"{update}; git -C two checkout -qb work"))
    assert with_submodule.shell("git submodule -q init; ls two; git status --porcelain") == "a\n"


def test_a_sub_agent_in_a_submodule_or_a_worktree(with_submodule):
    with_submodule.shell("git worktree add -q tree")
    code = f"""
        from agent_run import guest
        for top in ("lib", "tree"):
            command, grants = ["sh", "-ec", "{COMMIT}"], ["workspace_rw", "subprocess"]
            assert guest.delegate(command, workspace=top, grants=grants).wait()["exit_code"] == 0
    """
    succeeded(with_submodule.run_python(code, *CODING, "--grant", "delegate"))
    assert (
        with_submodule.shell("for top in lib tree; do git -C $top log -1 --format=%s; done") == "work\n" * 2
    )


def test_a_nested_repository_and_a_bare_one(repository):
    repository.shell("git clone -q --bare . mirror.git; git clone -q mirror.git inner")
    quietly(repository.run_shell(f"cd inner; git checkout -qb b; {COMMIT}; git push -qu origin b"))
    assert local_settings(repository, "inner")["branch.b.remote"] == "origin"
    assert repository.errno_of("open('mirror.git/hooks/update', 'w')", *CODING) == "EROFS"


def test_a_separate_git_directory_is_opened_only_by_its_grant(repository, backend):
    repository.shell(f"git init -q --separate-git-dir {repository.outside}/store")
    done = repository.run_shell("git status", *backend)
    assert done.returncode == 128
    quietly(repository.run_shell(COMMIT, *backend, *advised_grants(done)))


@pytest.fixture
def subfolder(repository):
    repository.shell("mkdir app lib; echo 1 | tee app/a lib/a; git add -A; git commit -qm both")
    repository.shell(
        "git checkout -qb other; echo 2 | tee app/a lib/a; git commit -qam 2; git checkout -q main"
    )
    return repository.workspace / "app"


def test_a_subfolder_gets_its_repository_by_the_grants_that_the_launcher_names(
    repository, subfolder, backend
):
    repository.write(".env", SECRET)
    closed = repository.run_shell("git log", *backend, cwd=subfolder)
    assert closed.returncode == 128 and "git will not work" in closed.stderr
    options = (*backend, *advised_grants(closed))
    script = f"{COMMIT}; git status --short -uno; git log --format=%s -1; cat ../.env 2>/dev/null || :"
    assert quietly(repository.run_shell(script, *options, cwd=subfolder)) == "work\n"
    assert repository.shell("git show --name-status --format=") == "M\tapp/a\n"
    assert "lib/a" in repository.run_shell("git checkout other", *options, cwd=subfolder).stderr
    assert repository.shell("git status --porcelain -b -uno") == "## main\n"


def test_a_subfolder_with_only_the_git_directory_deletes_nothing_that_it_cannot_see(repository, subfolder):
    script = """
        export GIT_DISCOVERY_ACROSS_FILESYSTEM=1
        echo more >>a; git add .; git commit -qm work
        for command in 'commit -qam all' 'add -A' 'add -u' 'stash' 'checkout other'; do
            git $command && exit 1
        done
        git rm -q a; git commit -qm removed; git gc -q
    """
    repository.shell("git worktree add -q ../linked; touch -d '1 year ago' .git/worktrees/*/*")
    done = repository.run_shell(script, "--grant", "write:../.git", cwd=subfolder)
    assert done.returncode == 0 and done.stderr.count("was not started") == 5, done.stderr
    assert advised_grants(done) == ["--grant", f"read:{repository.workspace}"]
    history = repository.shell(
        "git log -2 --name-status --format=; git status -s; git -C ../linked status -s"
    )
    assert history == "D\tapp/a\nM\tapp/a\n"


def test_a_folder_that_the_repository_does_not_track_gets_no_advice(repository):
    quietly(repository.run_shell("true", cwd=repository.write("scratch/file").parent))
