"""The state directory."""

from __future__ import annotations

import binascii
import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from agent_run._policy.paths import ancestors, within, within_any
from agent_run._sandbox.host import admin_file
from agent_run._sandbox.host.account import account_home
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.system import caller
from agent_run._state import slots
from agent_run._state.history.events import Entry, new_id
from agent_run._state.history.history import History
from agent_run._state.switch import MACHINE_DIRECTORY, Switch
from agent_run.errors import Error, LaunchError

if TYPE_CHECKING:
    from agent_run._state.history.ledger import Ledger
    from agent_run._state.homes import Homes
    from agent_run._state.live.registry import LiveRuns
    from agent_run._state.snapshots.snapshots import Snapshots
    from agent_run._state.standing import StandingBudgets

FORMAT = "v1"
_KEY_BYTES = 32
_FINGERPRINT_FORMAT = 1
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


def _shared_by_all_accounts(writable: list[str]) -> list[str]:
    """Root's switch and the administrator's policy, if they are in use and root's run could change them."""
    if os.geteuid() != 0 or not writable:
        return []
    in_use = (trace(path)[0] for path in (MACHINE_DIRECTORY, admin_file.DIRECTORY) if os.path.isdir(path))
    return [one for one in in_use if within_any(one, writable) or any(within(w, one) for w in writable)]


