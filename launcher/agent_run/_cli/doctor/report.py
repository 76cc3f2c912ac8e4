"""What the doctor reports. The fields are those of its JSON."""

from typing import Literal

from msgspec import Struct

from agent_run import __version__
from agent_run._cli.doctor.evidence import Evidence
from agent_run._sandbox.system.host_report import DENIALS_COMMAND

Status = Literal["holds", "missing", "FAILS"]  # missing: the launcher says so itself


class Check(Struct, frozen=True):
    name: str
    status: Status
    reason: str
    fix: str | None = None
    evidence: tuple[Evidence, ...] = ()  # the runs behind one that FAILS


class Report(Struct, frozen=True):
    isolation: str | None  # None: every launch is refused
    landlock_abi: int
    missing: tuple[str, ...]
    warnings: tuple[str, ...]
    checks: list[Check]
    profile: dict[str, object] | None = None  # where the system takes one as text
    version: str = __version__
    host: dict[str, object] = {}
    denials_command: str = DENIALS_COMMAND  # shows what the system's log has

    @property
    def is_sound(self) -> bool:
        return self.isolation is not None and all(check.status != "FAILS" for check in self.checks)
