"""What the Python API inside a run may say to its sub-agents. Nothing reaches one without being rebuilt here.

A message is JSON inside a JSON string, since a path need not be UTF-8, which the outer decoder insists on.
"""

import json
import os
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from agent_run._policy.values import MAX_SECONDS
from agent_run._sandbox.host.profiles import MAX_EXTENDS_DEPTH
from agent_run._supervisor.guest_socket.requests import Command, Path, Refusal, Word, check_depth

_VariableName = Annotated[str, Meta(pattern="^[^\\x00=]+$")]


class Launch(Struct, forbid_unknown_fields=True):
    command: list[Word]
    cwd: Path
    umask: Annotated[int, Meta(ge=0, le=0o777)]
    is_sandbox: bool
    is_for_an_adapter: bool
    idle_timeout: Any
    options: dict[str, Any]
    profile_files: Annotated[list[tuple[Word, str]], Meta(max_length=MAX_EXTENDS_DEPTH)]
    variables: dict[_VariableName, Word]

    def __post_init__(self) -> None:
        check_depth([self.options, self.idle_timeout], "an option")


class _Message(Struct, tag_field="action", tag=str.lower, forbid_unknown_fields=True):
    pass


class Job(_Message):
    """Work for one of the sandbox's processes."""

    words: Command
    env: dict[_VariableName, Word]
    cwd: Word | None
    timeout: Annotated[float, Meta(gt=0, le=MAX_SECONDS)] | None
    limit: Annotated[int, Meta(ge=0)]
    caller: int  # never believed

    def __post_init__(self) -> None:
        os.fsencode("".join([*self.words, *self.env, *self.env.values(), self.cwd or ""]))


class Exec(Job):
    pass


class Read(Job):
    pass


class Write(Job):
    pass


class Start(Job):
    tty: bool


class Sweep(_Message):
    process: Annotated[int, Meta(gt=0, lt=1 << 62)]


class Attach(_Message):
    pass


class Close(_Message):
    pass


class Guest(_Message):
    pass


class Kill(_Message):
    pass


class CloseInput(_Message, tag="close-input"):
    pass


class Drain(_Message):
    pass


Opening = Exec | Read | Write | Start | Sweep | Attach | Close | Guest
Following = Kill | CloseInput | Drain | None  # None: the caller has given up


def read(message: str, kind: Any) -> Any:
    try:
        return msgspec.convert(json.loads(message), kind)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise Refusal("bad-request", f"the message is not understood: {error}") from None


def answer(reply: dict[str, Any]) -> dict[str, Any]:
    """A sub-agent's reply as its caller gets it, which is without the way to the state directory."""
    blanked = {key: "" for key in ("state", "socket") if key in reply}
    return {"ok": True, "message": json.dumps(reply | blanked)}
