"""--detach --tty, and joining that terminal with agent-ctl attach --input."""

import os
import re
import signal
import subprocess

import pytest

from support.account import CODING, refusal, succeeded, wait_until
from support.installation import NOBODY
from support.windows import Puppet, eventually, opening

LEAVE = b"\x10\x11"
MODES = b"\x1b[?1049h\x1b[?25l\x1b[?1002;1006h\x1b[?1h\x1b=\x1b[3;10r\x1b[>7u\x1b[>4;2m"
PICTURE = (
    "\x1b[H\x1b[2;38;5;208mtop 日本\x1b[0m\x1b(0lqk\x1b(B\x1b[20;1H\x1b[44mlow\x1b[0m\x1b[5;7Hmiddle".encode()
)


@pytest.fixture
def open_window(account, needs):
    needs("tmux")
    with opening(account) as open_window:
        yield open_window


@pytest.fixture
def puppet(account):
    return Puppet(account)


def start(account, puppet, *options):
    run = account.detach("--tty", *options, *puppet.command.split())
    puppet.do("pass")
    return run


def join(window, run):
    """Returns the client's pid, once it has been sent the screen."""
    pictures = window.received().count(b"\x1b[H\x1b[0m\x1b[J")
    window.enter(f"sh -c 'echo pid=$$; exec agent-ctl attach {run} --input'; echo status=$?")
    wait_until(lambda: window.received().count(b"\x1b[H\x1b[0m\x1b[J") > pictures)
    return int(re.findall(rb"pid=(\d+)", window.received())[-1])


def test_a_shell_is_left_and_come_back_to(account, open_window, backend):
    run = account.detach("--tty", *backend, *CODING, "--env", "PS1=inner> ", "--", "bash", "--norc")
    first = open_window(rows=30, columns=90)
    join(first, run)
    first.wait_for("inner>")
    first.enter("kept=$((6 * 7)); stty size; sh -c 'echo go$?; exec sleep 99'")
    assert "30 90" in first.wait_for("go0")
    first.type(b"\x03")
    first.wait_for("^C\ninner>")
    first.type(b"echo half-" + LEAVE)
    assert f"agent-ctl attach {run} --input" in first.wait_for("status=0")
    second = open_window(rows=20, columns=70)
    join(second, run)
    assert "30 90" in second.wait_for("inner> echo half-")
    second.enter("$kept; stty size")
    second.wait_for("half-42\n20 70")
    second.resize(22, 75)
    second.enter("until [ $(stty size | tr ' ' x) = 22x75 ]; do sleep 0.1; done; exit 7")
    assert "has ended" in second.wait_for("status=7")
    assert "half-42" in succeeded(account.ctl("logs", run))


def test_the_screen_and_modes_are_set_on_joining_and_undone_on_leaving(account, open_window, puppet):
    run = start(account, puppet)
    puppet.draw(b"on the main screen" + MODES + PICTURE)
    direct = open_window(command=f"cat {account.write('drawn', MODES + PICTURE)}; exec sleep 99")
    direct.wait_for("middle")
    window = open_window()
    window.resize(24, 80)
    usual = window.modes()
    join(window, run)
    eventually(window.modes, direct.modes())
    lines, cursor = window.picture()
    assert cursor == direct.picture()[1] and lines[1:] == direct.picture()[0][1:]
    assert lines[0] == [("2 38;5;208", "top 日本"), ("", "┌─┐")]
    window.type(b"\x1b[112;5u\x1b[113;5u")
    assert "on the main screen" in window.wait_for("status=0")
    assert window.modes() == usual and puppet.keys() == b""
    wait_until(lambda: re.search(rb"(?s)\[>7u.*\[>4;2m.*\[<1u\x1b\[\?1049l.*\[>4m", window.received()))
    assert account.show(run)["state"] == "running"


def test_a_lone_ctrl_p_arrives_and_ctrl_z_does_not_strand_the_run(account, open_window, puppet):
    run, window = start(account, puppet), open_window()
    join(window, run)
    window.type(b"\x10")
    puppet.wait_for_keys(b"\x10")
    window.type(b"a\x11\x10\x10b\x1b")
    assert puppet.wait_for_keys(b"\x1b") == b"\x10a\x11\x10\x10b\x1b"
    puppet.do("os.kill(0, 20)")
    window.type(b"z")
    puppet.wait_for_keys(b"z")


def test_two_clients_share_it_and_both_hear_of_the_ending(account, open_window, puppet):
    run, windows = start(account, puppet), [open_window(), open_window(rows=15, columns=60)]
    usual = [window.modes() for window in windows]
    for window in windows:
        join(window, run)
    for window, key, size in zip(windows, (b"a", b"b"), ("100x24", "60x15"), strict=True):
        window.type(key)
        puppet.wait_for_keys(key)
        puppet.do("out(b'%dx%d ' % tuple(os.get_terminal_size()))")
        for watching in windows:
            watching.wait_for(size)
    puppet.draw(MODES)
    succeeded(account.ctl("kill", run, "--reason", "enough"))
    for window in windows:
        assert window.wait_for("status=123").count("enough") == 1
    assert [window.modes() for window in windows] == usual


