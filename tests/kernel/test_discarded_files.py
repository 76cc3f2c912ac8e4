"""A write that looks kept, and is thrown away, is named."""

from support.account import succeeded


def notices(done):
    succeeded(done)
    return [line for line in done.stderr.splitlines() if line.startswith("agent-run: discarded")]


def test_a_file_in_the_throwaway_home_is_named(account, backend):
    (line,) = notices(account.run_shell("mkdir ~/out; touch ~/notes.txt ~/out/report.txt", *backend))
    assert ": ~/notes.txt, ~/out/report.txt. " in line and "--grant write:" in line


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
