"""What a person stopped at the keyboard never comes back, whatever status it answers with."""

import contextlib

import pexpect
import pytest

from support.account import CODING
from support.cases import extra
from support.ledger import notes, noting

# Its first attempt waits for a key, or for the signal that a key sends, and then does as it is told.
ANSWERS = """
    import tty
    is_raw, answer = sys.argv[1] == "raw", sys.argv[2]
    mark("started")
    if os.environ["AGENT_RUN_ATTEMPT"] == "1":
        keys = {signal.SIGINT, signal.SIGQUIT}
        signal.pthread_sigmask(signal.SIG_BLOCK, keys)
        is_raw and tty.setraw(0)
        say("ready")
        os.read(0, 100) if is_raw else signal.sigtimedwait(keys, 60)
        exec(answer)
"""
CTRL_C, CTRL_BACKSLASH, KITTY_CTRL_C = "\x03", "\x1c", "\x1b[99;5u"
LATER = "time.sleep(5.5); "  # a program has the grace to answer, and at least 5 seconds


@pytest.fixture
def press(me):
    with contextlib.ExitStack() as cleanup:

        def press(key, mode, answer, *options, then=None):
            """Returns the wrapper's exit status. `then` is some output to wait for, and another key."""
            words = [*CODING, "--restart=on-crash", "--backoff=0", *options, *noting(ANSWERS), mode, answer]
            program = str(me.venv / "bin/agent-run")
            terminal = pexpect.spawn(program, words, env=me.environment, cwd=me.workspace, timeout=60)
            cleanup.callback(terminal.close, force=True)
            terminal.expect("ready")
            terminal.send(key)
            if then:
                terminal.expect(then[0])
                terminal.send(then[1])
            terminal.expect(pexpect.EOF)
            terminal.wait()
            return terminal.exitstatus if terminal.signalstatus is None else 128 + terminal.signalstatus

        yield press


@pytest.mark.parametrize(
    ("key", "mode", "answer", "status"),
    [
        (CTRL_C, "cooked", "sys.exit(1)", 1),
        (CTRL_BACKSLASH, "cooked", "sys.exit(2)", 2),
        (KITTY_CTRL_C, "raw", "sys.exit(1)", 1),
        extra(CTRL_C, "raw", "sys.exit(1)", 1),
        extra(CTRL_C, "cooked", "sys.exit(255)", 255),
        extra(CTRL_C, "cooked", "sys.exit(127)", 127),
        extra(CTRL_C, "cooked", "raise RuntimeError", 1),
        extra(CTRL_C, "cooked", "os.kill(os.getpid(), signal.SIGKILL)", 137),
        extra(CTRL_C, "cooked", "os.kill(os.getpid(), signal.SIGTERM)", 143),
        extra(CTRL_C, "cooked", "time.sleep(1); sys.exit(1)", 1),
        extra(CTRL_BACKSLASH, "raw", "sys.exit(131)", 131),
        extra(f"typed{CTRL_C}more", "raw", "sys.exit(1)", 1),
        extra("\x1b[99;5:1u", "raw", "sys.exit(1)", 1),  # with the kind of event
        extra("\x1b[99;133u", "raw", "sys.exit(1)", 1),  # with Num Lock on
        extra("\x1b[1089::99;5u", "raw", "sys.exit(1)", 1),  # on a Cyrillic layout
        extra("\x1b[92;5u", "raw", "sys.exit(1)", 1),  # kitty's Ctrl-\
        extra("\x1b[27;5;99~", "raw", "sys.exit(1)", 1),  # xterm's Ctrl-C
    ],
)
def test_a_failure_soon_after_the_key_is_a_stop(me, press, key, mode, answer, status):
    assert press(key, mode, answer, "--grace=0") == status
    assert me.types() == ["launched", "user-killed", "ended"] and notes(me) == ["started"]
    assert me.events("--type", "user-killed")[0]["code"] == "interrupt"


@pytest.mark.thorough
def test_it_is_so_with_either_backend(me, press, backend):
    assert press(CTRL_C, "cooked", "sys.exit(1)", *backend) == 1
    assert me.types() == ["launched", "user-killed", "ended"]


@pytest.mark.parametrize("key", [CTRL_C, extra(CTRL_BACKSLASH)])
def test_exit_0_stays_a_good_ending(me, press, key):
    assert press(key, "cooked", "sys.exit(0)") == 0
    assert me.types() == ["launched", "exited", "ended"]


RESTARTED = ["launched", "crashed", "restart-scheduled", "launched", "exited", "ended"]


@pytest.mark.parametrize("key", ["c", extra("\x1b[99u"), extra("\x1b[99;3u"), extra("\x1b[100;5u")])
def test_a_failure_after_another_key_is_a_crash(me, press, key):
    assert press(key, "raw", "sys.exit(1)") == 0 and me.types() == RESTARTED


@pytest.mark.thorough
def test_a_program_that_carries_on_and_fails_later_has_crashed(me, press):
    assert press(CTRL_C, "cooked", LATER + "sys.exit(1)", "--grace=1") == 0
    assert me.types() == RESTARTED and notes(me) == ["started"] * 2


@pytest.mark.thorough
def test_a_long_grace_gives_it_longer_to_answer(me, press):
    assert press(CTRL_C, "cooked", LATER + "sys.exit(1)", "--grace=60") == 1
    assert me.types() == ["launched", "user-killed", "ended"]


@pytest.mark.thorough
def test_the_time_counts_from_the_last_ctrl_c(me, press):
    answer = LATER + "say('again'); signal.sigtimedwait(keys, 60); sys.exit(1)"
    assert press(CTRL_C, "cooked", answer, "--grace=1", then=("again", CTRL_C)) == 1
    assert me.types() == ["launched", "user-killed", "ended"]


@pytest.mark.thorough
def test_ctrl_c_while_it_waits_to_restart_ends_it(me, press):
    assert press("c", "raw", "sys.exit(1)", "--backoff=60", then=("restart 1 of", CTRL_C)) == 130
    assert me.ps("-a")[0]["outcome"] == "user-killed" and notes(me) == ["started"]


def test_an_agent_that_answers_with_0_does_not_send_its_outbox(me, press):
    answer = "guest.defer('mail', command=['sh', '-c', 'echo sent >>notes']); sys.exit(0)"
    assert press(CTRL_C, "cooked", answer) == 0
    assert me.types() == ["launched", "user-killed", "ended"] and notes(me) == ["started"]
