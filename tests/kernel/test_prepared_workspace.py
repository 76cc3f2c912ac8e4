"""An earlier run has prepared the workspace, to get more from the next one."""

import os

import pytest

from support.account import CODING, SECRET, refusal, succeeded


@pytest.mark.parametrize("mode", ["311", "600"])
@pytest.mark.parametrize("closed", [".", "app", ".git"])
def test_closing_a_directory_does_not_blind_the_search(account, closed, mode):
    account.write("app/.env", SECRET)
    account.write("app/key.pem", SECRET)
    config = account.write(".git/config", "kept")
    closed = account.workspace / closed
    options = ("--hide", "*.pem", "--workspace", account.workspace)
    succeeded(account.run_shell(f"chmod {mode} {closed}", *options, cwd="/"))
    reopen = f"chmod 755 {closed} || :; cat app/.env app/key.pem || :; echo x >.git/config"
    assert SECRET not in account.run_shell(reopen, *options, cwd="/").stdout
    closed.chmod(0o755)
    assert config.read_text() == "kept"


def test_a_run_cannot_lock_the_operator_out_of_the_switch(account):
    account.environment["AGENT_RUN_HOME"] = str(account.workspace / "var/state")
    lock_out = "import os, time\nend = time.time() + 30\nos.chmod('var', 0)\nprint(flush=True)\n"
    lock_out += "while time.time() < end: os.chmod('var', 0)"
    wrapper = account.spawn("agent-run", *CODING, "python", "-c", lock_out)
    assert wrapper.stdout.readline()
    succeeded(account.ctl("off"))
    assert wrapper.wait(20) == 123
    assert account.ctl_json("status")["state"] == "off"


def test_planted_links_steer_neither_a_grant_nor_the_workspace(account):
    keys = account.write(account.home / ".ssh/key", SECRET).parent
    account.write(".git/hooks/keep")
    for link, target in {"out": ".git/hooks", "pkg": keys, account.outside / "in": keys}.items():
        (account.workspace / link).symlink_to(target)
    for options in (
        ("--grant", "write:out"),
        ("--workspace", "pkg"),
        ("--workspace", "out"),
        ("--grant", f"write:{account.outside}", "--grant", f"read:{account.outside}/in"),
    ):
        assert "an agent could have made" in refusal(account.run(*CODING, *options, "true"))
    succeeded(account.run("--workspace", account.outside / "in", "test", "-e", keys / "key"))


def test_secrets_inside_protected_directories(account):
    account.write(".devcontainer/.env", SECRET)
    assert succeeded(account.run(*CODING, "cat", ".devcontainer/.env")) == ""


def test_link_loops_and_deep_trees_do_not_stall_hide(account):
    for name in "ab":
        (account.workspace / name).symlink_to(".")
    deep = "d/" * 1100
    account.shell(f"mkdir -p {deep}; echo {SECRET} >{deep}key.pem")
    try:
        assert account.errno_of(f"open('{deep}key.pem')", "--hide", "**/*.pem") == "EACCES"
    finally:
        account.shell("rm -rf d")


def test_directories_that_only_look_like_a_repository_are_not_opened(account):
    account.write(account.home / "config/secret", SECRET)
    account.write(account.home / "worktrees/a/.git", "gitdir: ../b")
    account.write(account.home / "worktrees/b/gitdir", "../a/.git")
    account.write(account.home / "worktrees/b/commondir", "../..")
    peek = f"open('{account.home}/config/secret')"
    assert account.errno_of(peek, cwd=account.home / "worktrees/a") == "ENOENT"


def test_new_files_outside_the_workspace_are_reported_too(account):
    account.shell("git init -q; git -c user.name=t -c user.email=t@example.com commit -qm a --allow-empty")
    account.shell("git worktree add -q ../linked; mkdir ../.config")
    script = 'touch "$(git rev-parse --git-dir)/config.worktree"; mkdir ~/.config/autostart'
    succeeded(account.run_shell(script, "--grant", "write:~/.config", cwd=account.home / "linked"))
    (event,) = account.events("--type", "protected-path-changed")
    assert sorted(map(os.path.basename, event["paths"])) == ["autostart", "config.worktree"]
