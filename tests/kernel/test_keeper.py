"""Ordinary things on the host neither end a run through its keeper, nor leave a keeper behind."""

import os
import signal
from pathlib import Path

import pytest

from support.account import CODING, SECRET, succeeded, wait_until
from support.keeper import Shell, init_and_keeper


def test_there_can_be_more_guarded_directories_than_open_files(account):
    secrets = [account.write(f"{number:03}/.env", "old") for number in range(150)]
    account.prefix = [*account.prefix, "prlimit", "--nofile=100:100"]
    shell = Shell(account, *CODING)
    for path in (secrets[0], secrets[-1]):
        account.shell(f"mv {path} ../old; echo {SECRET} >{path}")
        shell.wait_for_guard(path)
        account.shell(f"mv {path.parent} ../{path.parent.name}; mkdir {path.parent}; echo {SECRET} >{path}")
        shell.wait_for_guard(path)
        assert shell.ask(f"cat {path}") == ""


@pytest.mark.parametrize("mode", [0o700, 0o711], ids=["closed", "unlisted"])
def test_a_directory_that_another_account_puts_in_place_is_guarded_once_it_opens(account, mode):
    """As a container does that runs as root."""
    if os.geteuid() != 0:
        pytest.skip("only root can give a directory to another account")
    secret = account.write("app/.env", "old")
    other = account.write("other/.env", "old")
    shell = Shell(account, *CODING)
    foreign = account.outside / "foreign"
    foreign.mkdir(mode=mode)
    os.chown(foreign, 54321, 54321)
    secret.parent.rename(account.outside / "old")
    foreign.rename(secret.parent)
    account.shell("rm other/.env; echo new >other/.env")
    shell.wait_for_guard(other)
    secret.write_text(SECRET)
    secret.parent.chmod(0o711)
    shell.wait_for_guard(secret)
    assert shell.ask("cat app/.env") == ""


def test_a_protected_file_that_is_renamed_to_a_secret_is_hidden(account):
    account.write(".env", "old")
    account.write(".envrc", SECRET)
    shell = Shell(account, *CODING)
    assert SECRET in shell.ask("cat .envrc; echo")
    account.shell("mv .envrc .env")
    wait_until(lambda: shell.ask("cat .env; echo") == "\n")


def test_a_granted_file_that_is_renamed_to_a_protected_one_is_read_only(account):
    account.write(".vscode/open.json")
    account.write(".envrc")
    shell = Shell(account, *CODING, "--grant", "write:.vscode/open.json")
    account.shell("mv .vscode/open.json .envrc")
    wait_until(lambda: "Read-only" in shell.ask(": >>.envrc"))


def test_signals_meant_for_other_programs_leave_the_keeper_alone(account):
    secret = account.write(".env", "old")
    shell = Shell(account, *CODING)
    assert "python" not in Path(f"/proc/{shell.keeper}/comm").read_text()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1):
        os.kill(shell.keeper, number)
    account.shell(f"rm .env; echo {SECRET} >.env")
    shell.wait_for_guard(secret)
    assert shell.ask("cat .env") == ""


def test_guarded_paths_can_change_kind_and_the_workspace_can_go(account):
    files = [account.write(path, "old") for path in ("a/.env", "a/x.token", "a/.envrc")]
    directory = account.write("a/.vscode/tasks.json").parent
    shell = Shell(account, *CODING)
    for path in files:
        account.shell(f"rm {path}; mkdir {path}")
    account.shell(f"rm -r {directory}; touch {directory}")
    for path in (*files, directory):
        shell.wait_for_guard(path)
    account.shell(f"rm -r a; touch a; rm a; ln -s a a; rm -r {account.workspace}")
    account.workspace.mkdir()
    assert shell.ask("echo alive") == "alive\n"
    shell.wrapper.communicate(timeout=60)
    assert shell.wrapper.returncode == 0


@pytest.mark.parametrize("verb", ["stop", "kill"])
def test_the_keeper_is_reaped_when_the_run_is_stopped(account, verb):
    wrapper, run = account.start_sleeper(*CODING)
    _, keeper = init_and_keeper(run)
    succeeded(account.ctl(verb, run["id"]))
    wrapper.wait(60)
    assert not Path(f"/proc/{keeper}").exists()


def test_an_api_worker_keeps_no_keeper_between_runs(me):
    me.check("""
        for _ in range(2):
            with agent_run.Sandbox() as box:
                supervisor = json.loads(ctl("ps", "--json"))[0]["supervisor_pid"]
                keeper = Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split()[-1]
            deadline = time.monotonic() + 60
            while Path(f"/proc/{keeper}").exists():
                assert time.monotonic() < deadline
                time.sleep(0.02)
    """)
