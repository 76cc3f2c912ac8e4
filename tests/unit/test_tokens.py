import base64
import contextlib
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pymacaroons import Macaroon

from agent_run._policy import hosts
from agent_run._policy.caveats import Caveat, narrowed
from agent_run._policy.grants import parse_grants
from agent_run._policy.options import parse_options
from agent_run._sandbox.host.resolve import resolve_policy
from agent_run._state import tokens
from agent_run._state.store import Store
from agent_run.errors import PolicyError

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
ROOT = Caveat(
    grants=("workspace_rw", "network:*.b.c"), workspace="/w", expires=2e9, pids=9, budget=("tokens=5",)
)
some_path = st.lists(st.sampled_from(["w", "w", "ww", "a", "..", ".", ""]), max_size=3).map(
    lambda p: "/" + "/".join(p)
)
some_host = st.sampled_from(
    ["*.c", "*.b.c", "*.a.b.c", "a.b.c", "b.c", "ab.c", "@public", "10.0.0.1", "8.8.8.8"]
)
some_grant = st.one_of(
    st.sampled_from(
        ["workspace_rw", "subprocess", "network", "delegate", "secret:A", "network:localhost:80"]
    ),
    st.tuples(st.sampled_from(["read:", "write:", "socket:"]), some_path).map("".join),
    st.tuples(st.just("network:"), some_host, st.sampled_from(["", ":443", ":22"]))
    .map("".join)
    .filter(lambda g: "@public:" not in g),
)
some_grants = st.lists(some_grant, max_size=3).map(tuple)


def powers(ceiling):
    """What it can do to a set of samples, worked out apart from the code under test."""
    found = {
        str(grant) for grant in ceiling.grants if grant.kind in ("subprocess", "delegate", "secret", "socket")
    }
    trees = [("read", ceiling.workspace), *((grant.kind, grant.path) for grant in ceiling.grants)]
    trees += [("write", ceiling.workspace) for kind, _ in trees if kind == "workspace_rw"]
    for kind, tree in (pair for pair in trees if pair[0] in ("read", "write")):
        for path in ("/x", "/w/x", "/ww/x", "/a/x", "/w/a/x", "/w/w/x", "/a/w/x"):
            if os.path.commonpath([path, os.path.normpath(tree)]) == os.path.normpath(tree):
                found |= {("read", path), (kind, path)}
    rules = [hosts.parse_rule(grant.target) for grant in ceiling.grants if grant.kind == "host"]
    for host in ("c", "b.c", "ab.c", "a.b.c", "x.a.b.c", "10.0.0.1", "8.8.8.8", "localhost"):
        for port in (22, 80, 443):
            if "network" in map(str, ceiling.grants) or hosts.matching(rules, host, port):
                found.add((host, port))
    return found


@seeded
@given(
    some_grants,
    st.lists(st.builds(Caveat, grants=st.none() | some_grants, workspace=st.none() | some_path), max_size=6),
)
def test_attenuation_never_widens(grants, caveats):
    with contextlib.suppress(PolicyError):
        terms = narrowed(None, Caveat(grants=grants, workspace="/w", expires=1))
        for caveat in caveats:
            with contextlib.suppress(PolicyError):
                before, terms = terms, narrowed(terms, caveat)
                assert powers(terms.ceilings[-1]) <= powers(before.ceilings[-1])


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    root = tmp_path_factory.mktemp("linked").resolve()
    for directory in ("w/a", "out/a"):
        (root / directory).mkdir(parents=True)
    for link, target in {"w/out": "../out", "w/a/up": "..", "out/in": "../w/a"}.items():
        (root / link).symlink_to(target)
    return root


@seeded
@given(st.lists(st.sampled_from(["w", "a", "out", "in", "up", ".."]), min_size=1, max_size=5))
def test_no_link_or_dots_lead_a_launch_out_of_its_token(linked, steps):
    terms = narrowed(None, Caveat(grants=("workspace_rw",), workspace=f"{linked}/w", expires=1))
    path = linked.joinpath(*steps)
    try:
        resolve_policy(parse_options({"grants": [f"write:{path}"]}), None, ["true"], "/", terms)
    except PolicyError:
        assert steps not in (["w"], ["w", "a"])
    else:
        assert path.resolve().is_relative_to(linked / "w")


@pytest.mark.parametrize("wider", [Caveat(pids=10), Caveat(budget=("tokens=6",)), Caveat(publish=(80,))])
def test_a_limit_can_only_fall(wider):
    terms = narrowed(None, ROOT)
    with pytest.raises(PolicyError):
        narrowed(terms, wider)
    assert narrowed(terms, Caveat(pids=8, expires=3e9)).expires == 2e9


def test_a_token_with_any_bit_changed_or_a_caveat_dropped_is_refused():
    state = Store()
    text = tokens.attenuate(tokens.mint(state, ROOT), Caveat(grants=("network:a.b.c",)))
    assert tokens.verify(state, text)[0].ceilings[-1].grants == tuple(parse_grants("network:a.b.c"))
    data = base64.urlsafe_b64decode(text + "==")
    for index in range(len(data)):
        altered = data[:index] + bytes([data[index] ^ 1 << index % 8]) + data[index + 1 :]
        with pytest.raises(PolicyError):
            tokens.verify(state, base64.urlsafe_b64encode(altered).decode())
    stripped = Macaroon.deserialize(text)
    stripped.caveats.pop()
    with pytest.raises(PolicyError):
        tokens.verify(state, stripped.serialize())


@pytest.mark.parametrize(
    "caveat", ['{"region": "eu"}', "time < 2020", '{"grants": ["network"]}', '{"pids": "1"}']
)
def test_another_library_can_attenuate_but_an_unknown_or_wider_caveat_is_refused(caveat):
    state = Store()
    text = tokens.mint(state, ROOT)
    narrower = Macaroon.deserialize(text).add_first_party_caveat('{"pids": 1}')
    assert tokens.verify(state, narrower.serialize())[0].limits == {"pids": 1}
    with pytest.raises(PolicyError):
        tokens.verify(state, narrower.add_first_party_caveat(caveat).serialize())
