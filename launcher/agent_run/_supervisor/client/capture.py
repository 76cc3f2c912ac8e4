"""What goes into a command and what comes out, which is read in bounded memory."""

import contextlib
import errno
import fcntl
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from agent_run._sandbox.posix import portable, wire
from agent_run._text import quoted
from agent_run.errors import PolicyError


@dataclass(frozen=True, kw_only=True)
class Result:
    """A command that fails, times out or is stopped gives a result too."""

    outcome: str
    """`exited` for status 0; else `crashed`, `limit-exceeded`, `user-killed`, `toggle-killed` or `lost`."""
    exit_code: int | None
    """128+N for signal N, and 126 or 127 if it could not be executed. None if nobody saw it exit."""
    stdout: bytes
    stderr: bytes
    truncated: bool
    """The middle of a stream was left out."""
    denials: list[str]
    """What the sandbox kept it from doing, worded for a model."""
    run_id: str
    code: str
    """The outcome in more detail, such as `timeout`, `oom` or `not-found`."""
    reason: str


class Chunk(bytes):
    """A piece of output, as `on_output` gets it."""

    __slots__ = ()
    stream: Literal["stdout", "stderr"] = "stdout"


class ErrorChunk(Chunk):
    __slots__ = ()
    stream = "stderr"


OnOutput = Callable[[Chunk], object]


Input = bytes | str

DEFAULT_MAX_OUTPUT = 10 << 20
_USUAL_PIPE_BYTES = 64 << 10
_LARGE_PIPE_BYTES = 1 << 20
_SEARCHED_TAIL_BYTES = 16 << 10
_SMALL_PIECE_BYTES = 4 << 10


def _append(pieces: MutableSequence[bytes], data: bytes) -> None:
    """Small pieces are joined. Output that comes a byte at a time would take forty times its size."""
    if pieces and len(pieces[-1]) + len(data) <= _SMALL_PIECE_BYTES:
        pieces[-1] += data
    else:
        pieces.append(data)


class HeadAndTail:
    def __init__(self, limit: int) -> None:
        self._head_room, self._tail_room = (limit + 1) // 2, limit // 2
        self._head: list[bytes] = []
        self._tail: deque[bytes] = deque()
        self._tail_size = 0
        self.is_truncated = False

    def add(self, data: bytes) -> None:
        if self._head_room:
            first, data = data[: self._head_room], data[self._head_room :]
            _append(self._head, first)
            self._head_room -= len(first)
        if not data:
            return
        _append(self._tail, data)
        self._tail_size += len(data)
        self.is_truncated |= self._tail_size > self._tail_room
        while self._tail and self._tail_size - len(self._tail[0]) >= self._tail_room:
            self._tail_size -= len(self._tail.popleft())

    def value(self) -> bytes:
        excess = max(0, self._tail_size - self._tail_room)
        return b"".join([*self._head, b"".join(self._tail)[excess:]])


class Capture:
    def __init__(self, limit: int, on_output: OnOutput | None) -> None:
        self._streams: dict[int, int] = {}  # 0 for stdout and 1 for stderr, by descriptor
        if isinstance(limit, bool) or not isinstance(limit, int) or limit < 0:
            raise PolicyError(f"max_output: {limit!r} will not do. Give a number of bytes")
        if inspect.iscoroutinefunction(on_output) or not (on_output is None or callable(on_output)):
            raise PolicyError(
                "on_output must be a plain function. To await each chunk, give a queue's put_nowait"
            )
        self._kept = HeadAndTail(limit), HeadAndTail(limit)
        self._on_output = on_output
        self._is_enlarged = False

    @property
    def pipes(self) -> list[int]:
        """Those that someone still writes to."""
        return list(self._streams)

    def open_pipes(self, writers: list[int]) -> None:
        for stream in (0, 1):
            reader, writer = os.pipe()
            writers.append(writer)
            self._streams[reader] = stream
            os.set_blocking(reader, False)

    def adopt(self, readers: Sequence[int]) -> None:
        """Take over the far ends of standard output and error, or a terminal's. They must not block."""
        self._streams.update({reader: stream for stream, reader in enumerate(readers)})

    def read(self, ready: Sequence[int]) -> None:
        for pipe in ready:
            if pipe in self._streams:
                self._read(pipe)

    def read_what_is_there(self) -> None:
        """A background process may write for ever, so this stops after what a pipe can hold."""
        for pipe in self.pipes:
            room = _LARGE_PIPE_BYTES + 1
            while room > 0 and (count := self._read(pipe)):
                room -= count

    def _read(self, pipe: int) -> int:
        try:
            data = os.read(pipe, 4 * _USUAL_PIPE_BYTES if self._is_enlarged else _USUAL_PIPE_BYTES)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.EIO:  # which is how a terminal ends
                raise
            data = b""
        if not data:
            del self._streams[pipe]
            os.close(pipe)
            return 0
        if sys.platform == "linux" and len(data) == _USUAL_PIPE_BYTES and not self._is_enlarged:
            self._is_enlarged = True
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe, portable.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)
        self.add(self._streams[pipe], data)
        return len(data)

    def add(self, stream: int, data: bytes) -> None:
        self._kept[stream].add(data)
        if self._on_output is not None:
            self._on_output(ErrorChunk(data) if stream else Chunk(data))

    def close(self) -> None:
        while self._streams:
            os.close(self._streams.popitem()[0])

    __del__ = close  # for a task that was cancelled before its first step

    def result(self, reply: dict[str, Any], run_id: str) -> Result:
        if reply.get("is_unstarted"):
            self.add(1, f"agent-run: {reply['reason']}\n".encode())
        stdout, stderr = (kept.value() for kept in self._kept)
        ends = stdout[-_SEARCHED_TAIL_BYTES:] + stderr[-_SEARCHED_TAIL_BYTES:]
        hints = [hint for signs, hint in reply["symptoms"] if any(sign.encode() in ends for sign in signs)]
        if (granted := reply.get("beside_tmp")) is not None:
            from agent_run._policy.denial_advice import ABOUT_TMP, names_tmp

            hints += [ABOUT_TMP] if names_tmp(ends.decode(errors="replace"), granted) else []
        return Result(
            outcome=reply["outcome"],
            exit_code=reply["exit_code"],
            stdout=stdout,
            stderr=stderr,
            truncated=any(kept.is_truncated for kept in self._kept),
            denials=reply["denials"] + hints,
            run_id=run_id,
            code=reply["code"],
            reason=reply["reason"],
        )


def open_input(content: Input | None) -> int:
    return os.open(os.devnull, os.O_RDONLY) if content is None else wire.memory_file(encode_input(content))


def encode_input(content: Input) -> bytes:
    if not isinstance(content, str | bytes | bytearray | memoryview):
        raise PolicyError(f"{quoted(content)} cannot be written. Give bytes or text")
    try:
        return content.encode(errors="surrogateescape") if isinstance(content, str) else bytes(content)
    except UnicodeEncodeError as error:
        raise PolicyError(f"character {error.start} of the text is not valid Unicode. Give bytes") from None
