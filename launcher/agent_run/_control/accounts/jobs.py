"""What root asks of one account's runs, and what it hears back."""

from typing import Literal

from msgspec import Struct

from agent_run._control.lookup import Selection
from agent_run._policy.lifecycle.model import Cause
from agent_run._state.actions.stopping import Survivors
from agent_run._state.history.events import RunView
from agent_run._state.live.record import Identity
from agent_run._state.switch import GLOBAL, Flip, Scope


class Job(Struct, frozen=True):
    verb: Literal["list", "flip", "kill", "stop"]
    flip: Flip | None = None
    cause: Cause | None = None  # of a kill or a stop
    selection: Selection = Selection()
    grace: float | None = None

    @property
    def scope(self) -> Scope:
        return self.flip.scope if self.flip else GLOBAL

    @property
    def emergency(self) -> Cause | None:
        """Why runs are to be killed at once, if they are."""
        if self.flip:
            return self.flip.cause() if self.flip.state == "off" else None
        return self.cause if self.verb == "kill" else None

    @property
    def ends_runs(self) -> bool:
        return self.emergency is not None or self.verb == "stop"

    def is_about(self, identity: Identity) -> bool:
        names = self.selection.runs
        is_named = not names or identity.id in names or identity.name in names
        return (
            is_named
            and self.selection.admits(identity)
            and self.scope.covers(identity.agents, identity.tenant)
        )


class Outcome(Struct):
    """It comes from a process of the account's, so root only ever prints it."""

    runs: list[RunView] = []  # that the job was about
    stopped: list[str] = []
    left: list[Survivors] = []
    problems: list[str] = []
    account: str = ""
