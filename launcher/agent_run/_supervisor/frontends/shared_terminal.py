"""The supervisor's end of the terminal that --tty gives a background run."""

from __future__ import annotations

import os
import termios

from agent_run._sandbox.posix import wire
from agent_run._sandbox.system.caller import short_path
from agent_run._state.history.output_log import OutputLog
from agent_run._state.live.run import LiveRun
from agent_run._supervisor.terminal import notices, server

_INPUT = 0
_IUTF8 = 0x4000  # on Linux and macOS alike; Python names it only from 3.13 on
_FINISH_SECONDS = 2.0  # for the last output to be in the log before the run is seen to end


class SharedTerminal:
    """It only hands jobs to the server's thread, so no client can make the supervisor wait."""

    def __init__(self, run: LiveRun, log: OutputLog) -> None:
        with wire.closing(list(os.openpty())) as (_, new_terminal):
            self._attributes = termios.tcgetattr(new_terminal)
        self._attributes[_INPUT] |= _IUTF8
        with short_path(run.socket) as address:
            listener = server.listen(address)
        # Whoever starts it will probably join it from the same window.
        size = notices.size_of(next(filter(os.isatty, (0, 1, 2)), 0))
        self._log = log.write
        self._server = server.Server(run, listener, size, log)
        self._loop = self._server.loop

    def spec(self) -> wire.TerminalSpec:
        size = self._server.size
        return {"streams": [0, 1, 2], "attributes": self._attributes, "size": size, "foreground": True}

    def attach(self, master: int) -> None:
        os.set_blocking(master, False)
        self._server.interrupted_at = None
        self._loop.call(lambda: self._server.start(master))

    def detach(self) -> float | None:
        """The attempt is over. Returns when the last Ctrl-C was passed on to it, if any was."""
        self._loop.call(self._server.finish, wait=_FINISH_SECONDS)
        return self._server.interrupted_at

    def log(self, data: bytes) -> None:
        """In order with the program's output."""
        self._loop.call(self._server.drain)
        self._loop.tell(lambda: self._log(data))

    def say(self, text: str) -> None:
        self._loop.call(lambda: self._server.say(text))

    def alert(self, text: str) -> None:
        self._loop.call(lambda: self._server.alert(text))

    def call_off_alert(self) -> None:
        self._loop.call(self._server.call_off_alert)

    def show_pause(self, notice: str | None, *, is_leaving: bool) -> None:
        self._loop.call(lambda: self._server.show_pause(notice, is_leaving=is_leaving))

    def hang_up(self) -> None:
        """The run has ended. Those who have joined need not wait for its follow-ups."""
        self._loop.call(self._server.close)

    def close(self) -> None:
        self.hang_up()
        self._loop.close()
