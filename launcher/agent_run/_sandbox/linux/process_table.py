"""Reading /proc. Init uses this too, so it needs only the standard library."""

import os


class Status:
    __slots__ = ("name", "parent", "started", "state")

    def __init__(self, name: str, state: str, parent: int, started: int) -> None:
        self.name, self.state, self.parent, self.started = name, state, parent, started


def status(pid: int) -> Status | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, tail = file.read(4096).rpartition(b")")
    except OSError:
        return None
    fields = tail.split()
    if not fields:
        return None
    name = head.partition(b"(")[2].decode(errors="backslashreplace")
    return Status(name, fields[0].decode(), int(fields[1]), int(fields[19]))


def descendants(ancestor: int) -> dict[int, Status]:
    children: dict[int, dict[int, Status]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if found := status(pid):
            children.setdefault(found.parent, {})[pid] = found
    result: dict[int, Status] = {}
    parents = [ancestor]
    while parents:
        generation = children.pop(parents.pop(), {})
        result |= generation
        parents += generation
    return result
