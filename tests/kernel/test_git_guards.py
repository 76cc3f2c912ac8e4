"""What git's own files decide about a run: what is protected, what is hidden, and what is borrowed."""

import pytest

from support import real_git
from support.account import CODING, SECRET, succeeded


@pytest.fixture
def repository(account):
    real_git.use_in(account).shell("git init -q; echo a >a; git add a; git commit -qm first")
    return account


def test_hooks_and_scripts_from_every_scope_are_protected(repository):
    scripts = ["global/x", "worktree/x", "branch/x", "optional/x", "variable/x", "tools/lint", "tools/clean"]
    for path in (*scripts, "branch.inc", "tools/other"):
        repository.write(path)
    repository.shell(
        """
        git config --global core.hooksPath global; git config --global filter.x.clean 'sh tools/clean'
        git config extensions.worktreeConfig true; git config --worktree core.hooksPath worktree
        git config includeIf.onbranch:later.path ../branch.inc; git config -f branch.inc core.hooksPath branch
        git config core.hooksPath ':(optional)optional'; git config hook.lint.command './tools/lint --fix'
        """
    )
    variables = {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": "core.hooksPath",
        "GIT_CONFIG_VALUE_0": "variable",
    }
    script = f"for path in {' '.join(scripts)} branch.inc tools/other; do touch $path && echo $path; done"
    assert succeeded(repository.run_shell(script, env=variables)) == "tools/other\n"


def test_a_script_that_does_not_exist_yet_is_reported(repository, backend):
    repository.shell("git config --global core.hooksPath hooks; git config core.fsmonitor ./watch")
    succeeded(repository.run_shell("mkdir hooks; touch hooks/pre-commit watch other", *backend))
    (event,) = repository.events("--type", "protected-path-changed")
    assert event["paths"] == [f"{repository.workspace}/{name}" for name in ("hooks", "watch")]


def test_a_configuration_that_cannot_be_read_is_named(repository):
    repository.shell("echo '[broken' >>.git/config")
    assert f"{repository.workspace}/.git/config cannot be read in full" in repository.run_shell("true").stderr


@pytest.mark.parametrize(
    ("set_up", "top"),
    [
        ("git update-index --split-index", "."),
        ("git worktree add -q ../linked", "../linked"),
        ("git update-index --index-version 4 --split-index; git rm -q a; git commit -qm less", "."),
    ],
)
def test_a_commit_keeps_a_hidden_folder_whatever_the_index(repository, set_up, top):
    repository.shell("rm -rf .git; git init -q --object-format=sha256; mkdir private; echo kept >private/x")
    repository.shell(f"git add -A; git commit -qm private; {set_up}")
    script = "echo b >b; git add -A; git commit -qam work; echo c >>b; ! git stash -q; git add -u"
    succeeded(repository.run_shell(script, "--hide", "private", cwd=repository.workspace / top))
    assert repository.shell(f"git -C {top} show --name-status --format=") == "A\tb\n"
    assert repository.shell(f"git -C {top} status --short") == "M  b\n"


@pytest.mark.parametrize("home", ["throwaway", "project"])
def test_git_takes_a_tracked_hidden_file_for_unchanged(repository, home):
    names = [".env", "a b/.env", "it's 100%.sh"]
    for name in names:
        repository.write(name, "A=1\n", 0o755 if name.endswith(".sh") else 0o644)
    repository.shell("git add -A; git commit -qm env; git branch old")
    for name in names:
        repository.write(name, f"A={SECRET}\n", 0o755 if name.endswith(".sh") else 0o644)
    script = """
        cat .env */.env *.sh; git status --short; git diff
        echo b >b; git add -A; git commit -qm b; echo c >>b; git commit -qam c; echo d >>b; git commit -qm d .
        echo e >>b; git stash -q; git stash pop -q; git reset -q --hard; git rebase -qf old
        git init -q /tmp/other; cd /tmp/other; echo own >.env; git add -f .env; git show :.env
    """
    done = repository.run_shell(script, "--hide", "*.sh", "--home", home)
    assert (succeeded(done).split(), done.stderr) == (["own"], "")
    assert repository.shell("git diff --name-status old HEAD") == "A\tb\n"
    assert repository.shell("git diff --name-only").splitlines() == names
    assert SECRET in (repository.workspace / ".env").read_text()


def test_a_committed_env_file_with_crlf_endings_is_no_secret(repository):
    repository.shell("git config --global core.autocrlf true; printf 'A=1\\r\\n' >.env; git add .env")
    assert succeeded(repository.run_shell("git add -A; cat .env")) == "A=1\n"


@pytest.mark.parametrize(
    "set_up",
    [
        "git add -N .env",
        "echo '.env filter=crypt' >.gitattributes; git config filter.crypt.clean 'tr a-z b-za'; git add -A",
        "echo '!.env' >.gitignore",
    ],
)
def test_where_git_cannot_pass_over_a_hidden_file_it_stops(repository, set_up):
    repository.write(".env", SECRET)
    before = repository.shell(f"{set_up}; touch -d tomorrow .env; git ls-files -s .env")
    done = repository.run_shell("git add -A")
    assert done.returncode == 128 and "agent-run: " in done.stderr and "hidden" in done.stderr
    assert repository.shell("git ls-files -s .env") == before


def test_git_works_in_a_clone_that_borrows_its_objects(repository, backend):
    repository.shell(
        "git clone -q --shared . ../first; ln -s first ../link; git clone -q --shared ../link ../second"
    )
    lender, clone = repository.workspace, repository.home / "second"
    script = f"""
        git commit -qm work --allow-empty; git fsck; git log --format=%s
        ! cat {lender}/a {lender}/.git/config
        ! touch {lender}/.git/objects/new
    """
    for count in (1, 2):
        assert succeeded(repository.run_shell(script, *backend, cwd=clone)) == "work\n" * count + "first\n"


