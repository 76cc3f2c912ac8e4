"""The handles that `Sandbox.start` gives, to a command that runs while its caller does other things."""

import asyncio
import contextlib
import errno
import os
import struct
import termios
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from fcntl import ioctl

from agent_run._api.arguments import plain
from agent_run._api.sandbox_calls import Started, follow, sweep
from agent_run._policy.options import Duration
from agent_run._policy.values import parse_duration_or_zero
from agent_run._sandbox.posix import wire
from agent_run._supervisor.client.capture import Input, Result, encode_input
from agent_run._supervisor.client.waiting import Steps, Writable, await_steps, block, start_task
from agent_run._text import quoted
from agent_run.errors import Error, PolicyError

_MAX_SIDE = 0xFFFF
_STILL_RUNNING = "the command is still running. Wait again, or end it with kill()"
_NOT_READING = "the command is not reading its input, and may have got a part. To end it, use kill()"
# Nothing takes in the command's output meanwhile, so it may be waiting for us.
_PATIENCE_IN_ON_OUTPUT = 10.0


class _Connection:
    """What the two handles share. Its calls may come from any thread, while another closes it."""

    def __init__(self, started: Started) -> None:
        self._started, self._input = started, started.input
        self._lock = threading.Lock()
        self._is_input_closed = self._has_ended = self.must_sweep = False
        self._ended, self._end = os.pipe()  # wakes a write that waits for room

    def follow(self) -> Steps[Result]:
        try:
            with contextlib.closing(self):
                result = yield from follow(self._started)
        except Exception:  # from on_output, which the command itself may not have lived to see
            yield from self.sweep()
            raise
        if self.must_sweep:
            yield from self.sweep()
        return result

    def sweep(self) -> Steps[None]:
        return sweep(self._started)

    def close(self) -> None:
        with self._lock:
            self._has_ended = True
            self._started.channel.close()
            os.write(self._end, b"!")
            for descriptor in (self._ended, self._end, *([] if self._input is None else [self._input])):
                os.close(descriptor)
            self._input = None

    def tell(self, action: str) -> None:
        with self._lock:
            if not self._has_ended:
                self._started.channel.send_value({"action": action})

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[list[int]]:
        """Copies of the input and of the sign of the end, which stay valid whatever is closed meanwhile."""
        with wire.closing([]) as copies:
            with self._lock:
                if self._is_input_closed or self._input is None:
                    raise self._broken_pipe()
                copies.extend(map(os.dup, (self._input, self._ended)))
            yield copies

    def _broken_pipe(self) -> OSError:
        why = "Its input was closed" if self._is_input_closed else "It has ended, or closed its input"
        return BrokenPipeError(errno.EPIPE, f"The command takes no more input. {why}")

    def write(self, content: Input) -> Steps[None]:
        data = memoryview(encode_input(content))
        with self._borrowed() as (target, ended):
            while data:
                try:
                    data = data[os.write(target, data) :]
                except BlockingIOError:
                    if ended in (yield [Writable(target), ended]):
                        raise self._broken_pipe() from None
                except OSError as error:
                    if error.errno not in (errno.EPIPE, errno.EIO):  # the second from a terminal
                        raise
                    raise self._broken_pipe() from None

    def close_input(self) -> None:
        with self._lock:
            self._is_input_closed = True
            if self._input is not None and not self._started.has_terminal:
                os.close(self._input)
                self._input = None
        self.tell("close-input")

    def resize(self, rows: int, columns: int) -> None:
        if not self._started.has_terminal:
            raise PolicyError("the command has no terminal to resize. Start it with tty=True")
        for name, count in (("rows", rows), ("columns", columns)):
            if type(count) is not int or not 0 < count <= _MAX_SIDE:
                raise PolicyError(f"{name}: {quoted(count)} will not do. Give a number from 1 to {_MAX_SIDE}")
        with self._lock:
            if self._input is not None:
                ioctl(self._input, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def _seconds(timeout: Duration | None) -> float | None:
    return None if timeout is None else parse_duration_or_zero(plain(timeout), "timeout")


class BackgroundCommand:
    """A command that `Sandbox.start` began. A thread takes in its output, so it never waits for a reader."""

    def __init__(self, started: Started) -> None:
        self._connection = _Connection(started)
        self._writing = threading.Lock()
        self._result: Future[Result] = Future()
        self._follower = threading.Thread(target=self._follow, name="agent-run", daemon=True)
        self._follower.start()

    def _follow(self) -> None:
        try:
            self._result.set_result(block(self._connection.follow()))
        except BaseException as error:
            self._result.set_exception(error)

    @contextlib.contextmanager
    def _in_turn(self, seconds: float | None) -> Iterator[float | None]:
        """One write at a time. Gives the deadline."""
        if seconds is None and threading.current_thread() is self._follower:
            seconds = _PATIENCE_IN_ON_OUTPUT
        deadline = None if seconds is None else time.monotonic() + seconds
        if not self._writing.acquire(timeout=-1 if seconds is None else seconds):
            raise TimeoutError(_NOT_READING)
        try:
            yield deadline
        except TimeoutError:
            raise TimeoutError(_NOT_READING) from None
        finally:
            self._writing.release()

    def write(self, content: Input, *, timeout: Duration | None = None) -> None:
        """Send input, waiting while the command is behind. Raises BrokenPipeError if it takes no more.

        After a TimeoutError, a part may have been sent.
        """
        with self._in_turn(_seconds(timeout)) as deadline:
            block(self._connection.write(content), deadline)

    def close_input(self) -> None:
        """The command reads the end of its input, after all that has been written."""
        with self._in_turn(None):
            self._connection.close_input()

    def resize(self, rows: int, columns: int) -> None:
        """Change the size of its terminal."""
        self._connection.resize(rows, columns)

    def wait(self, timeout: Duration | None = None) -> Result:
        """Raises TimeoutError if it has not ended by then, and leaves it running."""
        if threading.current_thread() is self._follower:
            raise Error("on_output cannot wait for its own command. Call wait() from another thread")
        try:
            self._result.exception(_seconds(timeout))
        except TimeoutError:
            raise TimeoutError(_STILL_RUNNING) from None
        return self._result.result()

    def kill(self) -> None:
        """Kill the command and all that it started, and nothing else. Returns once they are gone."""
        self._connection.tell("kill")
        if threading.current_thread() is self._follower:
            self._connection.must_sweep = True
        else:
            self._result.exception()
            block(self._connection.sweep())


class AsyncBackgroundCommand:
    """A command that `AsyncSandbox.start` began. A task takes in its output."""

    def __init__(self, started: Started) -> None:
        self._connection = _Connection(started)
        self._writing = asyncio.Lock()
        self._following = start_task(await_steps(self._connection.follow()))

    async def write(self, content: Input, *, timeout: Duration | None = None) -> None:
        """As `BackgroundCommand.write`. If the task is cancelled, a part may have been sent."""
        try:
            async with asyncio.timeout(_seconds(timeout)), self._writing:
                await await_steps(self._connection.write(content))
        except TimeoutError:
            raise TimeoutError(_NOT_READING) from None

    async def close_input(self) -> None:
        async with self._writing:
            self._connection.close_input()

    async def resize(self, rows: int, columns: int) -> None:
        self._connection.resize(rows, columns)

    async def wait(self, timeout: Duration | None = None) -> Result:
        """As `BackgroundCommand.wait`. Cancelling the task leaves the command running too."""
        seconds = _seconds(timeout)
        if not self._following.done() and not (await asyncio.wait([self._following], timeout=seconds))[0]:
            raise TimeoutError(_STILL_RUNNING)
        return self._following.result()

    async def kill(self) -> None:
        """Kill the command and all that it started, and nothing else. Returns once they are gone."""
        self._connection.tell("kill")
        await asyncio.wait([self._following])
        await await_steps(self._connection.sweep())
