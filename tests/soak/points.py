"""Random points in the life of a command, at which a trial makes something go wrong."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from random import Random

from soak import Failure, Lane

_SYSTEM_MODULES = {"posix", "fcntl", "io", "_io", "_socket", "socket", "select", "sqlite3"}
# To die just before one of these is the same as to die before the next call that changes something.
_CHANGE_NOTHING = {
    "fspath", "_path_normpath", "stat", "lstat", "fstat", "access", "readlink", "getpid", "getuid", "geteuid",
    "getegid", "urandom", "fileno", "is_dir", "is_file", "is_symlink", "fetchall", "register", "gettimeout",
}  # fmt: skip
_MOST_DRAWS = 40
_OVERSHOOT = 1.05  # so that the very end is reached even where a command takes a little longer than measured


@dataclass
class Point:
    """It counts calls to the system in a forked command, and seconds in any other."""

    position: float  # infinite while the command is being measured
    action: Callable[[], None] = lambda: None
    only_in: tuple[str, ...] = ("",)  # only the calls that these modules make count, by how their names begin
    is_reached: bool = False
    module: str = ""  # the one that was about to make the call
    length: float | None = None  # of a command that ran to its end


def at_random_point(
    lane: Lane, random: Random, kind: Hashable, attempt: Callable[[Random, Point], list[str]]
) -> list[str]:
    """Repeats the attempt until its point is reached, so that each trial that counts has had its fault.

    The points are spread evenly over the length of this kind of attempt, which is measured once.
    """
    lengths = lane.kept.setdefault("lengths", {})
    if kind not in lengths:
        attempt(Random(0), unreachable := Point(float("inf")))
        assert unreachable.length, f"{kind} could not be measured"
        lengths[kind] = unreachable.length
    for _ in range(_MOST_DRAWS):
        moments = attempt(random, point := Point(random.uniform(0, _OVERSHOOT * lengths[kind])))
        if point.is_reached:
            return moments
    raise Failure(f"no point of {kind} was reached in {_MOST_DRAWS} draws")


def count_calls(point: Point, address: bytes) -> None:
    """For a forked command. At the position it tells the trial, and waits. Or it tells its length at exit."""
    pid, count = os.getpid(), 0

    def tell(text: str) -> None:
        sys.setprofile(None)
        if os.getpid() == pid:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as trial:
                trial.connect(address)
                trial.send(text.encode())
                trial.recv(1)

    def on_event(frame, event, function) -> None:
        nonlocal count
        if event != "c_call" or function.__name__ in _CHANGE_NOTHING:
            return
        if (function.__module__ or type(function.__self__).__module__) not in _SYSTEM_MODULES:
            return
        if function.__name__ == "_exit":
            tell(f"length {count}")
        elif (module := _caller_in_the_launcher(frame)).startswith(point.only_in):
            count += 1
            if count > point.position:
                tell(f"reached {module}")

    sys.setprofile(on_event)


def _caller_in_the_launcher(frame) -> str:
    """The innermost module that is more than plumbing."""
    while frame:
        name = frame.f_globals.get("__name__", "")
        if name.startswith("agent_run.") and not name.endswith((".slots", ".no_follow", ".file_systems")):
            return name
        frame = frame.f_back
    return ""