def test_a_stopped_client_holds_nothing_up_and_catches_up_later(account, open_window, puppet):
    run, window = start(account, puppet), open_window()
    account.write("join.py", READS_ONLY_WHEN_TOLD)
    command = ("python", "join.py", account.state_file(f"live/{run}.sock"))
    stuck, slow = (account.spawn(*command, stdin=subprocess.PIPE) for _ in range(2))
    assert stuck.stdout.readline() and slow.stdout.readline()
    client = join(window, run)
    puppet.draw(MODES)
    os.kill(client, signal.SIGSTOP)
    window.wait_for("status=147")
    puppet.do(r"for n in range(40_000): out(b'%99d\r\n' % n) if n else out(b'\x1b[r')")
    puppet.draw(b"the last line\x1b[6n")
    puppet.wait_for_keys(b"R")
    assert 1_000_000 < int(slow.communicate("\n", timeout=60)[0]) < 2_000_000, "it skips to the picture"
    window.enter("fg")
    window.wait_for("39999\nthe last line")
    os.kill(client, signal.SIGKILL)
    puppet.draw(b"more")
    succeeded(account.ctl("off"))
    assert account.show(run)["outcome"] == "toggle-killed"
    wait_until(lambda: not os.path.exists(f"/proc/{account.show(run)['supervisor_pid']}/fd/0"))


READS_ONLY_WHEN_TOLD = """
import os, socket, sys
os.chdir(os.path.dirname(sys.argv[1]))
connection = socket.socket(socket.AF_UNIX)
connection.connect(os.path.basename(sys.argv[1]))
connection.sendall(b"s\\0\\4\\0\\30\\0\\144")
print("joined", flush=True)
input()
received = b""
while b"the last line" not in received:
    received += connection.recv(1 << 20)
print(len(received))
"""


def test_questions_are_answered_once_with_or_without_a_client(account, open_window, puppet):
    run = start(account, puppet)
    answers = b"\x1b[4;9R\x1b[?62;22c"
    puppet.draw(b"\x1b[4;9H\x1b[6n\x1b[?u\x1b[c")
    assert puppet.wait_for_keys(b"c") == answers
    window = open_window()
    join(window, run)
    puppet.draw(b"\x1b[6n\x1b]11;?\x07\x1b[0\x1b[?uc\x1b_Gi=1,a=q;AAAA\x1b\\\x1b[casked")
    wait_until(lambda: window.received().endswith(b"\x1b[0m\x1b[0\x18\x1b\\casked"))
    window.type(b"x")
    assert puppet.wait_for_keys(b"x") == 2 * answers + b"x"


def test_a_client_stays_through_a_restart_and_its_ctrl_c_is_a_stop(account, open_window):
    script = r"echo try$AGENT_RUN_ATTEMPT; read x; printf '\033[?1003h\033[?1049h'; exit 1"
    run = account.detach("--tty", "--restart", "on-crash", "--backoff", "0.1", "--", "sh", "-c", script)
    window = open_window()
    usual = window.modes()
    join(window, run)
    window.enter("")
    assert "try1" in window.wait_for("try2") and window.modes() == usual
    window.type(b"\x03")
    window.wait_for("status=130")
    assert account.show(run)["outcome"] == "user-killed"


def test_a_pause_is_shown_to_clients_old_and_new(account, open_window, puppet):
    run, window, late = start(account, puppet), open_window(), open_window()
    join(window, run)
    puppet.draw(MODES + PICTURE.replace(b"\x1b(0", b"") + b"\x1b[24;1Hlast row")
    window.wait_for("last row")
    before = window.picture(), window.modes()
    succeeded(account.ctl("pause", run))
    window.wait_for(f"To go on: agent-ctl unpause {run}")
    join(late, run)
    late.wait_for("To go on")
    late.type(b"yes\r" + LEAVE)
    late.wait_for("status=0")
    succeeded(account.ctl("unpause", run))
    eventually(lambda: (window.picture(), window.modes()), before)
    window.type(b"x")
    assert puppet.wait_for_keys(b"x") == b"x"


def test_killing_a_paused_run_asks_the_terminal_for_no_report(account, open_window, puppet):
    run, window = start(account, puppet), open_window()
    join(window, run)
    puppet.draw(b"\x1b[?1004h\x1b[?2048h")
    succeeded(account.ctl("pause", run))
    window.wait_for("To go on")
    succeeded(account.ctl("kill", run))
    after_pause = wait_until(lambda: re.search(rb"(?s)To go on(.*)status=", window.received()))[1]
    assert b"1004h" not in after_pause and b"2048h" not in after_pause


