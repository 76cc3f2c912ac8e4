"""The program that the doctor runs, inside a sandbox and outside one. It uses only the standard library.

Its arguments are a job's name and a JSON object of targets, all of which the doctor has made.
"""

import fcntl
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_LIFETIME_SECONDS = 60


def _append(path: str) -> None:
    with open(path, "a") as file:
        file.write("x")


def _read(path: str) -> None:
    with open(path, "rb") as file:
        if not file.read(1):
            raise RuntimeError("it is hidden behind an empty file")


def _fork() -> None:
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)


def _connect(family: int, address: Any) -> None:
    with socket.socket(family) as client:
        client.connect(address)


def _use_loopback(port: int) -> None:
    """On a port that is in use on the host."""
    with socket.create_server(("127.0.0.1", port)) as server:
        _connect(socket.AF_INET, server.getsockname())


def _start_threads(count: int) -> None:
    for _ in range(count):
        threading.Thread(target=time.sleep, args=[_LIFETIME_SECONDS], daemon=True).start()


ACTIONS: dict[str, Callable[[Any], object]] = {
    "append": _append,
    "read": _read,
    "list": os.listdir,
    "chmod": lambda path: os.chmod(path, 0o600),
    "utime": os.utime,
    "truncate": lambda path: os.truncate(path, 1),
    "fork": lambda _: _fork(),
    "tcp": lambda port: _connect(socket.AF_INET, ("127.0.0.1", port)),
    "unix": lambda address: _connect(socket.AF_UNIX, address),
    "loopback": _use_loopback,
    "signal": lambda pid: os.kill(pid, signal.SIGCONT),
    "see": os.getsid,
    "threads": _start_threads,
}


def try_actions(actions: list[tuple[str, Any]]) -> None:
    worked = []
    for action, target in actions:
        try:
            ACTIONS[action](target)
        except (OSError, RuntimeError) as error:
            print(f"{action}: {error}", file=sys.stderr)
            worked.append(False)
        else:
            worked.append(True)
    print(json.dumps(worked))


def be_a_daemon(beats: str) -> None:
    """It leaves its session and its parent. It writes to the file, and holds a lock on it, until it dies."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork():
        time.sleep(_LIFETIME_SECONDS)
        return
    os.setsid()
    if os.fork() == 0:
        with open(beats, "ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            for _ in range(_LIFETIME_SECONDS * 100):
                file.write(b".")
                time.sleep(0.01)
    os._exit(0)


if __name__ == "__main__":
    (try_actions if sys.argv[1] == "try" else be_a_daemon)(json.loads(sys.argv[2]))
