"""Any tree, any changes, an undo, and then the same tree."""

import itertools
import os
import random

import pytest

from support import trees
from support.snapshots import ACCOUNTS, Bench, bench_of, killed_at, settle

SEEDS = int(os.environ.get("AGENT_RUN_TEST_SEEDS", 12))


@pytest.fixture(params=ACCOUNTS)
def bench(request):
    with bench_of(request.param) as bench:
        yield bench


def scrambled(bench, seed, changes=12):
    """A bench of its own after a run, with the tree as it was before and as it is."""
    (directory := bench.directory / os.urandom(6).hex()).mkdir()
    bench, chance = Bench(directory), random.Random(seed)
    trees.scramble(bench.tree, chance, 25, bench.outside)
    before = bench.describe()
    if seed % 2:
        settle()
    bench.start()
    assert bench.describe() == before, seed
    trees.scramble(bench.tree, chance, changes, bench.outside)
    after = bench.describe()
    bench.end()
    return bench, before, after


def traces_in(outside):
    """Reading moves an atime that is older than the mtime. A new link moves the ctime of `shared`."""
    secret, folder, shared = (os.stat(path) for path in (outside / "secret", outside, outside / "shared"))
    times = [(one.st_atime_ns, one.st_mtime_ns, one.st_ctime_ns) for one in (secret, folder)]
    return times, shared.st_mode, shared.st_mtime_ns, shared.st_ino


def test_an_undo_gives_back_the_tree_and_can_be_undone(bench):
    descriptors = os.listdir("/dev/fd")
    for seed in range(SEEDS):
        one, before, after = scrambled(bench, seed)
        for path in (one.outside / "secret", one.outside):
            os.utime(path, (1, 2))
        traces = traces_in(one.outside)
        differing = {name or "." for name in {*before, *after} if before.get(name) != after.get(name)}
        assert set(one.changes()) >= differing, seed
        planned = one.undo(dry_run=True)
        assert one.describe() == after, seed
        undone = one.undo()
        assert (undone.refused, undone.skipped, one.describe()) == ([], [], before), seed
        assert one.names(planned.changes) == one.names(undone.changes), seed
        assert (again := one.undo()).changes == again.refused == [], seed
        if undone.changes:
            assert (one.redo().refused, one.describe()) == ([], after), seed
            assert (one.redo().refused, one.describe()) == ([], before), seed
        assert traces_in(one.outside) == traces, seed
        assert not any(b"dummy-secret" in path.read_bytes() for path in one.stored()), seed
    assert os.listdir("/dev/fd") == descriptors


def test_what_a_person_did_since_stays_unless_forced_and_is_kept_even_then(bench):
    for seed in range(SEEDS):
        one, before, after = scrambled(bench, seed)
        trees.scramble(one.tree, random.Random(-seed), 6, one.outside)
        now = one.describe()
        persons = {name: found for name, found in now.items() if after.get(name) != found}
        undone, result = one.undo(), one.describe()
        assert persons.items() <= result.items(), seed
        named = {*one.names(undone.refused), *one.names(undone.skipped)}
        changed = {name for name in {*before, *after} if before.get(name) != after.get(name)}
        for name in (name for name in changed if result.get(name) != before.get(name)):
            repository = "".join(f"/{name}".partition("/.git/")[:2]).strip("/")  # it is refused as one
            assert {name or ".", repository} & named, seed
        forced = one.undo(force=True)
        assert forced.refused == [], seed
        restored, stays = one.describe(), set(one.names(forced.skipped))
        assert all(restored.get(name) == before.get(name) for name in changed - stays), seed
        if forced.changes:
            assert (one.redo().refused, one.describe()) == ([], result), seed


def test_an_undo_that_is_killed_at_any_point_can_be_run_again(bench):
    for count in itertools.count(1, 1 if SEEDS > 12 else 7):
        one, before, after = scrambled(bench, count % 5, changes=20)
        was_killed = killed_at(count, one.undo)
        assert (one.undo().refused, one.describe()) == ([], before), count
        assert not any(one.store.glob("jobs/*"))
        assert (one.redo().refused, one.describe()) == ([], after), count
        if not was_killed and count > 100:
            break


def test_a_snapshot_that_is_killed_at_any_point_harms_nothing(bench):
    one, before, _ = scrambled(bench, 1)
    earlier = one.before, one.after
    trees.scramble(one.tree, random.Random(2), 10, one.outside)
    now = one.describe()
    for count in itertools.count(1):
        if not killed_at(count, one.start):
            break
        one.snapshots.trim(set, thorough=True)
        assert one.describe() == now, count
    assert count > 10
    assert (one.snapshots.undo(earlier[0], None).refused, one.describe()) == ([], before)
