"""What an undo puts back, what it refuses, and what it does with a hostile tree."""

import ctypes
import os
import resource
import shutil
import stat
import subprocess
import sys
import time

import pytest

from agent_run._state.snapshots import failures, restoring, tally
from agent_run._state.snapshots.failures import Interrupted, SnapshotError
from support import trees
from support.snapshots import USER, bench_of, killed_at, settle

MIB = 1 << 20


@pytest.fixture
def bench():
    with bench_of("user") as bench:
        yield bench


def texts(bench):
    return {name: found[2].decode() for name, found in bench.describe().items() if found[2] is not None}


def test_only_what_the_run_changed_goes_back_and_what_changed_since_is_named(bench):
    bench.write(dict.fromkeys(["ran", "both", "person", "gone", "remade"], "old"))
    bench.start()
    bench.write(dict.fromkeys(["ran", "both", "gone", "new/ran"], "run"))
    (bench.tree / "remade").unlink()
    bench.end()
    bench.write(persons := dict.fromkeys(["both", "person", "remade", "new/person"], "person"))
    (bench.tree / "gone").unlink()
    assert bench.names(bench.undo().refused) == ["both", "gone", "remade"]
    assert texts(bench) == persons | {"ran": "old"}
    assert bench.undo("both", force=True).refused == []
    assert texts(bench) == persons | {"ran": "old", "both": "old"}
    bench.redo()
    assert texts(bench) == persons | {"ran": "old"}


def test_a_path_brings_back_its_folders_and_nothing_else(bench):
    bench.write(dict.fromkeys(["a/b/c", "a/b/cc", "a/d"], "old"))
    (bench.tree / "a/b").chmod(0o500)
    bench.start()
    trees.remove(bench.tree)
    bench.end()
    assert bench.names(bench.undo("a/b/c").changes) == [".", "a", "a/b", "a/b/c"]
    assert (texts(bench), stat.S_IMODE((bench.tree / "a/b").stat().st_mode)) == ({"a/b/c": "old"}, 0o500)


def test_what_changed_before_a_late_snapshot_of_the_end_is_not_taken_for_the_runs(bench):
    bench.write({"ran": "old", "edited": "old", "gone": "old", "../photos/cat": "person"})
    bench.start()
    bench.write({"ran": "run"})
    (bench.tree / "gone").unlink()
    ended_at = time.time()
    settle()
    bench.write({"edited": "person"})
    (bench.directory / "photos").rename(bench.tree / "photos")
    bench.end(ended_at=ended_at)
    assert bench.names(bench.undo().refused) == ["edited", "photos", "photos/cat"]
    assert texts(bench) == {"ran": "old", "gone": "old", "edited": "person", "photos/cat": "person"}


def test_the_changes_of_earlier_lives_can_be_given(bench):
    bench.write({"first": "old", "second": "old"})
    first = bench.start()
    bench.write({"first": "run"})
    (change,) = bench.snapshots.compare(first, None).changes
    bench.write({"between": "person"})
    bench.start()
    bench.write({"second": "run"})
    bench.end()
    bench.undo(changes=[change, *bench.snapshots.compare(bench.before, bench.after).changes])
    assert texts(bench) == {"first": "old", "second": "old", "between": "person"}


def test_a_skipped_folder_is_never_deleted(bench):
    bench.start()
    bench.write({"app/node_modules/x": "run", "app/y": "run"})
    bench.end()
    undone = bench.undo(force=True)
    assert (bench.names(undone.skipped), undone.refused) == (["app/node_modules", "app"], [])
    assert texts(bench) == {"app/node_modules/x": "run"}


@pytest.mark.parametrize("replaced", ["tree/inner/root/sub", "tree/inner/root", "tree/inner"])
@pytest.mark.parametrize("when", ["in the run", "since", "during the undo"])
def test_a_link_in_a_folders_place_is_not_followed(bench, monkeypatch, replaced, when):
    def swap(*_):
        (bench.directory / replaced).rename(bench.directory / "aside")
        (bench.directory / replaced).symlink_to(decoy / replaced)

    bench.tree, decoy = bench.tree / "inner/root", bench.outside
    bench.write({"sub/changed": "old", "sub/gone": "old"})
    bench.start()
    bench.write({"sub/changed": "run", "sub/added": "run"})
    (bench.tree / "sub/gone").unlink()
    shutil.copytree(bench.directory / "tree", decoy / "tree")
    untouched = trees.describe(decoy)
    if when == "in the run":
        swap()
    bench.end()
    if when == "since":
        swap()
    elif when == "during the undo":
        monkeypatch.setattr(restoring.Restorer, "_choose_mtimes", swap)
    undone = bench.undo(force=True)
    assert trees.describe(decoy) == untouched
    if when == "during the undo" or replaced == "tree/inner":
        assert undone.refused
    else:
        assert (undone.refused, texts(bench)) == ([], {"sub/changed": "old", "sub/gone": "old"})


