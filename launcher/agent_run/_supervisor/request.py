"""What a launch from a stored policy carries over."""

from msgspec import Struct

from agent_run._policy.lifecycle.usage import Usage


class Relaunch(Struct, frozen=True):
    """A launch from a stored policy: a resume, or a follow-up that an ended run left."""

    run_id: str
    actor: str
    attempts: int = 0
    usage: Usage = Usage()
    spent: dict[str, float] = {}
    has_ledger: bool = False
    despite: tuple[str, ...] = ()  # the flips that `compensate --while-off` sets aside
    ancestors: tuple[str, ...] = ()  # a sub-agent's outbox stops when they do
