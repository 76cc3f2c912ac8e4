"""Root's run has no privileges, so a launch says which granted paths are closed to it."""

import os

import pytest

from support.account import succeeded

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.mark.parametrize(
    ("group", "mode", "can_write"),
    [(1234, 0o775, False), (0, 0o757, False), (0, 0o775, True), (1234, 0o777, True)],
)
def test_the_launch_names_the_owner_exactly_when_the_run_cannot_write(me, backend, group, mode, can_write):
    for directory in (me.workspace, me.outside):
        os.chown(directory, 1234, group)
        directory.chmod(mode)
    done = me.run_shell(f"touch new {me.outside}/new", *backend, "--grant", f"write:{me.outside}")
    for directory in (me.workspace, me.outside):
        assert (directory / "new").exists() == can_write
    assert done.stderr.count(f"docker run --user 1234:{group}") == (0 if can_write else 2)


def test_a_reader_is_told_nothing_and_strict_lets_a_writer_start(me):
    os.chown(me.workspace, 1234, 1234)
    assert me.run("true").stderr == ""
    done = me.run_shell("echo ran", "--strict")
    assert succeeded(done) == "ran\n" and "belongs to uid 1234" in done.stderr
