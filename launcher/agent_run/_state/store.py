"""Where the launcher keeps its state."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections.abc import Iterator

from agent_run._policy.paths import ancestors, within_any
from agent_run._sandbox.host.account import account_home
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.system import caller
from agent_run.errors import Error

FORMAT = "v1"
_TRIES_TO_GET_THROUGH = 10_000


def default_root() -> str | None:
    home = account_home()
    return f"{home.rstrip('/')}/.local/state/agent-run" if home else None


@functools.cache
def _machine() -> str:
    """Home directories can be shared between hosts; their switches and runs are not."""
    machine_id = caller.machine_id()
    return machine_id if machine_id.isalnum() else "host-" + os.uname().nodename.replace("/", "_")


def _open_despite_chmod(path: str) -> int | None:
    for _ in range(_TRIES_TO_GET_THROUGH):
        try:
            return os.open(path, caller.DIRECTORY_HANDLE)
        except OSError as error:
            if not (isinstance(error, PermissionError) and _reopen_way_to(trace(path)[0])):
                break
    return None


def _reopen_way_to(path: str) -> bool:
    """False if it is someone else's directory that bars the way."""
    for directory in reversed(list(ancestors(path))):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            status = os.stat(directory)
            if status.st_uid == os.geteuid() and not status.st_mode & stat.S_IXUSR:
                os.chmod(directory, stat.S_IMODE(status.st_mode) | stat.S_IXUSR)
            elif status.st_uid != os.geteuid() and not os.access(directory, os.X_OK):
                return False
    return True


class Store:
    def __init__(self, root: str | None = None) -> None:
        root = root or os.environ.get("AGENT_RUN_HOME") or default_root()
        if root is None:
            raise Error(f"uid {os.geteuid()} has no home directory for its state. Set AGENT_RUN_HOME")
        self.root = os.path.normpath(os.path.expanduser(root))
        if not self.root.startswith("/"):
            raise Error(
                f"AGENT_RUN_HOME is relative, so `off` could miss runs. Set it to {os.path.abspath(root)}"
            )
        self.path = f"{self.root}/{FORMAT}/{_machine()}"
        self.switch = f"{self.path}/switch"
        self.live = f"{self.path}/live"
        self.cache = f"{self.path}/cache"
        self.logs = f"{self.path}/logs"
        self.spool = f"{self.path}/spool"
        self.revoked = f"{self.path}/revoked"
        self.token_key = f"{self.path}/token.key"
        self.credential_list = f"{self.path}/credential-files"
        self._check_owner()

    def _check_owner(self) -> None:
        """Its records say which processes to kill, so they must be the account's own."""
        try:
            owner = os.lstat(f"{self.root}/{FORMAT}").st_uid
        except OSError:
            return
        if owner != os.geteuid():
            raise Error(f"{self.root} belongs to uid {owner}. Run as that account, or change AGENT_RUN_HOME")

    def output_log(self, run_id: str) -> str:
        return f"{self.logs}/{run_id}.log"

    def credential_files(self) -> list[str]:
        """Those of the fleet's broker, which no run may read."""
        try:
            with open(self.credential_list, "rb") as file:
                return [os.fsdecode(path) for path in file.read().split(b"\0") if path]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def to_hide(self, writable: list[str]) -> list[str]:
        """The default directory too: moving one run's state must not open the other runs' to it."""
        roots = list(dict.fromkeys(root for root in (self.root, default_root()) if root))
        for root in roots:
            if not os.path.isdir(root) and within_any(trace(root)[0], writable):
                # Or the run could make it, and fill it. If we cannot, neither can the run.
                with contextlib.suppress(OSError):
                    os.makedirs(root, 0o700, exist_ok=True)
        return roots

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Reach the switch and the runs by descriptor meanwhile.

        A run whose workspace holds this directory can close the way to it with chmod, again and again.
        The owner can open it too, and needs to get through only once.
        """
        with contextlib.ExitStack() as stack:
            if (descriptor := _open_despite_chmod(self.path)) is not None:
                stack.callback(os.close, descriptor)
                stack.callback(self._reach_through, self.path)
                self._reach_through(stack.enter_context(caller.reached_through(descriptor)))
            yield

    def _reach_through(self, directory: str) -> None:
        self.switch, self.live = f"{directory}/switch", f"{directory}/live"

    def create(self) -> None:
        if os.path.isdir(self.live):
            return
        try:
            for directory in (self.root, os.path.dirname(self.path), self.path):
                os.makedirs(directory, 0o700, exist_ok=True)
            for directory in (self.cache, self.logs, self.spool, self.live):
                os.makedirs(directory, 0o700, exist_ok=True)
        except OSError as error:
            raise self.unwritable(error) from None

    def unwritable(self, error: OSError) -> Error:
        is_blocked = isinstance(error, FileExistsError | NotADirectoryError)
        problem = "a file is in its way" if is_blocked else error.strerror
        return Error(
            f"the state directory {self.root} cannot be written: {problem}. Mend that, or set AGENT_RUN_HOME"
        )
