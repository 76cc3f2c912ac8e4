"""What passes through the broker."""

import base64
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from agent_run._remote.local import Action
from agent_run._remote.looking import Query
from agent_run._sandbox.host.account import actor
from agent_run._state.switch import Scope
from agent_run._text import shorten

SWITCH_BUCKET, MACHINES_BUCKET, EVENTS_STREAM = "agent-run-switch", "agent-run-machines", "agent-run-events"
ASK, EVENTS = "agent-run.v1.ask", "agent-run.v1.events"
Label = Annotated[str, Meta(min_length=1, max_length=128)]
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)  # what decoding a message can raise


def token(text: str) -> str:
    """Any name as one word of a subject or a key, with no wildcard in it."""
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


def subject_of(host: str) -> str:
    return f"{ASK}.{token(host)}"


class Order(Struct, frozen=True, kw_only=True):
    """The wanted state of one scope. The highest serial stands, so one that is sent again changes nothing."""

    version: Literal[1] = 1
    serial: int
    kind: Literal["global", "agent", "tenant"]
    value: Label | None = None
    state: Literal["off", "draining", "on"]
    actor: Label
    reason: str | None = None

    @property
    def scope(self) -> Scope:
        return Scope(self.kind, None if self.kind == "global" else self.value, "fleet")

    @property
    def key(self) -> str:
        return key_of(self.scope)


def new_order(serial: int, scope: Scope, state: str, actor: str, reason: str | None) -> Order:
    fields = {"serial": serial, "kind": scope.kind, "value": scope.value, "state": state}
    return msgspec.convert(fields | {"actor": actor, "reason": reason}, Order)


def actor_on(host: str) -> str:
    return shorten(f"{actor()} on {host}", 128)


def key_of(scope: Scope) -> str:
    return "global" if scope.kind == "global" else f"{scope.kind}.{token(scope.value or '')}"


def read_order(data: bytes | str | None) -> Order | None:
    try:
        order = msgspec.json.decode(data or b"", type=Order)
    except UNREADABLE:
        return None
    return order if order.kind == "global" or order.value else None


def read_orders(texts: Iterable[str]) -> dict[str, Order]:
    """By key, without those that cannot be read."""
    return {order.key: order for order in filter(None, map(read_order, texts))}


def subject_of_order(key: str) -> str:
    return f"$KV.{SWITCH_BUCKET}.{key}"


class Member(Struct, frozen=True):
    host: Label
    machine: str


class _Question(Struct, frozen=True, tag_field="op", tag=str.lower):
    pass


class Confirm(_Question, frozen=True):
    """Only a hint to read the bucket, which alone says what is wanted."""

    key: str
    serial: int


class Snapshot(_Question, frozen=True):
    with_history: bool = False


class Output(_Question, frozen=True):
    """As the dashboard of 759fade asks for it."""

    run: str


class Look(_Question, frozen=True):
    query: Query


class Part(_Question, frozen=True):
    """Of an answer that was too large for one message. The reply is its bytes."""

    answer: str
    offset: int


class Ticket(_Question, frozen=True):
    pass


class Act(_Question, frozen=True):
    ticket: str  # good once
    action: Action
    actor: Label


WholeQuestion = Confirm | Snapshot | Output | Look | Ticket | Act
Question = WholeQuestion | Part
