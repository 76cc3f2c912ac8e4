"""The terminal of a background run, which any number of people can join."""

import contextlib
import os
import socket
import termios
import time
from collections.abc import Callable

from agent_run._sandbox.posix.polling import wait_until
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._state.history.output_log import OutputLog
from agent_run._state.live.run import LiveRun
from agent_run._supervisor.terminal import keys, notices, protocol, queries, sequences
from agent_run._supervisor.terminal.modes import Modes, without_reports
from agent_run._supervisor.terminal.protocol import Sender
from agent_run._supervisor.terminal.relay import Relay
from agent_run._supervisor.terminal.screen import Screen

MAX_CLIENTS = 16
_MOST_UNSENT = 1 << 20  # to one client; one that is further behind gets a new picture instead
_MOST_UNREAD_KEYS = 4 << 20
_LONGEST_SEQUENCE = 1 << 20
_LARGEST_SIDE = 1000
_FAREWELL_SECONDS = 1.0


class _Client:
    def __init__(self, connection: socket.socket, reactor: Reactor, on_caught_up: Callable[[], None]) -> None:
        self.connection = connection
        self.sender = Sender(reactor, connection.fileno(), on_caught_up)
        self.received = bytearray()
        self.size: tuple[int, int] | None = None  # it is shown nothing until it has said
        self.stale_modes: bytes | None = None  # once it has missed output: how to undo the modes that it has


