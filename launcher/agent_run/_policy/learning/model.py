"""What learning is given, and what it works out."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from agent_run._policy.facts import Facts
from agent_run._policy.grants import Grant
from agent_run._policy.known_paths import PlatformPaths
from agent_run._policy.policy import Policy


class PastRun(Struct, frozen=True, kw_only=True):
    """A run as history has it."""

    id: str
    policy: Policy
    outcome: str | None  # None while it is live
    events: Sequence[Mapping[str, Any]]  # with those of its follow-ups, which ran with its grants
    delegated: Sequence[Sequence[str]] = ()  # the grants of each of its sub-agents
    unset: Sequence[str] = ()  # names in its `env` that the caller has no value for
    other_values: Sequence[str] = ()  # credentials in its `env` that the caller has another value for


class Place(Struct, frozen=True):
    """What a path is on the host now."""

    real: str
    kind: Literal["file", "folder", "socket", "device", "disk", "pipe", "missing"]
    links: tuple[str, ...] = ()  # on the way to it


class Host(Protocol):
    """The questions that learning asks about this machine."""

    facts: Facts
    known: PlatformPaths
    executed: Sequence[str]  # real paths from which the host takes programs: PATH, for one

    def look(self, path: str) -> Place: ...

    def contents(self, folder: str) -> Sequence[str] | None:
        """Every path beneath it. None if there are too many, or no time is left."""

    def run_by_git(self, path: str) -> Sequence[str]:
        """The hooks, settings and programs of the repositories around a path."""


class Need(Struct, frozen=True):
    """A grant that a run asked for, by using it or by being denied."""

    grant: Grant
    why: str
    path: str | None = None  # the file that it was about, where the grant names its folder
    warning: str | None = None  # the sandbox guards this path
    is_routine: bool = False  # tools look there by habit, and do without
    is_real: bool = False  # the trace followed each link that the run did


class Line(Struct, frozen=True):
    """One grant in the profile. With a warning, it is commented out."""

    grant: Grant
    why: str
    warning: str | None = None


class Setting(Struct, frozen=True):
    """One other option in the profile."""

    key: str
    value: object
    why: str
    is_on: bool = True


class Learnt(Struct, frozen=True):
    """What `agent-ctl learn` reports. The lists repeat what the text of the profile says."""

    runs: list[str]
    profile: str
    grants: list[dict[str, str]]
    withheld: list[dict[str, str]]
    unused: list[dict[str, str]]
    notes: list[str]
