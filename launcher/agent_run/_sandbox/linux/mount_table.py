"""The host's mount table."""

import functools
import os

from msgspec import Struct

from agent_run._policy import paths


class HostMount(Struct, frozen=True):
    device: str
    root: str  # the directory of the file system that appears at `point`
    point: str
    filesystem: str
    options: tuple[str, ...]


def read_mount_table() -> list[HostMount]:
    with open("/proc/self/mountinfo", "rb") as file:
        return list(_parsed(file.read()))


@functools.lru_cache(maxsize=1)  # a launch reads it several times, and it seldom changes
def _parsed(content: bytes) -> list[HostMount]:
    return parse_mount_table(os.fsdecode(content))


def parse_mount_table(text: str) -> list[HostMount]:
    table = []
    for line in filter(None, text.split("\n")):
        fields = line.split(" ")
        filesystem, _, options = fields[fields.index("-", 6) + 1 :][:3]
        root, point = _unescape(fields[3]), _unescape(fields[4])
        table.append(HostMount(fields[2], root, point, filesystem, tuple(options.split(","))))
    return table


def _unescape(text: str) -> str:
    first, *rest = text.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in rest)


def aliases(path: str, table: list[HostMount]) -> list[str]:
    """The other paths at which bind mounts show this directory, or a part of it."""
    holders = [mount for mount in table if paths.within(path, mount.point)]
    if not holders:
        return []
    holder = max(reversed(holders), key=lambda mount: len(mount.point))
    on_disk = os.path.normpath(paths.join(holder.root, paths.relative(path, holder.point)))
    found = []
    for mount in table:
        if mount.device == holder.device and paths.within(on_disk, mount.root):
            found.append(os.path.normpath(paths.join(mount.point, paths.relative(on_disk, mount.root))))
        elif mount.device == holder.device and paths.within(mount.root, on_disk):
            found.append(mount.point)
    return [alias for alias in dict.fromkeys(found) if alias != path]
