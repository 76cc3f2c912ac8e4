"""Where the launcher keeps its state."""

from __future__ import annotations

import os

from agent_run.errors import Error
from agent_run.host.account import account_home
from agent_run.host.files import read_text

FORMAT = "v1"


def default_root() -> str | None:
    home = account_home()
    return f"{home.rstrip('/')}/.local/state/agent-run" if home else None


def _machine() -> str:
    """Home directories can be shared between hosts; their switches and runs are not."""
    machine_id = read_text("/etc/machine-id").strip()
    return machine_id if machine_id.isalnum() else "host-" + os.uname().nodename.replace("/", "_")


class StateDirectory:
    def __init__(self) -> None:
        root = os.environ.get("AGENT_RUN_HOME") or default_root()
        if root is None:
            raise Error(f"uid {os.geteuid()} has no home directory for its state. Set AGENT_RUN_HOME")
        self.root = os.path.abspath(os.path.expanduser(root))
        self.path = f"{self.root}/{FORMAT}/{_machine()}"
        self.switch = f"{self.path}/switch"
        self.live = f"{self.path}/live"
        self.cache = f"{self.path}/cache"
        self.logs = f"{self.path}/logs"
        self.spool = f"{self.path}/spool"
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

    def to_hide(self) -> list[str]:
        """The default directory too: moving one run's state must not open the other runs' to it."""
        return list(dict.fromkeys(root for root in (self.root, default_root()) if root))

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
        return Error(
            f"the state directory {self.root} cannot be written: {error.strerror}. "
            "Make room or mend its permissions, or set AGENT_RUN_HOME"
        )
