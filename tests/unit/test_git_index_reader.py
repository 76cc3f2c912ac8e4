"""We read git's index as the real git does, and take everything for tracked where we cannot."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from agent_run._sandbox.host.git.git_index import Index
from agent_run._sandbox.host.git.git_scopes import UserConfig
from agent_run._sandbox.host.git.repository import Repository
from support.real_git import Git, examples


@pytest.fixture
def git(tmp_path):
    return Git(tmp_path)


def repository(git, top):
    return Repository(str(top), UserConfig(git.environment))


FOLDERS = st.sampled_from(["", "a/", "a/b/", "ab/", "é \udcff/", "long/" * 900])
NAMES = st.builds("{}f{}".format, FOLDERS, st.integers(0, 5))
STEPS = st.one_of(
    st.tuples(st.sampled_from(["add", "change", "remove", "conflict"]), st.lists(NAMES, max_size=6)),
    st.tuples(st.sampled_from(["add", "change", "remove"]), st.just([f"many/{n}" for n in range(200)])),
    st.tuples(
        st.just("option"), st.sampled_from(["--split-index", "--index-version=4", "--index-version=2"])
    ),
    st.tuples(st.just("intend"), st.sampled_from(["new", "zz"])),
)


@examples(40)
@given(st.sampled_from(["sha1", "sha256"]), st.booleans(), st.lists(STEPS, min_size=2, max_size=6))
@example(
    "sha256",
    True,
    [("add", ["a/1", "b", "c"]), ("option", "--split-index"), ("change", ["b"]), ("remove", ["c"])],
)
@example("sha1", False, [("add", [f"{n:03}" for n in range(300)]), ("option", "--split-index"),
                         ("remove", [f"{n:03}" for n in range(200)]), ("change", ["250"])])  # fmt: skip
def test_any_index_lists_what_git_lists(git, object_format, is_linked, steps):
    top = Path(tempfile.mkdtemp(dir=git.home))
    git.shell(f"git init -q --object-format={object_format}; git config splitIndex.maxPercentChange 100", top)
    if is_linked:
        git.shell("git commit -qm x --allow-empty; git worktree add -q linked", top)
        top /= "linked"
    digits = 64 if object_format == "sha256" else 40
    for action, argument in steps:
        if action == "option":
            git("update-index", argument, cwd=top)
        elif action == "intend":
            git.shell(f"touch {argument}; git add -N {argument}", top)
        else:
            rows = {"add": [(100644, 0)], "change": [(100755, 0)], "remove": [(0, 0)]}
            rows["conflict"] = [(0, 0), (100644, 1), (100644, 3)]
            object_id = str(len(action)) * digits
            lines = (
                f"{mode} {object_id} {stage}\t{name}\0" for name in argument for mode, stage in rows[action]
            )
            git("update-index", "-z", "--index-info", cwd=top, input=os.fsencode("".join(lines)))

    lines = (line.split(b"\t") for line in git("ls-files", "-sz", cwd=top).split(b"\0")[:-1])
    expected = {name: facts.decode() for facts, name in lines}
    found = repository(git, top)
    entries = Index(found.directory, digits // 2, found.user.count_read).entries
    assert {name: f"{e.mode:o} {e.object_id.hex()} {e.stage}" for name, e in entries.items()} == expected
    for name in (b"a", b"a/b", b"a/f1", b"f1", b"f", b"many", b"new"):
        is_tracked = any(other == name or other.startswith(name + b"/") for other in expected)
        assert found.tracks(f"{top}/{name.decode()}") == is_tracked
    assert found.problems == []


def test_many_questions_do_not_each_search_the_whole_index(git):
    git.shell("git init -q; mkdir -p a/b; touch a/b/c; git add .")
    found = repository(git, git.home)
    searches = []

    class Counted(bytes):
        def __contains__(self, text):
            searches.append(text)
            return super().__contains__(text)

    index = Index(found.directory, 20, found.user.count_read)
    index._data = Counted(index._data)
    assert not any(index.covers(b"a/%d/.env" % number) for number in range(1000))
    assert all(map(index.covers, (b"", b"a", b"a/b", b"a/b/c"))) and not index.covers(b"b")
    assert 0 < len(searches) < 200


def test_what_a_sparse_index_folds_up_counts_as_tracked(git):
    git.shell("git init -q; mkdir -p in out/deep; touch in/a out/deep/b; git add .; git commit -qm x")
    git.shell("git sparse-checkout set --sparse-index in; git ls-files --sparse | grep -qx out/")
    found = repository(git, git.home)
    tracked = [
        name for name in ("in/a", "in/b", "out", "out/deep", "other") if found.tracks(f"{git.home}/{name}")
    ]
    assert tracked == ["in/a", "out", "out/deep"]


@pytest.mark.parametrize(
    "damage",
    [
        "git update-index --split-index; rm .git/sharedindex.*",
        "truncate -s -3 .git/index",
        "printf 'DIRC\\0\\0\\0\\11' | dd of=.git/index conv=notrunc status=none",
        "rm .git/index; mkfifo .git/index",
    ],
)
def test_an_index_that_cannot_be_read_hides_more_and_is_named(git, damage):
    git.shell(f"git init -q; echo A=1 >.env; git add .env; {damage}")
    found = repository(git, git.home)
    assert not found.has_committed(f"{git.home}/.env")
    assert found.tracks(f"{git.home}/anything")
    (problem,) = found.problems
    assert f"{git.home}/.git/index cannot be read" in problem


@pytest.mark.parametrize(
    ("script", "is_committed"),
    [
        ("git add .env", True),
        ("git add .env; printf 'A=1\\r\\n' >.env", True),
        ("printf 'A=1\\r\\n' >.env; git add .env", True),
        ("mv .env defaults; ln -s defaults .env; git add -A", True),
        ("git add .env; echo B=2 >>.env", False),
        ("git add -N .env", False),
        (": >.env; git add .env; truncate -s 2M .env", False),
    ],
)
def test_only_content_that_git_holds_counts_as_committed(git, script, is_committed):
    git.shell(f"git init -q; echo A=1 >.env; {script}")
    assert repository(git, git.home).has_committed(f"{git.home}/.env") == is_committed
