"""What a fuzzing target is, and what counts as a failure of one."""

import contextlib
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

HANG_SECONDS = 20  # of processor time. The slowest input that is known takes under one
TARGETS: dict[str, "Target"] = {}


class Hang(BaseException):
    """It is no Exception, so that no parser takes it for an error in its input."""


@dataclass(frozen=True)
class Target:
    name: str
    read: Callable[[bytes, Path], object]  # gets a folder for its files. A false result is a refusal
    samples: Sequence[bytes]  # which it must accept
    words: Sequence[bytes]  # of its format, which the samples may lack
    refusals: tuple[type[Exception], ...]

    def accepts(self, data, folder):
        """Raises whatever the parser should not have."""
        with _ending_a_hang():
            try:
                return bool(self.read(data, folder))
            except self.refusals as error:
                assert 0 < len(str(error)) < 2000 + len(data) and "\n" not in str(error), repr(error)
                return False


def target(*samples, words=(), refusals=()):
    """Makes a target of a function, under its name."""

    def add(read):
        name = read.__name__.replace("_", "-")
        TARGETS[name] = Target(name, read, samples, words, refusals)
        return read

    return add


def pieces(data):
    """As reads might cut it. The input itself decides where, so a failure can be repeated."""
    size = max(1 + sum(data[-4:]) % 61, len(data) // 16)
    return [data[at : at + size] for at in range(0, len(data), size)]


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # some file systems flush a file that is truncated and written again
    path.write_bytes(data)
    return str(path)


@contextlib.contextmanager
def _ending_a_hang():
    def give_up(*_):
        raise Hang(f"no result after {HANG_SECONDS} s")

    earlier = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)
