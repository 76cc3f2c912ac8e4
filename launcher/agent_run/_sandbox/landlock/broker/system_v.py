"""System V IPC as a namespace would give it: the run's own keys and objects, and nobody else's.

Init makes each object, under a key of its own and closed to other accounts. An id lies in a register, so a
call that only uses an object is let through once the id has been checked, and may then wait in the kernel.
Init makes the calls that remove, change or describe one. None of those can wait.
"""

import errno
import os
import struct

from agent_run._sandbox.landlock.broker.call import Call, failure
from agent_run._sandbox.landlock.broker.ipc_limits import Limits, units_of
from agent_run._sandbox.linux.ipc_calls import (
    IPC_CREAT,
    IPC_EXCL,
    IPC_INFO,
    IPC_PRIVATE,
    IPC_RMID,
    IPC_SET,
    IPC_STAT,
    MESSAGES,
    PERMISSIONS,
    SEGMENTS,
    SEMAPHORES,
    Kind,
)
from agent_run._sandbox.linux.ipc_journal import Journal, index_of

_FOR_OTHERS = 0o077  # every process of the run is the owner, so these bits would only let outsiders in
_CREATOR, _CREATOR_OFFSET = struct.Struct("i"), 80  # in a segment's status


class _Object:
    """What the run is to see of it, where that differs from what the kernel holds."""

    def __init__(self, slot: int, number: int, key: int, mode: int, units: int, creator: int) -> None:
        self.slot, self.id, self.key, self.units, self.creator = slot, number, key, units, creator
        self.mode_for_others = mode & _FOR_OTHERS


