"""Init as PID 1 of a run's own namespaces. When it exits, the kernel kills every other process there."""

from __future__ import annotations

import os
import signal

from agent_run._sandbox.linux import landlock_rules, privileges
from agent_run._sandbox.linux.init import LinuxInit
from agent_run._sandbox.namespaces import mounts, setup
from agent_run._sandbox.posix import wire
from agent_run._sandbox.posix.init import send_signal
from agent_run._sandbox.posix.wire import Channel


class NamespaceInit(LinuxInit):
    def __init__(
        self, supervisor: Channel, spec: wire.SandboxSpec, streams: list[int], keeper: Channel
    ) -> None:
        # Anywhere else, the kill(-1) below would reach every process of the account.
        if os.getpid() != 1:
            raise RuntimeError("init must be PID 1 of its own namespace")
        guest, *to_proxy = supervisor.receive()[2]
        proxy = Channel(to_proxy[0]) if to_proxy else None
        if proxy and spec["direct"]:
            from agent_run._sandbox.namespaces import listeners  # while the host's files are still in sight

            setup.hand_out_listeners(spec["ports"], proxy)
            listeners.hand_out_addresses(spec["direct"], proxy)
        backstage = mounts.enter_new_root(spec["mounts"], guest)
        own = [os.open(f"/proc/self/{name}", os.O_RDONLY) for name in ("ns/user", "ns/mnt", "mountinfo")]
        with wire.closing([*own, backstage.descriptor]) as for_keeper:
            keeper.send_value(spec["confinement"]["upkeep"], for_keeper)
        super().__init__(supervisor, spec)
        allowed = list(spec["mounts"])
        if proxy and spec["direct"]:
            allowed += listeners.hand_out_gh_socket(spec["direct"], proxy)
            setup.serve_sockets(proxy, self.reactor)
        if abi := self.confinement["landlock_abi"]:
            self.ruleset = landlock_rules.behind_mounts(abi, allowed)
        self.allow_reopening(streams)
        if self.ruleset and spec["is_shared"]:
            # Commands must share one domain, or they could not signal or connect to each other.
            self.ruleset.enforce()
            self.ruleset = None
        self.reactor.watch(keeper.fileno(), lambda _: self._on_keeper_gone(keeper))

    def _on_keeper_gone(self, keeper: Channel) -> None:
        self.signal_all(signal.SIGKILL)
        problem = keeper.receive()[1] or "the keeper died"
        self.supervisor.send(f"unguarded {problem}", wait=False)
        self._stop_serving()

    def obey(self, word: str, argument: str, descriptors: list[int]) -> None:
        if word == "thaw":  # it must then live to do that
            privileges.on_death_of_parent(signal.SIGCONT)
        super().obey(word, argument, descriptors)

    def signal_all(self, number: int) -> None:
        """One call reaches every process, however fast they fork."""
        send_signal(-1, number)

    def end(self) -> None:
        self.signal_all(signal.SIGKILL)
        self.thaw()


INIT = NamespaceInit
