"""The tokens that this machine has minted, narrowed, seen at a launch, or revoked."""

import contextlib
import math
import re
from collections import Counter
from typing import Any

from agent_run._policy.policy import HeldToken
from agent_run._sandbox.host.files import entries
from agent_run._state import minted, revocations
from agent_run._state.history.events import timestamp
from agent_run._state.store import Store
from agent_run._text import quoted
from agent_run.errors import Error

ID_LENGTH = 24


def is_id(text: str) -> bool:
    """Or enough of the start of one."""
    return bool(re.fullmatch(f"[0-9a-fA-F]{{6,{ID_LENGTH}}}", text))


def known(store: Store) -> list[dict[str, Any]]:
    """Oldest first. Of a token that was not made here, or was made by an older release, less is known."""
    about, live = minted.read_all(store), Counter[str]()
    held = {token_id: HeldToken(one.lineage, one.expires) for token_id, one in about.items() if one}
    for token in filter(None, (record.identity.held_token for record in store.runs.records())):
        live.update(token.lineage)
        held.setdefault(token.lineage[-1], token)
    others = [*about, *live, *(one.name for one in entries(store.revoked)), *_used(store)]

    def described(token_id: str) -> dict[str, Any]:
        token, one = held.get(token_id), about.get(token_id)
        cause = revocations.standing(store, token or HeldToken((token_id,), math.inf))
        return {
            "id": token_id,
            "status": cause.code if cause else "valid" if token else "unknown",
            "minted": timestamp(one.time) if one else None,
            "expires": timestamp(token.expires) if token else None,
            "ancestors": token.lineage[:-1] if token else None,
            "live_runs": live[token_id],
        } | {name: getattr(one, name, None) for name in ("grants", "workspace", "tenant")}

    return sorted(map(described, {*held, *others}), key=lambda one: (one["minted"] or "", one["id"]))


def _used(store: Store) -> set[str]:
    with contextlib.suppress(Error, OSError):  # a revocation must not depend on history
        return {view.token for view in store.history.for_reading().runs_holding(['"token":"']) if view.token}
    return set()


def find(store: Store, reference: str) -> tuple[str, bool]:
    """The whole id, and whether this machine has come across the token."""
    if not is_id(reference):
        raise Error(f"{quoted(reference)} is not a token's id. See: agent-ctl token list")
    start = reference.lower()
    live = (record.identity.held_token for record in store.runs.scan_thoroughly()[0])
    ids = {*minted.read_all(store), *(one for token in filter(None, live) for one in token.lineage)}
    ids |= {one.name for one in entries(store.revoked)}
    matches = [one for one in (ids if start in ids else ids | _used(store)) if one.startswith(start)]
    if len(matches) == 1 or len(start) == ID_LENGTH:
        return matches[0] if matches else start, bool(matches)
    problem = "more than one token's id" if matches else "no file is called that, and no token's id"
    raise Error(f"{problem} starts with {quoted(reference)}. See: agent-ctl token list")
