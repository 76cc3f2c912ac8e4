"""The master switch: one preallocated file. Never created means on; unreadable means off."""

import contextlib
import os
import time
from collections.abc import Iterator

from msgspec import Struct

from agent_run._policy.lifecycle.model import Cause
from agent_run._policy.values import parse_label
from agent_run._state import slots
from agent_run._state.history.events import Entry, event, new_id, timestamp
from agent_run.errors import STOPPED_BY_OPERATOR, Error, PolicyError, describe

MAX_SCOPES = 127
_SLOT_BYTES = 2048
_SLOT_COUNT = 1 + MAX_SCOPES  # the first is the global switch's
_BLANK = slots.encode(None, _SLOT_BYTES)
_ALL_ON = _BLANK * _SLOT_COUNT
_GROUP = 8  # slots, which divides their count
_BLANK_GROUP = _BLANK * _GROUP
# The lock only puts flips of one scope in order. The switch goes on without it.
_LOCK_SECONDS = 0.2
_PRIORITY_BYTE = 1  # each later byte is the lock of a scope's slot
# Longer than `off` takes for a thousand runs. It is bounded, since that process may have been stopped.
_YIELD_SECONDS = 5.0
MACHINE_DIRECTORY = "/var/lib/agent-run"
# What each origin's switch is called, and what clears it. The last two are set by a relay of root's.
_ORIGINS = {
    None: ("the master switch", "agent-ctl on"),
    "fleet": ("the fleet's switch", "agent-ctl fleet on"),
    "lease": ("the lease's switch", "agent-ctl on --fleet"),
    "machine": ("the machine's switch", "sudo agent-ctl on --all-accounts"),
    "machine-fleet": ("the fleet's switch", "sudo agent-ctl fleet on"),
    "machine-lease": ("the lease's switch", "sudo agent-ctl on --fleet --all-accounts"),
}


class Scope(Struct, frozen=True):
    kind: str = "global"  # or agent, or tenant
    value: str | None = None
    origin: str | None = None  # each has a slot of its own, so none can clear another's

    @property
    def is_roots(self) -> bool:
        """It was set for every account."""
        return (self.origin or "").startswith("machine")

    def __str__(self) -> str:
        return self.kind if self.value is None else f"{self.kind}:{self.value}"

    def covers(self, agents: tuple[str, ...], tenant: str | None) -> bool:
        """`agents` is a run's own type, and those of its ancestors."""
        return self.value is None or self.value in (agents if self.kind == "agent" else (tenant,))

    def for_all_accounts(self) -> "Scope":
        return Scope(self.kind, self.value, f"machine-{self.origin}" if self.origin else "machine")

    @property
    def remedy(self) -> str:
        import shlex

        selector = "" if self.value is None else f" --{self.kind} {shlex.quote(self.value)}"
        return _ORIGINS.get(self.origin, _ORIGINS[None])[1] + selector

    @property
    def title(self) -> str:
        name = _ORIGINS.get(self.origin, _ORIGINS[None])[0]
        return name + ("" if self.value is None else f" for {self.kind} {self.value}")


GLOBAL, MACHINE = Scope(), Scope(origin="machine")


def scope_of(agent: str | None, tenant: str | None) -> Scope:
    if agent is not None and tenant is not None:
        raise PolicyError("a switch has one scope. Flip it for the agent, and again for the tenant")
    if agent is not None:
        return Scope("agent", parse_label(agent, "the agent type"))
    return GLOBAL if tenant is None else Scope("tenant", parse_label(tenant, "the tenant"))


