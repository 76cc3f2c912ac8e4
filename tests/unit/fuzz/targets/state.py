"""The files of the state directory, as a damaged disk or a power cut could leave them."""

import binascii
import contextlib
import gzip
import json
import os
import sqlite3
import stat

import msgspec

from agent_run._policy.baseline import Baseline, Item, SearchScope
from agent_run._policy.snapshots.model import Entry, Scope
from agent_run._remote.fleet import protocol
from agent_run._sandbox.host.git import git_copies
from agent_run._state import homes, membership, minted, slots
from agent_run._state.actions.end_marks import EndMarks
from agent_run._state.history import stored_policy
from agent_run._state.history.database import Database
from agent_run._state.history.history import History
from agent_run._state.live import amendments, record, spending
from agent_run._state.protected import baselines
from agent_run._state.protected.shelf import Shelf
from agent_run._state.snapshots import listings
from agent_run._state.snapshots.failures import SnapshotError
from agent_run._state.snapshots.notes import Notes
from agent_run._state.snapshots.records import Records, Snapshot
from agent_run._state.snapshots.undo_log import UndoLog
from agent_run._state.store import Store
from agent_run._state.switch import GLOBAL, Flip, _read
from agent_run.errors import Error
from unit.fuzz.target import target, written
from unit.fuzz.targets.settings import RELEASED


def _entry(kind, **more):
    return Entry(kind | 0o644, 7, 5, 10**18, 10**18, 0, 0, 1, 8, **more)


_CHILDREN = {
    "file": _entry(stat.S_IFREG, ref=b"r" * 32, is_unsettled=True),
    "folder": _entry(stat.S_IFDIR, skipped="a tool rebuilds it"),
    "link\udcff": _entry(stat.S_IFLNK, ref=b"file"),
}


@target(
    listings.listing_of(_CHILDREN).encode(), words=(b"/", b"..", b"\x90", b"\xc0"), refusals=(SnapshotError,)
)
def snapshot_listings(data, folder):
    """The store checks a listing's digest first, so only a fault of ours could get here."""
    children = listings.loader(lambda _: data)(b"")
    again = listings.children_of(listings.decode(listings.listing_of(children).encode()))
    assert again.keys() == children.keys()
    assert not {".", ".."} & children.keys()
    listings.decode(data).costs()
    return children


_SNAPSHOT = Snapshot(1, "run", "start", 1.5, Scope(("/a",), ("*.o",)), {"/a": "ab" * 32}, 2.5, 3)


@target(json.dumps(msgspec.to_builtins(_SNAPSHOT)).encode(), words=(b"\\n",), refusals=(SnapshotError,))
def snapshot_records(data, folder):
    records = Records(str(folder))
    written(folder / "owners/run/start", data)
    snapshot = records.get("run", "start")
    assert all(len(ref) == 32 for ref in snapshot.tops.values())
    assert (snapshot.owner.lower(), snapshot.label.lower()) == ("run", "start")
    int(snapshot.taken_at * 1e9), int((snapshot.ended_at or 0) * 1e9)
    return True


@target(b'[0, ["/a/b"]]')
def undo_logs(data, folder):
    written(folder / "owners/run/.undoing-start", data)
    log = UndoLog(Records(str(folder)), _SNAPSHOT)
    log.unfinished()
    assert all(isinstance(path, str) for path in log.half_done())
    return log.half_done()


@target(b'{"path": "/a/b", "mode_now": 448, "mode_before": 0, "inode": 7}')
def undo_notes(data, folder):
    written(folder / "notes/1", data)
    return Notes(str(folder / "notes")).left()


def _released(path):
    return gzip.decompress((RELEASED / path).read_bytes())


_RECORD = _released("live/state/live/9d954aada26c.run.gz")
_SLOTS_END = _RECORD.rindex(b"\n", 0, -1) + 1
_FLIP = Flip(GLOBAL, "off", "id", "2026-01-01T00:00:00Z", "root", "why")


@target(_RECORD[_SLOTS_END:])
def live_identities(data, folder):
    try:
        return record.identity_in(_RECORD[:_SLOTS_END] + data).label
    except slots.Damaged:
        return False


@target(
    _RECORD[9 : record.SLOT_BYTES].rstrip(),
    msgspec.json.encode(_FLIP),
    b'{"grants":["network:example.com"]}',
    b'{"metered":{"usd":1.5},"reported":{"tokens":9}}',
)
def slot_contents(data, folder):
    """With a right checksum, as a newer release could write them."""
    line, found = b"%08x %s\n" % (binascii.crc32(data), data), []
    for kind in (record.Status, Flip, amendments.Amendment, spending.Tally):
        try:
            found.append(slots.decode(line, len(line), kind))
        except slots.Damaged:
            continue
    return found


