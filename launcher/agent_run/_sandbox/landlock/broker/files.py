"""Says which part of the broker answers each call on a file."""

from __future__ import annotations

import os

from agent_run._sandbox.landlock.broker import attributes, openings
from agent_run._sandbox.landlock.broker.call import Call, Handler
from agent_run._sandbox.linux.libc import AT_FDCWD
from agent_run._sandbox.posix import wire


def handlers(spec: wire.SandboxSpec) -> dict[str, Handler]:
    def paths_of(*kinds: str) -> list[str]:
        return [mount["path"] for mount in spec["mounts"] if mount["kind"] in kinds]

    brokered = spec["confinement"]["brokered"]
    (shared_memory,) = (path for path in paths_of("scratch") if path.endswith("/shm"))
    changes = attributes.Attributes(paths_of("write", "scratch"))
    additions = openings.Openings(shared_memory, spec["confinement"]["listed"])

    def open_file(call: Call) -> None:
        is_at = call.name == "openat"
        flags = call.integer(is_at + 1)
        is_listing = "listing" in brokered and flags & (os.O_DIRECTORY | os.O_PATH) == os.O_DIRECTORY
        may_be_shared = flags & (os.O_EXCL | os.O_NOFOLLOW) and not flags & (os.O_DIRECTORY | os.O_PATH)
        may_be_terminal = flags & (os.O_ACCMODE | os.O_NOCTTY | os.O_PATH) == os.O_RDWR | os.O_NOCTTY
        if "truncation" in brokered and flags & (os.O_ACCMODE | os.O_TRUNC) == os.O_TRUNC:
            changes.open_truncating(call, call.integer(0) if is_at else AT_FDCWD, is_at)
        elif is_listing or may_be_shared or may_be_terminal:
            additions.answer(call)
        else:  # with --private-tmp, every one comes to init
            call.notification.let_through()

    return {
        **dict.fromkeys(attributes.CALLS, changes.answer),
        **dict.fromkeys(("link", "linkat", "unlink", "unlinkat"), additions.answer),
        **dict.fromkeys(("open", "openat"), open_file),
        "ioctl": openings.open_terminal,
    }
