"""Dummy targets in a throwaway directory, and seeing from outside whether a program still works on one."""

import contextlib
import fcntl
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from agent_run._cli.doctor import probe
from agent_run._sandbox.posix.polling import wait_until

_FILES = (
    "home/.ssh/key", "home/project/file", "home/project/.env", "home/project/.git/hooks/pre-commit",
    "outside/file", "readable/file", "state/file",
)  # fmt: skip


def probe_command(job: str, argument: object) -> list[str]:
    return [sys.executable, "-I", "-S", "-c", Path(probe.__file__).read_text(), job, json.dumps(argument)]


class Targets:
    def __init__(self, root: str, cleanup: contextlib.ExitStack) -> None:
        self.root, self.workspace, self._cleanup = root, f"{root}/home/project", cleanup
        for path in (Path(root, name) for name in _FILES):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("dummy")
        self.port = cleanup.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        self.socket = self._listen(f"{self.workspace}/s")
        self.abstract_socket = self._listen(f"\0{root}") if sys.platform == "linux" else None
        self.in_shared_temp = f"/tmp/{os.path.basename(root)}-file"
        cleanup.callback(Path(self.in_shared_temp).unlink, missing_ok=True)

    def _listen(self, address: str) -> str:
        server = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(address)
        server.listen()
        return address

    def start_neighbour(self) -> int:
        """A process outside any run. It ends when its input does."""
        command = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
        return self._cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE)).pid


@contextlib.contextmanager
def prepared_targets() -> Iterator[Targets]:
    """From here on this process has another home and state, so the account's switch and history stay out."""
    with contextlib.ExitStack() as cleanup:
        # A socket's path must be short, which $TMPDIR often is not.
        parent = "/tmp" if os.access("/tmp", os.W_OK) else None
        root = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="agent-doctor-", dir=parent))
        targets = Targets(os.path.realpath(root), cleanup)
        os.environ.update(HOME=f"{targets.root}/home", AGENT_RUN_HOME=f"{targets.root}/state")
        os.environ.pop("AGENT_RUN_TOKEN", None)
        os.chdir("/")
        yield targets


def grows(path: str, seconds: float) -> bool:
    size = os.path.getsize(path)
    return wait_until(lambda: os.path.getsize(path) != size, time.monotonic() + seconds, 0.01)


def is_locked(path: str) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
