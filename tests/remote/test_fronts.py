"""Each operator verb means the same through every front that has it.

A scene sets a machine up, gives the verb through a front, and looks at the machine with `agent-ctl`.
"""

import os
import pwd
import signal

import pytest

from support import fronts
from support.account import processes_with, refusal, succeeded, wait_until
from support.hostile import is_writing
from support.ledger import effect_in, endings, live, notes, states

SLEEPS = "mark('up'); time.sleep(60)"
BEATS = """
    import subprocess
    subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 60; :", os.environ["MARKER"]], start_new_session=True)
    signal.signal(signal.SIGTERM, lambda *_: mark("asked"))
    with open("beats", "ab", buffering=0) as beats:
        mark("up")
        for _ in range(6000):
            beats.write(b".")
            time.sleep(0.01)
"""
IN_AN_EFFECT = """
    with guest.effect("charge", key="k", compensate=note("refunded")) as effect:
        mark("skipped" if effect.already_done else "up")
        effect.already_done or time.sleep(60)
"""
ASKS = """
    mark("up")
    try:
        with guest.effect("delete", tier=3):
            mark("deleted")
    except guest.Refused as refusal:
        mark(f"{refusal.code} {refusal}")
"""
OUTBOX = """
    guest.claim("lock", release=note("released"))
    guest.defer("slow", command=["sh", "-c", "echo slow >>notes; sleep 60; :", os.environ["MARKER"]])
    guest.defer("mail", command=note("sent"))
    mark("up")
    until(lambda: os.path.exists("go"))
"""


def up(front, code, **options):
    machine = front.machine
    marked = f"os.environ['MARKER'] = {machine.marker[:4]!r} + {machine.marker[4:]!r}\nif True:\n    "
    before = notes(machine).count("up")
    run = front.start(marked + code, **options)
    wait_until(lambda: notes(machine).count("up") > before)
    return run


def did(answer):
    assert answer.succeeded, answer.said
    return answer.said


def logged(machine, kind):
    """The one event of that type, which names the account that caused it."""
    (event,) = machine.events("--type", kind)
    assert pwd.getpwuid(os.geteuid()).pw_name in event["actor"]
    return event


def ends_every_process(front, machine, verb):
    run = up(front, BEATS)
    wait_until(lambda: processes_with(machine.marker))
    did(front.act(verb, *[run] * (verb != "off"), reason="enough"))
    assert processes_with(machine.marker) == [] and live(machine) == []
    event = logged(machine, "toggle-killed" if verb == "off" else "user-killed")
    assert (event["run"], event["code"]) == (run, "switch" if verb == "off" else verb)
    assert "enough" in event["reason"] and ("asked" in notes(machine)) == (verb == "stop")
    assert machine.run("true").returncode == (123 if verb == "off" else 0)


def spares_other_runs(front, machine, verb):
    run, other = up(front, SLEEPS), up(front, SLEEPS)
    did(front.act(verb, run))
    expected = {other: "running"} | ({run: "paused"} if verb == "pause" else {})
    assert {one["id"]: one["state"] for one in machine.ps()} == expected


def needs_no_supervisor(front, machine, verb):
    run = up(front, BEATS)
    supervisor = machine.show(run)["supervisor_pid"]
    os.kill(supervisor, signal.SIGSTOP)
    try:
        did(front.act(verb, *[run] * (verb != "off")))
        assert processes_with(machine.marker) == [] and not is_writing(machine)
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert endings(machine, run) == ["toggle-killed" if verb == "off" else "user-killed"]


def reports_an_unknown_effect(front, machine, verb):
    run = up(front, IN_AN_EFFECT)
    said = did(front.act(verb, *[run] * (verb != "off")))
    assert f"agent-ctl resolve {effect_in(machine, run, 'unknown')}" in said


def releases_parked_claims(front, machine, verb):
    run = up(front, f"guest.claim('lock', release=note('released')); {SLEEPS}")
    did(front.act("off"))
    assert states(machine, run) == ["parked"] and notes(machine) == ["up"]
    did(front.act(verb, reason="fixed"))
    succeeded(machine.run("true"))
    wait_until(lambda: states(machine, run) == ["done"])
    assert notes(machine) == ["up", "released"] and endings(machine, run) == ["toggle-killed"]
    flips = [
        (event["state"], "fixed" in event["reason"]) for event in machine.events("--type=sandbox-toggled")
    ]
    assert flips == [("off", False), ("on", True)] and live(machine) == []


def keeps_down_what_the_switch_killed(front, machine, verb):
    run, other = up(front, SLEEPS), up(front, SLEEPS)
    succeeded(machine.ctl("off"))
    did(front.act(verb, run))
    assert machine.ctl_json("on", "--resume")["resumed"] == [other] and live(machine) == [other]


