"""Driven through a real terminal, from a real shell with job control."""

import os
import termios

import pexpect
import pytest

from support.account import succeeded, wait_until

INNER = "agent-run --profile coding --env PS1=in'ner> ' -- bash --norc"


@pytest.fixture
def shell(account):
    def become():
        if account.uid != os.geteuid():
            os.fchown(0, account.uid, -1)
            os.setgroups([])
            os.setgid(account.uid)
            os.setuid(account.uid)

    environment = account.environment | {"PS1": "outer> ", "TERM": "dumb"}
    child = pexpect.spawn(
        "bash --norc", env=environment, cwd=account.workspace, preexec_fn=become, encoding="utf-8", timeout=60
    )
    child.expect("outer> ")
    yield child
    child.close(force=True)


def enter(shell, line, expected):
    shell.sendline(line)
    shell.expect(expected)


def test_an_interactive_shell_behaves_as_outside(shell):
    enter(shell, INNER, "inner> ")
    assert "no job control" not in shell.before
    enter(shell, "tty; echo x >/dev/tty", r"/dev/pts/0\s+x")
    enter(shell, "sh -c 'echo go$?; exec sleep 99'", "go0")
    shell.sendintr()
    shell.expect("inner> ")
    enter(shell, "echo status $?", "status 130")
    enter(shell, "sh -c 'echo go$?; read x; echo got-$x'", "go0")
    shell.sendcontrol("z")
    shell.expect("(?s)Stopped.*inner> ")
    enter(shell, "fg", "read x")
    enter(shell, "it", "got-it")
    enter(shell, """sh -c 'trap "stty size; exit" WINCH; echo go$?; sleep 30 & wait'""", "go0")
    shell.setwinsize(31, 101)
    shell.expect("31 101")
    enter(shell, "exit 5", "outer> ")
    enter(shell, "echo status $?", "status 5")


def test_the_terminal_is_restored_after_a_kill(shell, account):
    shell.sendline(f"stty -g >../before; {INNER}; stty -g >../after; echo fin$?")
    shell.expect("inner> ")
    assert not termios.tcgetattr(shell.child_fd)[3] & termios.ISIG
    enter(shell, r"stty raw -echo; printf '\e[?1049h\e[?25l'", r"\x1b\[\?25l")
    succeeded(account.ctl("kill", "--all"))
    shell.expect(r"(?s)\x1b\[\?1049l\x1b\[\?25h.*fin0")
    assert (account.home / "before").read_text() == (account.home / "after").read_text()


def test_ctrl_c_is_a_stop_and_not_a_crash(shell, account):
    enter(shell, "agent-run --restart on-crash sh -c 'echo go$?; exec sleep 99'", "go0")
    shell.sendintr()
    shell.expect("outer> ")
    enter(shell, "echo status $?", "status 130")
    assert account.types() == ["launched", "user-killed", "ended"]


def test_a_command_that_handles_ctrl_c_goes_on(shell, account):
    enter(
        shell,
        """agent-run sh -c 'trap "echo caught$((0))" INT; echo go$?; until read x; do :; done'""",
        "go0",
    )
    shell.sendintr()
    shell.expect("caught0")
    enter(shell, "", "outer> ")
    assert account.types() == ["launched", "exited", "ended"]


def test_ctrl_z_suspends_the_whole_run_and_fg_resumes_it(shell, account):
    enter(shell, "agent-run sh -c 'echo go$?; read x; echo got-$x'", "go0")
    shell.sendcontrol("z")
    shell.expect("(?s)Stopped.*outer> ")
    assert account.ps()[0]["state"] == "paused"
    enter(shell, "fg", "read x")
    enter(shell, "it", "(?s)got-it.*outer> ")
    assert account.types() == ["launched", "paused", "unpaused", "exited", "ended"]


def test_a_background_job_leaves_the_keyboard_alone_until_it_needs_it(shell, account):
    enter(shell, "set -b; agent-run sh -c 'echo go$?; read x; echo got-$x' &", "(?s)go0.*Stopped")
    enter(shell, "echo mine$?", "mine0")
    enter(shell, "fg", "read x")
    enter(shell, "it", "(?s)got-it.*outer> ")


def test_in_a_pipeline_the_keyboard_goes_to_whoever_asks(shell):
    reader = "sh -c 'read line; echo $line; read x </dev/tty; echo reader-$x'"
    enter(shell, f"agent-run sh -c 'echo go$?; exec sleep 2' | {reader}", "go0")
    enter(shell, "first", "(?s)reader-first.*outer> ")
    enter(shell, "agent-run sh -c 'echo go$?; read x; echo run-$x' | cat", "go0")
    enter(shell, "second", "(?s)run-second.*outer> ")


def test_the_run_never_holds_the_callers_terminal(shell):
    device = "stat -Lc dev=%d. /dev/fd/0 /dev/fd/2"
    enter(shell, device, r"dev=(\d+)\.")
    outside = shell.match[1]
    for suffix in ("", " | cat"):
        enter(shell, f"agent-run {device}{suffix}", r"dev=(\d+)\.\s+dev=(\d+)\.\s+outer")
        assert outside not in shell.match.groups()


def test_closing_the_terminal_stops_the_run(shell, account):
    enter(shell, "agent-run --restart on-crash sh -c 'echo go$?; exec sleep 99'", "go0")
    shell.close(force=True)
    wait_until(lambda: not account.ps())
    assert account.ps("-a")[0]["outcome"] == "user-killed"


def test_logs_reach_a_terminal_as_text(shell, account):
    run = account.detach("printf", r"\033]0;title\007\033[31mred\n")
    account.ctl("wait", run)
    shell.sendline(f"agent-ctl logs {run}")
    shell.expect_exact("\\x1b]0;title\\x07\x1b[31mred")


def test_a_command_cannot_suspend_its_way_past_the_timeout(shell, account):
    shell.sendline("agent-run --timeout 1 sh -c 'kill -STOP $$; exec sleep 99'; echo status $?")
    if shell.expect(["status 124", "Stopped"]) == 1:
        assert account.ps()[0]["cgroup"], "only a frozen run may leave its supervisor asleep"


def test_ctrl_c_ends_a_shell_loop(shell, account):
    enter(shell, "for i in 1 2; do agent-run sh -c 'echo go$?; exec sleep 99'; done", "go0")
    shell.sendintr()
    shell.expect("outer> ")
    assert len(account.ps("-a")) == 1