def test_a_file_that_a_person_saves_during_the_undo_stays(bench, monkeypatch):
    bench.start()
    bench.write({"a": "run"})
    bench.end()
    monkeypatch.setattr(restoring.Restorer, "_choose_mtimes", lambda *_: bench.write({"a": "person"}))
    assert (bench.names(bench.undo().refused), texts(bench)) == (["a"], {"a": "person"})


@pytest.mark.parametrize("mode", [0o644, 0o000])
@pytest.mark.parametrize("is_root", [False, True])
def test_a_hard_link_to_a_file_outside_is_replaced_and_that_file_is_left_alone(bench, mode, is_root):
    bench.write({"a": "shared"})
    bench.start(*[bench.tree / "a"] * is_root)
    (bench.tree / "a").unlink()
    os.link(shared := bench.outside / "shared", bench.tree / "a")
    shared.chmod(mode)
    found = shared.stat()
    bench.end()
    assert shared.stat().st_ctime_ns == found.st_ctime_ns
    assert bench.undo().refused == [] and texts(bench) == {"a": "shared"}
    now = shared.stat()
    assert (now.st_mode, now.st_mtime_ns, now.st_nlink) == (found.st_mode, found.st_mtime_ns, 1)


@pytest.mark.parametrize(
    "script", ["rm a sub/b", "rm sub/b", "echo run > a", "chmod 000 a", "mv a c", "ln a c; ln a d"]
)
def test_hard_linked_names_come_back_as_one_file(bench, script):
    bench.write({"a": "old", "sub/other": ""})
    os.link(bench.tree / "a", bench.tree / "sub/b")
    tree = bench.describe()
    bench.start()
    subprocess.run(script, shell=True, cwd=bench.tree, check=True)
    bench.end()
    assert (bench.undo().refused, bench.describe()) == ([], tree)
    assert (bench.tree / "a").samefile(bench.tree / "sub/b")
    assert bench.redo().refused == []


def test_a_closed_file_is_kept_though_one_of_its_names_stays(bench):
    bench.write({"a": "old"})
    bench.start()
    bench.write({"a": "run"})
    bench.end()
    subprocess.run("echo person > a; ln a b; chmod 000 a", shell=True, cwd=bench.tree, check=True)
    tree = bench.describe()
    assert (bench.undo(force=True).refused, texts(bench)["a"]) == ([], "old")
    assert (bench.redo().refused, bench.describe()) == ([], tree)


def test_any_depth_and_length_of_path_with_few_descriptors(bench):
    def bottom(name, make):
        directory = os.open(bench.tree, os.O_RDONLY)
        for _ in range(1100):
            if make:
                os.mkdir(name, dir_fd=directory)
            directory, above = os.open(name, os.O_RDONLY, dir_fd=directory), directory
            os.close(above)
        with open(os.open("file", os.O_RDWR | os.O_CREAT, dir_fd=directory), "r+") as file:
            os.close(directory)
            return file.write("deep") if make else file.read()

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        bottom("old-one", True)
        bench.start()
        (bench.tree / "old-one").rename(bench.tree / "moved")
        bench.end()
        assert (bench.undo().refused, os.listdir(bench.tree)) == ([], ["old-one"])
        assert bottom("old-one", False) == "deep"
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_run_that_leaves_far_more_than_the_limit_is_undone_and_what_it_left_is_kept(bench):
    bench.write({"a": "old"})
    bench.start(max_bytes=MIB)
    bench.write({"a": "run", "large": os.urandom(3 * MIB)})
    after = bench.describe()
    bench.end()
    assert bench.snapshots.size() < MIB and bench.changes() == {"a": "modified", "large": "added"}
    (refusal,) = bench.undo(cap=2 * MIB, dry_run=True).refused
    assert "no room" in refusal.why and refusal.can_force
    assert (bench.undo().refused, texts(bench)) == ([], {"a": "old"})
    assert (bench.redo().refused, bench.describe()) == ([], after)


