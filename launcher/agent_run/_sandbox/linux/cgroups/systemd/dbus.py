"""As much of the D-Bus wire format as it takes to start a scope. Nothing here does I/O.

Importing a D-Bus library would add a tenth to every launch from a login.
"""

import struct
from collections.abc import Mapping
from typing import Any

ERROR, SIGNAL = 3, 4
Variant = tuple[str, Any]  # a signature, and a value of that type

_METHOD_CALL = 1
_PATH, _INTERFACE, _MEMBER, _DESTINATION, _SIGNATURE = 1, 2, 3, 6, 8
_FIXED_HEADER_BYTES = 16
_NUMBERS = {"y": "<B", "b": "<I", "u": "<I", "t": "<Q"}


def start_transient_unit(name: str, properties: Mapping[str, Variant]) -> bytes:
    body = bytearray()
    _put(body, "s", name)
    _put(body, "s", "fail")
    _put(body, "a(sv)", properties.items())
    _put(body, "a(sa(sv))", ())
    fields = {
        _PATH: ("o", "/org/freedesktop/systemd1"),
        _INTERFACE: ("s", "org.freedesktop.systemd1.Manager"),
        _MEMBER: ("s", "StartTransientUnit"),
        _DESTINATION: ("s", "org.freedesktop.systemd1"),
        _SIGNATURE: ("g", "ssa(sv)a(sa(sv))"),
    }
    header = bytearray(struct.pack("<cBBBII", b"l", _METHOD_CALL, 0, 1, len(body), 1))
    _put(header, "a(yv)", fields.items())
    _align(header, 8)
    return bytes(header + body)


def _put(out: bytearray, signature: str, value: Any) -> None:
    if layout := _NUMBERS.get(signature):
        _align(out, struct.calcsize(layout))
        out += struct.pack(layout, value)
    elif signature in ("s", "o", "g"):
        _put(out, "y" if signature == "g" else "u", len(text := value.encode()))
        out += text + b"\0"
    elif signature == "v":
        _put(out, "g", value[0])
        _put(out, *value)
    elif signature[0] == "(":  # of members that each take one letter
        _align(out, 8)
        for letter, member in zip(signature[1:-1], value, strict=True):
            _put(out, letter, member)
    else:
        _put(out, "u", 0)
        length_at = len(out) - 4
        _align(out, 8 if signature[1] in "(t" else 1)  # this padding does not count, even when it is empty
        start = len(out)
        for element in value:
            _put(out, signature[1:], element)
        struct.pack_into("<I", out, length_at, len(out) - start)


def _align(out: bytearray, size: int) -> None:
    out += bytes(-len(out) % size)


def take_message(received: bytearray) -> tuple[int, bytes, bytes] | None:
    """Removes the first message, if it is whole, and returns its type, header fields and body."""
    if len(received) < _FIXED_HEADER_BYTES:
        return None
    kind, body_length, fields_length = struct.unpack_from("<xBxxI4xI", received)
    start = _FIXED_HEADER_BYTES + fields_length + -fields_length % 8
    if len(received) < start + body_length:
        return None
    message = bytes(received[: start + body_length])
    del received[: len(message)]
    return kind, message[_FIXED_HEADER_BYTES:start], message[start:]


def first_string(body: bytes) -> str:
    return body[4:].partition(b"\0")[0].decode(errors="replace")
