"""Seeing from outside whether a program still runs: it writes to a file, and holds a lock on it."""

from __future__ import annotations

import fcntl
import os
import time


def grows(path: str, seconds: float) -> bool:
    size, deadline = os.path.getsize(path), time.monotonic() + seconds
    while os.path.getsize(path) == size:
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)
    return True


def is_locked(path: str) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
