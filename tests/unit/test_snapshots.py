"""Taking snapshots, and the store that holds them."""

import errno
import json
import mmap
import os
import resource
import shlex
import socket
import stat
import tempfile
import threading
import time

import pytest

from agent_run._policy.snapshots.model import Scope
from agent_run._state.snapshots import blocks, scanning, taking, tally
from agent_run._state.snapshots.failures import Interrupted, Interruption, SnapshotError, TooLarge
from support.snapshots import bench_of, settle

MIB = 1 << 20


@pytest.fixture
def bench():
    with bench_of("user") as bench:
        yield bench


@pytest.fixture
def reads(monkeypatch):
    """The names of the files whose contents were read."""
    names, read = [], taking._Reader._read_file

    def spy(self, folder, at, path):
        names.append(os.path.basename(path))
        return read(self, folder, at, path)

    monkeypatch.setattr(taking._Reader, "_read_file", spy)
    return names


def test_an_unchanged_tree_is_neither_read_nor_stored_again(bench, reads):
    bench.write({"a": "same", "sub/b": "same", "sub/c": "other"})
    settle()
    bench.start()
    stored = bench.stored()
    assert sorted(reads) == ["a", "b", "c"]
    assert sum(path.read_bytes() == b"same" for path in stored) == 1
    assert all(path.stat().st_nlink == 1 and not path.stat().st_mode & 0o077 for path in stored)
    assert stat.S_IMODE(bench.store.stat().st_mode) == 0o700
    reads.clear()
    bench.start()
    assert (reads, bench.stored()) == ([], stored)


def test_forged_times_do_not_hide_a_change(bench):
    bench.write({"a": "before", "b": "before"})
    settle()
    bench.start()
    found = (bench.tree / "a").stat()
    bench.write({"a": "hidden"})
    os.utime(bench.tree / "a", ns=(found.st_atime_ns, found.st_mtime_ns))
    os.utime(bench.tree / "b", (2**40, 2**40))
    bench.end()
    assert bench.changes() == {"a": "modified"}


def test_forged_times_do_not_hide_a_new_file(bench):
    bench.write({"sub/a": "1"})
    settle()
    bench.start()
    found = (bench.tree / "sub").stat()
    bench.write({"sub/b": "1"})
    os.utime(bench.tree / "sub", ns=(found.st_atime_ns, found.st_mtime_ns))
    settle()
    bench.end()
    assert bench.changes() == {"sub/b": "added"}


def test_a_file_whose_next_change_could_get_the_same_ctime_is_read_again(bench, reads, monkeypatch):
    bench.write({"a": "new"})
    monkeypatch.setattr(time, "time_ns", lambda: (bench.tree / "a").stat().st_ctime_ns + 1000)
    bench.start()
    bench.start()
    assert reads == ["a", "a"]


def test_writes_through_a_mapping_that_was_dirty_already_are_seen(bench):
    bench.write({"a": "0000"})
    with open(bench.tree / "a", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping:
        mapping[:1] = b"1"
        settle()
        bench.start()
        mapping[:1] = b"2"
    bench.end()
    assert bench.changes() == {"a": "modified"}


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="no tmpfs")
def test_writes_through_a_mapping_in_tmpfs_are_seen(bench):
    with tempfile.NamedTemporaryFile(dir="/dev/shm", delete=False) as file:
        file.write(b"0000")
    try:
        os.utime(file.name, (2**62, 2**62))
        settle()
        bench.start(os.path.realpath(file.name))
        with open(file.name, "r+b") as again, mmap.mmap(again.fileno(), 0) as mapping:
            mapping[:1] = mapping[:1].replace(b"0", b"1")  # reading it first spares the write its fault
        bench.end()
        assert list(bench.changes().values()) == ["modified"]
    finally:
        os.unlink(file.name)


def test_rebuilt_folders_are_skipped_but_not_what_only_looks_like_one(bench):
    rebuilt = ["a/__pycache__", "node_modules", "target", "venv"]
    bench.write({f"{folder}/x": "1" for folder in rebuilt})
    bench.write({"target/CACHEDIR.TAG": "", "venv/pyvenv.cfg": ""})
    recorded = ["build/x", "env/x", "a/target/x", "src/x", ".git/refs/node_modules/x", "a/node_modules"]
    bench.write(dict.fromkeys([*recorded, "src/CACHEDIR.TAG", "src/pyvenv.cfg"], "1"))
    bench.start()
    bench.write(dict.fromkeys([*recorded, "node_modules/x"], "2"))
    bench.end()
    assert (bench.skipped(), set(bench.changes())) == (rebuilt, set(recorded))


