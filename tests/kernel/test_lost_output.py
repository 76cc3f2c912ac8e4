"""The exit status tells what happened when standard output is closed, full, or a broken pipe."""

import pytest

from support.account import refusal, succeeded, wait_until
from support.cases import extra
from support.ledger import detach, effect_in, live, notes, states
from support.lost_output import WAYS, each_way, without_output


def acting(account, way, form=(), errors_too=False):
    def act(*words, status=0):
        done = without_output(account, way, "agent-ctl", *words, *form, errors_too=errors_too)
        assert done.returncode == status, (words, done.stderr)
        assert not any(sign in (done.stderr or "") for sign in ("Traceback", "AGENT_RUN_DEBUG", "Exception"))

    return act


def in_every_form(usual):
    forms = {"text": ((), False), "json": (("--json",), False), "no-stderr": ((), True)}
    cases = {f"{way}-{name}": (way, *form) for way in WAYS for name, form in forms.items()}
    marked = [
        pytest.param(*case, id=name, marks=() if name == usual else pytest.mark.thorough)
        for name, case in cases.items()
    ]
    return pytest.mark.parametrize(("way", "form", "errors_too"), marked)


@in_every_form(usual="closed-text")
def test_a_command_that_acts_exits_with_the_actions_result(me, way, form, errors_too):
    act, run = acting(me, way, form, errors_too), me.detach("sleep", "100")
    for words, state in [
        (("pause", run), "paused"),
        (("unpause", run), "running"),
        (("off",), "ended"),
        (("on", "--resume"), "running"),
        (("stop", run), "ended"),
        (("resume", run), "running"),
        (("kill", run), "ended"),
    ]:
        act(*words)
        assert me.show(run)["state"] == state, words
    act("wait", run, status=123)
    act("gc", "--older-than=0")
    assert me.ps("-a") == []
    act("kill", run, status=125)


@in_every_form(usual="full-json")
def test_so_does_one_that_decides_undoes_or_revokes(me, way, form, errors_too):
    code = """
        import contextlib
        for action in (note("first"), ["false"], note("last")):
            with guest.effect("made", compensate=action):
                pass
        mark("up")
        for name in ("denied", "approved"):
            with contextlib.suppress(guest.Refused), guest.effect(name, tier=3):
                time.sleep(60)
    """
    token = me.write(me.outside / "t.token", succeeded(me.ctl("token", "mint")))
    act, run = acting(me, way, form, errors_too), detach(me, code)
    holder = me.detach("--token", token, "sleep", "100")
    act("deny", effect_in(me, run, "awaiting-approval"))
    act("approve", effect_in(me, run, "awaiting-approval"))
    effect = effect_in(me, run, "started")
    act("kill", run)
    act("resolve", effect, "done")
    act("compensate", run, status=1)
    assert states(me, run) == ["done"] * 3 + ["failed", "done"] and notes(me) == ["up", "last", "first"]
    act("token", "revoke", token)
    assert me.show(holder)["outcome"] == "revoked"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("errors_too", [False, extra(True)])
def test_detach_exits_0_with_its_run_going(me, way, errors_too):
    done = without_output(me, way, "agent-run", "--detach", "sleep", "100", errors_too=errors_too)
    (run,) = live(me)
    assert done.returncode == 0 and (errors_too or way == "broken pipe" or run in done.stderr)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.thorough
def test_wait_and_a_foreground_run_exit_as_the_command_did(me, way):
    for status in (0, 7):
        done = without_output(me, way, "agent-run", "--name=job", "sh", "-c", f"exit {status}")
        assert (done.returncode, done.stderr) == (status, "")
        acting(me, way)("wait", "job", status=status)


USUAL = ["agent-ctl ps", "agent-ctl token mint", "agent-ctl status", "agent-ctl events", "agent-ctl logs job"]
USUAL += ["agent-run --dry-run true", "agent-run --help", "agent-ctl --help"]
OTHERS = ["agent-run --version", "agent-run --dry-run --json true", "agent-ctl --version", "agent-ctl"]
OTHERS += [
    f"agent-ctl {words}"
    for words in (
        "ps --json", "status --json", "events --json", "events -f", "logs job -f", "show job", "effects",
        "profiles", "why /etc", "off --help", "token mint --help", "token inspect ../t.token",
        "token attenuate ../t.token", "dashboard",
    )
]  # fmt: skip


@pytest.mark.parametrize(
    ("line", "way"),
    each_way(USUAL) + [extra(line, way) for line in OTHERS for way in WAYS],
)
def test_a_command_that_reports_fails_with_one_line(me, line, way):
    if "t.token" in line:
        me.write("../t.token", succeeded(me.ctl("token", "mint")))
    if any(word in line.split() for word in ("ps", "events", "job")):
        me.detach("--name=job", "sh", "-c", "echo up; exec sleep 100")
        wait_until(lambda: me.ctl("logs", "job").stdout)
    done = without_output(me, way, "timeout", "20", *line.split())
    if way == "broken pipe":
        assert (done.returncode, done.stderr) == (141, "")
    else:
        assert "standard output" in refusal(done)
