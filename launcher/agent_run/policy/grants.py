"""The grant vocabulary."""

from __future__ import annotations

from msgspec import Struct

from agent_run.errors import PolicyError, Unenforceable
from agent_run.text import quoted, suggestion

PLAIN = ("workspace_rw", "subprocess", "network")
WITH_PATH = ("read", "write", "socket")
_RESERVED = ("secret", "delegate")


class Grant(Struct, frozen=True):
    kind: str
    path: str | None = None

    def __str__(self) -> str:
        return self.kind if self.path is None else f"{self.kind}:{self.path}"


def parse_grants(text: str) -> list[Grant]:
    """One `--grant` value. Commas separate grants until one takes an argument, which may hold commas."""
    head, colon, argument = text.partition(":")
    *plain, last = head.split(",")
    return [*(_grant(name, None) for name in plain), _grant(last, argument if colon else None)]


def _grant(name: str, argument: str | None) -> Grant:
    kind = name.strip().lower().replace("-", "_")
    if not kind:
        raise PolicyError(f"a grant is empty. Name one of: {', '.join(PLAIN)}, read:PATH, write:PATH")
    if kind in WITH_PATH:
        if not argument or not argument.strip():
            raise PolicyError(f"the grant {kind} needs a path. Write: {kind}:PATH")
        return Grant(kind, argument.lstrip())
    if kind in _RESERVED:
        raise Unenforceable(f"this version cannot enforce the grant {kind}. Remove it")
    if kind not in PLAIN:
        nearest = suggestion(kind, [*PLAIN, *(f"{known}:PATH" for known in WITH_PATH)])
        raise PolicyError(f"unknown grant {quoted(name)}. Did you mean {nearest}?")
    if argument is None:
        return Grant(kind)
    if kind != "network":
        raise PolicyError(f"the grant {kind} takes no argument. Write: {kind}")
    if not argument.strip():
        raise PolicyError("the grant network: names no host. Remove it, or write network for every host")
    raise Unenforceable(
        f"this version cannot limit the network to {quoted(argument)}. "
        "Remove the grant, or write network for every host"
    )