def test_an_alternates_file_that_a_run_wrote_opens_nothing(repository, backend):
    repository.shell("git init -q ../private")
    objects = repository.home / "private/.git/objects"
    done = repository.run_shell(f"echo {objects} >.git/objects/info/alternates", *backend)
    assert "objects/info/alternates" in done.stderr
    peek = f"os.listdir('{objects}')"
    assert repository.errno_of(peek, *backend) != "OK"
    assert f"If you trust it, add: --grant read:{objects}" in repository.run_shell("true", *backend).stderr
    succeeded(repository.ctl("gc", "--older-than", "0s"))
    assert repository.errno_of(peek, *backend) != "OK"
    repository.shell("sleep 0.1; touch .git/objects/info/alternates")
    assert repository.errno_of(peek, *backend) == "OK"


def test_only_a_directory_of_objects_can_be_borrowed(repository):
    repository.write(repository.outside / "info/private", SECRET)
    repository.write(repository.outside / "notes", SECRET)
    repository.write(".git/objects/info/alternates", str(repository.outside))
    assert repository.errno_of(f"open('{repository.outside}/notes')", *CODING) == "ENOENT"


@pytest.mark.parametrize("prefix", ["GIT_CONFIG_GLOBAL=/dev/null", "env -i PATH=$PATH"])
def test_a_git_without_the_runs_settings_commits_no_stand_in(repository, prefix):
    repository.shell("echo A=1 >.env; git add .env; git commit -qm env; echo B=2 | tee .env >.env.local")
    git = f"{prefix} git -c user.name=Test -c user.email=test@example.com"
    succeeded(repository.run_shell(f"echo b >b; {git} add -A; {git} commit -qam work"))
    assert repository.shell("git show --name-status --format=") == "A\tb\n"


def test_no_form_of_commit_deletes_a_hidden_folder(repository):
    repository.shell("mkdir private; echo kept >private/x; git add -A; git commit -qm private")
    repository.shell("git config --global alias.ci commit")
    script = """
        echo b >>a; git commit -qm all . || git ci -qm all . || (cd /; git -C "$OLDPWD" commit -qm all .) ||
        git commit -qm one a
    """
    done = repository.run_shell(script, "--hide", "private")
    assert succeeded(done) == "" and done.stderr.count("it would delete private/x") == 3
    assert repository.shell("git show --name-status --format=%s").split() == ["one", "M", "a"]


def test_hooks_of_the_repository_above_the_workspace_are_protected(repository):
    repository.shell("mkdir -p web/hooks; git config core.hooksPath web/hooks")
    for path, errno in {"hooks/pre-commit": "EROFS", "other": "OK"}.items():
        assert repository.errno_of(f"open('{path}', 'w')", *CODING, cwd=repository.workspace / "web") == errno


def test_commands_left_in_an_unfinished_rebase_are_reported(repository):
    done = repository.run_shell("git rebase -q --root -x false -x 'echo later' || :")
    assert f"{repository.workspace}/.git/rebase-merge/git-rebase-todo" in done.stderr


def test_alternates_written_from_a_linked_worktree_open_nothing(repository):
    repository.shell("git init -q ../private; git worktree add -q ../linked")
    objects = repository.home / "private/.git/objects"
    script = f"echo {objects} >{repository.workspace}/.git/objects/info/alternates"
    succeeded(repository.run_shell(script, cwd=repository.home / "linked"))
    assert repository.errno_of(f"os.listdir('{objects}')") == "ENOENT"


def test_a_hidden_file_that_git_passes_over_is_never_committed_blank(repository):
    repository.write(".env", SECRET)
    repository.shell("echo '.env filter=crypt' >.gitattributes; git config filter.crypt.clean 'tr a-z b-za'")
    repository.shell("git add -A; git commit -qm env; git update-index --assume-unchanged .env")
    done = repository.run_shell("echo b >b; git add -A; git commit -qm all . || git commit -qm staged")
    assert succeeded(done) == "" and "agent-run: " not in done.stderr
    assert repository.shell("git show --name-status --format=") == "A\tb\n"


@pytest.mark.parametrize("key", ["core.hooksPath", "init.templateDir"])
def test_a_setting_that_names_the_workspace_leaves_it_writable(repository, key):
    repository.shell("mkdir hooks; touch pre-commit hooks/pre-commit")
    repository.shell(f"git config --global {key} {repository.workspace}")
    hook = "pre-commit" if key == "core.hooksPath" else "hooks/pre-commit"
    succeeded(repository.run_shell(f"touch a new; ! rm {hook}"))


@pytest.mark.parametrize("attribute", ["filter=other", "-filter"])
def test_attributes_that_change_during_the_run_commit_no_stand_in(repository, attribute):
    repository.shell("mkdir deep; echo A=1 >deep/.env; git add -A; git commit -qm env; echo B=2 >deep/.env")
    script = f"""
        echo '* {attribute}' >.gitattributes; echo b >>a
        git add -A || git commit -qm all . || (cd /; git -C "$OLDPWD/deep" commit -qam all) ||
        {{ echo 'a {attribute}' >.gitattributes; git commit -qam all; }}
    """
    done = repository.run_shell(script)
    assert succeeded(done) == "" and done.stderr.count("deep/.env has been given another filter") == 3
    assert repository.shell("git show --name-status --format=") == "M\ta\n"