class Table:
    """The run's objects of one kind."""

    def __init__(self, kind: Kind, journal: Journal) -> None:
        self._kind, self._journal = kind, journal
        self._by_id: dict[int, _Object] = {}
        self._by_key: dict[int, _Object] = {}
        self._by_index: dict[int, _Object] = {}

    def answer(self, call: Call) -> None:
        if call.name.endswith("get"):
            call.notification.succeed(self._get(call))
        elif call.name.endswith("ctl"):
            self._control(call)
        else:
            self._own(self._by_id.get(call.integer(0)))
            call.notification.let_through()

    def _get(self, call: Call) -> int:
        key, flags = call.integer(0), call.integer(1 if self._kind is MESSAGES else 2)
        size = {SEGMENTS: call.arguments[1], SEMAPHORES: call.integer(1), MESSAGES: 0}[self._kind]
        if key in self._by_key:
            self._refresh(self._by_key[key])
        if found := self._by_key.get(key):
            if flags & IPC_CREAT and flags & IPC_EXCL:
                raise failure(errno.EEXIST)
            self._kind.get(self._journal.key(found.slot), size, flags & ~IPC_CREAT)  # checks size and mode
            return found.id
        if key != IPC_PRIVATE and not flags & IPC_CREAT:
            raise failure(errno.ENOENT)
        return self._create(key, size, flags, int(call.field("status", b"Tgid")))

    def _create(self, key: int, size: int, flags: int, creator: int) -> int:
        limits, units = self._limits(), units_of(self._kind, size)
        if size > limits.largest_size:
            raise failure(errno.EINVAL)
        if not self._has_room(limits, units):
            self._refresh_all()
            if not self._has_room(limits, units):
                raise failure(errno.ENOSPC)
        slot, number = self._journal.create(self._kind, size, flags & ~_FOR_OTHERS)
        if gone := self._by_id.get(number):
            self._forget(gone)
        created = _Object(slot, number, key, flags, units, creator)
        self._by_id[number] = self._by_index[index_of(slot)] = created
        if key != IPC_PRIVATE:
            self._by_key[key] = created
        return number

    def _limits(self) -> Limits:
        return Limits(self._kind, self._kind.control(0, IPC_INFO)[1])

    def _units(self) -> int:
        return sum(one.units for one in self._by_id.values())

    def _has_room(self, limits: Limits, units: int) -> bool:
        return len(self._by_id) < limits.objects and self._units() + units <= limits.units

    def _control(self, call: Call) -> None:
        kind, target = self._kind, call.integer(0)
        data = 3 if kind is SEMAPHORES else 2  # the argument that points at it
        command = call.integer(data - 1)
        if command in (IPC_INFO, kind.usage) and target >= 0:
            statuses, limits = self._refresh_all(), self._limits()
            is_usage = command == kind.usage
            call.write(
                data, limits.describe_usage(statuses, self._units()) if is_usage else limits.describe()
            )
            call.notification.succeed(max(self._by_index, default=0))
            return
        is_by_index = command in (kind.stat, kind.stat_any)
        # As for the kernel, an id will do as the index of its object.
        own = self._own((is_by_index and self._by_index.get(target)) or self._by_id.get(target))
        if is_by_index:
            call.write(data, self._as_the_run_sees(own, command))
            call.notification.succeed(own.id)
        elif command == IPC_STAT:
            self._describe(call, own, data)
        elif command == IPC_SET:
            self._change(own, bytearray(call.read(data, kind.status_bytes)))
            call.notification.succeed()
        elif command == IPC_RMID:
            kind.control(own.id, IPC_RMID)
            self._refresh(own)
            call.notification.succeed()
        elif command in kind.plain_commands:
            call.notification.let_through()
        else:  # a later kernel's command might not take an id
            raise failure(errno.EINVAL)

    def _describe(self, call: Call, own: _Object, data: int) -> None:
        status = self._as_the_run_sees(own, IPC_STAT)
        try:
            call.write(data, status)
        except PermissionError:  # the caller lets nobody at its memory, so it gets the key on the host
            call.notification.let_through()
        else:
            call.notification.succeed()

    def _as_the_run_sees(self, own: _Object, command: int) -> bytes:
        status = self._kind.control(own.id, command)[1]
        _, *owners, mode = PERMISSIONS.unpack_from(status)
        PERMISSIONS.pack_into(status, 0, own.key, *owners, mode | own.mode_for_others)
        if self._kind is SEGMENTS:
            _CREATOR.pack_into(status, _CREATOR_OFFSET, own.creator)
        return bytes(status[: self._kind.status_bytes])

    def _change(self, own: _Object, wanted: bytearray) -> None:
        key, uid, gid, *creators, mode = PERMISSIONS.unpack_from(wanted)
        if uid != os.geteuid():  # that account could then use it
            raise failure(errno.EPERM)
        PERMISSIONS.pack_into(wanted, 0, key, uid, gid, *creators, mode & ~_FOR_OTHERS)
        self._kind.control(own.id, IPC_SET, bytes(wanted))
        own.mode_for_others = mode & _FOR_OTHERS

    def _own(self, known: _Object | None) -> _Object:
        """For the run, nobody else's object exists."""
        if known is None or self._refresh(known) is None:
            raise failure(errno.EINVAL)
        return known

    def _refresh(self, known: _Object) -> bytearray | None:
        """Its status, if it is still there. The host may have removed it, and its id be another object's."""
        try:
            number, status = self._kind.control(known.id, self._kind.stat_any)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EIDRM):
                raise
            number, status = -1, bytearray(self._kind.status_bytes)
        key = PERMISSIONS.unpack_from(status)[0]
        if number == known.id and key == self._journal.key(known.slot):
            return status
        self._by_key.pop(known.key, None)
        known.key = IPC_PRIVATE
        # A segment that was removed has no key, but can be used until its last process detaches.
        is_by_init = (
            self._kind is SEGMENTS and _CREATOR.unpack_from(status, _CREATOR_OFFSET)[0] == os.getpid()
        )
        if number == known.id and key == IPC_PRIVATE and is_by_init:
            return status
        self._forget(known)
        return None

    def _refresh_all(self) -> dict[int, bytearray]:
        return {one.id: status for one in list(self._by_id.values()) if (status := self._refresh(one))}

    def _forget(self, gone: _Object) -> None:
        del self._by_id[gone.id], self._by_index[index_of(gone.slot)]
        self._by_key.pop(gone.key, None)
        self._journal.release(gone.slot)
