"""What a run may ask of its supervisor. docs/guest.md gives the same as JSON."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from agent_run._policy.grants import MAX_PATH_LENGTH
from agent_run._text import shorten, storable

Word = Annotated[str, Meta(pattern="^[^\\x00]*$")]
Path = Annotated[Word, Meta(max_length=MAX_PATH_LENGTH)]
Command = Annotated[list[Word], Meta(min_length=1)]
Name = Annotated[str, Meta(min_length=1, max_length=128)]
Text = Annotated[str, Meta(max_length=1000)]
Count = Annotated[int, Meta(ge=0, le=10**12)]
_MAX_DEPTH = 50


def check_depth(value: object, what: str) -> None:
    """What is barely shallow enough to be read here could not be read from deeper in a stack."""
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        inner = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        level = [value for values in inner for value in values]
    if level:
        raise ValueError(f"{what} nests at most {_MAX_DEPTH} deep")


class _Request(Struct, tag_field="op", tag=str.lower, forbid_unknown_fields=True):
    pass


class ShouldStop(_Request, tag="should_stop"):
    watch: bool = False


class Heartbeat(_Request):
    pass


class Report(_Request):
    turns: Count = 0
    tokens: Count = 0
    requests: Count = 0
    errors: Count = 0
    usd: Annotated[float, Meta(ge=0, le=1e9)] = 0


class Call(_Request):
    """Asks the budgets for one call of this tool, or else of a model, and counts it."""

    tool: Name | None = None


class Usage(_Request):
    """What one call to a model used. No token is in two of the counts."""

    model: Name | None = None
    input: Count = 0
    cache_read: Count = 0
    cache_write: Count = 0
    output: Count = 0
    usd: Annotated[float, Meta(ge=0, le=1e9)] | None = None  # if the framework knows it


class Checkpoint(_Request):
    state: Raw


class LastCheckpoint(_Request, tag="last_checkpoint"):
    pass


class Effect(_Request):
    name: Name
    tier: Literal[1, 2, 3] = 2
    key: Text | None = None
    compensate: Command | None = None
    detail: Text | None = None
    residue: Text | None = None
    watch: bool = False


class Result(_Request):
    effect: Name
    state: Literal["done", "failed", "unknown"] = "done"
    result: Any = None
    compensate: Command | None = None

    def __post_init__(self) -> None:
        check_depth(self.result, "a result")


class Claim(_Request):
    name: Name
    release: Command


class Unclaim(_Request):
    name: Name


class Defer(_Request):
    name: Name
    command: Command
    key: Text | None = None


class Delegate(_Request):
    command: list[Word]  # none, if there is an entrypoint
    options: dict[str, Any] = {}
    cwd: Path = ""

    def __post_init__(self) -> None:
        check_depth(self.options, "an option")


class Kill(_Request):
    run: Name


# The rest are the Python API's own, and no part of the public protocol. See api_messages.py.


class Launch(_Request):
    version: int
    message: str


class Relay(_Request):
    run: Name
    message: str


class Operate(_Request):
    run: Name
    verb: Literal["stop", "kill", "pause", "unpause"]
    grace: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    reason: str | None = None


class Check(_Request):
    run: Name


class Ending(_Request):
    run: Name


ForTheLedger = Effect | Result | Claim | Unclaim | Defer
ForTheApi = Launch | Relay | Operate | Check | Ending
OfALoop = Call | Usage
_AboutItself = ShouldStop | Heartbeat | Report | OfALoop | Checkpoint | LastCheckpoint
Request = _AboutItself | ForTheLedger | Delegate | Kill | ForTheApi


class Refusal(Exception):
    def __init__(self, code: str, reason: str, **more: object) -> None:
        self.answer = {"ok": False, "code": code, "reason": shorten(storable(reason), 1000), **more}
