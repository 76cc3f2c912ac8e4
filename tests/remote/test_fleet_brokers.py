"""Brokers as people run them: clusters, TLS, passwords, permissions and limits."""

import json
import re
from pathlib import Path
from urllib.parse import quote

import pytest
import trustme

from support.account import refusal, succeeded, wait_until
from support.servers import free_port

pytestmark = pytest.mark.thorough
BOTH = {"a": "confirmed", "b": "confirmed"}


@pytest.fixture
def configured(start_broker, tmp_path):
    def start(text):
        (path := tmp_path / f"{free_port()}.conf").write_text(text)
        return start_broker("-c", path)

    return start


def url_of(broker, login="fleet:dummy", scheme="nats"):
    return f"{scheme}://{login}@127.0.0.1:{broker.port}"


def test_a_cluster_of_three_loses_the_server_that_leads_the_switch(configured, machine):
    ports = [free_port() for _ in range(3)]
    routes = json.dumps([f"nats://127.0.0.1:{port}" for port in ports])
    cluster = "server_name: n{0}\ncluster {{ name: c, listen: 127.0.0.1:{0}, routes: {1} }}"
    servers = {f"n{port}": configured(cluster.format(port, routes)) for port in ports}
    first = next(iter(servers.values()))
    wait_until(lambda: len(first.varz("jsz").get("meta_cluster", {}).get("leader", "")))
    url = ",".join(f"127.0.0.1:{server.port}" for server in servers.values())
    a, b = (machine(name).join(url) for name in "ab")
    assert a.fleet("off", "--agent", "x") == (0, BOTH)
    streams = first.varz("jsz?streams=1")["account_details"][0]["stream_detail"]
    (leader,) = [one["cluster"]["leader"] for one in streams if one["name"] == "KV_agent-run-switch"]
    wrapper, _ = b.start_sleeper()
    servers[leader].stop()
    assert a.fleet("off", "--timeout", "90s") == (0, BOTH) and wrapper.wait() == 123
    wait_until(lambda: "toggle-killed" in [event["type"] for event in a.fleet_events("--host", "b")], 120)
    assert a.fleet("on", "--timeout", "90s") == (0, BOTH) and b.switches() == {("fleet", "agent:x")}


@pytest.mark.parametrize(
    ("password", "written"), [("a/b,c@d %", quote("a/b,c@d %", safe="")), ("x%41", "x%41")]
)
def test_tls_with_a_password_of_any_characters(configured, machine, password, written):
    a, authority = machine("a"), trustme.CA()
    ca = a.write(a.outside / "ca", authority.cert_pem.bytes())
    pem = a.write(a.outside / "pem", authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes())
    tls = f'tls {{ cert_file: "{pem}", key_file: "{pem}" }}'
    broker = configured(f'{tls}\nauthorization {{ user: fleet, password: "{password}" }}')
    line = refusal(a.ctl("fleet", "join", url_of(broker, "fleet:12/secret", "tls")))
    assert "%2F" in line and "secret" not in line
    assert a.join(url_of(broker, f"fleet:{written}", "tls"), "--ca", ca).fleet("off") == (
        0,
        {"a": "confirmed"},
    )


def test_a_small_max_payload_holds_up_no_event_and_no_answer(configured, machine):
    broker = configured("max_payload: 1024")
    a, b = (machine(name).join(f"127.0.0.1:{broker.port}") for name in "ab")
    run = b.detach("sh", "-c", "exec sleep 100", "x" * 5000)
    assert a.ctl_json("fleet", "show", run)["command"][-1] == "x" * 5000 and a.fleet("ps") == (0, BOTH)
    assert a.fleet("off", "--agent", "sh") == (0, BOTH)
    wait_until(lambda: [e["seq"] for e in a.fleet_events("--host", "b")] == [e["seq"] for e in b.events()])
    assert a.fleet_events("--type", "launched")[0]["truncated"]


def test_an_account_that_requires_a_size_gets_one_or_says_that_it_has_no_room(configured, machine):
    def account(room):
        limits = f"{{ max_bytes_required: true, max_file: {room} }}"
        return configured(
            f"accounts {{ A {{ jetstream: {limits}, users: [{{user: fleet, password: dummy}}] }} }}"
        )

    assert "insufficient storage" in refusal(machine("b").ctl("fleet", "join", url_of(account("1M"))))
    assert machine("a").join(url_of(account("1G"))).fleet("off") == (0, {"a": "confirmed"})


def documented_permissions():
    page = (Path(__file__).parents[2] / "docs/fleet.md").read_text()
    return re.search(r"^permissions = \{.*?^\}", page, re.S | re.M)[0]


def with_permissions(permissions):
    return f"authorization {{ users: [{{user: fleet, password: dummy, {permissions} }}] }}"


def test_the_documented_permissions_are_enough(configured, machine):
    url = url_of(configured(with_permissions(documented_permissions())))
    a, b = (machine(name).join(url) for name in "ab")
    b.detach("sleep", "100")
    assert a.fleet("stop", "--all") == a.fleet("off") == (0, BOTH)
    wait_until(lambda: a.fleet_events("--type", "user-killed"))
    b.kill_relay()
    succeeded(a.ctl("fleet", "forget", "b"))


def test_a_missing_permission_is_named(configured, machine):
    def without(subject):
        return url_of(configured(with_permissions(f'permissions: {{ publish: {{ deny: "{subject}" }} }}')))

    a = machine("a")
    assert "permission to publish to $js.api" in refusal(a.ctl("fleet", "join", without("$JS.API.>"))).lower()
    a.join(without("$KV.agent-run-switch.>"))
    assert "permission to publish" in refusal(a.ctl("fleet", "on"))
    b = machine("b").join(without("agent-run.v1.events.*"))
    succeeded(b.run("true"))
    assert "permission to publish" in b.relay.stderr.readline() and b.fleet("off") == (0, {"b": "confirmed"})
