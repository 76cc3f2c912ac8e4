import pytest

from seatbelt.evaluator import Ambiguous, Rejected, Sandbox

START = "(version 1) (deny default) "


@pytest.mark.parametrize(
    "rule",
    [
        "(allow file-reed*)",
        "(allow)",
        "(allow default)",
        '(import "system.sb")',
        "allow",
        "(allow process-fork",
        "(allow process-fork))",
        '(allow file-read* (prefix "/a"))',
        '(allow file-read* (global-name "a"))',
        '(allow file-read* (subpath "/a") process-exec)',
        '(allow file-read* (subpath "/a" "/b"))',
        '(allow file-read* (subpath "/a/"))',
        '(allow file-read* (subpath "/a/../b"))',
        '(allow file-read* (subpath "a"))',
        '(allow file-read* (subpath "/a))',
        "(allow file-read* (subpath a))",
        '(allow file-read* (subpath (param "NOT_GIVEN")))',
        "(allow file-read* (require-all))",
        "(allow signal (target anyone))",
        "(allow network-outbound (local tcp))",
        "(deny file-ioctl (ioctl-command TIOCSTI))",
    ],
)
def test_what_it_does_not_know_is_rejected(rule):
    with pytest.raises(Rejected):
        Sandbox(START + rule, {})


def test_a_profile_must_deny_by_default_and_use_its_parameters():
    with pytest.raises(Rejected, match="starts with"):
        Sandbox("(version 1) (allow default)", {})
    with pytest.raises(Rejected, match="SPARE"):
        Sandbox(START, {"SPARE": "/a"})


def test_the_last_matching_rule_wins_and_a_subpath_ends_at_a_slash():
    rules = '(allow file-read* (subpath "/a")) (deny file-read* (subpath (param "P"))) ; (allow file-read*)'
    sandbox = Sandbox(START + rules, {"P": "/a/b"})
    probes = ("/", "/a", "/ab", "/a/b", "/a/b/c", "/a/bc")
    assert [path for path in probes if sandbox.allows("file-read-data", path=path)] == ["/a", "/a/bc"]
    assert not sandbox.allows("file-write-data", path="/a")


def test_an_answer_that_depends_on_how_rules_rank_is_no_answer():
    sandbox = Sandbox(START + '(allow file-read-data (subpath "/a")) (deny file-read* (subpath "/a"))', {})
    with pytest.raises(Ambiguous):
        sandbox.allows("file-read-data", path="/a")
