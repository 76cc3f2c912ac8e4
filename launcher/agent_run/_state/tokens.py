"""Capability tokens: macaroons, signed with a key in the state directory."""

from __future__ import annotations

import hashlib
import hmac
import os
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from pymacaroons import MACAROON_V2, Macaroon

from agent_run._policy.caveats import Caveat, Terms, read_caveats
from agent_run._policy.terms import HeldToken
from agent_run._sandbox.host.token_file import MAX_BYTES
from agent_run._state import revocations, slots
from agent_run._state.actions.finishing import settle
from agent_run._state.actions.stopping import Report, kill_runs
from agent_run._state.history.events import Entry, event
from agent_run._state.history.history import History
from agent_run._state.live.run import live_records
from agent_run._state.store import Store
from agent_run.errors import Error, PolicyError, describe

MAX_CAVEATS = 32
_LOCATION, _FORMAT = "agent-run", b"1:"
_KEY_BYTES = 32
_NOT_A_TOKEN = "this is not a token of agent-run's, or it was altered. Make one with: agent-ctl token mint"


class Token(Struct, frozen=True):
    id: str
    terms: Terms
    held: HeldToken | None  # None unless this host's key signed it


def mint(state: Store, caveat: Caveat) -> str:
    state.create()
    try:
        os.makedirs(state.revoked, 0o700, exist_ok=True)
        if not os.path.lexists(state.token_key):
            slots.create(state.token_key, os.urandom(_KEY_BYTES), durable=True)
    except OSError as error:
        raise state.unwritable(error) from None
    identifier = _FORMAT + os.urandom(12).hex().encode()
    return _extend(Macaroon(_LOCATION, identifier, _key(state), version=MACAROON_V2), caveat)


def attenuate(text: str, caveat: Caveat) -> str:
    return _extend(_parse(text), msgspec.structs.replace(caveat, nonce=os.urandom(8).hex()))


def _extend(macaroon: Macaroon, caveat: Caveat) -> str:
    try:
        macaroon.add_first_party_caveat(msgspec.json.encode(caveat))
    except UnicodeEncodeError:
        raise PolicyError("a token holds only UTF-8 text. Rename the path that is not") from None
    text: str = macaroon.serialize()
    read_caveats(_caveats(_parse(text)))
    return text


def open_token(state: Store | None, text: str) -> Token:
    macaroon = _parse(text)
    caveats = _caveats(macaroon)
    terms, lineage = read_caveats(caveats), []
    if key := state and _key(state):
        # Each signature on the way is that of an ancestor.
        again = Macaroon(_LOCATION, macaroon.identifier_bytes, key, version=MACAROON_V2)
        for caveat in caveats:
            lineage.append(_id_of(again.add_first_party_caveat(caveat)))
        if not hmac.compare_digest(again.signature_bytes, macaroon.signature_bytes):
            lineage = []
    return Token(_id_of(macaroon), terms, HeldToken(tuple(lineage), terms.expires) if lineage else None)


def verify(state: Store, text: str) -> tuple[Terms, HeldToken]:
    token = open_token(state, text)
    if token.held is None:
        raise PolicyError(
            f"the token was altered, or was not minted with the key in {state.root}. "
            "Make one with: agent-ctl token mint"
        )
    return token.terms, token.held


def revoke(state: Store, journal: History, text: str, actor: str, reason: str) -> tuple[str, bool, Report]:
    """Record, then scan, then kill, then log. Returns its id, and whether later launches are refused."""
    token_id, problems = verify(state, text)[1].lineage[-1], []
    try:
        revocations.record(state, token_id)
    except OSError as error:
        problems.append(
            f"the revocation could not be written ({describe(error)}), so THE TOKEN STILL LAUNCHES"
        )
    holders = [r for r in live_records(state) if (held := r.identity.held_token) and token_id in held.lineage]
    cause = revocations.cause("revoked", f"the token {token_id} was revoked: {reason}", actor)
    report = kill_runs(state, holders, cause)
    report.problems += problems
    if not problems:
        revocations.sync(state)
        logged = event("token-revoked", None, "revoked", cause.reason, actor=actor, token=token_id)
        journal.append([Entry(f"revoked:{token_id}", logged)])
    report.problems += settle(state, journal, report.stopped)
    return token_id, not problems, report


def _key(state: Store) -> bytes | None:
    try:
        with open(state.token_key, "rb") as file:
            key = file.read(_KEY_BYTES + 1)
    except FileNotFoundError:
        return None
    if len(key) != _KEY_BYTES:
        raise Error(f"{state.token_key} is damaged. Delete it, and mint every token anew")
    return key


def _parse(text: str) -> Macaroon:
    text = "".join(text.split()).rstrip("=")  # mail and terminals wrap long lines
    if len(text) > MAX_BYTES:
        raise PolicyError(f"the token is over the limit of {MAX_BYTES >> 10} KiB. Mint one with fewer grants")
    try:
        macaroon = Macaroon.deserialize(text)
        is_sound = macaroon.serialize() == text and macaroon.location == _LOCATION
    except Exception:  # the library raises all kinds
        is_sound = False
    if not is_sound or macaroon.version != MACAROON_V2:
        raise PolicyError(_NOT_A_TOKEN)
    if not macaroon.identifier_bytes.startswith(_FORMAT):
        raise PolicyError("the token is of a format that this version does not know. Upgrade agent-run")
    if len(macaroon.caveats) > MAX_CAVEATS:
        raise PolicyError(f"the token is over the limit of {MAX_CAVEATS} caveats. Mint a new one")
    return macaroon


def _caveats(macaroon: Macaroon) -> Sequence[bytes]:
    if any(not caveat.first_party() or caveat.location for caveat in macaroon.caveats):
        raise PolicyError("the token has a third party's caveat, which agent-run cannot check. Leave it out")
    return [caveat.caveat_id_bytes for caveat in macaroon.caveats]


def _id_of(macaroon: Macaroon) -> str:
    return hashlib.sha256(b"agent-run token id " + macaroon.signature_bytes).hexdigest()[:24]
