"""The host replaces a hidden or protected file while a run is under way, and the guard holds."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from support.account import CODING, SECRET, succeeded, wait_until
from support.keeper import Shell, init_and_keeper, wait_for_guard

READING = ("--grant", "subprocess")
SAVES = {
    "by rename": "echo {secret} >../saved; mv ../saved {path}",
    "with a backup": "mv {path} {path}~; echo {secret} >{path}; rm {path}~",
    "delete and create": "rm {path}; echo {secret} >{path}",
    "in place, then by rename": "echo old >{path}; echo {secret} >../saved; mv ../saved {path}",
}


@pytest.mark.parametrize("grants", [READING, CODING], ids=["read-only", "writable"])
def test_every_way_to_save_leaves_a_file_hidden(account, grants):
    files = [account.write(path, "old") for path in (".env", "a/b/api.token", "keys/site.pem")]
    account.write("plain", "old")
    shell = Shell(account, *grants, "--hide", "*.pem")
    for save in SAVES.values():
        for path in files:
            account.shell(save.format(secret=SECRET, path=path))
            shell.wait_for_guard(path)
            assert SECRET in path.read_text() and SECRET not in shell.ask(f"cat {path}")
        account.shell(save.format(secret=SECRET, path="plain"))
        assert SECRET in shell.ask("cat plain")


def test_git_on_the_host_leaves_its_files_protected(account):
    hook = account.write(".pre-commit-config.yaml", "one")
    account.shell("git init -q; git config user.name a; git config user.email a@example.com")
    account.shell("git add -A; git commit -qm one; echo two >.pre-commit-config.yaml; git commit -qam two")
    shell = Shell(account, *CODING)
    account.shell("git config a.b c; git config d.e f; git checkout -q HEAD~")
    config = account.workspace / ".git/config"
    for path in (config, hook):
        shell.wait_for_guard(path)
        before = path.read_text()
        shell.ask(f"echo planted >>{path}")
        assert "busy" in shell.ask(f"rm -f {path}") and path.read_text() == before
    assert shell.ask(f"cat {hook}; echo") == "one\n"


def test_a_swapped_directory_is_guarded_and_pinned(account):
    for top in ("app", "../new"):
        account.write(f"{top}/sub/.env", SECRET)
        account.write(f"{top}/sub/.vscode/tasks.json", top)
        account.write(f"{top}/sub/.vscode/open.json")
    shell = Shell(account, *CODING, "--grant", "write:app/sub/.vscode/open.json")
    account.shell("mv app old; mv ../new app")
    shell.wait_for_guard(account.workspace / "app/sub/.vscode/open.json")
    assert SECRET not in shell.ask("cat app/sub/.env old/sub/.env")
    assert "Read-only" in shell.ask("echo x >app/sub/.vscode/tasks.json")
    assert "busy" in shell.ask("mv app moved") and "busy" in shell.ask("mv app/sub app/moved")
    assert shell.ask("echo x >app/sub/.vscode/open.json") == ""


def test_credential_stores_that_are_replaced_or_new(account):
    config = account.write(account.home / ".config/gh/config.yml", "granted\n").parents[1]
    shell = Shell(account, *READING, "--grant", f"read:{config}", "--grant", f"read:{config}/gh/config.yml")
    make = f"mkdir ../new; echo {SECRET} >../new/hosts.yml; echo granted >../new/config.yml"
    account.shell(f"{make}; rm -r {config}/gh; mv ../new {config}/gh")
    account.shell(f"{make}; mv ../new {config}/gcloud; {make}; mv ../new {config}/tool")
    shell.wait_for_guard(config / "gh/config.yml")
    shell.wait_for_guard(config / "gcloud")
    assert shell.ask(f"cat {config}/gh/* {config}/gcloud/* 2>/dev/null") == "granted\n"
    assert SECRET in shell.ask(f"cat {config}/tool/*")


def test_a_new_secret_in_a_read_only_workspace_is_hidden(account):
    account.write(".env.granted", "granted\n")
    shell = Shell(account, *READING, "--grant", "read:.env.granted")
    account.shell(f"echo {SECRET} >.env.local")
    shell.wait_for_guard(account.workspace / ".env.local")
    assert shell.ask("cat .env.local .env.granted") == "granted\n"


def test_a_file_saved_in_place_of_a_link_is_hidden(account):
    account.write("config/dev", SECRET)
    account.shell("ln -s config/dev .env")
    shell = Shell(account, *CODING)
    account.shell("sed -i s/x/y/ .env")
    wait_until(lambda: SECRET not in shell.ask("cat .env; echo"))
    assert not (account.workspace / ".env").is_symlink() and SECRET in account.shell("cat .env")


def test_a_paused_run_is_guarded_before_it_goes_on(account):
    secret = account.write(".env", "old")
    shell = Shell(account, *CODING)
    succeeded(account.ctl("pause", shell.run["id"]))
    print("touch woke", file=shell.wrapper.stdin, flush=True)
    account.shell(SAVES["by rename"].format(secret=SECRET, path=secret))
    shell.wait_for_guard(secret)
    assert account.ps()[0]["state"] == "paused" and not (account.workspace / "woke").exists()
    succeeded(account.ctl("unpause", shell.run["id"]))
    assert shell.wrapper.stdout.readline() == "end 0\n" and shell.ask("cat .env") == ""


def test_a_sandbox_and_a_subagent_are_guarded_too(account):
    secret = account.write(".env", "old")
    script = "touch up; until [ -e saved ]; do sleep 0.05; done; cat .env >seen"
    child = ("agent-run", *CODING, "--", "sh", "-c", script)
    wrapper = account.spawn("agent-run", *CODING, "--grant", "delegate", "--", *child)
    wait_until((account.workspace / "up").exists)
    account.check(f"""
        with agent_run.Sandbox(grants=["workspace_rw", "subprocess"]) as box:
            assert box.exec(["cat", ".env"]).stdout == b""
            for _ in range(20):
                Path("new").write_text("{SECRET}")
                os.replace("new", ".env")
                assert box.read_file(".env") == b""
    """)
    (subagent,) = (run for run in account.ps() if run["parent"])
    wait_for_guard(init_and_keeper(subagent)[0], secret)
    account.write("saved")
    assert wrapper.wait(60) == 0, wrapper.stderr.read()
    assert secret.read_text() == SECRET and (account.workspace / "seen").read_text() == ""


def test_a_sandbox_starts_no_command_before_the_keeper_has_caught_up(me):
    me.write(".env", "old")
    me.check(f"""
        with agent_run.Sandbox() as box:
            supervisor = json.loads(ctl("ps", "--json"))[0]["supervisor_pid"]
            keeper = int(Path(f"/proc/{{supervisor}}/task/{{supervisor}}/children").read_text().split()[-1])
            os.kill(keeper, signal.SIGSTOP)
            Path("new").write_text("{SECRET}")
            os.replace("new", ".env")
            threading.Timer(0.5, os.kill, [keeper, signal.SIGCONT]).start()
            assert box.read_file(".env") == b""
    """)


def test_a_full_signal_queue_loses_no_notice(account):
    secret = account.write(".env", "old")
    shell = Shell(account, *CODING)
    account.shell(f"prlimit --pid {shell.keeper} --sigpending=0:0")
    for _ in range(2):
        account.shell(f"mv .env ../old; echo {SECRET} >.env")
        shell.wait_for_guard(secret)
        assert shell.ask("cat .env") == ""


def test_the_run_ends_if_its_keeper_dies(account):
    shell = Shell(account, *CODING)
    os.kill(shell.keeper, signal.SIGKILL)
    assert shell.wrapper.wait(60) == 125 and "the keeper died" in shell.wrapper.stderr.read()


def test_the_run_ends_if_a_guard_cannot_be_put_back(account):
    account.write("app/.env", "old")
    shell = Shell(account, *CODING)
    account.shell(f"prlimit --pid {shell.keeper} --nofile=3:3")
    account.shell("mv app old; mkdir app")
    assert shell.wrapper.wait(60) == 125 and "could not be kept" in shell.wrapper.stderr.read()


def test_the_keeper_is_out_of_reach_and_goes_with_the_run(account):
    shell = Shell(account, *CODING)
    status = Path(f"/proc/{shell.keeper}/status").read_text()
    assert f"NSpid:\t{shell.keeper}\n" in status
    assert set(shell.ask("grep -h ^CapPrm /proc/[0-9]*/status").split()) == {"CapPrm:", "0" * 16}
    shell.wrapper.kill()

    def is_gone():
        with contextlib.suppress(OSError):
            return "State:\tZ" in Path(f"/proc/{shell.keeper}/status").read_text()
        return True

    wait_until(is_gone)
