"""Capability tokens: macaroons, signed with a key in the state directory."""

import hashlib
import hmac
import os
import time
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from pymacaroons import MACAROON_V2, Macaroon

from agent_run._policy.caveats import Caveat, Terms, read_caveats
from agent_run._policy.policy import HeldToken
from agent_run._sandbox.host.token_file import MAX_BYTES
from agent_run._state import minted
from agent_run._state.store import Store
from agent_run._text import storable
from agent_run.errors import PolicyError

MAX_CAVEATS = 32
_LOCATION, _FORMAT = "agent-run", b"1:"
_IF_DAMAGED = "Delete it, and mint every token anew"
_NOT_A_TOKEN = "this is not a token of agent-run's, or it was altered. Make one with: agent-ctl token mint"


class Token(Struct, frozen=True):
    id: str
    terms: Terms
    held: HeldToken | None  # None unless this host's key signed it


def mint(store: Store, caveat: Caveat) -> str:
    store.create()
    key = store.key("token", _IF_DAMAGED, create=True)
    os.makedirs(store.revoked, 0o700, exist_ok=True)
    identifier = _FORMAT + os.urandom(12).hex().encode()
    text = _extend(Macaroon(_LOCATION, identifier, key, version=MACAROON_V2), caveat)
    try:
        note(store, text)
    except OSError as error:
        raise store.unwritable(error) from None
    return text


def note(store: Store, text: str) -> None:
    """Put a token on the list, if it is this machine's."""
    if (token := open_token(store, text)).held:
        ceiling, terms = token.terms.ceilings[-1], token.terms
        grants = tuple(storable(str(grant)) for grant in ceiling.grants)
        about = minted.Minted(
            token.held.lineage, time.time(), terms.expires, grants, ceiling.workspace, terms.tenant
        )
        minted.record(store, about)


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


def open_token(store: Store | None, text: str) -> Token:
    macaroon = _parse(text)
    caveats = _caveats(macaroon)
    terms, lineage = read_caveats(caveats), []
    if key := store and store.key("token", _IF_DAMAGED):
        # Each signature on the way is that of an ancestor.
        again = Macaroon(_LOCATION, macaroon.identifier_bytes, key, version=MACAROON_V2)
        for caveat in caveats:
            lineage.append(_id_of(again.add_first_party_caveat(caveat)))
        if not hmac.compare_digest(again.signature_bytes, macaroon.signature_bytes):
            lineage = []
    return Token(_id_of(macaroon), terms, HeldToken(tuple(lineage), terms.expires) if lineage else None)


def verify(store: Store, text: str) -> tuple[Terms, HeldToken]:
    token = open_token(store, text)
    if token.held is None:
        raise PolicyError(
            f"the token was altered, or was not minted with the key in {store.root}. "
            "Make one with: agent-ctl token mint"
        )
    return token.terms, token.held


def _parse(text: str) -> Macaroon:
    text = "".join(text.split()).rstrip("=")  # mail and terminals wrap long lines
    if not text:
        raise PolicyError("the token is empty. Make one with: agent-ctl token mint")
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