def test_more_entries_than_can_be_listed_hold_up_nothing_else(bench, monkeypatch):
    monkeypatch.setattr(tally, "MAX_ENTRIES_LATER", 10)
    bench.write({"flooded/a": "old", "z": "old"})
    bench.start()
    bench.write({f"flooded/{number}": "" for number in range(20)} | {"flooded/a": "run", "z": "run"})
    bench.end()
    undone = bench.undo()
    assert bench.names(undone.changes) == ["flooded/a", "z"]
    assert ["too many" in one.why for one in undone.skipped] == [True]


def test_entries_with_long_paths_use_up_the_limit_sooner(bench, monkeypatch):
    """Or a run could make the undo, which is outside its memory limit, hold gigabytes of paths."""
    monkeypatch.setattr(tally, "MAX_ENTRIES_LATER", 100)
    bench.start()
    for folder in ("short", "/".join(["long" * 50] * 4)):
        bench.write({f"{folder}/{number}": "" for number in range(48 if "/" in folder else 2)})
    bench.end()
    assert [name[:4] for name in bench.skipped()] == ["long"] and "short/1" in bench.changes()


def test_an_undo_of_a_root_that_is_a_file_survives_being_killed_or_interrupted(bench):
    root, count, was_killed = bench.tree / "root", 0, True
    bench.write({"root": "old"})
    bench.start(root)
    bench.write({"root": "run"})
    bench.end()
    with pytest.raises(Interrupted):
        bench.undo(is_unwanted=lambda: True)
    while was_killed:
        bench.write({"root": "run"})
        was_killed = killed_at(count := count + 1, bench.undo)
        assert (bench.undo().refused, root.read_text()) == ([], "old"), count


def test_a_root_whose_rewriting_failed_can_be_tried_again(bench, monkeypatch):
    bench.write({"root": "old"})
    bench.start(bench.tree / "root")
    bench.write({"root": "run"})
    bench.end()
    with monkeypatch.context() as patch:
        patch.setattr(restoring.Restorer, "_fill", lambda *_: os.close(-1))
        assert bench.names(bench.undo().refused) == ["root"]
    assert (bench.undo().refused, texts(bench)) == ([], {"root": "old"})
    assert (bench.redo().refused, texts(bench)) == ([], {"root": "run"})


@pytest.mark.parametrize("since", ["person", "p", "olden"])
def test_an_edit_to_a_root_whose_rewriting_failed_is_a_persons_work(bench, monkeypatch, since):
    bench.write({"root": "old"})
    bench.start(bench.tree / "root")
    bench.write({"root": "run"})
    bench.end()
    with monkeypatch.context() as patch:
        patch.setattr(restoring.Restorer, "_fill", lambda *_: os.close(-1))
        bench.undo()
    bench.write({"root": since})
    assert (bench.names(bench.undo().refused), texts(bench)) == (["root"], {"root": since})
    assert (bench.undo(force=True).refused, texts(bench)) == ([], {"root": "old"})
    assert (bench.redo().refused, texts(bench)) == ([], {"root": since})


def test_what_an_unfinished_undo_kept_is_not_lost_to_the_next(bench, monkeypatch):
    bench.write({"a": "old", "b": "old"})
    bench.start()
    bench.write({"a": "run", "b": "run"})
    bench.end()
    bench.write({"a": "first draft"})
    monkeypatch.setattr(failures, "_ASK_EVERY_SECONDS", 0)
    with pytest.raises(Interrupted):
        bench.undo(force=True, is_unwanted=lambda: (bench.tree / "a").read_text() == "old")
    bench.write({"a": "second draft"})
    assert (bench.undo(force=True).refused, texts(bench)) == ([], {"a": "old", "b": "old"})
    first, second = bench.snapshots.undos(bench.before.owner)
    assert (bench.snapshots.undo(*second).refused, texts(bench)["a"]) == ([], "second draft")
    assert (bench.snapshots.undo(*first, force=True).refused, texts(bench)["a"]) == ([], "first draft")


