"""As much of the DNS format (RFC 1035) as it takes to answer one question with one address. Pure."""

import ipaddress
import struct

from msgspec import Struct

_HEADER = struct.Struct("!6H")
_TYPE_A, _CLASS_IN = 1, 1
_IS_ANSWER_OR_NOT_A_QUERY, _ANSWER_FLAGS, _NO_SUCH_NAME = 0xF800, 0x8580, 3
_POINTER_TO_THE_NAME = 0xC000 | _HEADER.size
_LIFETIME_SECONDS = 60


class Question(Struct, frozen=True):
    id: int
    name: str  # unchecked
    wants_ipv4: bool
    encoded: bytes


def parse(message: bytes) -> Question | None:
    if len(message) < _HEADER.size:
        return None
    number, flags, questions, *_ = _HEADER.unpack_from(message)
    labels, at = [], _HEADER.size
    while at < len(message) and 0 < (length := message[at]) < 64:
        labels.append(message[at + 1 : at + 1 + length].decode("latin-1"))
        at += 1 + length
    if flags & _IS_ANSWER_OR_NOT_A_QUERY or questions != 1 or at + 5 > len(message) or message[at]:
        return None
    wants_ipv4 = struct.unpack_from("!HH", message, at + 1) == (_TYPE_A, _CLASS_IN)
    return Question(number, ".".join(labels), wants_ipv4, message[_HEADER.size : at + 5])


def answer(question: Question, address: str | None) -> bytes:
    """With no address, the name does not exist. Otherwise it has that one, and no other record."""
    record = b""
    if address and question.wants_ipv4:
        record = struct.pack("!HHHIH", _POINTER_TO_THE_NAME, _TYPE_A, _CLASS_IN, _LIFETIME_SECONDS, 4)
        record += ipaddress.IPv4Address(address).packed
    flags = _ANSWER_FLAGS | (0 if address else _NO_SUCH_NAME)
    return _HEADER.pack(question.id, flags, 1, bool(record), 0, 0) + question.encoded + record