def test_a_run_cannot_hide_changes_by_making_a_folder_look_rebuilt(bench):
    bench.write({"target/x": "1", "file": "1", "node_modules": "a file", "venv/pyvenv.cfg": "", "venv/x": ""})
    tree = bench.describe()
    bench.start()
    for name in ("file", "node_modules", "venv/pyvenv.cfg"):
        (bench.tree / name).unlink()
    bench.write({"target/CACHEDIR.TAG": "", "target/x": "2", "file/node_modules/x": "", "node_modules/x": ""})
    bench.end()
    assert bench.undo().refused == []
    del tree["venv/pyvenv.cfg"]
    assert bench.describe() == tree


@pytest.mark.parametrize(
    ("globs", "skipped"),
    [
        (["*.log"], ["a.log", "node_modules", "sub/b.log"]),
        (["data", "!node_modules"], ["data", "sub/data"]),
        (["./data", "!node_*"], ["data"]),
        (["/data/", "*.log/"], ["data", "node_modules"]),
        (["**/data/x", "tree"], ["data/x", "node_modules", "sub/data/x"]),
        (["*.log", "!sub/*.log", ".git"], [".git", "a.log", "node_modules"]),
    ],
)
def test_globs(bench, globs, skipped):
    names = ["a.log", "sub/b.log", "data/x", "sub/data/x", "node_modules/x", ".git/logs/a.log"]
    bench.write(dict.fromkeys(names, "1"))
    bench.start(skip=tuple(globs))
    bench.end()
    assert bench.skipped() == skipped


def test_roots_may_nest_be_files_be_missing_or_lie_in_what_is_left_out(bench):
    names = ["node_modules/mine/x", "guarded/x", "guarded/open/x", "../single", "../state/x", "sub/x"]
    bench.write(dict.fromkeys(names, "1"))
    more = ["tree/node_modules/mine", "tree/guarded/open", "single", "missing", "tree/sub", "no/parent"]
    bench.start(*(bench.directory / one for one in more), "/dev/null", leave_out=(f"{bench.tree}/guarded",))
    inode = (bench.directory / "single").stat().st_ino
    bench.write(dict.fromkeys([*names, "../missing"], "2"))
    bench.end()
    assert bench.undo().refused == []
    assert [name for name in names if (bench.tree / name).read_text() == "2"] == ["guarded/x", "../state/x"]
    assert (bench.directory / "single").stat().st_ino == inode
    assert not (bench.directory / "missing").exists()


def test_the_state_directory_is_left_out(bench):
    bench.start(bench.directory)
    bench.end()
    assert (bench.changes(), bench.skipped()) == ({}, ["../state"])


def test_no_roots_and_the_root_directory(bench):
    nothing = bench.snapshots.take("run", "before", Scope((), skip=("x",)))
    assert bench.snapshots.undo(nothing, None).changes == []
    with pytest.raises(TooLarge, match="whole file system"):
        bench.start("/")


def test_a_socket_is_skipped_unless_the_run_made_it(bench):
    with socket.socket(socket.AF_UNIX) as old, socket.socket(socket.AF_UNIX) as new:
        old.bind(str(bench.tree / "old"))
        bench.start()
        new.bind(str(bench.tree / "new"))
    bench.end()
    assert (bench.names(bench.undo().skipped), os.listdir(bench.tree)) == (["old"], ["old"])


