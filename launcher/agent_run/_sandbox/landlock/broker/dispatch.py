"""Hands each call to the part that knows it, and turns whatever goes wrong into its errno."""

from __future__ import annotations

import _socket
import errno
import os
import time
from collections.abc import Callable

from agent_run._sandbox.landlock.broker import attributes, openings, targets, tcp
from agent_run._sandbox.landlock.broker.call import Call, Denied
from agent_run._sandbox.landlock.broker.sockets import Later, Sockets
from agent_run._sandbox.linux.libc import AT_FDCWD
from agent_run._sandbox.linux.marker import Marked
from agent_run._sandbox.linux.seccomp import Notification
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.reactor import Reactor

_RETRY_SECONDS = 0.005


class Broker:
    def __init__(self, spec: wire.SandboxSpec, marked: Marked, reactor: Reactor) -> None:
        def paths_of(*kinds: str) -> list[str]:
            return [mount["path"] for mount in spec["mounts"] if mount["kind"] in kinds]

        (shared_memory,) = (path for path in paths_of("scratch") if path.endswith("/shm"))
        sockets = Sockets(paths_of("socket"), spec)
        self._reactor = reactor
        self._attributes = attributes.Attributes(paths_of("write", "scratch"))
        self._openings = openings.Openings(shared_memory, spec["confinement"]["listed"])
        self._handlers: dict[str, Callable[[Call], None]] = {
            **dict.fromkeys(attributes.CALLS, self._attributes.answer),
            **dict.fromkeys(targets.CALLS, targets.Targets(marked).answer),
            **dict.fromkeys(("link", "linkat", "unlink", "unlinkat"), self._openings.answer),
            **dict.fromkeys(("open", "openat"), self._open),
            "ioctl": openings.open_terminal,
            "socket": sockets.create,
            "bind": sockets.bind,
            "connect": sockets.connect,
            "listen": tcp.listen,
        }

    def _open(self, call: Call) -> None:
        is_at = call.name == "openat"
        if call.integer(is_at + 1) & (os.O_ACCMODE | os.O_TRUNC) == os.O_TRUNC:
            self._attributes.open_truncating(call, call.integer(0) if is_at else AT_FDCWD, is_at)
        else:
            self._openings.answer(call)

    def answer(self, name: str, notification: Notification) -> bool:
        """False for a call that is none of the broker's, or that it leaves to be denied."""
        call = Call(name, notification)
        if name not in self._handlers or (name == "socket" and call.integer(0) != _socket.AF_UNIX):
            return False
        return self._try(call)

    def _try(self, call: Call) -> bool:
        try:
            self._handlers[call.name](call)
        except Denied:
            return False
        except Later:
            self._reactor.call_at(time.monotonic() + _RETRY_SECONDS, lambda: self._try(call))
        except Exception as error:  # no argument may end init
            call.notification.fail(getattr(error, "errno", None) or errno.EINVAL)
        finally:
            call.close()
        return True
