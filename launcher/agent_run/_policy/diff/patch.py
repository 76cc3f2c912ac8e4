"""One change, in the format of `git diff`. What that cannot express is a line that patch tools ignore."""

import hashlib
import re
import stat
from collections.abc import Iterator

from msgspec import Struct

from agent_run._policy.diff import lines
from agent_run._policy.snapshots.model import Entry
from agent_run._text import printable, size

MAX_SHOWN_BYTES = 4 << 20
# What a terminal would act on, or could show as something else: control characters, bidi marks, stray bytes.
_UNSAFE = re.compile(
    "[\0-\x08\x0b\x0e-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\udc80-\udcff]|\r(?!\n)"
)
_NOUNS = {"directory": "folder", "fifo": "FIFO"}
_LINK_MODE, _FILE_MODE, _PROGRAM_MODE = 0o120000, 0o100644, 0o100755


class Side(Struct, frozen=True):
    entry: Entry
    content: bytes | None  # of a file or a link. None if it is not to be had


class Patch(Struct, frozen=True):
    text: bytes
    summary: str  # as for --stat
    is_exact: bool = True  # if not, its lines were spelled out for a terminal, and will not apply


def patch_for(name: str, old: Side | None, new: Side | None, *, is_secret: bool, is_raw: bool) -> Patch:
    """With `is_raw`, contents are given as they are, even those that a terminal would act on."""
    if old and new and old.entry.kind != new.entry.kind:
        gone = patch_for(name, old, None, is_secret=is_secret, is_raw=is_raw)
        come = patch_for(name, None, new, is_secret=is_secret, is_raw=is_raw)
        summary = f"a {_noun(old)} became a {_noun(new)}"
        return Patch(gone.text + come.text, summary, gone.is_exact and come.is_exact)
    sides = [side for side in (old, new) if side]
    verb, modes = "modified" if old and new else "added" if new else "deleted", _mode_change(old, new)
    if sides[0].entry.kind not in ("file", "link"):
        summary = ", ".join(filter(None, (_noun(sides[0]), modes)))
        return Patch(remark(f"{verb} {name} ({summary})"), summary)
    if old and new and old.entry.ref and old.entry.ref == new.entry.ref:
        header = _header(name, old, new) if _git_mode(old) != _git_mode(new) else b""
        summary = modes or "its owner or its hard links"
        return Patch(remark(f"modified {name} ({summary})") + header, summary)
    if why := _why_not_shown(sides, is_secret):
        summary = ", ".join(filter(None, (why, modes)))
        if why.startswith("binary"):
            return Patch(b"Binary files %s and %s differ\n" % _labels(name, old, new), summary)
        return Patch(remark(f"{verb} {name} ({summary})"), summary)
    return _text_patch(name, old, new, modes, is_raw)


def remark(text: str) -> bytes:
    return f"# {printable(text)}\n".encode()


def _why_not_shown(sides: list[Side], is_secret: bool) -> str | None:
    if is_secret:
        return "a secret, so not shown"
    sizes = " -> ".join(size(side.entry.size) for side in sides)
    if any(side.entry.size > MAX_SHOWN_BYTES for side in sides):
        return f"{sizes}, too large to show"
    if any(side.content is None for side in sides):
        return f"{sizes}, contents not kept"
    return f"binary, {sizes}" if any(b"\0" in _content(side) for side in sides) else None


def _text_patch(name: str, old: Side | None, new: Side | None, modes: str, is_raw: bool) -> Patch:
    before, after = lines.split(_content(old)), lines.split(_content(new))
    edits = lines.edits(before, after)
    added = sum(edit.new_end - edit.new_start for edit in edits)
    summary = f"+{added} -{added + len(before) - len(after)}" + (f", {modes}" if modes else "")
    text = _header(name, old, new) + _index_line(old, new)
    if edits:
        text += b"--- %s\n+++ %s\n" % _labels(name, old, new) + b"".join(lines.hunks(before, after, edits))
    said = remark(f"modified {name} ({modes})") if modes else b""
    if is_raw or not _UNSAFE.search(decoded := text.decode(errors="surrogateescape")):
        return Patch(said + text, summary)
    spelled = _UNSAFE.sub(lambda match: _spelled_out(match[0]), decoded)
    return Patch(said + b"".join(b"# " + line for line in lines.split(spelled.encode())), summary, False)


def _spelled_out(character: str) -> str:
    return f"\\x{ord(character) & 0xFF:02x}" if character >= "\udc80" else printable(character)


def _header(name: str, old: Side | None, new: Side | None) -> bytes:
    header = b"diff --git %s %s\n" % (_quoted(f"a/{name}"), _quoted(f"b/{name}"))
    if old is None:
        return header + b"new file mode %o\n" % _git_mode(new)
    if new is None:
        return header + b"deleted file mode %o\n" % _git_mode(old)
    if _git_mode(old) != _git_mode(new):
        return header + b"old mode %o\nnew mode %o\n" % (_git_mode(old), _git_mode(new))
    return header


def _index_line(old: Side | None, new: Side | None) -> bytes:
    """Only this tells `patch` that a file is a link, or that an empty one is to be deleted."""
    mode = b" %o" % _git_mode(old) if _git_mode(old) == _git_mode(new) else b""
    return b"index %s..%s%s\n" % (_object_id(old), _object_id(new), mode)


def _object_id(side: Side | None) -> bytes:
    blob = b"blob %d\0%s" % (len(_content(side)), _content(side))
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest()[:7].encode() if side else b"0000000"


def _labels(name: str, old: Side | None, new: Side | None) -> tuple[bytes, bytes]:
    return _quoted(f"a/{name}") if old else b"/dev/null", _quoted(f"b/{name}") if new else b"/dev/null"


def _quoted(name: str) -> bytes:
    """As a string of C, if need be."""
    if name.isprintable() and set(name).isdisjoint(' "\\'):
        return name.encode()
    return ('"' + "".join(_escaped(name)) + '"').encode()


def _escaped(name: str) -> Iterator[str]:
    for character in name:
        if character.isprintable():
            yield "\\" + character if character in '"\\' else character
        else:
            yield from (f"\\{byte:03o}" for byte in character.encode(errors="surrogateescape"))


def _content(side: Side | None) -> bytes:
    return (side and side.content) or b""


def _git_mode(side: Side | None) -> int:
    if side is None:
        return 0
    if side.entry.kind == "link":
        return _LINK_MODE
    return _PROGRAM_MODE if side.entry.mode & stat.S_IXUSR else _FILE_MODE


def _mode_change(old: Side | None, new: Side | None) -> str:
    if not (old and new) or old.entry.mode == new.entry.mode:
        return ""
    return f"mode {stat.S_IMODE(old.entry.mode):04o} -> {stat.S_IMODE(new.entry.mode):04o}"


def _noun(side: Side) -> str:
    return _NOUNS.get(side.entry.kind, side.entry.kind)
