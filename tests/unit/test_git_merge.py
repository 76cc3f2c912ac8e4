"""Which of a run's git settings are kept, and how they are written."""

import random
import subprocess

import pytest

from agent_run._policy import git_merge
from agent_run._sandbox.host.git.git_config_edit import edited

HOST = {
    "remote.origin.url": ["https://example.com/x"],
    "remote.origin.fetch": ["+refs/heads/*:refs/remotes/origin/*"],
}


def merged(changes):
    return git_merge.merge(HOST, HOST | changes, HOST, may_add_worktree_config=False)


@pytest.mark.parametrize(
    ("key", "harmless", "harmful"),
    [
        ("branch.a/b.c.remote", "origin", ["https://example.com/y", "ext::sh", "../x", "Origin", None]),
        (
            "branch.é.merge",
            "refs/heads/é",
            ["--upload-pack=x", "refs/heads/a:refs/heads/b", "refs/a\n", "refs/../x"],
        ),
        ("branch.a.description", 'two\nlines "x"\n', ["\x1b[2J", "x" * 5000]),
        ("pull.rebase", "merges", ["true\n[core]", "!sh", ""]),
        (
            "remote.origin.fetch",
            "+refs/heads/a:refs/remotes/origin/a",
            [
                "+refs/heads/*:refs/heads/*",
                "+refs/heads/a:refs/remotes/origin/b",
                "refs/heads/*:refs/remotes/x/*",
            ],
        ),
        ("remote.origin.partialclonefilter", "blob:none", ["sparse:oid=x"]),
    ],
)
def test_values_are_checked(key, harmless, harmful):
    assert merged({key: [harmless]}).kept == {key: [harmless]}
    for value in harmful:
        assert merged({key: [harmless, value]}) == git_merge.Merge({}, [key], []), value


@pytest.mark.parametrize(
    "key",
    [
        "remote.origin.url", "remote.origin.pushurl", "remote.origin.uploadpack", "remote.new.promisor",
        "branch.a.mergeoptions", "branch.a.pushremote", "branch.-a.rebase", "branch.a b.rebase",
        "pull.x.rebase",
        "core.hookspath", "include.path", "submodule.a.update", "extensions.worktreeconfig", "alias.st",
    ],
)  # fmt: skip
def test_other_keys_are_refused(key):
    assert merged({key: ["true"]}) == git_merge.Merge({}, [key], [])


def test_a_remote_cannot_be_removed():
    assert git_merge.merge(HOST, {}, HOST, may_add_worktree_config=False).refused == list(HOST)


def test_branches_keep_their_upstream_when_its_remote_is_removed_in_the_run():
    upstream = {"branch.a.remote": ["origin"], "branch.a.merge": ["refs/heads/a"]}
    assert git_merge.merge(HOST | upstream, {}, HOST | upstream, may_add_worktree_config=False).kept == {}


def test_a_renamed_branch_keeps_an_upstream_that_is_an_address():
    old, new = ({f"branch.{name}.remote": ["https://example.com/fork"]} for name in "ab")
    merge = git_merge.merge(HOST | old, HOST | new, HOST | old, may_add_worktree_config=False)
    assert merge.kept == new | {"branch.a.remote": []} and merge.redirected == list(new)


def test_too_many_changes_are_refused_together():
    assert merged({f"branch.b{number}.rebase": ["true"] for number in range(1001)}).kept == {}


LINES = [
    '[branch "a"]\n', "[Branch.a] remote = x # beside\n", "[pull]\r\n", '[branch "q\\"]x"] ; header\n',
    "\trebase = false ; why\n", "REBASE\n", 'remote = "a#b" \\\n  c\n', "# alone\n", "\n", "other = 1\r\n",
]  # fmt: skip
KEYS = ["branch.a.remote", "branch.a.rebase", "pull.rebase", 'branch.q"]x.rebase', "branch.new.remote"]


def as_git_reads(text):
    listed = subprocess.check_output(["git", "config", "-zlf", "-"], input=text.encode(), cwd="/").decode()
    entries = (entry.partition("\n") for entry in listed.split("\0")[:-1])
    return git_merge.by_key((key, value if has_value else None) for key, has_value, value in entries)


def test_git_reads_an_edited_file_as_meant_and_comments_stay():
    chance = random.Random(1)
    for _ in range(150):
        text = chance.choice(["", "\ufeff"]) + "[core]\n" + "".join(chance.choices(LINES, k=8))
        text = text.rstrip() if chance.random() < 0.3 else text
        values = [[], ["true"], ["a", ' "b" #\\\n[core]']]
        changes = {key: chance.choice(values) for key in chance.sample(KEYS, 2)}
        result = edited(text, changes)
        wanted = {key: value for key, value in (as_git_reads(text) | changes).items() if value}
        assert as_git_reads(result) == wanted, text
        for comment in ("# beside", "; header", "; why", "# alone"):
            assert result.count(comment) == text.count(comment), text
