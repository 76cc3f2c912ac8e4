"""The fleet's switch gets through when a relay or the broker has failed."""

import json
import shutil

import pytest

from support.account import refusal, succeeded, wait_until

FLEET_OFF = ("fleet", "global")
SWITCHING = "from agent_run._remote.fleet import switching; from agent_run._state.switch import GLOBAL"


def operator_of(broker, machine):
    succeeded((operator := machine("operator")).ctl("fleet", "join", broker.url, "--no-relay"))
    return operator


def test_the_issuing_machine_is_off_with_no_broker_and_an_earlier_on_does_not_undo_that(broker, machine):
    a = machine("a").join(broker.url)
    assert a.fleet("on")[0] == 0
    wrapper, run = a.start_sleeper()
    a.kill_relay()
    broker.stop()
    done = a.ctl("fleet", "off", "--json")
    report = json.loads(done.stdout)
    assert "others may NOT be" in refusal(done, 1) and wrapper.wait() == 123
    assert (report["confirmed"], report["here"]["stopped"]) == (False, [run["id"]])
    broker.start()
    assert a.join().switches() == {FLEET_OFF}
    assert a.fleet("on") == (0, {"a": "confirmed"}) and a.switches() == set()


@pytest.mark.thorough
def test_the_issuing_machine_needs_no_relay(broker, machine):
    a, operator = machine("a").join(broker.url), operator_of(broker, machine)
    a.kill_relay()
    for issuer, expected in ((a, (0, {"a": "confirmed"})), (operator, (1, {"a": "unreachable"}))):
        wrapper, _ = issuer.start_sleeper()
        assert issuer.fleet("off") == expected and wrapper.wait() == 123
        assert issuer.switches() == {FLEET_OFF}
        assert issuer.fleet("on") == expected and issuer.run("true").returncode == 0
    wrapper, _ = a.start_sleeper()
    assert a.fleet("kill", "--all") == (0, {"a": "confirmed"}) and wrapper.wait() == 123
    assert "no relay runs" in a.ctl("status", "--check").stdout and a.ctl("status", "--check").returncode == 1
    assert [one.ctl("status", "--check").returncode for one in (operator, a.join())] == [0, 0]


@pytest.mark.thorough
def test_a_damaged_membership_does_not_keep_this_machine_on(broker, machine):
    operator = operator_of(broker, machine)
    operator.state_file("fleet.json").write_text("{")
    assert "is damaged" in refusal(operator.ctl("fleet", "off"), 1) and operator.switches() == {FLEET_OFF}
    stranger = machine("stranger")
    assert "knows no broker" in refusal(stranger.ctl("fleet", "off")) and stranger.switches() == set()


@pytest.mark.thorough
def test_a_worker_clears_the_fleets_switch_only_without_a_broker(broker, machine):
    worker, operator = machine("worker").join(broker.url), operator_of(broker, machine)
    assert operator.fleet("off", "--tenant", "t")[0] == 0
    worker.kill_relay()
    assert "fleet on --tenant t" in refusal(worker.ctl("on", "--fleet", "--tenant", "t"))
    assert worker.run("--tenant", "t", "true").returncode == 123
    broker.stop()
    succeeded(worker.ctl("on", "--fleet", "--tenant", "t"))
    succeeded(worker.run("--tenant", "t", "true"))
    broker.start()
    assert worker.join().switches() == {("fleet", "tenant:t")}


@pytest.mark.parametrize("orders_meanwhile", [1, 3])
@pytest.mark.thorough
def test_a_restored_broker_hides_no_order_and_gets_back_what_it_lost(broker, machine, orders_meanwhile):
    a, operator = machine("a").join(broker.url), operator_of(broker, machine)
    succeeded(a.run("true"))
    assert operator.fleet("on")[0] == 0
    with broker.restored_afterwards():
        for _ in range(orders_meanwhile):
            wait_until(lambda: operator.fleet("off", "--agent", "x")[0] == 0)
        succeeded(a.run("true"))
        wait_until(lambda: len(operator.fleet_events()) == len(a.events()))
        a.kill_relay()
    assert operator.fleet("off") == (1, {"a": "unreachable"})
    assert a.join().switches() == {FLEET_OFF, ("fleet", "agent:x")}
    late = machine("late").join(broker.url)
    wait_until(lambda: late.switches() == a.switches())
    expected = [event["seq"] for event in a.events()]
    wait_until(lambda: [event["seq"] for event in operator.fleet_events("--host", "a")] == expected)