def test_a_denial_goes_to_the_log_at_once_and_to_the_screen_later(account, open_window, puppet):
    run, window = start(account, puppet), open_window()
    join(window, run)
    puppet.do("os.system('unshare -U true 2>/dev/null')")
    (denied,) = wait_until(lambda: account.events("--type", "denied"))
    wait_until(lambda: denied["reason"] in account.ctl("logs", run).stdout)
    puppet.draw(b"drawn later")
    assert denied["reason"] not in window.wait_for("drawn later")
    puppet.begin("exit()")
    assert denied["reason"] in window.wait_for("status=0")


@pytest.mark.parametrize("victim", ["client", "supervisor"])
def test_the_terminal_is_reset_when_either_side_is_ended(account, open_window, puppet, victim):
    run, window = start(account, puppet), open_window()
    usual, client = window.modes(), join(window, run)
    puppet.draw(MODES + PICTURE)
    window.wait_for("middle")
    if victim == "client":
        os.kill(client, signal.SIGTERM)
        assert "the run goes on" in window.wait_for("status=143")
    else:
        os.kill(account.show(run)["supervisor_pid"], signal.SIGKILL)
        assert "has ended (lost)" in window.wait_for("status=125")
    assert window.modes() == usual


def test_a_resumed_run_and_one_from_python_have_a_terminal(account, open_window):
    run = account.check("""
        print(agent_run.start(["sh", "-c", "test -t 0 && read x; echo got-$x"], detach=True, tty=True).run_id)
        for call, options in ((agent_run.run, {}), (agent_run.start, {"detach": True, "input": "x"})):
            with pytest.raises(agent_run.PolicyError, match="tty"):
                call(["true"], tty=True, **options)
        with pytest.raises(agent_run.PolicyError, match="a sandbox has no terminal"):
            agent_run.Sandbox(tty=True, detach=True).__enter__()
    """).strip()
    succeeded(account.ctl("kill", run))
    succeeded(account.ctl("resume", run))
    window = open_window()
    join(window, run)
    window.enter("it")
    assert "got-it" in window.wait_for("status=0")


def test_a_caller_without_a_terminal_still_gives_it_a_usable_one(account):
    script = "echo $TERM ${COLUMNS:-unset}; exec stty size"
    run = succeeded(account.run("--detach", "--tty", "sh", "-c", script, env={"COLUMNS": "9"})).strip()
    assert succeeded(account.ctl("attach", run)).split() == ["xterm-256color", "unset", "24", "80"]


def test_its_sub_agents_and_follow_ups_run_as_usual(account):
    code = """if True:
        from agent_run import guest
        guest.defer("note", command=["touch", "sent"])
        print("child:", guest.delegate(["echo", "from the child"]).wait()["outcome"])
    """
    run = account.detach("--tty", *CODING, "--grant", "delegate", "--", "python", "-c", code)
    assert succeeded(account.ctl("attach", run)).splitlines() == ["from the child", "child: exited"]
    wait_until((account.workspace / "sent").exists)


def test_mistakes_are_explained(account, open_window):
    assert "Add --detach" in refusal(account.run("--tty", "--", "true"))
    plain, with_tty = account.detach("sleep", "99"), account.detach("--tty", "sleep", "99")
    assert "Launch it with --detach --tty" in refusal(account.ctl("attach", plain, "--input"))
    assert "needs a terminal" in refusal(account.ctl("attach", with_tty, "--input"))
    succeeded(account.ctl("kill", with_tty))
    assert "has ended (user-killed)" in refusal(account.ctl("attach", with_tty, "--input"), 123)
    assert "was not found" in refusal(account.run("--detach", "--tty", "no-such-program"), 127)
    assert list(account.state.glob("v1/*/live/*.sock")) == []


CONNECT = "os.chdir({!r}); socket.socket(socket.AF_UNIX).connect({!r})"


def test_no_run_can_reach_the_socket(account, backend):
    run = account.detach("--tty", *backend, "sleep", "99")
    path = account.state_file(f"live/{run}.sock")
    connect = f"socket.socket(socket.AF_UNIX).connect({os.path.relpath(path, account.workspace)!r})"
    succeeded(account.call("python", "-c", f"import socket; {connect}"))
    for grant in ("network", f"read:{account.directory}", f"write:{account.outside}"):
        assert account.errno_of(connect, *backend, "--grant", grant) in ("ENOENT", "EACCES")
    assert "state" in refusal(account.run(*backend, "--grant", f"socket:{path}", "--", "true"))


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes two accounts")
def test_no_other_account_can_reach_the_socket(me, account_of):
    run = succeeded(me.run("--detach", "--tty", "sleep", "99", umask=0)).strip()
    path = me.state_file(f"live/{run}.sock")
    me.directory.chmod(0o755)
    code = "import os, socket; " + CONNECT.format(str(path.parent), path.name)
    succeeded(me.call("python", "-c", code))
    assert "PermissionError" in account_of(NOBODY).call("python", "-c", code).stderr
    assert path.stat().st_mode & 0o777 == 0o600
