"""A run changes a copy of .git/config, and only harmless settings reach the host's."""

import os
import signal
import subprocess

import pytest

from support.account import CODING, SECRET, refusal, succeeded, wait_until
from support.repositories import local_settings, quietly, with_remote, with_repository

TRACK = "git config branch.main.remote origin; git config branch.main.merge refs/heads/main"
WAIT = "echo up; read -r word"


@pytest.fixture
def repository(account):
    account.push = with_remote(with_repository(account))
    account.config = account.workspace / ".git/config"
    return account


def start(repository, script, *options):
    return repository.start(*CODING, *options, "--", "sh", "-ec", script, stdin=subprocess.PIPE)


def test_upstreams_follow_pushes_renames_and_deletions(repository):
    repository.write(repository.config, repository.config.read_text() + "# mine\n")
    script = """
        git push -qu origin main main:old main:gone
        git branch -qu origin/main
        git checkout -q --track origin/old; git branch -m new
        git branch -q --track gone origin/gone; git branch -qd gone
    """
    quietly(repository.run_shell(script, *repository.push))
    upstreams = repository.shell("git for-each-ref --format='%(refname:short) %(upstream:short)' refs/heads")
    assert upstreams == "main origin/main\nnew origin/old\n"
    quietly(repository.run_shell("git checkout -q main; git branch -qd new"))
    text = repository.config.read_text()
    assert "# mine\n" in text and "new" not in text
    assert not (repository.workspace / ".git/config.lock").exists()


def test_other_settings_last_for_the_run_and_are_reported(repository):
    before = repository.config.read_bytes()
    script = f"""
        git remote add second https://me:{SECRET}@example.com/x; git remote set-url origin ../elsewhere
        git config core.fsmonitor ./planted; git config user.name Agent
        git config branch.main.remote second; git config branch.main.merge refs/heads/main
        git config user.name; git remote
    """
    done = repository.run_shell(script)
    assert succeeded(done).split() == ["Agent", "origin", "second"]
    assert repository.config.read_bytes() == before
    (event,) = repository.events("--type", "protected-path-changed")
    assert (event["code"], event["paths"]) == ("not-kept", [str(repository.config)])
    assert {"remote.second.url", "remote.origin.url", "core.fsmonitor", "user.name"} < set(event["keys"])
    assert "remote.second.url" in done.stderr and SECRET not in done.stderr + str(event)


def test_the_hosts_file_cannot_be_reached_unless_it_is_granted(repository):
    for statement in ("os.unlink('.git/config')", "open('x', 'w'); os.rename('x', '.git/config')"):
        assert repository.errno_of(statement, *CODING) == "EBUSY"
    quietly(repository.run_shell("echo '[a]b' >>.git/config", "--grant", "write:.git/config"))
    assert "a.b" in local_settings(repository)


@pytest.mark.parametrize(
    "swap",
    [
        "rm $c; mkfifo $c",
        "rm $c; ln -s $PWD/other $c",
        "rm $c; mkdir $c",
        "rm $c",
        "truncate -s 100G $c",
        "echo '[unclosed' >>$c",
    ],
)
def test_a_hostile_copy_changes_nothing(repository, swap):
    before = repository.config.read_text()
    repository.write("other", before + "[pull]\nrebase = true\n")
    done = repository.run_shell(f"{TRACK}; c=$(readlink .git/config); {swap}")
    assert done.returncode == 0 and "none of the run's changes" in done.stderr
    assert repository.config.read_text() == before


@pytest.mark.parametrize(
    ("padding", "count", "why"), [(0, 20, "add more than"), (510 << 10, 2, "larger than")]
)
def test_harmless_settings_cannot_swell_the_file(repository, padding, count, why):
    before = repository.config.read_text() + "#" * padding + "\n"
    repository.write(repository.config, before)
    done = repository.run_shell(
        f"for n in $(seq {count}); do git config branch.b$n.description {'x' * 4000}; done"
    )
    assert why in done.stderr and repository.config.read_text() == before


def test_changes_made_meanwhile_on_the_host_win(repository):
    wrapper, _ = start(repository, f"{TRACK}; git config pull.rebase true; {WAIT}")
    repository.shell("git config pull.rebase false; git config alias.st status")
    _, stderr = wrapper.communicate("\n")
    settings = local_settings(repository)
    assert (settings["pull.rebase"], settings["alias.st"]) == ("false", "status")
    assert settings["branch.main.remote"] == "origin"
    assert "also changed outside the run" in stderr and "pull.rebase" in stderr


def test_the_copy_outlasts_the_hosts_own_git_config(repository):
    covered = "for _ in $(seq 600); do test -L .git/config && break; sleep 0.1; done"
    wrapper, _ = start(repository, f"{WAIT}; {covered}; git config core.pager planted; {TRACK}")
    repository.shell("git config alias.st status")
    wrapper.communicate("\n")
    settings = local_settings(repository)
    assert {"alias.st", "branch.main.remote"} < settings.keys() and "core.pager" not in settings


