"""The rules for hosts and addresses. Nothing here dials."""

import socket

import pytest

from agent_run._policy import hosts
from agent_run._policy.grants import parse_grants
from agent_run._supervisor.proxy import config, dialer
from agent_run._supervisor.proxy.http import Refusal
from agent_run._supervisor.proxy.permissions import Permissions
from agent_run.errors import PolicyError

NOT_PUBLIC = """
10.1.2.3 172.31.0.1 192.168.1.1 169.254.169.254 100.100.100.200 127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3
224.0.0.1 255.255.255.255 168.63.129.16 ::1 :: fe80::1 fd00:ec2::254 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1
64:ff9b::a9fe:a9fe 2002:a00:1:: 2001::1
"""


def allows(grant, host, port=443):
    name = hosts.normalise(host)
    return name is not None and hosts.matching([hosts.parse_rule(grant)], name, port) is not None


@pytest.mark.parametrize(
    ("grant", "allowed", "denied"),
    [
        (
            "Example.COM.",
            ["example.com", "EXAMPLE.com."],
            ["a.example.com", "example.com.evil", "example.com\0"],
        ),
        (
            "*.example.com",
            ["a.example.com", "a.b.example.com"],
            ["example.com", "aexample.com", ".example.com"],
        ),
        ("b\xfccher.example", ["xn--bcher-kva.example"], ["b\xfccher.example"]),
        ("10.0.0.1", ["10.0.0.1", "::ffff:10.0.0.1"], ["167772161", "0xa.0.0.1", "010.0.0.1", "10.1"]),
        ("[2001:DB8:0::1]", ["2001:db8::1"], ["2001:db8::1%eth0"]),
        (
            "@public",
            ["example.com", "8.8.8.8", "2606:4700::1111"],
            ["localhost", "127.0.0.2", "0.0.0.0", "1"],
        ),
    ],
)
def test_matching(grant, allowed, denied):
    assert [host for host in allowed + denied if allows(grant, host)] == allowed


def test_ports():
    assert [port for port in (22, 80, 443) if allows("example.com", "example.com", port)] == [80, 443]
    assert [port for port in (22, 80, 443) if allows("example.com:22", "example.com", port)] == [22]


@pytest.mark.parametrize(
    "address",
    NOT_PUBLIC.split(),
)
def test_no_name_may_lead_to_an_address_that_is_not_public(address):
    rules = [hosts.parse_rule(text) for text in ("@public", "example.com", "*.example.com")]
    assert not hosts.may_dial(rules, address, 443)
    assert hosts.may_dial(rules, "93.184.215.14", 443) and hosts.may_dial(rules, "64:ff9b::808:808", 443)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "*",
        "https://example.com",
        "example.com/path",
        "a:0",
        "a:70000",
        "localhost",
        "::1",
        "*.10.0.0.1",
        "a,b.com",
    ],
)
def test_a_bad_host_is_refused_with_a_way_to_write_it(text):
    with pytest.raises(PolicyError, match="network"):
        parse_grants(f"network:{text}")


def test_a_denied_name_is_not_looked_up_and_the_checked_address_is_the_one_dialled(monkeypatch):
    answers, lookups, dialled = (
        {"a.example": ["10.0.0.1", "93.184.215.14"], "b.example": ["10.0.0.1"]},
        [],
        [],
    )

    def resolve(host, port, **_):
        lookups.append(host.decode())
        return [(0, 0, 0, "", (address, port)) for address in answers[host.decode()]]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(dialer, "_first_to_answer", lambda addresses, _: dialled.extend(addresses))
    nothing = dict.fromkeys(("password", "secrets", "prices", "quotas", "no_proxy", "trusts_names", "trust"))
    settings = config.Config(hosts=("*.example",), port=1, corporate={}, **nothing)
    dial = dialer.Dialer(settings, Permissions(settings), None, lambda *_: None, None).to_granted
    dial("a.example", 443, None, is_plain=False)
    for host in ("b.example", "denied.invalid"):
        with pytest.raises(Refusal) as refused:
            dial(host, 443, None, is_plain=False)
        assert refused.value.status == 403
    assert (lookups, dialled) == (["a.example", "b.example"], ["93.184.215.14"])


def test_the_callers_no_proxy_is_honoured():
    passed = [
        h
        for h in ("a.corp", "corp", "xcorp", "10.0.0.9", "11.0.0.9")
        if config.bypasses(".corp, 10.0.0.0/8", h, 80)
    ]
    assert passed == ["a.corp", "corp", "10.0.0.9"]
