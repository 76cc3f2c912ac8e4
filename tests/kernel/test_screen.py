"""What a foreground run does to its caller's screen: our messages, the modes, and pauses."""

import re

import pytest

from support.account import succeeded, wait_until
from support.windows import Puppet, eventually, opening

ALTERNATE = b"\x1b[?1049h"
MODES = b"\x1b[?25l\x1b[?1002;1006h\x1b[?1h\x1b=\x1b[4h\x1b[?7l\x1b[3;10r\x1b[?2031h\x1b[>4;2m\x1b[>7u"
PICTURE = b"\x1b[H\x1b[2J\x1b[1;32mtop\x1b[99;1H\x1b[0;44mbottom row\x1b[0m\x1b[5;7Hmiddle"
# The proxy refuses these by name, so nothing is looked up or dialled.
PROXY = "--grant network:granted.invalid"
FETCH = """
import contextlib, urllib.request
for host in {!r}:
    with contextlib.suppress(OSError):
        urllib.request.urlopen(f"http://{{host}}/")
"""


@pytest.fixture
def window(account, needs):
    needs("tmux")
    with opening(account) as open_window:
        yield open_window()


@pytest.fixture
def puppet(account):
    return Puppet(account)


def launch(window, puppet, *options):
    window.enter(f"agent-run {' '.join(options)} {puppet.command}; echo status=$?")
    puppet.do("pass")


def wait_for_denials(account, count):
    wait_until(lambda: len(account.events("--type", "denied")) >= count)


@pytest.mark.parametrize(
    "setup", ["pass", f"os.system('stty sane'); out({ALTERNATE!r})"], ids=["raw", "alternate"]
)
def test_a_denial_waits_until_the_full_screen_program_is_gone(account, window, puppet, backend, setup):
    launch(window, puppet, PROXY, *backend)
    puppet.do(setup)
    puppet.do(FETCH.format(["one.invalid"]))
    wait_for_denials(account, 1)
    puppet.draw(b"drawn later")
    assert "one.invalid" not in window.wait_for("drawn later")
    puppet.begin("exit()")
    assert re.search(r"(?m)^agent-run: .*one\.invalid", window.wait_for("status=0"))


def test_held_messages_are_bounded_and_come_out_when_raw_mode_ends(account, window, puppet):
    launch(window, puppet, PROXY)
    puppet.do(FETCH.format([f"host{number}.invalid" for number in range(60)]))
    wait_for_denials(account, 60)
    puppet.do("os.system('stty sane')")
    text = window.wait_for("and 10 more messages. See: agent-ctl events --run")
    assert "host49.invalid" in text and "host50.invalid" not in text


def test_a_shells_child_gets_its_denial_at_once(account, window):
    account.write("fetch.py", FETCH.format(["one.invalid"]) + "import os; os._exit(0)")
    window.enter(f"agent-run {PROXY} --grant subprocess --env PS1=in'ner> ' -- bash --norc")
    window.wait_for("inner>")
    window.enter("python fetch.py")
    window.wait_for("one.invalid")
    # Here the shell is certain to be at its prompt, in raw mode, when the denial comes.
    account.write("later.py", FETCH.format(["two.invalid"]))
    window.enter("(sleep 0.5; python later.py) &")
    window.wait_for("two.invalid")


def test_an_approval_request_rings_and_takes_the_title_but_leaves_the_screen(account, window, puppet):
    launch(window, puppet)
    puppet.draw(PICTURE)
    window.wait_for("middle")
    before, title = window.picture(), lambda: window.tmux("display", "-p", "#{pane_title}")
    usual = title()
    puppet.begin("from agent_run import guest\nwith guest.effect('pay', key='1', tier=3): pass")
    (asked,) = wait_until(lambda: account.events("--type", "approval-requested"))
    wait_until(lambda: f"agent-ctl approve {asked['effect']}" in title())
    wait_until(lambda: window.received().endswith(b"\x07\x07"))
    assert window.picture() == before
    succeeded(account.ctl("approve", asked["effect"]))
    puppet.wait()
    eventually(title, usual)


def test_expected_denials_are_refused_and_logged_but_never_told(account, backend):
    profile = account.write(account.outside / "quiet.toml", 'expected_denials = ["*.noise.invalid"]')
    fetch = FETCH.format(["a.noise.invalid", "a.noise.invalid:8080", "other.invalid"])
    done = account.run_python(fetch, "--profile", profile, *PROXY.split(), *backend)
    as_they_came, _, summary = done.stderr.partition("the run was denied 2 hosts")
    for told in (as_they_came, summary):
        assert re.findall(r"--grant network:(\S+)", told) == ["a.noise.invalid:8080", "other.invalid"]
    reasons = [event["reason"] for event in account.events("--type", "denied")]
    assert ["--grant" in reason for reason in reasons] == [False, True, True]
    account.check(f"""
        result = agent_run.run(
            ["python", "-c", {fetch!r}], profile={str(profile)!r}, grants=["network:granted.invalid"]
        )
        assert len(result.denials) == 2 and "noise.invalid:80." not in str(result.denials), result
    """)


ENDINGS = {
    "kill": lambda account, puppet: succeeded(account.ctl("kill", "--all")),
    "off": lambda account, puppet: succeeded(account.ctl("off")),
    "crash": lambda account, puppet: puppet.begin("os.abort()"),
    "budget": lambda account, puppet: puppet.begin("from agent_run import guest; guest.report(turns=9)"),
    "paused": lambda account, puppet: [succeeded(account.ctl(verb, "--all")) for verb in ("pause", "kill")],
}


