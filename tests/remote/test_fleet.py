"""Relays and operators, with a real broker between them."""

import asyncio
import configparser
import contextlib
import json
import plistlib
import shutil
import signal

import nats
import nkeys
import pytest
import trustme

from agent_run._remote.fleet import protocol
from support.account import processes_with, refusal, succeeded, wait_until
from support.fleet import PASSWORD, Cable, Machine
from support.hostile import start_stubborn

BOTH = {"a": "confirmed", "b": "confirmed"}
FLEET_OFF = ("fleet", "global")


@pytest.fixture
def pair(broker, machine):
    return [machine(name).join(broker.url) for name in "ab"]


def through(broker, job):
    async def main():
        async with await nats.connect(broker.url) as client:
            return await job(client)

    return asyncio.run(main())


def test_off_is_verified_everywhere_and_on_never_overrides_a_local_off(pair):
    a, b = pair
    wrapper, _ = start_stubborn(b)
    assert b.ps()[0]["id"] in succeeded(a.ctl("fleet", "ps"))
    assert succeeded(a.ctl("fleet", "off", "--reason", "bad prompt")).count("verified stopped") == 2
    assert processes_with(b.marker) == [] and wrapper.wait() == 123
    assert b.ps("-a")[0]["outcome"] == "toggle-killed" and "bad prompt" in refusal(b.run("true"), 123)
    succeeded(a.ctl("on"))
    assert "agent-ctl fleet on" in refusal(a.run("true"), 123)
    assert "the broker can be reached" in refusal(a.ctl("on", "--fleet")) and a.switches() == {FLEET_OFF}
    succeeded(b.ctl("off"))
    assert "on, but local global is off" in succeeded(a.ctl("fleet", "on"))
    assert (a.run("true").returncode, b.run("true").returncode) == (0, 123)


@pytest.mark.thorough
def test_scopes_and_stops_reach_only_what_they_name(pair):
    a, b = pair
    for name in ("crawler", "writer", "spared"):
        b.detach("--agent", name, "--name", name, "sleep", "100")
    assert a.fleet("off", "--agent", "crawler") == a.fleet("off", "--tenant", ">", "--drain") == (0, BOTH)
    assert a.fleet("stop", "writer", "--reason", "enough") == (0, BOTH)
    assert [run["outcome"] for run in b.ps("-a")] == ["toggle-killed", "user-killed", None]
    assert a.fleet("on") == (0, BOTH) and b.switches() == {("fleet", "agent:crawler"), ("fleet", "tenant:>")}
    assert a.fleet("stop", b.ps()[0]["id"][:6]) == (1, BOTH)
    assert "no machine has joined" in refusal(a.ctl("fleet", "stop", "--all", "--host", "c"))
    assert "still connected" in refusal(a.ctl("fleet", "forget", "b"))
    assert "say which runs" in refusal(a.ctl("fleet", "stop"))


@pytest.mark.thorough
def test_a_machine_that_was_away_is_reported_and_obeys_as_it_returns(pair):
    a, b = pair
    wrapper, _ = b.start_sleeper()
    b.kill_relay()
    assert a.fleet("off") == (1, {"a": "confirmed", "b": "unreachable"}) and wrapper.poll() is None
    b.join()
    assert wrapper.wait(60) == 123
    b.relay.send_signal(signal.SIGSTOP)
    assert a.fleet("off", "--timeout", "2s")[1]["b"] == "unreachable"
    succeeded(a.ctl("fleet", "forget", "b"))
    assert a.fleet("off") == (0, {"a": "confirmed"})


@pytest.mark.parametrize("store", ["kept", "lost"])
@pytest.mark.thorough
def test_the_broker_restarts_and_nothing_is_lost_or_doubled(pair, broker, machine, store):
    a, b = pair
    succeeded(b.run("true"))
    assert a.fleet("off", "--agent", "x") == (0, BOTH)
    broker.stop()
    assert "cannot be reached" in refusal(a.ctl("fleet", "on"), 1)
    wrapper, _ = b.start_sleeper()
    succeeded(b.ctl("off"))
    assert wrapper.wait() == 123
    b.kill_relay()
    b.state_file("fleet-progress.json").unlink()  # so that it sends everything again
    if store == "lost":
        shutil.rmtree(broker.store)
    broker.start()
    b.join()
    wait_until(lambda: a.fleet("ps") == (0, BOTH))
    expected = [(event["seq"], event["type"]) for event in b.events()]
    wait_until(lambda: [(e["seq"], e["type"]) for e in a.fleet_events("--host", "b")] == expected)
    assert ("fleet", "agent:x") in a.switches() & b.switches() & machine("c").join(broker.url).switches()


