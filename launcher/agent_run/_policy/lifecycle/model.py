"""The lifecycle's vocabulary: its state, what can happen to it, what it can ask for, and what it used."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

# When several causes apply to one attempt, the earliest in this list is its ending.
ENDINGS = ("user-killed", "revoked", "toggle-killed", "limit-exceeded", "lost", "crashed", "exited")

Phase = Literal["queued", "starting", "running", "grace", "killing", "backoff", "ended"]


class Cause(Struct, frozen=True, omit_defaults=True):
    """Why an attempt or a run ends."""

    outcome: str
    code: str
    reason: str
    exit_status: int  # the wrapper's
    actor: str | None = None
    mode: str | None = None
    toggle_id: str | None = None


class Rules(Struct, frozen=True):
    timeout: float | None = None
    grace: float = 5.0
    restart: bool = False
    max_restarts: int = 5
    backoff: float = 1.0
    lease: float | None = None


class Lifecycle(Struct, frozen=True, omit_defaults=True):
    """Times are on the monotonic clock, which all processes of a host share."""

    rules: Rules
    phase: Phase = "starting"
    attempt: int = 0  # how many have been let start
    released: bool = False  # the current sandbox's command has been let start, and has no ending yet
    at_gate: bool = False  # ready to start, but held by a pause
    cause: Cause | None = None  # the wanted ending; once set, it is never cleared
    exit_code: int | None = None
    failures: int = 0  # crashes since the last healthy stretch
    released_at: float = 0.0
    paused_at: float | None = None
    timeout_at: float | None = None
    kill_at: float | None = None
    restart_at: float | None = None
    lease_at: float | None = None
    is_known: bool = False  # history has heard of it, though no attempt may have started
    # These are about the current attempt.
    is_cooperative: bool = False  # it uses the guest socket
    effects: int = 0  # under way
    awaits_approval: bool = False
    signal_due: tuple[float, int] | None = None  # the time and the signal, if it heeds no flag by then


# What can happen.


class Ready(Struct, frozen=True):
    """The sandbox is built and its command waits at the gate."""


class Stop(Struct, frozen=True, omit_defaults=True):
    cause: Cause
    kill_at: float | None = None  # None: at once
    signal: int | None = None  # None: whoever asks sends it


class Drain(Struct, frozen=True):
    """Nothing new may start, but what runs may finish."""

    cause: Cause


class Pause(Struct, frozen=True):
    pass


class Unpause(Struct, frozen=True):
    pass


class Admit(Struct, frozen=True):
    """Its turn in the queue has come."""


class GuestActivity(Struct, frozen=True):
    """The run has spoken on its guest socket."""

    effects: int
    awaits_approval: bool
    is_heartbeat: bool
    is_from_inside: bool = True  # if not, only the caller of a sandbox has spoken
    by_rule: int = 0  # how many of the effects the proxy recorded, unknown to the agent


class Tick(Struct, frozen=True):
    """Time has passed."""


class Gone(Struct, frozen=True):
    """The kernel says that no process of the attempt is left."""

    exit_code: int | None = None
    signal: int | None = None
    out_of_memory: bool = False
    interrupted_at: float | None = None  # when the last Ctrl-C was passed on to it
    failure: Cause | None = None  # the command could not be started, and trying again would not help
    blocked: Cause | None = None  # what the switch says about a restart
    jitter: float = 0.5  # from 0 to 1


Input = Ready | Stop | Drain | Pause | Unpause | Admit | GuestActivity | Tick | Gone


# What it can ask for, in the order given.


class Spawn(Struct, frozen=True):
    attempt: int


class Release(Struct, frozen=True):
    pass


class Signal(Struct, frozen=True):
    number: int


class NotifyGuest(Struct, frozen=True):
    pass


class Kill(Struct, frozen=True):
    pass


class Log(Struct, frozen=True):
    type: str
    code: str | None
    reason: str
    fields: dict[str, Any]


Action = Spawn | Release | Signal | NotifyGuest | Kill | Log


class Usage(Struct, frozen=True):
    """None where the host gives no figure."""

    wall_seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    peak_pids: int | None = None

    def plus(self, later: Usage) -> Usage:
        def both(name: str) -> list[int]:
            return [value for usage in (self, later) if (value := getattr(usage, name)) is not None]

        return Usage(
            round(sum(both("wall_seconds")), 3) if both("wall_seconds") else None,
            round(sum(both("cpu_seconds")), 3) if both("cpu_seconds") else None,
            max(both("peak_memory_bytes"), default=None),
            max(both("peak_pids"), default=None),
        )
