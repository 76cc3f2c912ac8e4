"""Writing the switch that root sets for every account. Any account's `Switch` reads it."""

import contextlib
import errno
import os
from typing import Literal

import msgspec

from agent_run._state import slots
from agent_run._state.history.history import History
from agent_run._state.switch import MACHINE, MACHINE_DIRECTORY, Flip, SwitchFile

_CLEARED = f"{MACHINE_DIRECTORY}/cleared.json"
_MOST_CLEARED = 64
_LOCK_SECONDS = 1.0


class _Cleared(msgspec.Struct):
    """The last flips to `on`, each by the id of the flip that it cleared."""

    flips: dict[str, Flip] = {}
    version: Literal[1] = 1


class MachineSwitch(SwitchFile):
    """Every account can read the file, and so lock it. The lock that counts is on a file of root's alone."""

    def __init__(self) -> None:
        super().__init__(f"{MACHINE_DIRECTORY}/switch", MACHINE, mode=0o644)

    def set(self, flip: Flip) -> Flip | None:
        if flip.state == "on" and not os.path.isdir(MACHINE_DIRECTORY):
            return None
        os.makedirs(MACHINE_DIRECTORY, 0o755, exist_ok=True)
        if owner := os.stat(MACHINE_DIRECTORY).st_uid:
            raise OSError(errno.EPERM, f"{MACHINE_DIRECTORY} belongs to uid {owner}, and must be root's")
        os.chmod(MACHINE_DIRECTORY, 0o755)  # to an account that cannot read it, the switch is off for good
        with contextlib.ExitStack() as stack:
            stack.callback(self._let_all_read)
            with contextlib.suppress(OSError):  # the switch goes on without it
                lock = stack.enter_context(slots.opened(f"{self.path}.lock", os.O_RDWR | os.O_CREAT))
                slots.try_lock(lock, _LOCK_SECONDS)
            earlier = [one for one in self.flips() if one.scope == flip.scope]
            if (standing := super().set(flip)) and flip.state == "on":
                with contextlib.suppress(OSError):
                    _note_cleared({one.toggle_id: flip for one in earlier})
        return standing

    def _let_all_read(self) -> None:
        with contextlib.suppress(OSError):
            os.chmod(self.path, 0o644)

    def _claim(self, descriptor: int, index: int) -> bool:
        return True


def _cleared() -> dict[str, Flip]:
    unreadable = (OSError, ValueError, msgspec.DecodeError, RecursionError)
    with contextlib.suppress(*unreadable), open(_CLEARED, "rb") as file:
        return msgspec.json.decode(file.read(), type=_Cleared).flips
    return {}


def _note_cleared(flips: dict[str, Flip]) -> None:
    latest = dict(list((_cleared() | flips).items())[-_MOST_CLEARED:])
    slots.remove(draft := f"{_CLEARED}.new")
    slots.create(draft, msgspec.json.encode(_Cleared(latest)), mode=0o644)
    os.replace(draft, _CLEARED)


def log_cleared(history: History) -> None:
    """Root writes in no account's history. So an account that has logged an `off` adds its `on` itself."""
    if cleared := _cleared():
        database = history.for_reading()
        ended = (flip.entry() for off, flip in cleared.items() if database.has_entry(f"toggle:{off}"))
        history.append([entry for entry in ended if not database.has_entry(entry.key)])