class Store:
    """Hands out the parts of the state directory: `switch`, `runs`, `history` and the rest.

    Making one needs no file, so it cannot stand in the way of a stop. Use `with` for a short job.
    """

    def __init__(self, root: str | None = None, warn: Callable[[str], None] = lambda text: None) -> None:
        """`warn` hears of trouble with the history."""
        root = root or os.environ.get("AGENT_RUN_HOME") or default_root()
        if root is None:
            raise Error(f"uid {os.geteuid()} has no home directory for its state. Set AGENT_RUN_HOME")
        self.root = os.path.normpath(os.path.expanduser(root))
        if not self.root.startswith("/"):
            raise Error(
                f"AGENT_RUN_HOME is relative, so `off` could miss runs. Set it to {os.path.abspath(root)}"
            )
        self.path = f"{self.root}/{FORMAT}/{_machine()}"
        self.history = History(self.path, warn)
        self._reach_through(self.path)
        self._cleanup = contextlib.ExitStack()
        self.cache = f"{self.path}/cache"
        self.logs = f"{self.path}/logs"
        self.spool = f"{self.path}/spool"
        self.revoked = f"{self.path}/revoked"
        self.minted = f"{self.path}/minted"  # what each token allows, and never the token itself
        self.standing = f"{self.path}/budgets"
        self.baselines = f"{self.path}/baselines"  # of protected paths, while they have yet to be put back
        self.set_aside = f"{self.path}/set-aside"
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
        # Kept homes grow large, so people move them to another disk and leave a link.
        parts = (f"{root}/{part}" for root in roots for part in (FORMAT, f"{FORMAT}/homes"))
        return [*roots, *filter(os.path.islink, parts), *_shared_by_all_accounts(writable)]

    def __enter__(self) -> Self:
        """Reach the switch and the runs by descriptor meanwhile.

        A run whose workspace holds this directory can close the way to it with chmod, again and again.
        The owner can open it too, and needs to get through only once.
        """
        if (descriptor := _open_despite_chmod(self.path)) is not None:
            self._cleanup.callback(os.close, descriptor)
            self._reach_through(self._cleanup.enter_context(caller.reached_through(descriptor)))
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.history.close()
            if self._runs:
                self._runs.close()
            self._reach_through(self.path)

    def _reach_through(self, directory: str) -> None:
        self.switch, self._live = Switch(f"{directory}/switch"), f"{directory}/live"
        self._runs: LiveRuns | None = None

    @property
    def runs(self) -> LiveRuns:
        if self._runs is None:
            from agent_run._state.live.registry import LiveRuns  # `off` writes the switch without it

            self._runs = LiveRuns(self._live, self.root)
        return self._runs

    @property
    def ledger(self) -> Ledger:
        from agent_run._state.history.ledger import Ledger  # it loads SQLite, which a stop must not wait for

        return Ledger(self.history.for_reading())

    def is_in_a_fleet(self) -> bool:
        """Ask this first, and `membership` need not be loaded."""
        return os.path.lexists(f"{self.path}/fleet.json")

    def has_budgets(self) -> bool:
        """Whether any standing budget is set. Ask this first, and `budgets` need not be loaded."""
        return slots.has_entries(self.standing)

    @property
    def budgets(self) -> StandingBudgets:
        from agent_run._state.standing import StandingBudgets

        return StandingBudgets(self.standing)

    @property
    def homes(self) -> Homes:
        """They are the account's, not this machine's. The short path leaves room for sockets in them."""
        from agent_run._state.homes import Homes

        return Homes(f"{self.root}/{FORMAT}/homes")

    @property
    def snapshots(self) -> Snapshots:
        from agent_run._state.snapshots.snapshots import Snapshots

        return Snapshots(f"{self.path}/snapshots", self.root)

    def log(self, event: dict[str, Any], run_id: str | None = None, life: str = "") -> None:
        """Log an event that nobody else could report too."""
        self.history.append([Entry(new_id() + new_id(), event, run_id, life=life)])

    @contextlib.contextmanager
    def lock(self, subject: str, seconds: float) -> Iterator[bool]:
        """Yields whether it was had in time. Only those who name the same subject wait for each other."""
        with slots.opened(f"{self.path}/names.lock", os.O_RDWR | os.O_CREAT) as lock:
            yield slots.try_lock(lock, seconds, byte=binascii.crc32(subject.encode()))

    def is_locked(self, subject: str) -> bool:
        with (
            contextlib.suppress(FileNotFoundError),
            slots.opened(f"{self.path}/names.lock", os.O_RDONLY) as lock,
        ):
            return slots.is_locked(lock, binascii.crc32(subject.encode()))
        return False

    def key(self, name: str, if_damaged: str, *, create: bool = False) -> bytes | None:
        """One of the secret keys, or None if it has not been made."""
        path = f"{self.path}/{name}.key"
        try:
            if create and not os.path.lexists(path):
                slots.create(path, os.urandom(_KEY_BYTES), durable=True)
        except OSError as error:
            raise self.unwritable(error) from None
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            if len(key := file.read(_KEY_BYTES + 1)) != _KEY_BYTES:
                raise LaunchError(f"{path} is damaged. {if_damaged}")
            return key
        return None

    def fingerprints(self, credentials: Mapping[str, str]) -> dict[str, str]:
        """They tell whether a value has changed. They are keyed, so the history is no help in guessing it."""
        import hmac

        key = self.key("fingerprint", "Delete it; resuming then takes --allow-changed-secrets", create=True)
        texts = {name: os.fsencode(f"{name}={value.strip()}") for name, value in credentials.items()}
        digests = {name: hmac.digest(key or b"", text, "sha256")[:16].hex() for name, text in texts.items()}
        return {name: f"{_FINGERPRINT_FORMAT}:{digest}" for name, digest in digests.items()}

    def create(self) -> None:
        if os.path.isdir(self._live):
            return
        try:
            for directory in (self.root, os.path.dirname(self.path), self.path):
                os.makedirs(directory, 0o700, exist_ok=True)
            for directory in (self.cache, self.logs, self.spool, self._live):
                os.makedirs(directory, 0o700, exist_ok=True)
        except OSError as error:
            raise self.unwritable(error) from None

    def unwritable(self, error: OSError) -> Error:
        is_blocked = isinstance(error, FileExistsError | NotADirectoryError)
        problem = "a file is in its way" if is_blocked else error.strerror
        fix = "Mend that, or set AGENT_RUN_HOME"
        return Error(f"the state directory {self.root} cannot be written: {problem}. {fix}")
