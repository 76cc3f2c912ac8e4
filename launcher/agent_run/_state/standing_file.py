"""The file of one scope's standing budgets, which every run of that scope writes to.

Those writers are killed and frozen at any moment. So the file holds its content twice, and one copy is
always whole. And whoever has waited too long for the lock replaces the file, which leaves the frozen holder
with the lock of a file that no longer counts.
"""

import contextlib
import os
from collections.abc import Callable

from msgspec import Struct

from agent_run._policy.standing import Account
from agent_run._state import slots
from agent_run._state.switch import Scope

FORMAT_VERSION = 1
COPY_BYTES = 64 << 10
_LOCK_SECONDS = 1.0
_REPLACING_BYTE = 1  # locked by whoever is replacing the file
_TRIES = 5


class Sheet(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    scope: Scope
    accounts: list[Account]


def _line(sheet: Sheet) -> bytes:
    """A slot without its padding, which would cost every reader more than the content does."""
    return slots.unpadded(sheet, COPY_BYTES) + b"\n"


def _whole(sheet: Sheet) -> bytes:
    return (_line(sheet).ljust(COPY_BYTES - 1) + b"\n") * 2


def _read(descriptor: int) -> tuple[Sheet, int]:
    """The first copy that is whole, and which one that is."""
    for copy in (0, 1):
        data = os.pread(descriptor, COPY_BYTES, copy * COPY_BYTES)
        line = data[: data.find(b"\n") + 1] or b"\n"
        with contextlib.suppress(slots.Damaged):
            if (sheet := slots.decode(line, len(line), Sheet)) and sheet.version == FORMAT_VERSION:
                return sheet, copy
    raise slots.Damaged


def _open(path: str, flags: int) -> int | None:
    try:
        return os.open(path, flags | os.O_NONBLOCK)
    except FileNotFoundError:
        if os.path.islink(path):
            raise
        return None


def read(path: str) -> Sheet | None:
    """It takes no lock. None if there is no such file. Raises OSError or Damaged."""
    if (descriptor := _open(path, os.O_RDONLY)) is None:
        return None
    try:
        return slots.read_steadily(lambda: _read(descriptor))[0]
    finally:
        os.close(descriptor)


def create(path: str, scope: Scope) -> None:
    """Unless it is there."""
    slots.create(path, _whole(Sheet(scope=scope, accounts=[])), durable=True)


class Locked:
    """The file, held for a change. `sheet` is None if there is no such file. Raises OSError or Damaged."""

    def __init__(self, path: str) -> None:
        self._path, self._descriptor, self._copy = path, -1, 0
        self.sheet: Sheet | None = None
        self._acquire()

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self.sheet = -1, None

    def _acquire(self) -> None:
        try:
            for _ in range(_TRIES):
                self.close()
                if (descriptor := _open(self._path, os.O_RDWR)) is None:
                    return
                self._descriptor = descriptor
                if not slots.try_lock(descriptor, _LOCK_SECONDS):
                    self._take_from_holder()
                if self._is_current():
                    break
            self.sheet, self._copy = slots.read_steadily(lambda: _read(self._descriptor))
        except BaseException:
            self.close()
            raise

    def _is_current(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False

    def _take_from_holder(self) -> None:
        """On a full disk, or one that has no locks, the change is made without the lock."""
        with contextlib.suppress(OSError):
            if slots.is_locked(self._descriptor, 0):
                slots.try_lock(self._descriptor, _LOCK_SECONDS, byte=_REPLACING_BYTE)
                draft = f"{self._path}.{os.urandom(6).hex()}.tmp"
                try:
                    sheet = slots.read_steadily(lambda: _read(self._descriptor))[0]
                    slots.create(draft, _whole(sheet), durable=True)
                    if self._is_current():
                        os.rename(draft, self._path)
                finally:
                    slots.remove(draft)

    def _was_taken(self) -> bool:
        with contextlib.suppress(OSError):
            if slots.is_locked(self._descriptor, _REPLACING_BYTE):
                return True
        return not self._is_current()

    def change(self, edit: Callable[[Sheet], None], *, durable: bool = False) -> None:
        """If the file was taken from us meanwhile, the edit is made again in the new one."""
        for _ in range(_TRIES):
            if self.sheet is None:
                return
            edit(self.sheet)
            line = _line(self.sheet)
            for copy in (1 - self._copy, self._copy):  # the one that is known to be whole comes last
                if os.pwrite(self._descriptor, line, copy * COPY_BYTES) != len(line):
                    raise slots.Damaged
            if durable:
                slots.sync(self._descriptor)
            if not self._was_taken():
                return
            self._acquire()
