"""Hands each call to the part that knows it, and turns whatever goes wrong into its errno."""

from __future__ import annotations

import errno
import time

from agent_run._sandbox.landlock.broker import files, ipc, sockets, targets
from agent_run._sandbox.landlock.broker.call import Call, Denied, Handler, Later
from agent_run._sandbox.linux.marker import Marked
from agent_run._sandbox.linux.restarts.tracer import Tracer
from agent_run._sandbox.linux.seccomp import Notification
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.reactor import Reactor

_RETRY_SECONDS = 0.005


class Broker:
    def __init__(
        self, spec: wire.SandboxSpec, marked: Marked, reactor: Reactor, tracer: Tracer | None
    ) -> None:
        self._reactor = reactor
        brokered = spec["confinement"]["brokered"]
        unix = sockets.handlers(spec) if "sockets" in brokered else {}
        self.loopback = None
        if "loopback" in brokered:
            from agent_run._sandbox.landlock.broker.loopback.calls import Loopback

            self.loopback = Loopback(spec, reactor, unix)
        self._handlers: dict[str, Handler] = {
            **files.handlers(spec),
            **ipc.handlers(spec),
            **(self.loopback.handlers() if self.loopback else unix),
            **dict.fromkeys(targets.CALLS, targets.Targets(marked).answer),
        }
        if tracer and "paths" in spec["confinement"]["brokered"]:
            from agent_run._sandbox.landlock.broker.private_tmp import PrivateTmp

            self._handlers |= PrivateTmp(spec, self._handlers, tracer).handlers()  # in front of the others

    def answer(self, name: str, notification: Notification) -> bool:
        """False for a call that is none of the broker's, or that it leaves to be denied."""
        call = Call(name, notification)
        return name in self._handlers and self._try(call)

    def _retry(self, call: Call) -> None:
        if not self._try(call):  # its arguments have changed meanwhile, and nobody else will answer it
            call.notification.fail(errno.EPERM)

    def _try(self, call: Call) -> bool:
        try:
            self._handlers[call.name](call)
        except Denied:
            return False
        except Later:
            self._reactor.call_at(time.monotonic() + _RETRY_SECONDS, lambda: self._retry(call))
        except Exception as error:  # no argument may end init
            call.notification.fail(getattr(error, "errno", None) or errno.EINVAL)
        finally:
            call.close()
        return True