@pytest.mark.parametrize("is_late", [False, True])
def test_force_drops_no_file_of_a_persons_that_there_is_no_room_to_keep(bench, is_late):
    bench.start(max_bytes=MIB)
    bench.write({"runs": os.urandom(2 * MIB), "edited": "run"})
    ended_at = time.time()
    settle()
    if not is_late:
        bench.end()
    bench.write({"edited": os.urandom(2 * MIB)})
    bench.end(ended_at=ended_at)
    (refusal,) = bench.undo(force=True, cap=MIB).refused
    assert ("no room" in refusal.why, refusal.can_force, os.listdir(bench.tree)) == (True, False, ["edited"])
    assert (bench.undo(force=True).refused, os.listdir(bench.tree)) == ([], [])


@pytest.mark.parametrize(
    ("script", "stays"),
    [
        ("mv app new", ["new/data/x", "new/db"]),
        ("mv app new; echo run >> new/db; touch new/data/y", ["new/data/x", "new/data/y", "new/db"]),
        ("mv app/data one; mv app/db two", ["one/x", "two"]),
        ("ln app/db copy; cp -a app new", ["app/data/x", "app/db"]),
    ],
)
def test_what_was_skipped_is_not_deleted_because_the_run_moved_it(bench, script, stays):
    bench.write(dict.fromkeys(["app/data/x", "app/db", "app/code"], "person"))
    settle()
    bench.start(skip=("./app/data",), leave_out=(f"{bench.tree}/app/db",))
    subprocess.run(script, shell=True, cwd=bench.tree, check=True)
    bench.end()
    assert bench.undo(force=True).refused == []
    assert sorted(texts(bench)) == sorted(["app/code", *stays])


def test_build_tools_see_the_change(bench):
    bench.write({"module.py": "print(1)", "output": "old"})
    os.utime(bench.tree / "module.py", (2000, 2000))
    os.utime(bench.tree / "output", (1000, 1000))
    bench.start()
    bench.write({"module.py": "print(2)", "output": "run"})
    edited = (bench.tree / "module.py").stat().st_mtime_ns
    bench.end()
    bench.undo()
    source, output = ((bench.tree / name).stat().st_mtime_ns for name in ("module.py", "output"))
    assert edited < output < source <= time.time_ns()
    assert source // 10**9 != edited // 10**9  # all that Python's bytecode knows, with the size


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_root_gives_back_owners_and_setuid_bits():
    with bench_of("root") as bench:
        bench.write({"sub/program": "old"})
        (bench.tree / "sub/link").symlink_to(bench.outside / "secret")
        for name in ("sub", "sub/program", "sub/link"):
            os.lchown(bench.tree / name, USER, USER + 1)
        (bench.tree / "sub/program").chmod(0o6755)
        tree = bench.describe()
        bench.start()
        trees.remove(bench.tree / "sub")
        bench.end()
        assert (bench.undo().refused, bench.describe()) == ([], tree)
        assert (bench.tree / "sub/program").stat().st_gid == USER + 1
        assert (bench.outside / "secret").stat().st_uid == 0


needs_mounts = pytest.mark.skipif(os.geteuid() != 0 or sys.platform != "linux", reason="it makes mounts")


def in_a_mount_namespace(action):
    def in_the_child():
        assert ctypes.CDLL(None).unshare(0x20000) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        action()

    assert not killed_at(0, in_the_child)


@needs_mounts
def test_mount_points():
    def with_mounts():
        subprocess.run("mount -t tmpfs none old", **in_tree)
        bench.write({"old/a": "old"})
        bench.start()
        bench.write({"old/a": "run"})
        subprocess.run("mount --bind ../outside new", **in_tree)
        bench.end()
        assert bench.names(bench.undo(force=True).skipped) == ["new"]
        assert texts(bench) == {"old/a": "old", "new/secret": "dummy-secret", "new/shared": "shared"}

    with bench_of("root") as bench:
        in_tree = {"shell": True, "check": True, "cwd": bench.tree}
        subprocess.run("mkdir old new", **in_tree)
        in_a_mount_namespace(with_mounts)


