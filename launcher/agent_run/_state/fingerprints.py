"""Telling whether a credential is the one that a run was launched with, without storing it."""

from __future__ import annotations

import hmac
import os
from collections.abc import Mapping

from agent_run._state.store import Store

_FORMAT = "1:"


def of(store: Store, credentials: Mapping[str, str]) -> dict[str, str]:
    """They are keyed, so a copy of the history is no help in guessing a value."""
    key = (
        store.key("fingerprint", "Delete it; resuming then takes --allow-changed-secrets", create=True) or b""
    )
    return {
        name: _FORMAT + hmac.digest(key, os.fsencode(f"{name}={value.strip()}"), "sha256")[:16].hex()
        for name, value in credentials.items()
    }