@pytest.mark.thorough
def test_a_follower_of_events_outlasts_a_restore(broker, machine):
    a = machine("a").join(broker.url)
    succeeded(a.run("true"))
    follower = a.spawn("agent-ctl", "fleet", "events", "-f", "--json")
    seen = [json.loads(follower.stdout.readline())["seq"] for _ in range(3)]
    with broker.restored_afterwards():
        b = machine("b").join(broker.url)
        succeeded(b.run("true"))
        seen += [json.loads(follower.stdout.readline())["seq"] for _ in range(3)]
        b.kill_relay()
        shutil.rmtree(b.state)
    succeeded(a.run("true"))
    seen += [json.loads(follower.stdout.readline())["seq"] for _ in range(3)]
    assert seen == [1, 2, 3, 1, 2, 3, 4, 5, 6]


@pytest.mark.thorough
def test_a_stop_is_awaited_for_as_long_as_its_grace_lasts(broker, machine):
    worker, operator = machine("worker").join(broker.url), operator_of(broker, machine)
    worker.start("--grace", "9s", "--", "sh", "-c", "trap '' TERM; echo up; exec sleep 100")
    assert operator.fleet("stop", "--all", "--timeout", "3s") == (0, {"worker": "confirmed"})
    assert worker.ps() == []


@pytest.mark.thorough
def test_an_on_from_a_clock_that_is_ahead_does_not_undo_a_later_off_given_here(broker, machine):
    a, operator = machine("a").join(broker.url), operator_of(broker, machine)
    ahead = "import time; now = time.time_ns; time.time_ns = lambda: now() + 3600 * 10**9"
    fleet_on = "asyncio.run(switching.turn_on(GLOBAL, reason=None, seconds=30))"
    operator.check(f"{SWITCHING}; {ahead}; {fleet_on}")
    a.kill_relay()
    broker.stop()
    assert a.fleet("off")[0] == 1
    broker.start()
    assert a.join().switches() == {FLEET_OFF}
    assert a.fleet("on") == (0, {"a": "confirmed"}) and a.switches() == set()


@pytest.mark.thorough
def test_an_on_that_was_held_up_does_not_undo_an_off_given_meanwhile(broker, machine):
    a, operator = machine("a").join(broker.url), operator_of(broker, machine)
    operator.check(f"""
        {SWITCHING}
        from agent_run._remote.fleet import broker
        prepared = broker.prepared

        async def held_up(client):
            broker.prepared = prepared
            await switching.turn_off(GLOBAL, reason=None, seconds=30)
            return await prepared(client)

        broker.prepared = held_up
        try: asyncio.run(switching.turn_on(GLOBAL, reason=None, seconds=30))
        except agent_run.Error as error: assert "meanwhile" in str(error)
    """)
    assert a.switches() == operator.switches() == {FLEET_OFF}
    assert operator.fleet("on")[0] == 0 and a.switches() == operator.switches() == set()


@pytest.mark.thorough
def test_a_drain_under_a_standing_off_is_not_reported_as_off_while_runs_go_on_here(broker, machine):
    a, operator = machine("a").join(broker.url), operator_of(broker, machine)
    _, run = a.start_sleeper()
    a.kill_relay()
    assert operator.fleet("off") == (1, {"a": "unreachable"})
    report = json.loads(succeeded(a.ctl("fleet", "off", "--drain", "--json")))
    assert (report["state"], a.ps(), report["machines"][0]["stopped"]) == ("off", [], [run["id"]])


@pytest.mark.thorough
def test_this_machine_is_not_said_to_be_off_when_its_switch_cannot_be_set(broker, machine):
    operator = operator_of(broker, machine)
    operator.check("""
        from agent_run._state.store import Store
        from agent_run._state.switch import MAX_SCOPES, Scope, new_flip
        for number in range(MAX_SCOPES):
            Store().switch.set(new_flip(Scope("tenant", str(number)), "off", "someone", None))
    """)
    broker.stop()
    assert "this machine and the others may NOT" in refusal(operator.ctl("fleet", "off", "--agent", "x"), 1)
