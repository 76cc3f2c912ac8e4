"""Sending this machine's events to the fleet's stream, at least once and in order."""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Callable
from typing import Any

import msgspec
from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError

from agent_run._remote.fleet import broker, protocol
from agent_run._state.membership import Progress
from agent_run._state.store import Store
from agent_run._supervisor.client.waiting import in_thread
from agent_run._text import shorten
from agent_run.errors import Error, describe

Event = dict[str, Any]
_BATCH, _MAX_BYTES = 200, 256 << 10
_REFUSED_SECONDS, _COMPARE_SECONDS = 2.0, 10.0
_HEADER_BYTES = 80  # beside the value of the one header
_ALWAYS_KEPT = ("host", "seq", "time", "type", "run", "reason", "truncated")


class _Sent(msgspec.Struct):
    seq: int
    time: str


class Forwarder:
    def __init__(
        self,
        store: Store,
        host: str,
        progress: Progress,
        save: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        self._store, self._host, self._progress, self._save = store, host, progress, save
        self._path, self._subject = store.history.path, f"{protocol.EVENTS}.{protocol.token(host)}"
        self._last_seen: object = None
        self._compare_at = 0.0
        self._say, self._is_refused = say, False

    async def send_new(self, client: Client, streams: JetStreamContext) -> None:
        """A stream that is full or forbidden must not cost the relay its connection."""
        try:
            await self._send_new(client, streams)
            self._is_refused = False
        except (APIError, NoStreamResponseError, TimeoutError) as error:
            if not self._is_refused:
                why = broker.denial(client.last_error) or describe(error)
                self._say(f"the stream {protocol.EVENTS_STREAM} refuses events, so they wait here: {why}")
            self._is_refused = True
            await asyncio.sleep(_REFUSED_SECONDS)

    async def _send_new(self, client: Client, streams: JetStreamContext) -> None:
        seen, progress = self._files(), self._progress
        if (seen == self._last_seen and time.monotonic() < self._compare_at) or not os.path.exists(
            self._path
        ):
            return
        info = await broker.prepare_events(streams)
        limits = (_MAX_BYTES, client.max_payload, info.config.max_msg_size or 0)
        room = min(limit for limit in limits if limit > 0)
        with contextlib.suppress(Error):  # it is locked or damaged, and is tried again
            if (inode := os.stat(self._path).st_ino) != progress.history:  # a damaged one was set aside
                progress.history, progress.events_sent = inode, 0
            progress.events_sent = await self._last_kept(streams, info.state.first_seq)
            while events := await in_thread(self._read, progress.events_sent, _BATCH):
                for event in events:
                    name = f"{protocol.token(self._host)}:{event['seq']}:{event['time']}"
                    data = encode(event, self._host, room - _HEADER_BYTES - len(name))
                    stored = await streams.publish(self._subject, data, headers={"Nats-Msg-Id": name})
                    progress.events_sent, progress.events_place = event["seq"], stored.seq
                self._save()
            self._last_seen, self._compare_at = seen, time.monotonic() + _COMPARE_SECONDS

    async def _last_kept(self, streams: JetStreamContext, first_place: int) -> int:
        """A broker that was restored from a copy, or lost power, lacks events that it has acknowledged."""
        progress = self._progress
        try:
            data = (await streams.get_last_msg(protocol.EVENTS_STREAM, self._subject)).data
            last = msgspec.json.decode(data or b"", type=_Sent)
        except NotFoundError:
            have_expired = first_place > max(progress.events_place, 1)
            return progress.events_sent if have_expired else 0
        except protocol.UNREADABLE:  # someone else wrote it
            return progress.events_sent
        own = await in_thread(self._read, last.seq - 1, 1)
        is_of_this_history = not own or own[0]["seq"] > last.seq or own[0]["time"] == last.time
        return min(last.seq, progress.events_sent) if is_of_this_history else 0

    def _files(self) -> object:
        """Changes whenever history does, and is cheaper than opening it."""
        found = []
        for path in (self._path, f"{self._path}-wal", self._store.spool):
            with contextlib.suppress(FileNotFoundError):
                if (status := os.stat(path)).st_size:
                    found.append((status.st_mtime_ns, status.st_size))
        return found

    def _read(self, after: int, count: int) -> list[Event]:
        with Store(self._store.root) as store:
            return list(itertools.islice(store.history.for_reading().events(after=after), count))


def encode(event: Event, host: str, room: int) -> bytes:
    """One that does not fit loses its largest fields, since it would hold up all that follow."""
    # `host` means a connection's other end in some events, so that moves aside.
    event = event | {"host": host} | ({"remote_host": event["host"]} if "host" in event else {})
    while len(data := msgspec.json.encode(event)) > room:
        sizes = {key: len(msgspec.json.encode(value)) for key, value in event.items()}
        droppable = [key for key in event if key not in _ALWAYS_KEPT] + ["reason"] * (
            len(event["reason"]) > 8
        )
        if not droppable:
            break
        if (largest := max(droppable, key=sizes.__getitem__)) == "reason":
            event["reason"] = shorten(event["reason"], len(event["reason"]) // 2)
        else:
            del event[largest]
        event["truncated"] = True
    return data