_SWITCH = _released("switch/state/switch.gz")


@target(_SWITCH[:4096])
def switch_file(data, folder):
    """No damage turns a switch on, unless it leaves a whole slot blank."""
    with slots.opened(written(folder / "switch", data + _SWITCH[4096:]), os.O_RDONLY) as file:
        try:
            flips = _read(file)
        except slots.Damaged:
            return False
    assert len(flips) == sum(bool(line.strip()) for line in (data + _SWITCH[4096:]).split(b"\n"))
    return True


@target(b'{"format":1,"secrets":["L2E="],"outside":[],"was_too_large":false}', refusals=(Error,))
def end_marks(data, folder):
    return EndMarks(written(folder / "marks", slots.encode(None, 64) * 3 + data)).secrets()


@target(min((RELEASED / "spool/state/spool").iterdir()).read_bytes())
def spooled_events(data, folder):
    return History(str(folder), lambda _: None)._read_spool(written(folder / "spool/1.json", data))


_BASELINE = Baseline(
    taken=1.5,
    trees=["/a"],
    granted=[],
    items={"/a/.envrc": Item("file", 0o644, content=b"x")},
    git_directories={},
    search=SearchScope(["/a"], [], {"HOME": "/h"}),
)


@target(msgspec.msgpack.encode(_BASELINE), words=(b"\x81\x01", b"\x81\x90", b"\xc4\1a", b"\xd4\1a"))
def protected_baselines(data, folder):
    try:
        return baselines.load(written(folder / "baseline", data))
    except ValueError as error:
        assert str(error) in ("it is damaged", "another release of agent-run wrote it"), error
        return False


@target(b'{"kind":"set-aside","path":"/a/b","root":"/a","kept_as":"","mode":420}\n')
def protected_steps(data, folder):
    written(folder / ".steps-v1", data)
    return Shelf(str(folder)).steps


@target(msgspec.msgpack.encode(git_copies.Manifest(1, [git_copies.Copy(b"/none/config", "0", b"")], {})))
def git_manifests(data, folder):
    """Each copy is unchanged or missing, so nothing is written back."""
    written(folder / "copies/git-copies", data)
    written(folder / "copies/0", b"")
    return git_copies.merge_back(str(folder / "copies")) == []


@target(b'{"version":1,"home":{"name":"h","tenant":null},"workspace":"/a","links":{"a":"b"}}')
def kept_homes(data, folder):
    written(folder / "about.json", data)
    return not homes.KeptHome(str(folder)).label().startswith("damaged:")


@target(msgspec.json.encode(minted.Minted(("a",), 1.5, 2.5, ("subprocess",), "/a", None)))
def minted_tokens(data, folder):
    return minted._read(written(folder / "minted", data))


@target((RELEASED / "fleet/state/fleet.json").read_bytes(), refusals=(Error,))
def fleet_membership(data, folder):
    store = Store(str(folder))
    written(folder / os.path.relpath(membership._path(store, membership.Membership), folder), data)
    return membership.load(store, membership.Membership)


_ORDER = b'{"version":1,"serial":7,"kind":"tenant","value":"acme","state":"off","actor":"root","reason":null}'


@target(_ORDER)
def fleet_orders(data, folder):
    order = protocol.read_order(data)
    return order and order.key and order.scope


def _released_row(table):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript((RELEASED / "runs/state/history.sql").read_text())
        return database.execute(f"SELECT body FROM {table} LIMIT 1").fetchone()[0].encode()


@target(_released_row("events"), _released_row("runs"), refusals=(Error,))
def history_rows(data, folder):
    """SQLite checks its pages, but not the text in them."""
    with contextlib.closing(Database(str(folder / "history.db"), 0)) as database:
        database.execute("INSERT OR REPLACE INTO events VALUES (1, '', '', '', '', CAST(? AS TEXT))", data)
        database.execute("INSERT OR REPLACE INTO runs VALUES ('', '', '', '', CAST(? AS TEXT))", data)
        try:
            return list(database.ended_runs())
        except Error:
            return list(database.events())


@target(_released_row("recipes"), refusals=(Error,))
def stored_policies(data, folder):
    return stored_policy.decode(data.decode(errors="replace"))
