"""What is known of each token that was made here. It holds nothing that a launch could present."""

import contextlib
import os
from typing import Literal

import msgspec

from agent_run._sandbox.host.files import entries
from agent_run._state import slots
from agent_run._state.store import Store


class Minted(msgspec.Struct, frozen=True):
    lineage: tuple[str, ...]  # its own id is the last
    time: float
    expires: float
    grants: tuple[str, ...]
    workspace: str | None
    tenant: str | None
    version: Literal[1] = 1


def record(store: Store, token: Minted) -> None:
    os.makedirs(store.minted, 0o700, exist_ok=True)
    slots.create(f"{store.minted}/{token.lineage[-1]}", msgspec.json.encode(token), durable=True)


def read_all(store: Store) -> dict[str, Minted | None]:
    """By id. One whose file is damaged, or from a newer release, is None."""
    found = (one.name for one in entries(store.minted) if "." not in one.name)
    return {token_id: _read(f"{store.minted}/{token_id}") for token_id in found}


def _read(path: str) -> Minted | None:
    unreadable = (OSError, ValueError, msgspec.DecodeError, RecursionError)
    with contextlib.suppress(*unreadable), open(path, "rb") as file:
        return msgspec.json.decode(file.read(), type=Minted)
    return None


def forget_expired(store: Store, before: float) -> None:
    old = (token_id for token_id, one in read_all(store).items() if one and one.expires < before)
    slots.remove(*(f"{store.minted}/{token_id}" for token_id in old))