def test_gits_lock_is_respected(repository):
    done = repository.run_shell(f"{TRACK}; echo mine >.git/config.lock")
    assert "it is locked" in done.stderr and "branch.main.remote" not in local_settings(repository)
    assert (repository.workspace / ".git/config.lock").read_text() == "mine\n"


@pytest.mark.parametrize("ending", ["kill", "off", "supervisor"])
def test_settings_are_kept_however_the_attempt_ends(repository, ending):
    wrapper, run = start(repository, f"{TRACK}; git config core.pager planted; {WAIT}")
    if ending == "supervisor":
        os.kill(wrapper.pid, signal.SIGKILL)
    else:
        succeeded(repository.ctl(*(["kill", run["id"]] if ending == "kill" else ["off"])))
    wrapper.wait()
    wait_until(lambda: repository.ps() == [])
    settings = local_settings(repository)
    assert settings["branch.main.remote"] == "origin" and "core.pager" not in settings
    assert [event["keys"] for event in repository.events("--type", "protected-path-changed")] == [
        ["core.pager"]
    ]


def test_one_runs_ending_does_not_uncover_the_file_for_another(repository):
    inode = repository.config.stat().st_ino
    wrapper, _ = start(repository, f"{WAIT}; git config core.pager planted; git config pull.ff only")
    quietly(repository.run_shell(TRACK))
    assert repository.config.stat().st_ino == inode
    wrapper.communicate("\n")
    settings = local_settings(repository)
    assert {"pull.ff", "branch.main.remote"} < settings.keys() and "core.pager" not in settings


def test_a_sandbox_and_repeated_runs_from_python(repository):
    repository.check("""
        grants = ["workspace_rw", "subprocess"]
        with agent_run.Sandbox(grants=grants) as box:
            assert box.exec(["git", "config", "pull.ff", "only"]).exit_code == 0
            assert box.exec(["git", "config", "pull.ff"]).stdout == b"only\\n"
        for name in "abc":
            assert agent_run.run(["git", "branch", "--track", name, "main"], grants=grants).exit_code == 0
    """)
    assert {"pull.ff", "branch.a.merge", "branch.b.merge", "branch.c.merge"} < local_settings(
        repository
    ).keys()


def test_a_config_that_is_a_link_gets_no_copy(repository):
    repository.shell("git init -q inner; mv inner/.git/config .envrc; ln -s ../../.envrc inner/.git/config")
    before = (repository.workspace / ".envrc").read_text()
    assert repository.run_shell("git -C inner config pull.ff only").returncode != 0
    assert (repository.workspace / ".envrc").read_text() == before


def test_files_that_would_redirect_git_are_set_aside(repository):
    repository.shell("git config extensions.worktreeConfig true")
    script = """
        git config --worktree core.fsmonitor 'touch planted'
        cp -rL .git copy; git config -f copy/config core.fsmonitor 'touch planted'
        echo ../copy >.git/commondir
    """
    succeeded(repository.run_shell(script))
    repository.shell("git status; test ! -e planted")
    codes = [event["code"] for event in repository.events("--type", "protected-path-changed")]
    assert codes.count("set-aside") == 2


def test_what_the_host_would_continue_with_or_push_to_is_reported(repository, backend):
    repository.shell("git worktree add -q ../linked; mkdir -p .git/branches; echo mine >.git/branches/old")
    repository.shell("git rebase -q --root -x false -x 'echo mine' || :")
    harmless = "mkdir .git/sequencer; git config -f .git/sequencer/opts options.strategy ort"
    quietly(repository.run_shell(harmless, *backend))
    planted = {
        "rebase-merge/git-rebase-todo": "x planted",
        "rebase-merge/strategy": "x/planted",
        "sequencer/opts": "[options] strategy = x/planted",
        "worktrees/linked/rebase-merge/git-rebase-todo": "exec planted",
        "remotes/fork": "URL: ../elsewhere",
        "branches/old": "../elsewhere",
    }
    script = "cd .git; mkdir remotes worktrees/linked/rebase-merge\n"
    script += "\n".join(f"echo '{text}' >>{path}" for path, text in planted.items())
    succeeded(repository.run_shell(script, *backend))
    reported = [
        path for event in repository.events("--type", "protected-path-changed") for path in event["paths"]
    ]
    assert sorted(reported) == sorted(f"{repository.workspace}/.git/{path}" for path in planted)


def test_links_that_the_hosts_git_would_write_through_are_reported(repository, backend):
    repository.shell("ln -sf ../../a .git/info/exclude")
    links = ["COMMIT_EDITMSG", "info/sparse-checkout", "logs/refs/heads/main", "rr-cache"]
    succeeded(repository.run_shell("; ".join(f"ln -sf $PWD/a .git/{link}" for link in links), *backend))
    (event,) = repository.events("--type", "protected-path-changed")
    assert event["paths"] == [f"{repository.workspace}/.git/{link}" for link in links]


