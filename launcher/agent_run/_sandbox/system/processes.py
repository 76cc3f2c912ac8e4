"""For reaching processes from outside."""

import signal
import sys
import time

if sys.platform == "darwin":
    from agent_run._sandbox.macos import processes as _own
    from agent_run._sandbox.macos import processes as _pinning
    from agent_run._sandbox.macos.tree import Tree as OwnTree
else:
    from agent_run._sandbox.linux import pinned_file as _pinning
    from agent_run._sandbox.linux import processes as _own
    from agent_run._sandbox.linux.tree import Tree as OwnTree

ProcessId = _own.ProcessId
identify, is_stopped = _own.identify, _own.is_stopped
send_signal, wait_for_exit = _own.send_signal, _own.wait_for_exit
pin_file, find_pinned, borrow_pinned = _pinning.pin_file, _pinning.find_pinned, _pinning.borrow_pinned


class Tree(OwnTree, frozen=True):
    """An attempt's own processes, and its proxy. Whoever holds or kills the one does so to the other."""

    proxy: ProcessId | None = None

    def hold(self) -> None:
        self._signal_proxy(signal.SIGSTOP)
        super().hold()

    def kill_held(self) -> None:
        self._signal_proxy(signal.SIGKILL)
        super().kill_held()

    def ask_to_stop(self, number: int) -> None:
        self._signal_proxy(signal.SIGCONT)  # saving its work may take the network
        super().ask_to_stop(number)

    def is_gone(self, wait: float = 0.0) -> bool:
        return super().is_gone(wait) and (self.proxy is None or wait_for_exit(self.proxy, min(wait, 0.05)))

    def pause(self) -> None:
        self._signal_proxy(signal.SIGSTOP)
        super().pause()

    def wait_until_paused(self, deadline: float) -> bool:
        while self.proxy and not is_stopped(self.proxy) and not wait_for_exit(self.proxy, 0.001):
            if time.monotonic() >= deadline:
                return False
        return super().wait_until_paused(deadline)

    def unpause_proxy(self) -> None:
        self._signal_proxy(signal.SIGCONT)

    def unpause(self) -> None:
        self.unpause_proxy()
        super().unpause()

    def survivors(self) -> list[str]:
        is_left = self.proxy and not wait_for_exit(self.proxy, 0)
        return super().survivors() + ([f"{self.proxy.pid} (its proxy)"] if self.proxy and is_left else [])

    def _signal_proxy(self, number: int) -> None:
        if self.proxy:
            send_signal(self.proxy, number)
