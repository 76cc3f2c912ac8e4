"""Finding fields in a body: JSON, a form, or a form with files."""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection
from urllib.parse import quote_plus, unquote_plus

import msgspec
from msgspec import Raw

from agent_run._policy.rules.reading import METHOD_FIELDS, Request, Unclear, refuse_overrides

_FORMS = ("application/x-www-form-urlencoded", "")  # some servers take a body with no type for one
_MAX_ITEMS = 1_000_000  # so that reading a body takes a bounded amount of memory
_MAX_PARTS = 1000
_CHARSET = r"(?: *; *charset=[\w-]+)?"
_BOUNDARY = re.compile(rf'(?i)multipart/[a-z-]+{_CHARSET} *; *boundary=("?)([^";,\\]+)\1{_CHARSET}')
_DISPOSITION = re.compile(rb'(?i)content-disposition: *form-data; *name=("?)([^";\\]+)\1(; *filename.*|)')
_ODD_LINE = re.compile(rb"(?i)^\s|[\r\n]|^content-transfer-encoding: *+(?![78]bit|binary)")


class _Key:
    """No two are equal, so an object that is decoded with these keeps a key that it has twice."""

    def __init__(self, _: type, name: str) -> None:
        self.name = name.casefold()  # as Go reads JSON


_decode_object = msgspec.json.Decoder(dict[_Key, Raw], dec_hook=_Key).decode
_decode_list = msgspec.json.Decoder(list[Raw]).decode


def is_json(request: Request) -> bool:
    """Many servers read a body as JSON whatever its type is said to be."""
    start = request.body_start(64).lstrip(b" \t\r\n\0\xef\xbb\xbf\xfe\xff")
    is_blank = not start and bool(request.body_start(1))
    return start.startswith((b"{", b"[", b"/")) or is_blank or (bool(start) and "json" in request.media_type)


def json_of(request: Request) -> Raw:
    data = request.body()
    if re.search(r"(?i)charset=(?!\"?(utf-?8|us-ascii)\"?\s*(;|$))", request.header("content-type")):
        raise Unclear("its body is not in UTF-8")
    _check_size(data)
    return Raw(data.strip(b" \t\r\n"))


def _check_size(data: bytes) -> None:
    if len(data) > 2 * _MAX_ITEMS and data.count(b",") > _MAX_ITEMS:
        raise Unclear("its body has too many items to be checked", 413)


def members(raw: Raw, wanted: Collection[str]) -> dict[str, Raw]:
    """Those of an object's members. Servers differ in which of two with one name they take."""
    try:
        pairs = [(key.name, value) for key, value in _decode_object(raw).items()]
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise Unclear("its body is not the JSON that was expected") from None
    refuse_overrides([name for name, _ in pairs])
    found: dict[str, Raw] = {}
    for name, value in (pair for pair in pairs if pair[0] in wanted):
        if name in found:
            raise Unclear(f"its body has the key {name} twice")
        found[name] = value
    return found


def items(raw: Raw) -> list[Raw]:
    """Those of a list. Anything else is its own only item."""
    try:
        return _decode_list(raw) if first_byte(raw) == b"[" else [raw]
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise Unclear("its body is not the JSON that was expected") from None


def first_byte(raw: Raw) -> bytes:
    return bytes(memoryview(raw)[:1])


def text(raw: Raw, name: str) -> str | None:
    try:
        return msgspec.json.decode(raw, type=str | None)
    except (ValueError, msgspec.DecodeError):
        raise Unclear(f"its {name} is not text") from None


def form_values(request: Request, name: str) -> list[str]:
    """What a server that reads the body as a form finds under this name."""
    if request.media_type.startswith("multipart/"):
        return _part_values(request, name)
    if request.media_type not in _FORMS:
        return []
    found = itertools.islice(_field(name).finditer(b"&" + request.body()), 2)  # more would tell nothing new
    return [unquote_plus(match[1].decode(errors="replace")) for match in found]