@pytest.mark.thorough
def test_an_event_that_reached_the_stream_twice_is_shown_once(broker, machine):
    a = machine("a").join(broker.url)
    succeeded(a.run("--name", "x", "true"))
    follower = a.spawn("agent-ctl", "fleet", "events", "-f", "--json")
    first, *_ = [follower.stdout.readline() for _ in a.events()]
    subject = f"{protocol.EVENTS}.{protocol.token('a')}"
    for data in (first.encode(), b"garbage"):
        through(broker, lambda client, data=data: client.jetstream().publish(subject, data))
    succeeded(a.ctl("off"))
    assert json.loads(follower.stdout.readline())["type"] == "sandbox-toggled"
    assert [event["seq"] for event in a.fleet_events()] == [1, 2, 3, 4]


@pytest.mark.thorough
def test_a_cut_connection_lets_the_lease_lapse_and_only_the_lease(broker, machine):
    with contextlib.closing(Cable(broker)) as cable:
        a, b = machine("a").join(cable.url, "--lease", "3s"), machine("b").join(cable.url)
        (leased, _), (plain, _) = a.start_sleeper(), b.start_sleeper()
        cable.is_cut = True
        assert leased.wait(60) == 123 and "has not reached its broker" in refusal(a.run("true"), 123)
        assert plain.poll() is None
        succeeded(a.ctl("off"))
        cable.is_cut = False
        wait_until(lambda: a.switches() == {(None, "global")})
        wait_until(lambda: a.fleet("off") == (0, BOTH))
        assert plain.wait(60) == 123


def test_replayed_messages_change_nothing(broker, machine):
    a = machine("a").join(broker.url)
    subject = f"{protocol.ASK}.{protocol.token('a')}"

    async def replay_an_on(client):
        bucket = await client.jetstream().key_value(protocol.SWITCH_BUCKET)
        a.fleet("on")
        old = (await bucket.get("global")).value
        a.fleet("off")
        for data in (b"garbage", old):
            await bucket.put("global", data)
        hint = {"op": "confirm", "key": "global", "serial": json.loads(old)["serial"]}
        return json.loads((await client.request(subject, json.dumps(hint).encode(), 30)).data)

    assert not through(broker, replay_an_on)["verified"] and a.switches() == {FLEET_OFF}
    a.kill_relay()
    a.state_file("fleet-progress.json").unlink()
    assert a.join().switches() == {FLEET_OFF} and a.fleet("on")[0] == 0 and a.switches() == set()

    operator = machine("operator")
    succeeded(operator.ctl("fleet", "join", broker.url, "--no-relay"))

    async def replay_a_stop(client):
        tap = await client.subscribe(subject)
        await client.flush()
        a.start_sleeper()
        operator.fleet("stop", "--all")
        _, stop = await tap.next_msg(30), await tap.next_msg(30)
        a.start_sleeper()
        return [json.loads((await client.request(subject, data, 30)).data) for data in (stop.data, b"\xff")]

    assert [answer["verified"] for answer in through(broker, replay_a_stop)] == [False, False]
    assert [run["state"] for run in a.ps("-a")] == ["ended", "running"]


@pytest.mark.thorough
def test_a_join_that_cannot_work_says_why_and_is_not_remembered(broker, machine):
    a, b = machine("a").join(broker.url), machine("b")
    for arguments, expected in [
        ([broker.url.replace(PASSWORD, "wrong-password")], "refused these credentials"),
        ([broker.url.replace("nats:", "tls:")], "TLS"),
        ([broker.url, "--host", "a"], "another machine has joined"),
        (["http://127.0.0.1"], "URL will not do"),
        ([broker.url, "--creds", b.write("bad", "junk")], "not what --creds takes"),
        ([broker.url, "--nkey", b.write("bad", "junk")], "not what --nkey takes"),
        ([], "knows no broker"),
    ]:
        line = refusal(b.ctl("fleet", "join", *arguments))
        assert expected in line and "-password" not in line
    assert "already running" in refusal(a.ctl("fleet", "join"))
    stored = a.state_file("fleet.json")
    assert stored.stat().st_mode & 0o777 == 0o600 and a.errno_of(f"open('{stored}')") != "OK"
    assert PASSWORD not in a.shell(f"ps -ww -o args= -p {a.relay.pid}")


@pytest.mark.thorough
def test_a_seed_is_hidden_from_runs_and_losing_it_lets_the_lease_lapse(start_broker, machine):
    a, seed = machine("a"), nkeys.encode_seed(bytes(32), nkeys.PREFIX_BYTE_USER)
    users = f'authorization {{ users: [{{nkey: "{nkeys.from_seed(seed).public_key.decode()}"}}] }}'
    broker, path = start_broker("-c", a.write(a.outside / "broker.conf", users)), a.write("seed", seed)
    assert succeeded(a.run("cat", path)) == seed.decode()
    a.join(f"127.0.0.1:{broker.port}", "--nkey", path, "--lease", "3s")
    assert seed.decode() not in a.run("cat", path).stdout
    wrapper, _ = a.start_sleeper()
    path.write_text("")
    broker.stop()
    broker.start()
    assert wrapper.wait(60) == 123 and a.relay.poll() is None