def drops_an_outbox_that_is_being_sent(front, machine, verb):
    run = up(front, OUTBOX)
    machine.write("go")
    wait_until(lambda: "slow" in notes(machine))
    did(front.act(verb, run))
    assert processes_with(machine.marker) == []
    succeeded(machine.ctl("on"))  # it waits for whoever is releasing the claim
    assert states(machine, run) == ["done", "unknown", "failed"], machine.ctl("events").stdout
    assert notes(machine) == ["up", "slow", "released"] and machine.ctl_json("status")["outbox_owed"] == []
    assert endings(machine, run) == ["exited"]


def drops_a_parked_outbox(front, machine, verb):
    run = up(front, OUTBOX.replace("sleep 60", "true"))
    succeeded(machine.ctl("off", "--drain"))
    machine.write("go")
    succeeded(machine.ctl("wait", run))
    assert states(machine, run) == ["parked"] * 3
    did(front.act(verb, run))
    assert machine.ctl_json("status")["outbox_owed"] == []
    succeeded(machine.ctl("on"))
    assert notes(machine) == ["up", "released"]


def ends_a_run_that_waits_to_restart(front, machine, verb):
    run = up(front, "mark('up'); sys.exit(1)", restart="on-crash", backoff=60)
    wait_until(lambda: machine.show(run)["state"] == "backoff")
    did(front.act(verb, *[run] * (verb != "off")))
    outcome = "toggle-killed" if verb == "off" else "user-killed"
    assert machine.show(run)["outcome"] == outcome and endings(machine, run) == ["crashed"]


def ends_a_paused_run(front, machine, verb):
    run = up(front, BEATS)
    succeeded(machine.ctl("pause", run))
    did(front.act(verb, *[run] * (verb != "off")))
    assert processes_with(machine.marker) == [] and live(machine) == []


def leaves_an_ended_run_as_it_was(front, machine, verb):
    run = up(front, "mark('up')")
    succeeded(machine.ctl("wait", run))
    did(front.act(verb, run))
    assert machine.types("--run", run) == ["launched", "exited", "ended"]


def freezes(front, machine, verb):
    run = up(front, BEATS)
    did(front.act(verb, run))
    assert not is_writing(machine) and machine.show(run)["state"] == "paused"
    assert logged(machine, "paused")["run"] == run


def thaws(front, machine, verb):
    run = up(front, BEATS)
    succeeded(machine.ctl("pause", run))
    did(front.act(verb, run))
    wait_until(lambda: is_writing(machine, 0.05))
    assert machine.show(run)["state"] == "running" and logged(machine, "unpaused")["run"] == run


def decides_once(front, machine, verb):
    run = up(front, ASKS)
    effect = effect_in(machine, run, "awaiting-approval")
    did(front.act(verb, effect, reason="considered"))
    succeeded(machine.ctl("wait", run))
    heard, state, code = (
        ("deleted", "done", "approved") if verb == "approve" else ("denied", "failed", "denied")
    )
    assert notes(machine)[1] == heard and states(machine, run) == [state]
    again = front.act(verb, effect)
    assert not again.succeeded and "not awaiting approval" in again.said
    event = logged(machine, "approval")
    assert (event["effect"], event["code"]) == (effect, code) and "considered" in event["reason"]


def takes_a_command_out_of_the_outbox(front, machine, verb):
    run = up(
        front, "guest.defer('mail', command=note('sent')); mark('up'); until(lambda: os.path.exists('go'))"
    )
    did(front.act(verb, effect_in(machine, run, "held")))
    machine.write("go")
    succeeded(machine.ctl("wait", run))
    succeeded(machine.ctl("on"))
    assert notes(machine) == ["up"] and states(machine, run) == ["failed"]


def goes_on_from_the_checkpoint(front, machine, verb):
    run = up(front, "mark(guest.last_checkpoint() or 'up'); guest.checkpoint('again'); sys.exit(3)")
    assert machine.ctl("wait", run).returncode == 3
    assert run in did(front.act(verb, run)) and machine.ctl("wait", run).returncode == 3
    assert notes(machine) == ["up", "again"] and logged(machine, "resumed")["run"] == run


def undoes_once(front, machine, verb):
    run = up(front, IN_AN_EFFECT)
    succeeded(machine.ctl("kill", run))
    did(front.act(verb, run))
    did(front.act(verb, run))
    assert notes(machine) == ["up", "refunded"] and logged(machine, "receipt")["code"] == "done"


def settles_an_unknown_effect(front, machine, verb):
    run = up(front, IN_AN_EFFECT)
    (effect,) = machine.ctl_json("kill", run)["unknown_effects"]
    did(front.act(verb, effect, "done"))
    assert not front.act(verb, effect, "failed").succeeded
    succeeded(machine.ctl("resume", run))
    succeeded(machine.ctl("wait", run))
    assert notes(machine) == ["up", "skipped"] and logged(machine, "effect-resolved")["code"] == "done"