def test_a_tree_past_the_limit_is_refused_before_copying_with_a_flag_that_works(bench, reads):
    bench.write({"my [data]\x1b/a/1": bytes(MIB), "my [data]\x1b/2": bytes(MIB), "src/x": bytes(MIB // 2)})
    with pytest.raises(TooLarge) as refused:
        bench.start(max_bytes=MIB)
    message = str(refused.value)
    assert "./my [data]\\x1b (2 MiB), ./src (512 KiB)" in message and message.isprintable()
    assert reads == bench.stored() == bench.snapshots.owners() == []
    glob = shlex.split(message.partition("--snapshot-skip ")[2])[0].removesuffix(",")
    bench.start(max_bytes=MIB, skip=(glob,))


@pytest.mark.parametrize("folders", [1, 30])
def test_too_many_files_are_refused(bench, monkeypatch, folders):
    monkeypatch.setattr(tally, "MAX_ENTRIES", 20)
    monkeypatch.setattr(scanning, "_CHUNK", 4)
    bench.write({f"many/{number % folders}/{number}": "" for number in range(30)})
    with pytest.raises(TooLarge, match=r"--snapshot-skip \./many"):
        bench.start()


def test_a_lower_limit_holds_for_a_tree_that_is_in_the_store_already(bench):
    bench.write({"sub/a": bytes(2 * MIB)})
    settle()
    bench.start()
    with pytest.raises(TooLarge, match=r"--snapshot-skip \./sub"):
        bench.start(max_bytes=MIB)


def test_a_sparse_terabyte_is_neither_read_nor_filled(bench):
    with open(bench.tree / "sparse", "wb") as file:
        file.seek(1 << 39)
        file.write(b"middle")
        file.truncate(1 << 40)
    bench.start(max_bytes=MIB)
    (bench.tree / "sparse").rename(bench.tree / "moved")
    os.truncate(bench.tree / "moved", 1 << 41)
    bench.end()
    assert bench.undo().refused == [] and bench.snapshots.size() < MIB
    with open(bench.tree / "sparse", "rb") as file:
        found = os.fstat(file.fileno())
        assert (found.st_size, os.pread(file.fileno(), 7, 1 << 39)) == (1 << 40, b"middle\0")
        assert found.st_blocks * 512 < MIB and os.listdir(bench.tree) == ["sparse"]


def test_reflinks_are_used_where_there_are_any(bench, monkeypatch):
    sizes = []

    def reflink(source, target):
        sizes.append(os.write(target, os.pread(source, MIB, 0)))
        return True

    monkeypatch.setattr(blocks, "reflink", reflink)
    bench.write({"a": (content := os.urandom(100_000))})
    bench.start()
    (bench.tree / "a").unlink()
    bench.end()
    bench.undo()
    assert (sizes, (bench.tree / "a").read_bytes()) == ([100_000] * 2, content)


def test_a_full_disk_refuses_a_snapshot_and_leaves_the_store_as_it_was(bench):
    bench.write({"a": "1"})
    tree, earlier = bench.describe(), bench.start()
    stored = bench.stored()
    bench.write({"a": "2", "large": os.urandom(MIB)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB // 2, limits[1]))
    try:
        with pytest.raises(SnapshotError, match=r"no room.*--no-snapshot"):
            bench.start()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (bench.stored(), list(bench.store.glob("jobs/*"))) == (stored, [])
    assert (bench.snapshots.undo(earlier, None).refused, bench.describe()) == ([], tree)


def test_a_run_that_filled_the_disk_can_be_undone_by_force(bench, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tree, before = bench.describe(), bench.start()
    bench.write({"filler": "1"})
    monkeypatch.setattr(blocks, "write_all", no_room)
    with pytest.raises(SnapshotError, match="no room"):
        bench.end()
    assert bench.names(bench.snapshots.compare(before, None).changes) == ["filler"]
    assert [one.can_force for one in bench.snapshots.undo(before, None).refused] == [True]
    assert (bench.snapshots.undo(before, None, force=True).refused, bench.describe()) == ([], tree)


def test_a_snapshot_can_be_interrupted_inside_a_large_file(bench, monkeypatch):
    monkeypatch.setattr("agent_run._state.snapshots.failures._ASK_EVERY_SECONDS", 0)
    bench.write({"large": os.urandom(MIB)})
    with pytest.raises(Interrupted):
        bench.start(is_unwanted=lambda: any(one.stat().st_size for one in bench.store.glob("jobs/*/*")))
    assert [one.stat().st_size for one in bench.store.glob("jobs/*/*")] == [blocks.BLOCK]
    assert bench.snapshots.owners() == []
    bench.start()
    assert not any(bench.store.glob("jobs/*"))


def test_damaged_contents_replace_nothing_and_are_mended_by_the_next_snapshot(bench):
    bench.write({"a": "precious", "b": "fine"})
    settle()
    bench.start()
    bench.write({"a": "the run's", "b": "the run's"})
    bench.end()
    (stored,) = (path for path in bench.stored() if path.read_bytes() == b"precious")
    stored.write_bytes(b"precioux")
    assert bench.names(bench.undo(force=True).refused) == ["a"]
    assert [(bench.tree / name).read_text() for name in "ab"] == ["the run's", "fine"]
    bench.write({"a": "precious"})
    bench.start()
    assert stored.read_bytes() == b"precious"


def test_a_copy_that_a_power_cut_damaged_is_not_passed_on_to_the_next_snapshot(bench):
    bench.write({"a": "precious"})
    settle()
    bench.start()
    (stored,) = (path for path in bench.stored() if path.read_bytes() == b"precious")
    stored.write_bytes(b"")
    record = bench.store / "owners/run1/before"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"taken_at": 1.0}))  # before this boot
    bench.start()
    bench.write({"a": "the run's"})
    bench.end()
    assert (bench.undo().refused, (bench.tree / "a").read_text()) == ([], "precious")


def test_a_snapshot_from_a_newer_release_is_refused_and_never_swept(bench):
    bench.write({"a": "1"})
    bench.start()
    record, stored = bench.store / "owners/run1/before", bench.stored()
    record.write_text(json.dumps({"version": 2}))
    with pytest.raises(SnapshotError, match="newer agent-run"):
        bench.snapshots.get("run1", "before")
    assert (bench.snapshots.trim(set, thorough=True).freed, bench.stored()) == (0, stored)


@pytest.mark.parametrize(("call", "part"), [("scandir", "owners"), ("scandir", "run1"), ("open", "objects")])
def test_a_sweep_that_cannot_read_the_store_deletes_nothing(bench, monkeypatch, call, part):
    real = getattr(os, call)

    def failing(path, *more, **options):
        if part in str(path):
            raise OSError(errno.ENFILE, os.strerror(errno.ENFILE))
        return real(path, *more, **options)

    bench.write({"a": "1"})
    bench.start()
    stored = bench.stored()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="open files"):
        patch.setattr(os, call, failing)
        bench.snapshots.trim(set, thorough=True)
    assert bench.stored() == stored


def test_a_file_that_shrinks_while_it_is_read_leaves_a_sound_copy(tmp_path):
    (tmp_path / "source").write_bytes(b"x" * 70_000)
    with open(tmp_path / "source", "rb") as source, open(tmp_path / "copy", "w+b") as copy:
        ref = blocks.digest(source.fileno(), 100_000, Interruption(), copy.fileno())
    assert ref == blocks.digest_of((tmp_path / "copy").read_bytes())


def test_the_cap_drops_the_oldest_but_not_a_live_run_or_the_newest(bench):
    taken = []
    for _ in range(5):
        bench.write({"a": os.urandom(MIB)})
        taken.append((bench.start(), bench.describe()))
        settle()
    assert bench.snapshots.trim(set, cap=6 * MIB).dropped == ()
    trimmed = bench.snapshots.trim(lambda: ["run1"], cap=4 * MIB)
    assert trimmed.dropped == ("run2", "run3") and trimmed.freed > 2 * MIB
    assert 3 * MIB < bench.snapshots.size() < 3.1 * MIB
    assert bench.snapshots.trim(lambda: ["run1"], cap=1).dropped == ("run4",)
    with pytest.raises(SnapshotError, match="dropped"):
        bench.snapshots.undo(taken[1][0], None)
    for snapshot, tree in (taken[0], taken[4]):
        assert (bench.snapshots.undo(snapshot, None).refused, bench.describe()) == ([], tree)
    bench.snapshots.trim(set, drop=["run1", "run5"])
    assert (bench.stored(), bench.snapshots.size()) == ([], 0)


def test_snapshots_and_sweeps_at_once_lose_nothing(bench):
    bench.write({f"{number % 4}/{number}": str(number) for number in range(20)})
    tree, scope, snapshots = bench.describe(), Scope((str(bench.tree),)), bench.snapshots
    taken = []

    def take(name):
        for number in range(5):
            snapshots.take(f"{name}{number}", "before", scope)
            snapshots.trim(set, drop=[f"{name}{number}"])
        taken.append(snapshots.take(name, "before", scope))

    threads = [threading.Thread(target=take, args=(name,)) for name in "abc"]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(taken) == 3
    for snapshot in taken:
        (bench.tree / "1").rename(bench.directory / snapshot.owner)
        assert (snapshots.undo(snapshot, None).refused, bench.describe()) == ([], tree)
