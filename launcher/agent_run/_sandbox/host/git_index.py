"""Which files a repository tracks, read from its index (gitformat-index, versions 2 to 4)."""

import struct

from agent_run._sandbox.host.files import read_bytes

_MAX_INDEX_BYTES = 64 << 20
_STAT_BYTES = 40
_EXTENDED = 0x4000


def tracked_files(git_directory: str) -> dict[bytes, bytes]:
    """Object ids by path. Empty for an index that cannot be read, which errs toward hiding."""
    data = read_bytes(f"{git_directory}/index", _MAX_INDEX_BYTES)
    is_sha256 = b"objectformat = sha256" in read_bytes(f"{git_directory}/config", 1 << 20).lower()
    try:
        return _parse(data, 32 if is_sha256 else 20) if data.startswith(b"DIRC") else {}
    except (struct.error, ValueError, IndexError):
        return {}


def _parse(data: bytes, id_bytes: int) -> dict[bytes, bytes]:
    version, count = struct.unpack_from(">II", data, 4)
    tracked, position, name = {}, 12, b""
    for _ in range(count):
        start, flags_at = position, position + _STAT_BYTES + id_bytes
        (flags,) = struct.unpack_from(">H", data, flags_at)
        position = flags_at + (4 if flags & _EXTENDED else 2)
        dropped = len(name)
        if version == 4:
            dropped, position = _varint(data, position)
        end = data.index(b"\0", position, position + 4096)
        name = (name[: len(name) - dropped] + data[position:end])[:4096]
        tracked[name] = data[start + _STAT_BYTES : flags_at]
        position = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
    return tracked


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = -1
    for length, byte in enumerate(data[position : position + 4], 1):
        value = (value + 1) << 7 | byte & 0x7F
        if byte < 0x80:
            return value, position + length
    raise ValueError("overlong number")


def holds_content(object_id: bytes, path: str) -> bool:
    """An agent can put a secret's name in the index, but not its hash without having read it."""
    import hashlib

    content = read_bytes(path, 1 << 20)
    blob = b"blob %d\0%s" % (len(content), content)
    return hashlib.new("sha256" if len(object_id) == 32 else "sha1", blob).digest() == object_id
