"""Deciding who belongs to a run, and when it is certain that nobody else does. No system call is made here.

A listing is of one instant, but its processes are asked about later. One that has died by then may have been
a member, and may have left a child that the listing lacks. So a pass counts only if it meets no new death.
"""

MEMBER, OUTSIDER, DEAD, UNKNOWN = "member", "outsider", "dead", "unknown"
# A process that is being born cannot be told from one that is dying, so one quiet pass is not enough.
_QUIET_PASSES = 2


def judge(*, has_control: bool | None, has_marker: bool | None, is_alive: bool) -> str:
    """Every process outside a sandbox is allowed the marker. Only a member is denied the control too."""
    if not is_alive:
        return DEAD
    if has_control or has_marker is False:
        return OUTSIDER
    return UNKNOWN if has_control is None or has_marker is None else MEMBER


class MemberScan:
    """What the passes of one sweep have shown."""

    def __init__(self) -> None:
        self.verdicts: dict[int, str] = {}
        self._quiet_passes = 0

    def is_cleared(self, pid: int) -> bool:
        """It need not be asked again: no outsider can join, as long as it stays in every listing."""
        return self.verdicts.get(pid) == OUTSIDER

    def add_pass(self, verdicts: dict[int, str]) -> None:
        is_quiet = all(
            verdict == OUTSIDER or (verdict != UNKNOWN and self.verdicts.get(pid) == verdict)
            for pid, verdict in verdicts.items()
        )
        self._quiet_passes = self._quiet_passes + 1 if is_quiet else 0
        self.verdicts = verdicts

    def having(self, verdict: str) -> list[int]:
        return [pid for pid, found in self.verdicts.items() if found == verdict]

    @property
    def is_complete(self) -> bool:
        return self._quiet_passes >= _QUIET_PASSES

    @property
    def is_empty(self) -> bool:
        return self.is_complete and not self.having(MEMBER)