def test_a_rebase_with_commands_can_be_finished_in_a_run(repository):
    repository.shell("git rebase -q --root -x false -x true || :")
    succeeded(repository.run_shell("git rebase --continue"))
    assert not (repository.workspace / ".git/rebase-merge").exists()


def test_a_branch_that_is_led_to_another_remote_is_reported(repository):
    repository.shell("git remote add public https://example.com/x")
    quietly(repository.run_shell(TRACK))
    assert "branch.main.remote" in repository.run_shell("git config branch.main.remote public").stderr
    assert local_settings(repository)["branch.main.remote"] == "public"


def test_git_still_sees_modes_after_another_init(repository):
    assert quietly(repository.run_shell("git init -q; chmod +x a; git status --short")) == " M a\n"


def test_a_sparse_checkout_lasts(repository):
    repository.shell("mkdir x y; touch x/f y/f; git add -A; git commit -qm more")
    succeeded(repository.run_shell("git sparse-checkout set x"))
    assert repository.shell("git sparse-checkout list; git status --short; ls") == "x\na\nx\n"
    quietly(repository.run_shell("git sparse-checkout disable"))
    assert repository.shell("git config core.sparseCheckout; ls") == "false\na\nx\ny\n"


def test_a_planted_worktree_config_is_not_switched_on(repository):
    succeeded(repository.run_shell("git config -f .git/config.worktree core.fsmonitor 'touch planted'"))
    succeeded(repository.run_shell("git config extensions.worktreeConfig true"))
    repository.shell("git status; test ! -e planted")


@pytest.fixture
def with_credentials(repository):
    repository.shell(f"git remote set-url origin https://me:{SECRET}@git.example.com/x")
    repository.shell(f"git config http.https://git.example.com/.extraHeader 'Authorization: {SECRET}'")
    return repository


def test_credentials_are_shown_only_to_a_run_that_can_use_them(with_credentials):
    for grants, times in {
        "subprocess": 0,
        "subprocess,workspace_rw": 0,
        "workspace_rw,network:example.com": 0,
        "workspace_rw,network:git.example.com": 2,
        "network": 2,
        "read:.git/config": 2,
    }.items():
        shown = succeeded(with_credentials.run("--grant", grants, "--", "cat", ".git/config"))
        assert shown.count(SECRET) == times and "git.example.com/x" in shown, grants
    assert with_credentials.errno_of("open('.git/config', 'a')") == "EROFS"
    quietly(with_credentials.run_shell(TRACK))
    assert with_credentials.config.read_text().count(SECRET) == 2


def test_one_run_cannot_uncover_credentials_for_the_next(with_credentials):
    succeeded(with_credentials.run_shell("mv .git/HEAD .git/away"))
    shown = succeeded(with_credentials.run_shell("cat .git/config"))
    assert "git.example.com/x" in shown and SECRET not in shown


def test_a_sub_agent_gains_nothing(with_credentials):
    code = """
        from agent_run import guest
        def child(script, *grants):
            try:
                return guest.delegate(["sh", "-c", script], grants=["subprocess", *grants]).wait()["outcome"]
            except guest.Refused:
                return "refused"
        print(child("cat .git/config"), child("cat .git/config", "read:.git/config"))
        print(child("echo >.git/config", "write:.git/config"))
        print(child("git config pull.ff only; git config core.pager planted; echo done", "workspace_rw"))
    """
    shown = succeeded(with_credentials.run_python(code, *CODING, "--grant", "delegate"))
    assert SECRET not in shown and "git.example.com" in shown and "done" in shown
    assert shown.count("refused") == 2
    settings = local_settings(with_credentials)
    assert "pull.ff" in settings and "core.pager" not in settings


def test_a_token_lets_a_run_name_a_config_that_holds_no_credentials(repository):
    token = repository.outside / "token"
    minted = repository.ctl("token", "mint", "--grant", "workspace_rw,subprocess")
    repository.write(token, succeeded(minted), mode=0o600)
    shown = repository.run_shell("cat .git/config", "--token", token, "--grant", "read:.git/config")
    assert succeeded(shown) == repository.config.read_text()
    assert "does not let" in refusal(repository.run("--token", token, "--grant", "write:.git/config", "true"))


def test_a_token_gains_nothing(with_credentials):
    token = with_credentials.outside / "token"
    minted = with_credentials.ctl("token", "mint", "--grant", "workspace_rw,subprocess")
    with_credentials.write(token, succeeded(minted), mode=0o600)
    quietly(with_credentials.run_shell(TRACK, "--token", token))
    assert local_settings(with_credentials)["branch.main.remote"] == "origin"
    for grant in ("read:.git/config", "write:.git/config"):
        assert "does not let" in refusal(with_credentials.run("--token", token, "--grant", grant, "true"))
