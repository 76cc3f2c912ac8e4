"""Inputs that once broke a parser. Those that were slow are so large that they would now count as a hang."""

import sys

import msgspec
import pytest

from agent_run._policy.metering import replies, requests
from agent_run._policy.metering.endpoints import Endpoint
from agent_run._policy.options import parse_options
from agent_run._policy.profile import parse_profile
from agent_run._sandbox.host.git.git_config_edit import edited
from agent_run._state.snapshots import listings
from agent_run.errors import PolicyError
from unit.fuzz.targets import TARGETS

DEEP, DEEP_MESSAGEPACK, NOT_UTF8 = b"[" * 5000 + b"]" * 5000, b"\x91" * 5000 + b"\0", b'"\xff"'
FORM = b"/v1/images/edits\nmultipart/form-data; boundary=B\n"


def changed(name, old, new):
    sample = TARGETS[name].samples[0]
    assert old in sample
    return name, sample.replace(old, new, 1)


def with_deep_key(name):
    return changed(name, b"{", b'{"later":%s,' % DEEP)


def listing(names, count=1, marks=None):
    rows = [(0,) * 9] * count
    return "snapshot-listings", msgspec.msgpack.encode(
        listings.Listing(names, rows, [b""] * count, marks or {})
    )


REFUSED = {
    "a form whose lines end in LF": ("usage-in-requests", FORM + b"x--B\nx\n--B--\n"),
    "a long name to encode": ("host-names", "".join(map(chr, range(0x4E00, 0x9000))).encode() * 20),
    "an exit with no status": ("messages-from-init", b"exited 0"),
    "a terminal that did not arrive": ("messages-from-a-gate", b"terminal"),
    "a denial with no program": ("reports-of-denials", b"denied socket 2"),
    "a long secret's name": ("sub-agent-options", b'{"secrets":{"%s":{"rules":1}}}' % (b"x" * 5000)),
    "a host of many colons": ("host-names", b"[" + b":" * 300_000),
    "a long variable's name": ("profiles", b'[[credentials]]\nenv = "%s"' % (b"x" * 5000)),
    "a deep caveat": ("token-caveats", b'{"rules":{"KEY":%s}}' % DEEP),
    "a deep option": (
        "guest-socket",
        b'{"op":"delegate","command":[],"options":{"a":%s}}' % DEEP[4900:-4900],
    ),
    "a long directory": ("guest-socket", b'{"op":"delegate","command":[],"cwd":"%s"}' % (b"a/" * 9000)),
    "fewer names than rows": listing(b"a/", 2),
    "a name that leads out": listing(b"../"),
    "a mark on no row": listing(b"a/", marks={1: listings.UNMARKED}),
    "a deep listing": ("snapshot-listings", b"\x98\xc4\0\x90\x90\x80\x90\x90\0" + DEEP_MESSAGEPACK),
    "a deep snapshot": with_deep_key("snapshot-records"),
    "another run's snapshot": changed("snapshot-records", b'"run"', b'"ruo"'),
    "an endless snapshot": changed("snapshot-records", b"2.5", b"1e999"),
    "a deep order": with_deep_key("fleet-orders"),
    "a deep event": with_deep_key("history-rows"),
    "a deep stored policy": with_deep_key("stored-policies"),
    "a deep note": with_deep_key("undo-notes"),
    "a deep slot": with_deep_key("slot-contents"),
    "a slot that is not UTF-8": ("slot-contents", b'{"grants":[%s],"metered":{%s:1}}' % (NOT_UTF8, NOT_UTF8)),
    "a deep baseline": ("protected-baselines", DEEP_MESSAGEPACK),
    "a baseline with a number for a key": ("protected-baselines", b"\x81\1\1"),
    "a baseline with a character for a byte": ("protected-baselines", msgspec.msgpack.encode("\u2028")),
    "a deep step": with_deep_key("protected-steps"),
    "a deep home": with_deep_key("kept-homes"),
    "a deep note of a token": with_deep_key("minted-tokens"),
    "a deep membership": with_deep_key("fleet-membership"),
    "a membership that is not UTF-8": changed("fleet-membership", b"nats:", b"\xffats:"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused(case, tmp_path):
    name, data = REFUSED[case]
    assert not TARGETS[name].accepts(data, tmp_path)


def test_a_damaged_step_costs_none_of_the_others(tmp_path):
    steps = TARGETS["protected-steps"]
    assert steps.accepts(NOT_UTF8 + b"\n" + steps.samples[0], tmp_path)


def test_a_damaged_manifest_of_gits_copies_writes_nothing_back(tmp_path):
    assert TARGETS["git-manifests"].accepts(b"\x81\xa1a" + DEEP_MESSAGEPACK, tmp_path)


@pytest.mark.parametrize("ending", ["\\", "\\\n", "\\\r\n"])
def test_a_git_configuration_whose_last_line_goes_on_can_be_edited(ending, tmp_path):
    assert edited(f"[a]\nb = c{ending}", {"a.d": ["e"]}).endswith('\n\n\td = "e"\n')
    assert TARGETS["git-settings-edit"].accepts(f"[a]\nb = {'c' * 300_000}{ending}".encode(), tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "start",
    [
        b'/v1/chat/completions\n\n{"stream":true,"stream_options":{"a":%s}}',
        b'/v1/messages/batches\n\n{"requests":[{"params":{"a":%s}}]}',
        b"/v1/files\nmultipart/form-data; boundary=B\n"
        b"--B\r\nContent-Disposition: form-data; name=file\r\n\r\n"
        b'{"body":{"a":%s}}\r\n--B--',
    ],
    ids=["chat", "batch", "upload"],
)
def test_no_depth_of_a_request_falls_between_reading_and_writing_it(start, tmp_path):
    target, limit = TARGETS["usage-in-requests"], sys.getrecursionlimit()
    assert target.accepts(start % b"[]", tmp_path)
    for depth in range(limit - 150, limit):
        target.accepts(start % (b"[" * depth + b"]" * depth), tmp_path)


def test_a_model_with_half_a_surrogate_pair_can_be_logged():
    body = b'{"model":"a\\ud800"}'
    assert requests.asked_in_json(Endpoint("model", ""), body, requests.fields_of(body)).model == "a\\ud800"


def test_a_stream_of_ever_new_figures_is_not_all_kept():
    reply = replies.Reply("events")
    for number in range(1, 3000):
        reply.feed(b'data: {"usage":{"output_tokens":%d,"new%d":1}}\n' % (number, number))
    assert reply.usage("m")[0].count("output_tokens") == 2999
    assert len(reply._fields["usage"]) <= 1000


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a." * 2000 + b"a = 1", "nests too deeply"),
        (b"a = {" + b"'a' . \"b\"." * 2000 + b"a = 1}", "nests too deeply"),
        (b"pids = 0x" + b"f" * 5000, "thousands of digits"),
        (b"version = " + b"1" * 5000, "thousands of digits"),
    ],
    ids=range(4),
)
def test_what_tomllib_cannot_take_is_refused(data, message):
    with pytest.raises(PolicyError, match=message):
        parse_profile(data)


@pytest.mark.parametrize(
    "options",
    [
        {"entrypoint": "a" * 70_000},
        {"workspace": "a/" * 3000},
        {"grants": ["read:" + "a/" * 3000]},
        {"hide": ["[" * 5000]},
        {"snapshot_skip": ["[" * 5000]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_takes_quadratic_time_has_a_limit(options):
    with pytest.raises(PolicyError, match=r"over (the limit of )?\d+ characters"):
        parse_options(options)
