"""Parts of a Policy that most runs lack. The code that reads them is loaded only on need."""

from __future__ import annotations

from msgspec import Struct

from agent_run._policy.grants import Grant


class Budget(Struct, frozen=True):
    key: str
    limit: float
    window: float | None = None  # seconds


class Route(Struct, frozen=True):
    """Where a secret goes. None stands for "not said in this layer"."""

    name: str
    upstream: str | None = None
    header: str | None = None
    base_url_env: str | None = None


class Price(Struct, frozen=True):
    """In US dollars for a million tokens."""

    model: str
    input: float
    output: float
    cache_read: float
    cache_write: float


class Ceiling(Struct, frozen=True):
    """The most that a token, or a parent, lets a run reach."""

    workspace: str
    grants: tuple[Grant, ...]


class HeldToken(Struct, frozen=True):
    """Enough to know that a token has been revoked or has expired, and nothing to present it with."""

    lineage: tuple[str, ...]  # its ancestors' ids, and then its own
    expires: float