@pytest.mark.thorough
def test_a_copied_machine_answers_for_itself_and_a_renamed_one_leaves_no_ghost(broker, machine):
    a, copy = machine("a").join(broker.url), machine("copy")
    succeeded(copy.run("true"))
    shutil.copy(a.state_file("fleet.json"), copy.state_file("switch").parent)
    assert len(copy.join().fleet("ps")[1]) == 2
    a.kill_relay()
    a.name = "renamed"
    status, hosts = a.join(broker.url).fleet("off")
    assert status == 0 and len(hosts) == 2 and "renamed" in hosts


@pytest.mark.thorough
def test_a_machine_that_changes_fleets_obeys_the_new_one(broker, start_broker, machine):
    staging = start_broker()
    assert machine("a").join(broker.url).fleet("off")[0] == 0
    mover = machine("b").join(staging.url)
    assert mover.fleet("on")[0] == mover.fleet("off", "--agent", "x")[0] == 0
    mover.kill_relay()
    assert FLEET_OFF in mover.join(broker.url).switches()
    assert machine("c").join(broker.url).switches() == {FLEET_OFF}


@pytest.mark.thorough
def test_a_full_stream_does_not_cost_the_switch(broker, machine):
    full = {"name": protocol.EVENTS_STREAM, "subjects": [f"{protocol.EVENTS}.*"], "discard": "new"}
    through(broker, lambda client: client.jetstream().add_stream(max_msgs=1, **full))
    a = machine("a").join(broker.url)
    succeeded(a.run("true"))
    assert "refuses events" in a.relay.stderr.readline() and a.fleet("off") == (0, {"a": "confirmed"})
    through(broker, lambda client: client.jetstream().update_stream(max_msgs=99, **full))
    wait_until(lambda: len(a.fleet_events()) == 4)


@pytest.mark.thorough
def test_tls_with_a_client_certificate(start_broker, machine):
    a, authority = machine("a"), trustme.CA()
    ca, other = (
        a.write(a.outside / n, c.cert_pem.bytes()) for n, c in (("ca", authority), ("x", trustme.CA()))
    )
    both = a.write(
        a.outside / "both", authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    )
    broker = start_broker("--tlsverify", "--tlscert", both, "--tlskey", both, "--tlscacert", ca)
    url = f"tls://127.0.0.1:{broker.port}"
    assert "TLS" in refusal(a.ctl("fleet", "join", url, "--ca", other, "--cert", both))
    assert a.ctl("fleet", "join", url, "--ca", ca, "--no-relay").returncode != 0
    assert a.join(url, "--ca", ca, "--cert", both).fleet("off") == (0, {"a": "confirmed"})


@pytest.mark.thorough
def test_an_ordinary_user_can_run_a_relay(account, broker):
    with contextlib.closing(Machine(account, "a")) as a:
        wrapper, _ = start_stubborn(a.join(broker.url))
        assert a.fleet("off") == (0, {"a": "confirmed"}) and processes_with(a.marker) == []
        assert wrapper.wait() == 123


def test_the_units_name_this_installation(me):
    odd = {"AGENT_RUN_HOME": str(me.outside / 'a "b" <c> 100%')}
    program = str(me.venv / "bin/agent-ctl")
    plist = plistlib.loads(succeeded(me.ctl("fleet", "unit", "launchd", env=odd)).encode())
    assert plist["ProgramArguments"] == [program, "fleet", "join"] and plist["EnvironmentVariables"] == odd
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(succeeded(me.ctl("fleet", "unit", "systemd", env=odd)))
    assert unit["Service"]["ExecStart"] == f'"{program}" fleet join'
    assert unit["Service"]["Environment"].endswith('a \\"b\\" <c> 100%%"')


@pytest.mark.parametrize("words", [("fleet", "ps"), ("dashboard",)])
def test_a_missing_extra_is_named_and_nothing_else_needs_it(me, words):
    def without_extras(module, *arguments):
        block = "import sys; sys.modules.update(nats=None, starlette=None, uvicorn=None)"
        return me.call(
            "python", "-c", f"{block}; from agent_run._cli.{module}.main import main; main()", *arguments
        )

    assert f"[{words[0]}]" in refusal(without_extras("ctl", *words))
    succeeded(without_extras("run", "true"))
    succeeded(without_extras("ctl", "off"))
