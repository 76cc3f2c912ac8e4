"""Whether a run with no cgroup is empty, on a model of a host whose processes come and go."""

import sys
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the marker is Linux's")
OURS = 1 << 62


def is_empty(monkeypatch, table, after_each_listing):
    """`table` has each process's marker, by pid."""
    from agent_run._sandbox.linux import marker

    def scandir(_):
        # In this model, a pid that changes hands also changes its marker.
        listed = [SimpleNamespace(name=str(pid), inode=table[pid].__int__) for pid in table]
        after_each_listing()
        return listed

    def limits_of(pid):
        if pid not in table:
            raise ProcessLookupError
        return 0, table[pid]

    path = SimpleNamespace(exists=lambda path: int(path.removeprefix("/proc/")) in table)
    monkeypatch.setattr(marker, "os", SimpleNamespace(scandir=scandir, path=path))
    monkeypatch.setattr(marker, "_limits_of", limits_of)
    monkeypatch.setattr(marker.Marked, "_signal", lambda self, pid, number: pid in table)
    return marker.Marked(OURS).is_empty()


@pytest.mark.parametrize("has_a_member", [False, True])
def test_strangers_that_exit_all_the_time_do_not_change_the_answer(monkeypatch, has_a_member):
    table = dict.fromkeys(range(1, 200), -1) | ({150: OURS} if has_a_member else {})

    def replace_the_oldest():
        table[max(table) + 1] = table.pop(min(table))

    assert is_empty(monkeypatch, table, replace_the_oldest) is not has_a_member


def test_a_member_that_hops_to_a_new_pid_after_every_listing_is_never_taken_for_gone(monkeypatch):
    table = {1: -1, 2: OURS}

    def hop():
        pid = max(table)
        table[pid + 1] = table.pop(pid)

    assert not is_empty(monkeypatch, table, hop)


def test_a_member_that_gets_the_pid_of_a_stranger_that_has_been_examined_is_found(monkeypatch):
    table, listings = {1: -1, 2: -1, 3: OURS}, iter(range(100))

    def hop_onto_the_stranger():
        if (listing := next(listings)) == 0:
            table[4] = table.pop(3)
        elif listing == 1:
            table[2] = table.pop(4)

    assert not is_empty(monkeypatch, table, hop_onto_the_stranger)
