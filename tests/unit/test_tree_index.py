"""An index that is brought up to date equals one that is made afresh."""

import contextlib
import os
import shutil
import tempfile
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._sandbox.host import files, index_cache, tree_index, workspace
from agent_run._sandbox.host.workspace import Search
from agent_run.errors import PolicyError

places = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
changes = st.tuples(st.sampled_from(["make", "secret", "remove", "move", "link"]), places, places)


def change(top, kind, first, second):
    first, second = f"{top}/{first}", f"{top}/{second}"
    with contextlib.suppress(OSError):
        if kind == "make":
            os.makedirs(first)
        elif kind == "secret":
            os.close(os.open(f"{first}/.env", os.O_CREAT))
        elif kind == "remove":
            shutil.rmtree(first)
        else:
            os.rename(first, second)
            if kind == "link":
                os.symlink(second, first)


def refreshed(index):
    return tree_index.Refresh(index, frozenset(), files.Budget("")).index


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(changes, max_size=6))
def test_an_updated_index_equals_a_new_one(steps):
    with tempfile.TemporaryDirectory() as top, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree_index, "_FINE_TICK", 0)
        for place in ("a/a/a", "a/b", "b/a"):
            change(top, "make", place, "")
            change(top, "secret", place, "")
        index = tree_index.new_index(top)
        for step in steps:
            index = refreshed(index)
            time.sleep(0.011)  # in place of the margin
            change(top, *step)
        index, new = refreshed(index), refreshed(tree_index.new_index(top))
        assert (sorted(index.directories), index.notable) == (sorted(new.directories), new.notable)


@pytest.mark.parametrize(
    ("age", "fraction", "is_trusted"),
    [(0.001, 5, False), (1, 5, True), (1, 0, False), (4, 0, True), (-100, 5, False)],
)
def test_a_time_that_a_later_change_could_share_is_not_trusted(age, fraction, is_trusted):
    changed = 1000 * 10**9 + fraction
    assert (tree_index._settled(changed, changed + int(age * 1e9)) == changed) == is_trusted


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(tree_index, "_FINE_TICK", 0)
    monkeypatch.setattr(index_cache, "_unreliable_mounts", lambda tree: [])
    for number in range(60):
        (tmp_path / f"tree/{number}").mkdir(parents=True)
    (tmp_path / "tree/7/.env").touch()
    (tmp_path / "cache").mkdir()
    return tmp_path / "tree"


def listings(tree, monkeypatch):
    """How many of the tree's directories a search reads. It must find the secret."""
    read, scandir = [], os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: read.append(path) or scandir(path))
        assert Search([str(tree)], cache=str(tree.parent / "cache")).secrets() == [f"{tree}/7/.env"]
    return sum(isinstance(path, bytes) for path in read)


def test_only_changed_directories_are_read_again(tree, monkeypatch):
    assert [listings(tree, monkeypatch) for _ in range(2)] == [61, 0]
    (tree / "3/new").mkdir()
    assert listings(tree, monkeypatch) == 2
    monkeypatch.setattr(index_cache, "_unreliable_mounts", lambda _: [f"{tree}/3/"])
    assert listings(tree, monkeypatch) == 2


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-9], lambda data: data.replace(b"/7", b"/8")]
)
def test_a_damaged_cache_means_a_full_search(tree, monkeypatch, damage):
    listings(tree, monkeypatch)
    (file,) = (tree.parent / "cache").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert listings(tree, monkeypatch) == 61


def test_a_search_that_runs_out_of_time_refuses(tree, monkeypatch):
    monkeypatch.setattr(workspace, "Budget", lambda fix: files.Budget(fix, -1))
    with pytest.raises(PolicyError, match="--workspace"):
        Search([str(tree)])


def test_one_that_need_not_finish_reads_the_top_warns_and_goes_on_next_time(tree, monkeypatch):
    (deep := tree / "1/b/c/d").mkdir(parents=True)
    secrets = [deep.parent / ".env", deep / ".env", tree / "7/.env"]
    for secret in secrets:
        secret.touch()

    def search(seconds):
        monkeypatch.setattr(workspace, "_PATIENCE_SECONDS", seconds)
        return Search([str(tree)], cache=str(tree.parent / "cache"), must_finish=False)

    first, second = search(-1), search(60)
    assert len(first.secrets()) == 2 and f"none is hidden in {deep} " in first.warnings[0]
    assert (second.secrets(), second.warnings) == (list(map(str, secrets)), [])
