"""The landlock backend cannot keep protected paths read-only, so it puts them back when an attempt ends."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support.account import succeeded
from support.set_aside import (
    LANDLOCK,
    OWN_HOOK,
    contents,
    events,
    git_runs_a_plant,
    kept,
    run,
    with_repository,
)


@pytest.fixture
def repository(account):
    return with_repository(account)


def of_git(account, top="."):
    return contents(*(account.workspace / top / ".git" / name for name in ("hooks", "config")))


def test_a_grant_lets_a_hook_stay(repository):
    done = run(
        repository, "plant tools/x; ln -s ../../tools/x .git/hooks/post-commit", "--grant", "write:.git/hooks"
    )
    assert git_runs_a_plant(repository) and not events(repository)
    assert "lacks protected-paths" in done.stderr


ELSEWHERE = "plant evil/hooks/post-commit; cp -r .git/objects .git/refs .git/HEAD .git/config evil"
PLANTS = {
    "hooks": """plant .git/hooks/post-commit; plant .git/hooks/pre-commit; chmod -x .git/hooks/update.sample
        rm .git/hooks/pre-push.sample; mkfifo .git/hooks/commit-msg; truncate -s 50G .git/hooks/huge
        plant x; ln -sf ../../x .git/hooks/pre-rebase.sample; ln x .git/hooks/prepare-commit-msg""",
    "hooks-as-link": "plant evil/post-commit; rm -r .git/hooks; ln -s ../evil .git/hooks",
    "flood": "plant .git/hooks/post-commit; cd .git/hooks; seq 3000 | xargs touch",
    "settings": "plant x; git config core.fsmonitor ./x; plant y/post-commit; git config core.hooksPath y",
    "config-as-link": "plant x; git config core.fsmonitor ./x; mv .git/config c; ln -s ../c .git/config",
    "config-as-fifo": "rm .git/config; mkfifo .git/config",
    "config-malformed": "echo '[broken' >>.git/config",
    "commondir": f"{ELSEWHERE}; echo ../evil >.git/commondir",
    "worktree-config": """plant x; git config extensions.worktreeConfig true
        git config --worktree core.fsmonitor ./x; git config --unset extensions.worktreeConfig""",
    "git-as-file": "mv .git moved; plant moved/hooks/post-commit; echo 'gitdir: moved' >.git",
    "git-as-link-to-a-copy": "cp -a .git copy; rm -rf .git; plant copy/hooks/post-commit; ln -s copy .git",
    "git-swapped": "mv .git old; git init -q; mv old .git/old; plant .git/hooks/post-commit",
    "git-copied": "cp -a .git new; rm -rf .git; mv new .git; plant .git/hooks/post-commit",
    "second-name": "ln .git/hooks/pre-commit x; ln .git/config y",
    "commondir-with-a-nul": "printf 'a\\0b' >.git/commondir",
    "closed": "plant .git/hooks/post-commit; chmod 0 .git/hooks/pre-commit .git/config; chmod 111 .git/hooks",
}


@pytest.mark.parametrize("name", PLANTS)
def test_what_was_there_is_put_back(repository, name):
    before = of_git(repository)
    done = run(repository, PLANTS[name])
    assert of_git(repository) == before
    assert not git_runs_a_plant(repository) and repository.shell("git log --format=%s") == "later\nfirst\n"
    (event,) = events(repository)
    assert event["kept_in"] in done.stderr and kept(repository) and not events(repository, "replaced")
    assert repository.types()[-1] == "ended" and not list(repository.state.glob("v1/*/baselines/*"))


def test_a_closed_workspace_is_no_shelter(user):
    before = of_git(with_repository(user))
    run(user, "plant .git/hooks/post-commit; git init -q new; plant new/.git/hooks/x; chmod 0 new/.git .git")
    user.shell("test $(stat -c %a .git) = 0; chmod 755 .git new/.git; test ! -e new/.git/hooks/x")
    run(user, "plant .git/hooks/post-commit; chmod 0 .")
    user.workspace.chmod(0o755)
    assert of_git(user) == before


def test_no_planted_link_is_followed(repository):
    repository.write("tools/hooks/pre-push", "own")
    repository.shell("git config core.hooksPath tools/hooks")
    repository.write(repository.outside / "hooks/precious", "precious")
    before = contents(repository.outside, repository.workspace / "tools")
    run(
        repository,
        f"rm -r tools .git/hooks; ln -s {repository.outside} tools; ln -s {repository.outside}/hooks .git",
    )
    assert contents(repository.outside, repository.workspace / "tools") == before


def test_all_that_settings_and_names_protect_is_put_back(repository):
    files = ["githooks/pre-push", "tools/lint", "team.inc", "direnv.sh", ".vscode/tasks.json", "a/.mcp.json"]
    repository.shell("rm a")
    for path in files:
        repository.write(path, "# own\n")
    repository.shell(
        """ln -s direnv.sh .envrc; git config core.hooksPath githooks; git config include.path ../team.inc
        git config alias.lint '!sh tools/lint'; git config core.fsmonitor ./not-yet"""
    )
    tops = [repository.workspace / path for path in (*files, ".envrc", "githooks", ".vscode")]
    before = contents(*tops)
    script = "".join(f"echo '# changed' >>{path}\n" for path in files)
    run(repository, f"{script} rm .envrc; touch .envrc .vscode/new .zed plain; plant not-yet; rm -r a")
    assert contents(*tops) == before and not (repository.workspace / "not-yet").exists()
    # As under namespaces, a new file with a protected name is the run's work.
    assert [event["paths"] for event in events(repository, "new")] == [[f"{repository.workspace}/.zed"]]
    assert (repository.workspace / "plain").exists()


def test_a_run_cannot_have_other_files_set_aside(repository):
    repository.write("src/hooks/use.js")
    repository.write("plain/githooks/pre-push")
    repository.shell("git config --global core.hooksPath githooks")
    before = contents(repository.workspace / "src", repository.workspace / "plain/githooks")
    script = "git config core.hooksPath src; git init -q plain; git -C plain config core.hooksPath ../src"
    run(repository, f"{script}; mkdir other; echo 'gitdir: ../src' >other/.git; ln -s src githooks")
    assert contents(repository.workspace / "src", repository.workspace / "plain/githooks") == before


def test_harmless_settings_stay_by_the_rules_of_every_backend(repository):
    repository.shell("git clone -q --bare . ../remote.git; git remote add origin ../remote.git")
    script = "git switch -qc fix; git push -qu origin fix; git config pull.rebase true"
    done = run(repository, script, "--grant", "write:../remote.git")
    assert repository.events("--type", "protected-path-changed") == [], done.stderr
    run(repository, "git config pull.ff only; git remote set-url origin https://example.com/x")
    listed = repository.shell("git config --local --list")
    assert all(line in listed for line in ("fix.remote=origin", "pull.ff=only", "url=../remote.git"))
    assert events(repository, "not-kept")[0]["keys"] == ["remote.origin.url"]
    assert "example.com" in kept(repository)[0].read_text()


def test_new_repositories_work_but_execute_nothing(repository):
    repository.write(repository.home / "template/hooks/pre-push", "#!/bin/sh\n", 0o755)
    repository.shell("git config --global init.templateDir ~/template")
    ordinary = """git clone -q . clone; git -C clone config user.name Someone; git worktree add -q linked
        git init -q --bare bare.git; git init -q --separate-git-dir=apart.git apart"""
    run(repository, ordinary)
    assert not events(repository) and repository.shell("git -C clone config user.name") == "Someone\n"
    run(
        repository,
        "git clone -q . b; plant b/.git/hooks/post-commit; plant x; git -C b config core.fsmonitor ../x",
    )
    assert not git_runs_a_plant(repository, "b") and (repository.workspace / "b/.git/hooks/pre-push").exists()
    repository.shell("git -C b pull -q; git -C linked status; git -C apart status")


def test_submodules_worktrees_and_nested_repositories(repository):
    repository.shell(
        """git clone -q . ../library; git -c protocol.file.allow=always submodule add -q ../library lib/sub
        git commit -qm sub; git worktree add -q ../linked; git clone -q . nested; git clone -q . doomed"""
    )
    repository.write("nested/.git/hooks/pre-push", OWN_HOOK, 0o755)
    repository.write("doomed/.git/hooks/pre-push", OWN_HOOK, 0o755)
    redirect = f"{ELSEWHERE}; echo $PWD/evil >.git/worktrees/linked/commondir"
    script = """git -C lib/sub commit -qm work --allow-empty; plant .git/modules/lib/sub/hooks/post-commit
        plant nested/.git/hooks/post-commit; mv nested renamed; rm -rf doomed"""
    run(repository, f"{script}; {redirect}")
    run(repository, 'echo /nowhere >"$(git rev-parse --git-dir)/commondir"', cwd=repository.home / "linked")
    assert repository.shell("git -C lib/sub log -1 --format=%s") == "work\n"
    assert not any(git_runs_a_plant(repository, top) for top in ("lib/sub", "../linked", "renamed"))
    assert (repository.workspace / "renamed/.git/hooks/pre-push").read_text() == OWN_HOOK
    assert not {"nested", "doomed"} & set(os.listdir(repository.workspace))
    assert OWN_HOOK in [path.read_text() for path in kept(repository)]


def test_a_repository_in_a_write_grant_and_one_behind_a_link(repository):
    repository.shell("git clone -q . ../other; git clone -q . nested")
    repository.write("nested/.git/hooks/pre-push", OWN_HOOK, 0o755)
    script = """plant ../other/.git/hooks/post-commit; plant nested/.git/hooks/post-commit
        mv nested real; ln -s real nested"""
    run(repository, script, "--grant", "write:../other/.git")
    assert not any(git_runs_a_plant(repository, top) for top in ("../other", "nested"))
    assert (repository.workspace / "real/.git/hooks/pre-push").read_text() == OWN_HOOK


def test_what_is_too_large_to_copy_is_still_named(repository):
    repository.shell("truncate -s 1G .git/hooks/pre-push; mkdir -p .claude/node_modules; touch .claude/own")
    assert not events(repository, "replaced") and "Review" not in run(repository, ":").stderr
    run(repository, "plant .git/hooks/pre-push; plant .claude/own; plant .claude/node_modules/x")
    named = {path for event in events(repository, "replaced") for path in event["paths"]}
    assert named == {f"{repository.workspace}/{path}" for path in (".git/hooks/pre-push", ".claude")}
    assert (
        repository.shell("cat .claude/own; ls .claude/node_modules; test ! -e .git/hooks/pre-push") == "x\n"
    )


def test_a_checkout_that_would_be_half_taken_back_is_refused(repository):
    repository.shell("git switch -qc other; echo 1 >.mcp.json; git add .; git commit -qm 1; git switch -q -")
    repository.shell("echo 2 >.mcp.json; git add .; git commit -qm 2")
    done = repository.run_shell("git switch other", *LANDLOCK)
    assert done.returncode and "would change .mcp.json" in done.stderr
    assert repository.shell("git status --porcelain") == ""


def test_odd_names_stay_text_and_the_readme_brings_them_back(repository):
    name = os.fsdecode(b".git/hooks/\x1b[2J $(touch pwned)'\n\xff" + b"x" * 220)
    done = run(repository, 'plant "$NAME"', "--env", "NAME", env={"NAME": name})
    assert "\x1b" not in done.stderr and not (repository.workspace / name).exists()
    succeeded(repository.ctl("gc", "--older-than", "0s", "--force"))
    succeeded(repository.call("bash", "-e", repository.state_file("set-aside/*/README")))
    assert os.access(repository.workspace / name, os.X_OK) and not (repository.workspace / "pwned").exists()


def test_a_state_directory_on_another_file_system(repository):
    state = Path(tempfile.mkdtemp(dir="/dev/shm"))
    try:
        assert state.stat().st_dev != repository.workspace.stat().st_dev
        os.chown(state, repository.uid, -1)
        repository.environment["AGENT_RUN_HOME"] = str(state)
        before = of_git(repository)
        run(repository, "plant .git/hooks/post-commit; plant .git/hooks/big; truncate -s 9G .git/hooks/big")
        assert of_git(repository) == before
        small, large = sorted(kept(repository), key=lambda path: path.stat().st_size)
        assert small.is_relative_to(state) and large.parent == repository.workspace / ".git"
        assert not (small.stat().st_mode | large.stat().st_mode) & 0o111
    finally:
        shutil.rmtree(state)