def forgets_only_ended_runs(front, machine, verb):
    going, ended = up(front, SLEEPS), up(front, "mark('up')")
    succeeded(machine.ctl("wait", ended))
    did(front.act(verb))
    assert len(machine.ps("-a")) == 2
    did(front.act(verb, "--older-than", "0"))
    assert [run["id"] for run in machine.ps("-a")] == [going]


def kills_and_refuses_its_holders(front, machine, verb):
    minted = succeeded(machine.ctl("token", "mint", "--grant", "workspace_rw,subprocess"))
    token = machine.write(machine.outside / "job.token", minted)
    other, run = up(front, SLEEPS), up(front, IN_AN_EFFECT, token=token)
    said = did(front.act(verb, token, reason="leaked"))
    assert live(machine) == [other] and endings(machine, run) == ["revoked"]
    assert (
        effect_in(machine, run, "unknown") in said and "leaked" in logged(machine, "token-revoked")["reason"]
    )
    assert "revoked" in refusal(machine.run("--token", token, "true"), 123)


FRONTS = {
    "cli": fronts.CommandLine,
    "python": fronts.Python,
    "asyncio": fronts.AsyncPython,
    "sandbox": fronts.Sandbox,
    "dashboard": fronts.Dashboard,
    "fleet": fronts.Fleet,
}
# A sandbox is never restarted or resumed, and does not end with its command.
NOT_FOR_A_SANDBOX = {
    keeps_down_what_the_switch_killed,
    drops_an_outbox_that_is_being_sent,
    drops_a_parked_outbox,
    ends_a_run_that_waits_to_restart,
    leaves_an_ended_run_as_it_was,
}

# Each row runs through every front that has the verb. The last column is those that do without --thorough.
TABLE = [
    ("off", ends_every_process, "python"),
    ("off", reports_an_unknown_effect, "fleet"),
    ("off", needs_no_supervisor, ""),
    ("off", ends_a_run_that_waits_to_restart, ""),
    ("off", ends_a_paused_run, ""),
    ("on", releases_parked_claims, "python dashboard"),
    ("stop", ends_every_process, "sandbox"),
    ("stop", reports_an_unknown_effect, ""),
    ("stop", keeps_down_what_the_switch_killed, "fleet"),
    ("stop", drops_an_outbox_that_is_being_sent, ""),
    ("stop", drops_a_parked_outbox, "python"),
    ("stop", spares_other_runs, ""),
    ("stop", needs_no_supervisor, ""),
    ("stop", ends_a_run_that_waits_to_restart, ""),
    ("stop", ends_a_paused_run, ""),
    ("stop", leaves_an_ended_run_as_it_was, ""),
    ("kill", ends_every_process, "cli"),
    ("kill", reports_an_unknown_effect, "python"),
    ("kill", keeps_down_what_the_switch_killed, "python"),
    ("kill", drops_an_outbox_that_is_being_sent, "python dashboard"),
    ("kill", drops_a_parked_outbox, "cli"),
    ("kill", spares_other_runs, ""),
    ("kill", needs_no_supervisor, ""),
    ("kill", ends_a_run_that_waits_to_restart, ""),
    ("kill", ends_a_paused_run, ""),
    ("kill", leaves_an_ended_run_as_it_was, ""),
    ("pause", freezes, "dashboard"),
    ("pause", spares_other_runs, ""),
    ("unpause", thaws, "asyncio"),
    ("approve", decides_once, "fleet"),
    ("deny", decides_once, "cli"),
    ("deny", takes_a_command_out_of_the_outbox, ""),
    ("resume", goes_on_from_the_checkpoint, "cli"),
    ("compensate", undoes_once, "cli"),
    ("resolve", settles_an_unknown_effect, "cli"),
    ("gc", forgets_only_ended_runs, "cli"),
    ("token revoke", kills_and_refuses_its_holders, "cli"),
]


def cases():
    for verb, scene, usual in TABLE:
        for name, kind in FRONTS.items():
            if verb in kind.verbs and not (name == "sandbox" and scene in NOT_FOR_A_SANDBOX):
                marks = () if name in usual.split() else pytest.mark.thorough
                yield pytest.param(verb, scene, name, id=f"{verb}-{scene.__name__}-{name}", marks=marks)


@pytest.fixture
def front(request, machine):
    if request.param == "fleet":
        broker = request.getfixturevalue("broker")
        return fronts.Fleet(machine("worker"), machine("desk"), broker)
    return FRONTS[request.param](machine("worker"))


@pytest.mark.parametrize(("verb", "scene", "front"), list(cases()), indirect=["front"])
def test_a_verb_means_the_same_through_every_front(verb, scene, front):
    scene(front, front.machine, verb)
