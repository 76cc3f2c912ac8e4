"""Sending this machine's events to the fleet's stream, at least once and in order."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any

import msgspec
from nats.js import JetStreamContext
from nats.js.errors import APIError, NoStreamResponseError

from agent_run._remote.fleet import protocol
from agent_run._state.membership import Progress
from agent_run._state.store import Store
from agent_run._supervisor.client.waiting import in_thread
from agent_run.errors import Error

_BATCH, _MAX_BYTES = 200, 256 << 10
_REFUSED_SECONDS = 2.0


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
        self._path = store.history.path
        self._last_seen: object = None
        self._say, self._is_refused = say, False

    async def begin(self, streams: JetStreamContext) -> None:
        made = str((await streams.stream_info(protocol.EVENTS_STREAM)).created)
        if made != self._progress.events_stream:
            self._progress.events_stream, self._progress.events_sent = made, 0

    async def send_new(self, streams: JetStreamContext) -> None:
        """A full stream must not cost the relay its connection."""
        try:
            await self._send_new(streams)
            self._is_refused = False
        except (APIError, NoStreamResponseError) as error:
            if not self._is_refused:
                self._say(f"the stream {protocol.EVENTS_STREAM} refuses events, so they wait here: {error}")
            self._is_refused = True
            await asyncio.sleep(_REFUSED_SECONDS)

    async def _send_new(self, streams: JetStreamContext) -> None:
        if (seen := self._files()) == self._last_seen or not os.path.exists(self._path):
            return
        progress, inode, host = self._progress, os.stat(self._path).st_ino, protocol.token(self._host)
        if inode != progress.history:  # a damaged one was set aside, and seq starts again
            progress.history, progress.events_sent = inode, 0
        with contextlib.suppress(Error):  # it is locked or damaged, and is tried again
            while events := await in_thread(self._read, progress.events_sent):
                for event in events:
                    headers = {"Nats-Msg-Id": f"{host}:{event['seq']}:{event['time']}"}
                    await streams.publish(f"{protocol.EVENTS}.{host}", self._encode(event), headers=headers)
                    progress.events_sent = event["seq"]
                self._save()
            self._last_seen = seen

    def _files(self) -> object:
        """Changes whenever history does, and is cheaper than opening it."""
        found = []
        for path in (self._path, f"{self._path}-wal", self._store.spool):
            with contextlib.suppress(FileNotFoundError):
                if (status := os.stat(path)).st_size:
                    found.append((status.st_mtime_ns, status.st_size))
        return found

    def _read(self, after: int) -> list[dict[str, Any]]:
        with Store(self._store.root) as store:
            return list(itertools.islice(store.history.for_reading().events(after=after), _BATCH))

    def _encode(self, event: dict[str, Any]) -> bytes:
        # `host` means a connection's other end in some events, so that moves aside.
        event = event | {"host": self._host} | ({"remote_host": event["host"]} if "host" in event else {})
        if len(data := msgspec.json.encode(event)) > _MAX_BYTES:
            short = {key: value for key, value in event.items() if len(msgspec.json.encode(value)) < 4096}
            data = msgspec.json.encode(short | {"truncated": True})
        return data