@needs_mounts
def test_a_disk_that_is_really_full():
    def fill():
        with open(bench.tree / "filler", "ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
            file.writelines([b"x" * 4096] * 1024)

    def on_a_small_disk():
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", bench.directory], check=True)
        bench.write({"a": "old", "b": "old"})
        earlier = bench.start()
        stored = bench.stored()
        bench.write({"a": "run", "b": "run"})
        fill()
        for _ in range(8):  # so that the room runs out at each step of a snapshot
            with pytest.raises(SnapshotError, match="no room"):
                bench.start()
            assert bench.stored() == stored and not any(bench.store.glob("jobs/*"))
            os.truncate(bench.tree / "filler", (bench.tree / "filler").stat().st_size - 4096)
        fill()
        ended_at = time.time()
        settle()
        with open(bench.tree / "b", "r+") as file:
            file.write("person")
        undone = bench.snapshots.undo(earlier, None, ended_at=ended_at, force=True)
        assert (bench.names(undone.refused), texts(bench)) == (["b"], {"a": "old", "b": "person"})
        undone = bench.snapshots.undo(earlier, None, ended_at=ended_at, force=True)
        assert (undone.refused, texts(bench)) == ([], {"a": "old", "b": "old"})
        assert (bench.redo().refused, texts(bench)["b"]) == ([], "person")

    with bench_of("root") as bench:
        in_a_mount_namespace(on_a_small_disk)


@pytest.fixture
def git(bench, needs):
    def run(script):
        settings = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "HOME": str(bench.outside),
            "EMAIL": "a@example.com",
        }
        settings |= {"GIT_AUTHOR_NAME": "a", "GIT_COMMITTER_NAME": "a"}
        done = subprocess.run(
            ["sh", "-ec", script], cwd=bench.tree, env=settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    needs("git")
    run("git init -q --template=; mkdir .git/hooks; echo old > a; git add a; git commit -qm old")
    bench.start()
    run("echo run > a; echo run > b; git add .; git commit -qm run; echo run > .git/hooks/planted")
    return run


LOG = "git fsck --no-dangling >&2; git log --format=%s"


@pytest.mark.parametrize("is_late", [False, True])
def test_a_repository_that_a_person_has_committed_to_stays_whole(bench, git, is_late):
    ended_at = time.time()
    settle()
    if not is_late:
        bench.end()
    git("echo person > c; git add c; git commit -qm person")
    bench.end(ended_at=ended_at)
    assert bench.names(bench.undo().refused) == [".git", "c"][: 1 + is_late]
    assert git(LOG) == ["person", "run", "old"] and not (bench.tree / ".git/hooks/planted").exists()
    assert bench.undo(force=True).refused == [] and git(LOG) == ["old"]
    assert bench.redo().refused == [] and git(LOG) == ["person", "run", "old"]


@pytest.mark.parametrize(("script", "refused"), [("git status", []), ("git rm -q --cached a", [".git"])])
def test_an_index_counts_as_a_persons_work_only_if_it_stages_something_else(bench, git, script, refused):
    bench.end()
    index = (bench.tree / ".git/index").read_bytes()
    git(f"touch -t 200001010000 a; {script}")
    assert (bench.tree / ".git/index").read_bytes() != index
    assert bench.names(bench.undo().refused) == refused
    assert git(LOG) == ["run", "old"][not refused :]


def test_a_part_of_a_history_is_not_put_back_alone(bench, git):
    bench.end()
    assert bench.names(bench.undo(".git/objects").refused) == [".git"] and git(LOG) == ["run", "old"]
    assert bench.undo(".git").refused == [] and git(LOG) == ["old"]


@pytest.mark.parametrize("script", ["git clone -q . new/clone", "mkdir new; echo 'gitdir: x' > new/.git"])
def test_a_repository_in_a_new_folder_goes_with_that_folder(bench, git, script):
    git(script)
    bench.end()
    assert (bench.undo().refused, sorted(os.listdir(bench.tree))) == ([], [".git", "a"])


def test_a_repository_that_the_run_made_or_that_is_bare_stays_whole_too(bench, git):
    git("git clone -q --bare . bare")
    bench.start()
    git("git commit -qm more --allow-empty; git push -q bare HEAD; git init -q new")
    bench.end()
    git("git push -q bare HEAD:refs/heads/mine; cd new; git commit -qm person --allow-empty")
    assert bench.names(bench.undo().refused) == ["bare", "new/.git"]
    assert git(f"cd bare; {LOG} mine; cd ../new; {LOG}") == ["more", "run", "old", "person"]
