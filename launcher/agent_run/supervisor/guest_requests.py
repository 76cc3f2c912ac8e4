"""What a run may ask of its supervisor. docs/guest.md gives the same as JSON."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Struct

Word = Annotated[str, Meta(pattern="^[^\\x00]*$")]
Command = Annotated[list[Word], Meta(min_length=1)]


class _Request(Struct, tag_field="op", tag=str.lower, forbid_unknown_fields=True):
    pass


class Delegate(_Request):
    command: Command
    options: dict[str, Any] = {}
    cwd: Word = ""


Request = Delegate