class Flip(Struct, frozen=True):
    scope: Scope
    state: str  # off, draining or on
    toggle_id: str
    time: str
    actor: str | None
    reason: str

    def cause(self) -> Cause:
        return Cause(
            "toggle-killed", "switch", self.reason, STOPPED_BY_OPERATOR, self.actor, toggle_id=self.toggle_id
        )

    def entry(self) -> Entry:
        scope = {"scope": str(self.scope), "origin": self.scope.origin}
        fields = {"toggle_id": self.toggle_id, "state": self.state, **scope}
        logged = event("sandbox-toggled", None, "switch", self.reason, actor=self.actor, **fields)
        return Entry(f"toggle:{self.toggle_id}", logged | {"time": self.time})

    def fields(self) -> dict[str, str | None]:
        """As reports give it."""
        fields = {"scope": str(self.scope), "origin": self.scope.origin, "state": self.state}
        when = {"toggle_id": self.toggle_id, "since": self.time}
        return fields | when | {"actor": self.actor, "reason": self.reason}

    def refusal(self) -> str:
        by = f"is {self.state}, set by {self.actor} at {self.time[:19]}Z" if self.actor else "counts as off"
        fix = f"To allow launches again: {self.scope.remedy}"
        return f"{self.scope.title} {by}: {self.reason}. {fix}"


UNREADABLE_ID = "unreadable"
NO_REASON = "no reason given"


def new_flip(scope: Scope, state: str, actor: str, reason: str | None) -> Flip:
    return Flip(scope, state, new_id(), timestamp(), actor, slots.clip(reason or NO_REASON))


class SwitchFile:
    def __init__(self, path: str, whole: Scope = GLOBAL, *, mode: int | None = None) -> None:
        """`whole` is the scope of the first slot, and the one that is off if the file cannot be read."""
        self.path, self._whole, self._mode = path, whole, mode

    def create(self, *, durable: bool = True) -> None:
        if not os.path.lexists(self.path):
            slots.create(self.path, _ALL_ON, durable=durable, mode=self._mode)

    def flips(self) -> list[Flip]:
        """Every scope that is not on."""
        try:
            with slots.opened(self.path, os.O_RDONLY) as descriptor:
                return slots.read_steadily(lambda: _read(descriptor))
        except slots.Damaged:
            problem = "its file is damaged"
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not os.path.lexists(self.path):
                return []
            problem = describe(error)
        reason, intact = slots.clip(f"the switch cannot be read ({problem})"), []
        with contextlib.suppress(OSError), slots.opened(self.path, os.O_RDONLY) as descriptor:
            intact = [flip for flip in _salvage(descriptor)[0] if flip]
        return [*intact, Flip(self._whole, "off", UNREADABLE_ID, timestamp(), None, reason)]

    def set(self, flip: Flip) -> Flip | None:
        """Returns the flip that now stands for the scope: an earlier one if this changes nothing.

        None means that the scope was on already, and stays so.
        """
        if flip.state == "on" and not os.path.lexists(self.path):
            return None
        self._create_or_block()
        with slots.opened(self.path, os.O_RDWR) as descriptor:
            slots.try_lock(descriptor, _LOCK_SECONDS)
            held, damaged = _salvage(descriptor)
            own = [index for index, found in enumerate(held) if found and found.scope == flip.scope]
            earlier = held[own[0]] if own else None
            if flip.state == "on":
                cleared = own + (damaged if flip.scope == self._whole else [])
                for index in sorted(cleared):
                    slots.write(descriptor, index, _SLOT_BYTES, None)
                return flip if cleared else None
            if earlier and earlier.state in (flip.state, "off"):
                return earlier
            index = own[0] if own else self._free_slot(descriptor, flip.scope, held)
            slots.write(descriptor, index, _SLOT_BYTES, flip)
            return flip

    def _free_slot(self, descriptor: int, scope: Scope, held: list[Flip | None]) -> int:
        if scope == self._whole:
            return 0
        for index in range(1, _SLOT_COUNT):
            if held[index] is None and self._claim(descriptor, index):
                return index
        raise Error(
            f"the switch has no room for a scope beyond {MAX_SCOPES}. Turn one on, or use: agent-ctl off"
        )

    def _claim(self, descriptor: int, index: int) -> bool:
        """Whether the slot is still blank, and no other operator is about to write it. It never waits."""
        byte = _PRIORITY_BYTE + index
        with contextlib.suppress(OSError):  # the file system may have no locks
            if not slots.try_lock(descriptor, 0, byte=byte) and slots.is_locked(descriptor, byte):
                return False
        return os.pread(descriptor, _SLOT_BYTES, index * _SLOT_BYTES) == _BLANK

    def _create_or_block(self) -> None:
        try:
            self.create(durable=False)
        except OSError:
            # With no block free an empty file can still be made, and it reads as off.
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, self._mode or 0o600))
            raise

    @contextlib.contextmanager
    def taking_priority(self) -> Iterator[None]:
        """Asks supervisors to put off their book-keeping, which would compete with the killing."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                descriptor = stack.enter_context(slots.opened(self.path, os.O_RDWR))
                slots.try_lock(descriptor, 0, byte=_PRIORITY_BYTE)
            yield

    def sync(self) -> None:
        """Make the last flip survive a power cut. Slow, so it comes after the killing."""
        for path in (self.path, os.path.dirname(self.path)):
            with slots.opened(path, os.O_RDONLY) as descriptor:
                slots.sync(descriptor)


class Switch(SwitchFile):
    """An account's. It sets only its own file, and reads the machine's too."""

    _of_machine = SwitchFile(f"{MACHINE_DIRECTORY}/switch", MACHINE)

    def flips(self) -> list[Flip]:
        of_machine = self._of_machine.flips()
        return super().flips() + ([] if of_machine and _is_an_accounts(MACHINE_DIRECTORY) else of_machine)

    def blocking(
        self, agents: tuple[str, ...], tenant: str | None, despite: tuple[str, ...] = ()
    ) -> Flip | None:
        """The flip that keeps such a run from starting. Off wins over draining, and root's always counts."""
        standing = (flip for flip in self.flips() if flip.scope.is_roots or flip.toggle_id not in despite)
        matching = [flip for flip in standing if flip.scope.covers(agents, tenant)]
        return min(matching, key=lambda flip: flip.state != "off", default=None)

    def yield_to_off(self, agents: tuple[str, ...], tenant: str | None) -> None:
        """For a run that it covers. It looks ever less often, since a thousand looks would compete too."""
        start = time.monotonic()
        with contextlib.suppress(OSError), slots.opened(self.path, os.O_RDONLY) as descriptor:
            while slots.is_locked(descriptor, _PRIORITY_BYTE) and self.blocking(agents, tenant):
                if (waited := time.monotonic() - start) >= _YIELD_SECONDS:
                    return
                time.sleep(0.1 + waited / 4)