class Server(Relay):
    """All clients see the same, and can type. The size is that of the last to join, type or resize."""

    def __init__(self, run: LiveRun, listener: socket.socket, size: tuple[int, int], log: OutputLog) -> None:
        self.size = size
        self.interrupted_at: float | None = None
        self._run, self._listener, self._log = run, listener, log
        self._screen = Screen(*size)
        self._splitter = sequences.Splitter(_LONGEST_SEQUENCE)
        self._clients: dict[socket.socket, _Client] = {}
        self._input: Sender | None = None
        self._pause: str | None = None
        super().__init__(run.id)
        self.loop.call(lambda: self.loop.reactor.watch(listener.fileno(), lambda _: self._accept()))

    def start(self, master: int) -> None:
        super().start(master)
        self._input = Sender(self.loop.reactor, master)
        self._resize(self.size)

    def finish(self) -> None:
        self.show_pause(None, is_leaving=True)
        super().finish()
        self._splitter.unfinished = b""
        if self._input:
            self._input.close()
        self._input = None

    def close(self) -> None:
        """Those who keep up get the last of the output."""
        self.finish()
        self.loop.reactor.forget(self._listener.fileno())
        self._listener.close()
        wait_until(self._flush, time.monotonic() + _FAREWELL_SECONDS, 0.01)
        for client in list(self._clients.values()):
            self._drop(client)

    def _flush(self) -> bool:
        for client in self._clients.values():
            client.sender.flush()
            if not client.sender.unsent:
                self._catch_up(client.connection)
        return not any(client.sender.unsent for client in self._clients.values())

    def on_output(self, data: bytes) -> None:
        self._log.write(data)
        *parts, last = queries.QUERY.split(self._splitter.whole(data))
        for before, query in zip(parts[::2], parts[1::2], strict=True):
            self.show(before)
            if self.modes.unfinished:  # or it would join what follows, and could become a question
                self.show(sequences.CANCEL)
            self._type(queries.answer(query, self._screen, self.modes))
        self.show(last)

    def show(self, data: bytes) -> None:
        self.modes.feed(data)
        self._screen.feed(data)
        for client in self._clients.values():
            self._send(client, data)

    def print_line(self, line: bytes) -> None:
        self.show(line.replace(b"\n", b"\r\n"))

    def show_pause(self, notice: str | None, *, is_leaving: bool) -> None:
        """`notice` is None while the run is not paused. `is_leaving` says that the program is ending."""
        if notice == self._pause:
            return
        self.drain()
        undo = self._undo_for_client()
        self._pause, self.is_covered = notice, notice is not None
        if self.is_covered:
            self.stop_listening()
        else:
            self.listen()
        for client in self._clients.values():
            picture = self._picture()
            self._send(client, undo + (without_reports(picture) if is_leaving else picture))

    def _send(self, client: _Client, data: bytes) -> None:
        if client.size is None or client.stale_modes is not None:
            return
        client.sender.send(data)
        if len(client.sender.unsent) > _MOST_UNSENT:
            client.stale_modes = self._undo_for_client()

    def _catch_up(self, connection: socket.socket) -> None:
        client = self._clients[connection]
        if client.stale_modes is not None:
            undo, client.stale_modes = client.stale_modes, None
            self._send(client, undo + self._picture())

    def _undo_for_client(self) -> bytes:
        return self._modes_of_client().undo()

    def _modes_of_client(self) -> Modes:
        """While the run is paused a client has only the program's screen, and none of its other modes."""
        if not self._pause:
            return self.modes
        modes = Modes()
        modes.feed(self.modes.redo_screen())
        return modes

    def _picture(self) -> bytes:
        """Brings a terminal in its usual modes to where the program's is."""
        main, current, modes = self._screen.main, self._screen.current, self._modes_of_client()
        rows = range(main.lines)
        steps = [b"\x1b[H\x1b[0m\x1b[J", main.paint(rows), main.place_cursor(), modes.redo_screen()]
        if current is not main:
            steps.append(current.paint(rows))
        if self._pause:
            lines = [self._pause, "Until then keys are ignored. Ctrl-P Ctrl-Q leaves"]
            steps.append(notices.banner([f"agent-run: {line}" for line in lines], *self.size)[0])
        steps += [modes.redo_rest(), current.place_saved_cursor(), current.place_cursor()]
        return b"".join(steps)

    def _accept(self) -> None:
        try:
            connection = self._listener.accept()[0]
        except (BlockingIOError, ConnectionAbortedError):
            return
        connection.setblocking(False)
        if len(self._clients) >= MAX_CLIENTS:
            oldest = next(iter(self._clients.values()))
            self._drop(oldest)  # so that clients that are stuck cannot keep a person out
        client = _Client(connection, self.loop.reactor, lambda: self._catch_up(connection))
        self._clients[connection] = client
        self.loop.reactor.watch(connection.fileno(), lambda _: self._read_from(client))

    def _drop(self, client: _Client) -> None:
        self.loop.reactor.forget(client.connection.fileno())
        del self._clients[client.connection]
        client.sender.close()
        client.connection.close()

    def _read_from(self, client: _Client) -> None:
        try:
            data = client.connection.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._drop(client)
        client.received += data
        for kind, content in protocol.take_frames(client.received):
            if kind == protocol.SIZE and len(content) == protocol.ROWS_AND_COLUMNS.size:
                self._on_size(client, *protocol.ROWS_AND_COLUMNS.unpack(content))
            elif kind == protocol.KEYS and client.size:
                self._on_keys(client, content)

    def _on_size(self, client: _Client, rows: int, columns: int) -> None:
        is_new = client.size is None
        size = (min(max(rows, 1), _LARGEST_SIDE), min(max(columns, 1), _LARGEST_SIDE))
        self._change_size(size, client)
        client.size = size
        if is_new:
            into_scrollback = b"\r" + b"\n" * size[0]
            self._send(client, into_scrollback + self._picture())
            if self.alarm:
                self._send(client, notices.alarm(self.alarm))
        elif self._pause:
            self._send(client, self._undo_for_client() + self._picture())

    def _on_keys(self, client: _Client, typed: bytes) -> None:
        if self._pause and self._run.is_paused():
            return  # typed blind, they could answer whatever the program asks next
        if client.size and client.size != self.size:
            self._change_size(client.size, None)
        if keys.is_interrupt(typed):
            self.interrupted_at = time.monotonic()
        self._type(typed)

    def _type(self, data: bytes) -> None:
        if self._input and len(self._input.unsent) < _MOST_UNREAD_KEYS:
            self._input.send(data)

    def _change_size(self, size: tuple[int, int], resized: _Client | None) -> None:
        """A client whose own window has changed is left to the program, and the others get a new picture."""
        if size == self.size:
            return
        self.drain()
        undo = self._undo_for_client()
        self._resize(size)
        self.modes.on_resize()
        for client in self._clients.values():
            if client is not resized:
                self._send(client, undo + self._picture())

    def _resize(self, size: tuple[int, int]) -> None:
        self.size = size
        self._screen.resize(*size)
        self._log.note_size(*size)
        if self.master is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetwinsize(self.master, size)


def listen(address: str) -> socket.socket:
    """Its directory is the account's own, and hidden from every run."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    os.chmod(address, 0o600)
    listener.listen()
    listener.setblocking(False)
    return listener
