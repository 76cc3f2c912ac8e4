"""A request as its upstream will read it. One that servers read in different ways is refused."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol
from urllib.parse import parse_qsl, unquote

MAX_PATH_LENGTH = 4096
_OVERRIDING_HEADERS = (
    "x-http-method-override", "x-http-method", "x-method-override", "x-original-method", "x-original-url",
    "x-original-uri", "x-rewrite-url",
)  # fmt: skip
METHOD_FIELDS = ("_method", ".method")  # PHP reads the second as the first
_OVERRIDING_PARAMETERS = (*METHOD_FIELDS, "$method", "$httpmethod", "$httpheaders", *_OVERRIDING_HEADERS)
_ODD_IN_A_PATH = {
    r"(?i)%(2f|5c)": "an encoded slash",
    r"%(?![0-9A-Fa-f]{2})": "a % that starts no escape",
    r"//": "an empty segment",
}
_ODD_ONCE_DECODED = {
    r"/\.+(/|$)": "a dot segment",
    r"%[0-9A-Fa-f]{2}": "an escape within an escape",
    r"[\\;?#]": "a backslash, a semicolon, a ? or a #",
    r"/ |[ .](/|$)": "a segment that starts with a space, or ends with a space or a dot",
}


class Unclear(Exception):
    """Rules cannot be applied to this request. The text holds nothing from it."""

    def __init__(self, reason: str, status: int = 400) -> None:
        super().__init__(reason)
        self.status = status


class Body(Protocol):
    def start(self, size: int) -> bytes: ...
    def whole(self) -> bytes | None: ...


class Request:
    def __init__(self, method: str, target: str, headers: Sequence[tuple[str, str]], body: Body) -> None:
        """`target` is beneath the upstream. The headers' names are in lower case. Raises Unclear."""
        self.method, self.target, self._body = method, target, body
        self._headers = [(name.replace("_", "-"), value) for name, value in headers]
        raw_path, _, query = target.partition("?")
        self.path = _plain_path(raw_path)
        self.parameters = parameters_of(query)
        if not re.fullmatch("[A-Z-]{1,20}", method):
            raise Unclear("its method is not a word in capitals")
        for name in (name for name, _ in self._headers if name in _OVERRIDING_HEADERS):
            raise Unclear(f"its header {name} would override its method or path")
        refuse_overrides([name for name, _ in self.parameters])

    def header(self, name: str) -> str:
        values = [value for key, value in self._headers if key == name]
        if len(values) > 1:
            raise Unclear(f"it has {name} twice")
        return values[0] if values else ""

    @cached_property
    def media_type(self) -> str:
        return re.split("[;,]", self.header("content-type"))[0].strip().lower()

    @property
    def is_compressed(self) -> bool:
        return self.header("content-encoding").lower() not in ("", "identity")

    def body_start(self, size: int) -> bytes:
        return self._plain(self._body.start(size))

    def body(self) -> bytes:
        if (data := self._body.whole()) is None:
            raise Unclear("its body is too large to be checked", 413)
        return self._plain(data)

    def _plain(self, data: bytes) -> bytes:
        if data and self.is_compressed:
            raise Unclear("its body is compressed, so it cannot be checked", 415)
        return data


def _plain_path(raw: str) -> str:
    """Decoded, and with no slash at its end. So the top is the empty text."""
    if len(raw) > MAX_PATH_LENGTH:
        raise Unclear(f"its path is over the limit of {MAX_PATH_LENGTH} characters", 414)
    path = unquote(raw, errors="surrogateescape")
    for text, oddities in ((raw, _ODD_IN_A_PATH), (path, _ODD_ONCE_DECODED)):
        for pattern in (pattern for pattern in oddities if re.search(pattern, text)):
            raise Unclear(f"its path has {oddities[pattern]}")
    if not path.isprintable():
        raise Unclear("its path has a control character, or is not UTF-8")
    return path.removesuffix("/")


def parameters_of(query: str) -> list[tuple[str, str]]:
    """With names in lower case. Some servers also start a parameter at a semicolon, so those count too."""
    found = parse_qsl(query, keep_blank_values=True)
    after_semicolons = (part for pair in query.split("&") for part in pair.split(";")[1:] if "=" in part)
    found += [pair for part in after_semicolons for pair in parse_qsl(part, keep_blank_values=True)]
    return [(name.strip(" []").casefold(), value) for name, value in found]


def refuse_overrides(names: Sequence[str]) -> None:
    for name in (name for name in _OVERRIDING_PARAMETERS if name in names):
        raise Unclear(f"its parameter {name} would override its method")