def _is_an_accounts(directory: str) -> bool:
    """As the home of a service may be. In a user namespace, root has the uid that the parent shows."""
    with contextlib.suppress(OSError):
        return os.stat(directory).st_uid not in (0, os.stat(os.path.dirname(directory)).st_uid)
    return False


def _read(descriptor: int) -> list[Flip]:
    held, damaged = _salvage(descriptor)
    if damaged:
        raise slots.Damaged
    return [flip for flip in held if flip]


def _salvage(descriptor: int) -> tuple[list[Flip | None], list[int]]:
    """Each slot's flip, and the indexes of those that are damaged."""
    data = os.pread(descriptor, _SLOT_BYTES * _SLOT_COUNT, 0)
    held: list[Flip | None] = [None] * _SLOT_COUNT
    damaged = []
    for index in _not_blank(data):
        try:
            slot = data[index * _SLOT_BYTES : (index + 1) * _SLOT_BYTES]
            held[index] = slots.decode(slot, _SLOT_BYTES, Flip)
        except slots.Damaged:
            damaged.append(index)
    return held, damaged


def _not_blank(data: bytes) -> Iterator[int]:
    """The indexes of such slots. A loop reads the switch before each call, so it skips groups of blanks."""
    for first in range(0, _SLOT_COUNT, _GROUP):
        if not data.startswith(_BLANK_GROUP, first * _SLOT_BYTES):
            group = range(first, first + _GROUP)
            yield from (index for index in group if not data.startswith(_BLANK, index * _SLOT_BYTES))
