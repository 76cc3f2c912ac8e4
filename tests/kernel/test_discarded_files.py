"""A write that looks kept, and is thrown away, is named."""

import tempfile

from support.account import CODING, succeeded, wait_until

RESTART_ONCE = ("--restart=on-crash", "--max-restarts=1", "--backoff=0.01")


def notices(done):
    succeeded(done)
    return [line for line in done.stderr.splitlines() if line.startswith("agent-run: discarded")]


def test_a_file_in_the_throwaway_home_is_named(account, backend):
    (line,) = notices(account.run_shell("mkdir ~/out; touch ~/notes.txt ~/out/report.txt", *backend))
    assert ": ~/notes.txt, ~/out/report.txt. " in line and "--grant 'write:~/out'" in line


def test_a_file_beside_the_workspace_is_named_unless_it_is_kept(account):
    script = "mkdir -p ../sibling; touch ../sibling/report.txt"
    for options in ((), ("--home", "project")):
        (line,) = notices(account.run_shell(script, *options))
        assert "/sibling/report.txt" in line
    account.write("../sibling/other")
    assert notices(account.run_shell(script, "--grant", "write:../sibling")) == []
    assert (account.home / "sibling/report.txt").exists()


def test_so_is_one_beside_a_workspace_in_tmp(account):
    workspace = account.write(account.outside / "project/file").parent
    done = account.run("--grant", "workspace_rw", "touch", "../report.txt", cwd=workspace)
    # Where the tests' own directory is not in /tmp, the write fails instead.
    assert "Read-only" in done.stderr or f"{account.outside}/report.txt" in notices(done)[0]


def test_caches_temporary_files_and_the_launchers_own_go_unmentioned(account, backend):
    data = account.write(account.home / "data/input")
    script = (
        "cd; mkdir -p .cache go/pkg/mod empty; touch .cache/a .history go/pkg/mod/a $TMPDIR/a; ln -s /etc l"
    )
    assert notices(account.run_shell(script, *backend, "--grant", f"read:{data}")) == []


def test_the_notice_is_short_and_is_only_text(account, backend):
    script = (
        r"""cd; touch "$(printf '\033[2J\377')"; mkdir closed; chmod 0 closed; touch $(seq 30); chmod 0 ."""
    )
    (line,) = notices(account.run_shell(script, *backend))
    assert "\\x1b[2J" in line and "and more" in line and len(line) < 300


def discarded(account):
    return account.events("--type", "discarded")


def test_a_worktree_beside_the_workspace_is_named_with_a_grant_that_keeps_it(account):
    account.write("file")
    account.shell("git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -qm first")
    script = "git worktree add -qf --detach ../wt; cd ../wt; touch a b c"
    (line,) = notices(account.run_shell(script))
    (event,), worktree = discarded(account), account.home / "wt"
    assert "~/wt/" in line and (event["paths"], event["grants"]) == ([str(worktree)], [f"write:{worktree}"])
    account.shell("mkdir ../wt; git worktree prune")
    assert notices(account.run_shell(script, "--grant", "write:~/wt")) == []
    assert (worktree / "a").exists()


def test_so_is_a_checkout_beside_a_workspace_that_lies_directly_in_tmp(me):
    with tempfile.TemporaryDirectory(dir="/tmp") as workspace:
        done = me.run_shell("git init -q ../wt; git init -q $(mktemp -d); touch /tmp/scratch", cwd=workspace)
    assert len(notices(done)) == 1 and discarded(me)[0]["paths"] == ["/tmp/wt"]


def test_so_is_a_checkout_that_is_named_like_a_cache(me):
    (line,) = notices(
        me.run_shell("for to in temp .trees/fix-history .cache/tool; do git init -q ~/$to; done")
    )
    assert ": ~/temp/, ~/.trees/fix-history/. " in line


def test_a_folder_on_the_way_to_a_grant_is_looked_into(account):
    data = account.write(account.outside / "a/data")
    done = account.run("--grant", f"read:{data}", "touch", f"{data}.out")
    assert "Read-only" in done.stderr or f"{data}.out" in notices(done)[0]


def test_settings_in_the_home_are_named_and_no_grant_opens_the_hosts(account, backend):
    script = """
        cd; echo x >>.bashrc; git config --global alias.s status
        mkdir -p .local/lib/x .config/tool/Cache .npm
        touch .local/lib/x/a.py .config/tool/Cache/a .npm/a .python_history
    """
    (line,) = notices(account.run_shell(script, *backend))
    assert ": ~/.bashrc, ~/.gitconfig, ~/.local/lib/x/a.py. " in line
    assert line.endswith("add: --home project") and discarded(account)[0]["grants"] == []
    assert notices(account.run_shell(script, *backend, "--home", "project")) == []


def test_it_is_logged_however_the_run_was_started_and_ended(me, backend):
    run = me.detach(*backend, *CODING, "--", "sh", "-c", "touch ~/killed; echo up; sleep 60")
    wait_until(lambda: "up" in me.ctl("logs", run).stdout)
    succeeded(me.ctl("kill", run))
    me.run_shell("touch ~/try$AGENT_RUN_ATTEMPT; false", *backend, *RESTART_ONCE)
    caller = me.start_caller(f"""
        agent_run.run(["sh", "-c", "echo >~/api"], isolation={backend[1]!r})
        with agent_run.Sandbox(isolation={backend[1]!r}) as box:
            box.exec(["sh", "-c", "echo >~/sandbox"])
    """)
    assert "~/sandbox" in caller.communicate()[1]
    names = ["killed", "try1", "try2", "api", "sandbox"]
    assert [event["paths"] for event in discarded(me)] == [[f"{me.home}/{name}"] for name in names]
