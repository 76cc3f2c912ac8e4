"""The decisions behind putting protected paths back."""

import pytest

from agent_run._policy.baseline import Baseline, Item, SearchScope, inheriting
from agent_run._policy.git_merge import suits_a_new_repository
from agent_run._sandbox.host.git.git_write_back import harmless_version


def baseline(taken, files, trees=("/w",), granted=()):
    items = {path: Item("file", content=content) for path, content in files.items()}
    scope = SearchScope([], [], {})
    return Baseline(
        taken=taken, trees=[*trees], granted=[*granted], items=items, git_directories={}, search=scope
    )


def test_the_oldest_baseline_counts_where_its_run_could_write():
    found = {"/w/a/x": b"2", "/w/a/planted": b"2", "/w/a/granted": b"2", "/w/a/.envrc": b"2", "/w/b": b"2"}
    others = [
        baseline(1, {"/w/a/x": b"1"}, ["/w/a"], ["/w/a/granted"]),
        baseline(0, {"/w/a/x": b"0", "/v/x": b"0"}, ["/w/a", "/v"], ["/w/a/granted"]),
    ]
    items = inheriting(baseline(2, found), others, profiles=()).items
    expected = {"/w/a/x": b"0", "/w/a/granted": b"2", "/w/a/.envrc": b"2", "/w/b": b"2"}
    assert {path: item.content for path, item in items.items()} == expected


@pytest.mark.parametrize(
    ("address", "is_kept"),
    [
        ("https://example.com/a.git", True),
        ("git@example.com:a.git", True),
        ("../a", True),
        ("ext::sh -c x", False),
        ("helper://example.com/a", False),
        ("--upload-pack=x", False),
    ],
)
def test_a_new_repository_keeps_an_address_that_starts_no_program(address, is_kept):
    assert suits_a_new_repository("remote.origin.url", address) == is_kept


def test_settings_in_another_order_are_a_change():
    include, override = b"[include]\n\tpath = team\n", b"[core]\n\thooksPath = /dev/null\n"
    assert harmless_version("/w/.git/config", include + override, override + include)[0] == include + override
