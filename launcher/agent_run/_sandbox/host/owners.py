"""Granted paths that root can write, but its run cannot. A checkout mounted in a container is often one."""

import os
import stat
from collections.abc import Iterable, Iterator

from agent_run._text import quoted


def notes_on_owners(writable: Iterable[str]) -> Iterator[str]:
    if os.geteuid() != 0:
        return
    for path in writable:
        try:
            status = os.stat(path)
        except OSError:
            continue
        is_in_group = status.st_gid in (os.getegid(), *os.getgroups())
        if status.st_uid != 0 and not status.st_mode & (stat.S_IWGRP if is_in_group else stat.S_IWOTH):
            yield (
                f"the run cannot write {quoted(path)}, which belongs to uid {status.st_uid}, as no run has "
                f"root's privileges. Launch as its owner, for example with: docker run --user "
                f"{status.st_uid}:{status.st_gid}"
            )