@functools.cache
def _field(name: str) -> re.Pattern[bytes]:
    """Any letter may be escaped, and some servers drop spaces and brackets around a name."""
    letters = "".join(f"(?:{re.escape(quote_plus(c))}|%{ord(c):02x}|%{ord(c.upper()):02x})" for c in name)
    padding = r"(?:[ +\[\]]|%20|%5b|%5d)*+"
    return re.compile(f"(?i)[&;]{padding}{letters}{padding}=([^&]{{0,1000}})".encode())


def _part_values(request: Request, name: str) -> list[str]:
    if not (match := _BOUNDARY.fullmatch(request.header("content-type"))):
        raise Unclear("its form has no plain boundary")
    data, boundary = request.body(), b"--" + match[2].encode("latin-1")
    found = itertools.islice(re.finditer(re.escape(boundary), data), _MAX_PARTS + 2)
    starts = [one.end() for one in found]
    if len(starts) > _MAX_PARTS + 1:
        raise Unclear(f"its form is over the limit of {_MAX_PARTS} parts", 413)
    if not data.lstrip(b"\r\n").startswith(boundary) or data[starts[-1] :].rstrip(b"\r\n") != b"--":
        raise Unclear("its form has text before its first part or after its last")
    values = []
    for start, following in itertools.pairwise(starts):
        end = following - len(boundary) - 2
        head_end = data.find(b"\r\n\r\n", start, min(end + 2, start + 8192))
        if head_end < 0 or data[start : start + 2] != b"\r\n" or data[end : end + 2] != b"\r\n":
            raise Unclear("a part of its form is malformed")
        if _part_name(data[start + 2 : head_end], request) == name:
            values.append(data[head_end + 4 : min(end, head_end + 1004)].decode(errors="replace"))
    return values


def _part_name(head: bytes, request: Request) -> str:
    lines = head.split(b"\r\n")
    dispositions = [line for line in lines if b"content-disposition" in line.lower()]
    if not dispositions and request.media_type != "multipart/form-data":
        return ""
    match = _DISPOSITION.fullmatch(dispositions[0]) if len(dispositions) == 1 else None
    if not match or any(map(_ODD_LINE.search, lines)) or re.search(rb"(?i);\s*name", match[3]):
        raise Unclear("a part of its form has no plain name")
    return unquote_plus(match[2].decode(errors="replace")).strip(" []").casefold()


def refuse_override_in_body(request: Request) -> None:
    """Rails and others let a form's `_method` turn a POST into a DELETE. Laravel reads JSON so too."""
    if request.method != "POST":
        return
    refuse_overrides([name for name in METHOD_FIELDS if form_values(request, name)])
    # Such a server does not inflate a body, and takes one that is not a JSON object for an empty one.
    if "json" in request.header("content-type").lower() and not request.is_compressed:
        data = request.body()
        if b'_method"' in data or any(b"\\u00%d" % digit in data for digit in (5, 6, 7)):
            with contextlib.suppress(msgspec.DecodeError):
                refuse_overrides(_names_at_the_top(data))


def _names_at_the_top(data: bytes) -> list[str]:
    _check_size(data)
    try:
        return [key.name for key in _decode_object(data)]
    except (UnicodeError, RecursionError):
        raise Unclear("its body is not the JSON that was expected") from None


def refuse_repeated_keys(request: Request) -> None:
    """For a body that a person approves. They would see the first value, and most servers take the last."""
    import json

    def check(pairs: list[tuple[str, object]]) -> None:
        if len({name for name, _ in pairs}) < len(pairs):
            raise Unclear("it needs approval, and its body has a key twice")

    if is_json(request):
        _check_size(data := request.body())
        try:
            with contextlib.suppress(ValueError):  # it may be any other text
                json.loads(data, object_pairs_hook=check, parse_int=str, strict=False)
        except RecursionError:
            raise Unclear("its body nests too deeply") from None
