"""A directory in which case and Unicode form do not count."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.account import wait_until

_PYTHON = "/usr/bin/python3"


@contextlib.contextmanager
def caseless(directory):
    """Yields a new directory in this one."""
    (point := directory / "caseless").mkdir()
    if sys.platform == "darwin":
        yield point
        return
    has_library = subprocess.run([_PYTHON, "-c", "import fusepy"], capture_output=True).returncode == 0
    if os.geteuid() or not has_library or not os.path.exists("/dev/fuse"):
        pytest.skip("it needs root, /dev/fuse and the package python3-fusepy")
    (backing := directory / "caseless-backing").mkdir()
    command = [_PYTHON, "-I", Path(__file__).with_name("caseless_server.py"), backing, point]
    with subprocess.Popen(command) as server:
        try:
            wait_until(lambda: os.path.ismount(point) or server.poll() is not None)
            assert server.poll() is None
            yield point
        finally:
            server.terminate()  # it unmounts