@pytest.mark.parametrize(
    ("ending", "isolation"),
    [
        *((ending, "namespaces") for ending in ENDINGS),
        pytest.param("off", "landlock", marks=pytest.mark.thorough),
    ],
)
def test_every_mode_is_reset_however_the_run_ends(account, window, puppet, ending, isolation):
    usual = window.modes()
    launch(window, puppet, f"--isolation {isolation}", "--budget turns=5" * (ending == "budget"))
    puppet.draw(b"\x1b[>1u" + ALTERNATE + MODES + b"\x1b[?2026h\x1b[31m\x1b(0\x1b]2;unfinished")
    wait_until(lambda: window.received().endswith(b"unfinished"))
    assert window.modes() != usual
    ENDINGS[ending](account, puppet)
    assert "the run goes on" not in window.wait_for("\nstatus=")
    assert window.modes() == usual
    assert all(style == "" for row in window.picture()[0] for style, _ in row)
    undone = wait_until(lambda: re.search(rb"(?s).*unfinished(.*)status=", window.received()))[1]
    assert b"\x1b[<1u\x1b[?1049l" in undone and undone.count(b"\x1b[<1u") == 2
    assert all(step in undone for step in (b"\x1b[?2031l", b"\x1b[?2026l", b"\x1b[>4m"))


@pytest.mark.parametrize("key", [b"\x03", b"\x1a"], ids=["ended", "suspended"])
def test_leaving_a_paused_run_asks_the_terminal_for_no_report(account, window, puppet, key):
    launch(window, puppet)
    puppet.draw(ALTERNATE + b"\x1b[?1004h\x1b[?2048h")
    succeeded(account.ctl("pause", "--all"))
    window.wait_for("To go on")
    window.type(key)
    after_pause = wait_until(lambda: re.search(rb"(?s)To go on(.*)outer>", window.received()))[1]
    assert b"1004h" not in after_pause and b"2048h" not in after_pause


def test_a_timeout_resets_the_modes_and_a_plain_command_gets_no_escape(window):
    usual = window.modes()
    window.enter(r"""agent-run --timeout 2 sh -c 'printf "\033[?25l\033[?1003h"; exec sleep 99'; echo s=$?""")
    window.wait_for("s=124")
    assert window.modes() == usual and b"\x1b[?1003h" in window.received()
    window.enter("agent-run echo plain$?; echo s=$?")
    wait_until(lambda: b"plain0\r\ns=0" in window.received())


def test_ctrl_z_gives_the_shell_a_usual_terminal_and_fg_brings_the_screen_back(window, puppet, backend):
    usual = window.modes()
    launch(window, puppet, *backend)
    puppet.do("os.system('stty isig')")
    puppet.draw(ALTERNATE + MODES + PICTURE)
    window.wait_for("middle")
    before = window.picture(), window.modes()
    window.type(b"\x1a")
    window.wait_for("status=148")
    assert window.modes() == usual
    window.enter("fg")
    eventually(lambda: (window.picture(), window.modes()), before)
    window.type(b"x")
    assert puppet.wait_for_keys(b"x") == b"x"


@pytest.mark.parametrize("screen", [b"", ALTERNATE], ids=["main", "alternate"])
def test_a_pause_is_shown_and_leaves_no_trace(account, window, puppet, backend, screen):
    launch(window, puppet, *backend)
    puppet.draw(screen + MODES + PICTURE)
    window.wait_for("middle")
    before = window.picture(), window.modes()
    (run,) = account.ps()
    succeeded(account.ctl("pause", run["id"]))
    text = window.wait_for(f"To go on: agent-ctl unpause {run['id']}")
    assert "paused by" in text and "middle" in text and window.modes()["mouse_any_flag"] == "0"
    window.type(b"yes\r\x1b[5;13R")
    # Only a resize that comes after the keys shows that they have been read.
    for columns in (99, 100):
        drawn = window.received().count(b"To go on")
        window.resize(24, columns)
        wait_until(lambda: window.received().count(b"To go on") > drawn)  # noqa: B023
    succeeded(account.ctl("unpause", run["id"]))
    eventually(window.picture, before[0])
    assert window.modes() == before[1]
    window.type(b"x")
    assert puppet.wait_for_keys(b"x") == b"\x1b[5;13Rx", "the terminal's own reply arrives, and no key"


def test_a_paused_plain_command_is_told_in_lines_and_ctrl_c_ends_it(account, window):
    window.enter("agent-run sh -c 'echo go$?; exec sleep 99' 2>/dev/null")
    window.wait_for("go0")
    succeeded(account.ctl("pause", "--all"))
    window.wait_for("To go on: agent-ctl unpause")
    succeeded(account.ctl("unpause", "--all"))
    window.wait_for("the run goes on")
    succeeded(account.ctl("pause", "--all"))
    wait_until(lambda: window.text().count("keys are ignored") == 2)
    window.type(b"\x03")
    wait_until(lambda: not account.ps())
    assert account.ps("-a")[0]["outcome"] == "user-killed"
    eventually(lambda: window.text().count("outer>"), 2)
    assert window.text().count("the run goes on") == 1


def test_ctrl_z_frees_the_terminal_of_a_paused_run_so_that_it_can_be_unpaused(account, window, puppet):
    launch(window, puppet)
    puppet.draw(ALTERNATE + PICTURE)
    window.wait_for("middle")
    before = window.picture()
    succeeded(account.ctl("pause", "--all"))
    window.wait_for("To go on")
    window.type(b"\x1a")
    window.wait_for("status=148")
    window.enter("agent-ctl unpause --all; fg")
    eventually(window.picture, before)
    window.type(b"x")
    puppet.wait_for_keys(b"x")
