"""What an operator's words mean, and how a live record holds them."""

import os
import subprocess

import pytest

from agent_run._policy import narrowing, widening
from agent_run._policy.grants import parse_grants
from agent_run._policy.lifecycle.model import Lifecycle, Rules
from agent_run._policy.options import build_policy
from agent_run._policy.policy import Ceiling
from agent_run._sandbox.system import processes
from agent_run._state.live import record as records
from agent_run._supervisor.proxy.config import Config
from agent_run._supervisor.proxy.permissions import Permissions
from agent_run._text import printable, shell_word
from agent_run.errors import PolicyError


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" Example.COM. ", "network:example.com"),
        ("https://example.com/a?b#c", "network:example.com"),
        ("network:http://example.com:8080", "network:example.com:8080"),
        ("*.example.com", "network:*.example.com"),
        ("db:5432", "network:db:5432"),
        ("127.0.0.1:5432", "network:localhost:5432"),
        ("[2001:DB8::1]:22", "network:[2001:db8::1]:22"),
        ("NETWORK:@Ask", "network:@ask"),
        ("read:a.b://80", "read:a.b://80"),
        ("network", "network"),
    ],
)
def test_a_grant_is_taken_as_people_type_it(typed, meant):
    assert list(map(str, widening.parse_typed(typed))) == [meant]


@pytest.mark.parametrize(
    "typed", ["", "ssh://example.com", "example.com/path", "localhost", "@all", "subproces"]
)
def test_anything_else_is_refused_with_the_fix(typed):
    with pytest.raises(PolicyError, match=r"Write|Did you mean|Name one"):
        widening.parse_typed(typed)


@pytest.mark.parametrize(
    ("held", "wanted", "is_within"),
    [
        ("network:@ask", "network:@ask", True),
        ("network", "network:@ask", True),
        ("network:@public", "network:@ask", False),
        ("network:@ask", "network:example.com", False),
        ("network:@ask", "network", False),
    ],
)
def test_asking_is_a_power_of_its_own_and_holds_no_host(held, wanted, is_within):
    ceiling = Ceiling("/w", tuple(parse_grants(held)))
    assert (narrowing.excess(ceiling, "/w", parse_grants(wanted)) is None) == is_within


def test_nobody_is_asked_about_a_metadata_address_or_a_port_that_cannot_be_given():
    nothing = dict.fromkeys(("password", "secrets", "prices", "quotas", "no_proxy", "trusts_names", "trust"))
    config = Config(hosts=(), port=1, corporate={}, asks=True, published=(2,), **nothing)
    may_ask = Permissions(config, None).may_ask  # it only decides, and connects to nothing
    assert may_ask("example.com", 80) and may_ask("10.0.0.1", 80)
    never = [("169.254.169.254", 80), ("fd00:ec2::254", 80), ("localhost", 1), ("localhost", 2)]
    assert [one for one in never if may_ask(*one)] == []


def test_an_amendment_that_is_cut_short_grants_nothing_and_harms_no_other(tmp_path):
    policy = build_policy({}, ("true",), cwd="/")
    rules = Rules(**{name: getattr(policy, name) for name in Rules.__struct_fields__})
    texts = dict.fromkeys(("id", "name", "agent", "tenant", "workspace", "isolation", "started"), "x")
    flags = {"detached": False, "sandbox": False, "supervisor": processes.identify(os.getpid())}
    identity = records.Identity(command=(), grants=("subprocess",), **texts, **flags)
    with open(tmp_path / "record", "w+b", buffering=0) as file:
        file.write(records.initial_content(identity, records.Status(Lifecycle(rules, "starting", 0))))
        for name, lost in (("a", 0), ("b", 5), ("c", 0)):
            with records.amending(file.fileno(), records.Amendment((f"network:{name}",))):
                assert f"network:{name}" not in records.read_record(file.fileno()).identity.grants
            file.truncate(file.seek(0, os.SEEK_END) - lost)
        records.write_note(file.fileno(), records.ProxyNote(1, 2))
        assert records.read_record(file.fileno()).identity.grants == ("subprocess", "network:a", "network:c")


@pytest.mark.parametrize("word", ["a b", "it's", "$(x)!", "a\n'\\b1", "\x1b[2J\u202e", "\udcff7"])
def test_a_shell_reads_a_printed_word_back_as_it_was(word):
    line = printable(f"printf %s {shell_word(word)}")
    assert subprocess.check_output(["bash", "-c", line]) == os.fsencode(word)
