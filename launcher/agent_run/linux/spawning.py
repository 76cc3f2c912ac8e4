"""The supervisor's handle on its spawner."""

from __future__ import annotations

import os
import sys

from agent_run.errors import Unenforceable
from agent_run.linux import wire

_SIGKILL = 9
_BOOTSTRAP = "import sys; sys.path.append(sys.argv[1]); from agent_run.linux.spawner import main; main()"


def start_python(arguments: list[str], channel: int) -> int:
    """An isolated Python in a session of its own, with the channel as standard input and no other stream."""
    # Just enough for both sides to agree on how file names are encoded, and for Python to start.
    kept = ("LC_ALL", "LC_CTYPE", "LANG", "LD_LIBRARY_PATH")
    return os.posix_spawn(
        sys.executable,
        [sys.executable, "-I", f"-Xutf8={sys.flags.utf8_mode}", *arguments],
        {name: os.environ[name] for name in kept if name in os.environ},
        file_actions=[
            (os.POSIX_SPAWN_DUP2, channel, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_RDWR, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ],
        setsid=True,
        setsigmask=(),
    )


class Spawner:
    """Starts at once, so that the spawner's imports overlap the supervisor's."""

    def __init__(self, *, is_shared: bool = False) -> None:
        """A shared one serves run after run."""
        self.is_shared = is_shared
        self._channel, theirs = wire.channel_pair()
        package_parent = os.path.abspath(__file__).rsplit("/", 3)[0]
        self.pid = start_python(["-S", "-c", _BOOTSTRAP, package_parent], theirs)
        os.close(theirs)

    def request(self, namespaces: tuple[str, ...], channel: int, *cgroup: int) -> None:
        """Ask for an init, as a child of this process. It will wait on `channel` for its specification."""
        ourselves = os.pidfd_open(os.getpid())
        descriptors = [channel, ourselves, *cgroup]
        self._channel.send("spawn " + " ".join(namespaces), descriptors)
        os.close(ourselves)

    def collect(self) -> int:
        """The pid of the init that was asked for."""
        word, rest, _ = self._channel.receive()
        if not word:
            raise Unenforceable("the launcher's helper process died. Check that its Python has ctypes")
        pid, _, problem = rest.partition(" ")
        if word == "spawned":
            return int(pid)
        if int(pid):
            _end_child(int(pid))
        raise Unenforceable(f"this host will not create the run's namespaces ({problem}). {namespace_fix()}")

    def retire(self) -> None:
        """This run needs no more inits. Ending it now overlaps the building of the sandbox."""
        if not self.is_shared:
            self.close()

    def close(self) -> None:
        if self._channel.fileno() >= 0:
            self._channel.close()
            _end_child(self.pid)


def _end_child(pid: int) -> None:
    os.kill(pid, _SIGKILL)
    os.waitpid(pid, 0)


def namespace_fix() -> str:
    if "AGENT_RUN_ID" in os.environ:
        return "Runs cannot be nested: start this one from outside"
    return (
        "It takes Linux 5.12 or later with user namespaces allowed: check the sysctls "
        "user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns, "
        "or the container's seccomp profile"
    )
