"""A run's private directory goes, whoever else is removing it or was killed while doing so."""

import itertools
import os

import pytest

from agent_run._sandbox.posix import scratch


class Killed(BaseException):
    pass


def make_tree(root):
    for names in itertools.product("01", repeat=3):
        root.joinpath(*names).mkdir(parents=True)
        root.joinpath(*names, "file").touch()
    return str(root)


def remove_with(root, step, happening):
    """`happening` comes before the change with that number. False if there were fewer."""
    changes = itertools.count()

    def counting(call):
        def counted(*arguments, **options):
            if next(changes) == step:
                happening()
            return call(*arguments, **options)

        return counted

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "unlink", "rmdir"):
            patch.setattr(os, name, counting(getattr(os, name)))
        scratch.remove(root)
    return next(changes) > step


def be_killed():
    raise Killed


def remove_until_killed(root, step):
    with pytest.raises(Killed):
        remove_with(root, step, be_killed)


def test_directories_with_numbers_for_names_are_removed(tmp_path):
    scratch.remove(make_tree(tmp_path / "root"))
    assert os.listdir(tmp_path) == []


def test_a_removal_that_was_killed_at_any_step_is_finished_by_the_next(tmp_path):
    for step in range(30):
        remove_until_killed(root := make_tree(tmp_path / "root"), step)
        scratch.remove(root)
        assert os.listdir(tmp_path) == [], step


def test_a_second_remover_that_starts_and_is_killed_meanwhile_does_no_harm(tmp_path):
    for ours, theirs in itertools.product(range(0, 20, 2), range(1, 10, 2)):
        root = make_tree(tmp_path / "root")
        assert remove_with(root, ours, lambda root=root, theirs=theirs: remove_until_killed(root, theirs))
        assert os.listdir(tmp_path) == [], (ours, theirs)


def test_what_cannot_be_removed_spares_nothing_else(tmp_path, monkeypatch):
    root, unlink = make_tree(tmp_path / "root"), os.unlink
    (tmp_path / "root/0/stuck").touch()

    def refusing(name, **options):
        if name == "stuck":
            raise PermissionError
        unlink(name, **options)

    monkeypatch.setattr(os, "unlink", refusing)
    scratch.remove(root)
    assert [path.name for path in tmp_path.rglob("*")] == ["root", "0", "stuck"]
