"""What an operator's words mean, and how a live run's files hold them."""

import os
import subprocess

import pytest

from agent_run._policy import narrowing, widening
from agent_run._policy.grants import parse_grants
from agent_run._policy.policy import Ceiling
from agent_run._state.live import amendments
from agent_run._state.live.amendments import Amendment, ProxyNote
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


def test_a_bare_word_may_have_been_meant_as_a_host():
    with pytest.raises(PolicyError, match="For a host, write network:HOST"):
        widening.parse_typed("db")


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
    may_ask = Permissions(config).may_ask  # it only decides, and connects to nothing
    assert may_ask("example.com", 80) and may_ask("10.0.0.1", 80)
    never = [("169.254.169.254", 80), ("fd00:ec2::254", 80), ("localhost", 1), ("localhost", 2)]
    never += [("198.19.0.9", 80)]  # an alias that no name has
    assert [one for one in never if may_ask(*one)] == []


def test_an_amendment_that_is_cut_short_grants_nothing_and_harms_no_other(tmp_path):
    amendments.create(path := tmp_path / "amendments")
    first, second, third = (Amendment((f"network:{name}",)) for name in "abc")
    for amendment, lost in ((first, 0), (second, 5), (third, 0)):
        with amendments.adding(path, amendment):
            assert amendment not in amendments.read(path)[0]
        os.truncate(path, path.stat().st_size - lost)
    amendments.write_note(path, note := ProxyNote(1, 2))
    assert amendments.read(path) == ((first, third), note)


def test_an_amendment_is_refused_if_no_reader_would_get_to_it(tmp_path):
    amendments.create(path := tmp_path / "amendments")
    large = Amendment(("x" * (amendments.MAX_BYTES // 2),))
    with amendments.adding(path, large):
        pass
    with pytest.raises(amendments.Full), amendments.adding(path, large):
        pass
    assert amendments.read(path) == ((large,), None)


@pytest.mark.parametrize("word", ["a b", "it's", "$(x)!", "a\n'\\b1", "\x1b[2J\u202e", "\udcff7"])
def test_a_shell_reads_a_printed_word_back_as_it_was(word):
    line = printable(f"printf %s {shell_word(word)}")
    assert subprocess.check_output(["bash", "-c", line]) == os.fsencode(word)
