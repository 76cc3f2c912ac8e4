"""Revoked tokens. Each is an empty file, so that revoking needs no free block. Unreadable means revoked."""

import os
import time

from agent_run._policy.lifecycle.model import Cause
from agent_run._policy.policy import HeldToken
from agent_run._state import slots
from agent_run._state.history.events import timestamp
from agent_run._state.store import Store
from agent_run.errors import STOPPED_BY_OPERATOR, describe


def cause(code: str, reason: str, actor: str | None = None) -> Cause:
    return Cause("revoked", code, slots.clip(reason), STOPPED_BY_OPERATOR, actor)


def record(store: Store, token_id: str) -> None:
    os.makedirs(store.revoked, 0o700, exist_ok=True)
    os.close(os.open(f"{store.revoked}/{token_id}", os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o600))


def sync(store: Store) -> None:
    with slots.opened(store.revoked, os.O_RDONLY) as descriptor:
        slots.sync(descriptor)


def standing(store: Store, token: HeldToken) -> Cause | None:
    """Why it is no longer good."""
    for token_id in token.lineage:
        try:
            os.lstat(f"{store.revoked}/{token_id}")
        except FileNotFoundError:
            continue
        except OSError as error:
            return cause("revoked", f"the list of revoked tokens cannot be read ({describe(error)})")
        return cause("revoked", f"the token {token_id} was revoked")
    if time.time() >= token.expires:
        return cause("expired", f"the token {token.lineage[-1]} expired at {timestamp(token.expires)[:19]}Z")
    return None
