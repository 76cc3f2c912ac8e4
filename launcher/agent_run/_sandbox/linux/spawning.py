"""The supervisor's handles on its spawner, and on the keeper that comes with an init."""

import errno
import os

from agent_run._sandbox.posix import portable, wire
from agent_run._sandbox.posix.polling import is_readable
from agent_run._sandbox.posix.starting import bare_arguments, start_python
from agent_run.errors import Unenforceable

_SIGKILL, _SIGCONT = 9, 18
_KEEPER_PATIENCE_SECONDS = 1
_KEEPER_TIMEOUT_SECONDS = 60  # a stop ends the wait, as the keeper exits with init
_PASSING_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class KeeperHandle:
    """An init with a mount namespace has a keeper, also a child of this process. It exits when init does."""

    def __init__(self) -> None:
        self.pid, self._is_asked = 0, False
        self._channel: wire.Channel | None = None

    def open_channel(self) -> int:
        """Ends the last keeper, and returns the descriptor for the next."""
        self.end()
        self._channel, theirs = wire.channel_pair()
        return theirs

    def ask(self) -> None:
        if self.pid and self._channel:
            self._channel.send("catch-up", wait=False)
            self._is_asked = True

    def take_unused_answer(self) -> None:
        """A later `catch_up` must not go by it."""
        if self._is_asked:
            self.catch_up()

    def catch_up(self) -> bool:
        if not (self.pid and self._channel):
            return True
        if not self._is_asked:
            self.ask()
        self._is_asked = False
        for _ in range(_KEEPER_TIMEOUT_SECONDS // _KEEPER_PATIENCE_SECONDS):
            if not is_readable(self._channel.fileno(), _KEEPER_PATIENCE_SECONDS):
                _continue_if_stopped(self.pid)
            elif self._channel.receive()[0]:
                return True
            else:
                break
        os.kill(self.pid, _SIGKILL)  # init then ends the run
        return False

    def has_died(self) -> bool:
        """For one that has been asked nothing yet."""
        return self._channel is None or is_readable(self._channel.fileno())

    def end(self) -> None:
        if self.pid:
            _end_child(self.pid)
        if self._channel:
            self._channel.close()
        self.pid, self._channel, self._is_asked = 0, None, False


class _Spare:
    """An init and its keeper, made ahead of need. It has been told nothing of any run."""

    def __init__(self, purpose: object, channel: wire.Channel, keeper: KeeperHandle) -> None:
        self.purpose, self.channel, self.keeper = purpose, channel, keeper
        self.pid: int | None = None  # until the spawner has answered. 0 if it could not be made


class Spawner:
    """Starts at once, so that its imports, and its try at namespaces, overlap the supervisor's imports."""

    def __init__(self, *, is_shared: bool = False) -> None:
        """A shared one serves run after run."""
        self.is_shared = is_shared
        self._channel, theirs = wire.channel_pair()
        self.pid = start_python(bare_arguments("agent_run._sandbox.spawner"), theirs)
        os.close(theirs)
        self._channel.send("probe")
        self._is_probing = True
        self.keeper = KeeperHandle()
        self._init = 0  # the latest
        self._spare: _Spare | None = None
        self._namespace_problem: str | None = None

    def namespace_problem(self) -> str | None:
        """The step at which this host refuses namespaces."""
        if self._is_probing:
            word, rest = self._reply()
            number, _, problem = rest.partition(" ")
            if word != "works" and int(number) in _PASSING_SHORTAGES:
                self._channel.send("probe")  # a busy moment must not choose the weaker backend
                raise Unenforceable(f"this host is short of resources ({problem}). Try again")
            self._is_probing, self._namespace_problem = False, problem or None
        return self._namespace_problem

    def request(self, backend: str, namespaces: tuple[str, ...], entrances: list[int]) -> wire.Channel:
        """Ask for an init, as a child of this process. It will wait on the channel for its specification."""
        self.namespace_problem()
        self.drop_spare()
        return self._ask(["spawn", backend, *namespaces], self.keeper, entrances)

    def load_proxy_support(self) -> None:
        """Init would otherwise import that while the launch waits for it."""
        self._channel.send("load-proxy-support")

    def _ask(self, words: list[str], keeper: KeeperHandle, entrances: list[int]) -> wire.Channel:
        channel, inits_end = wire.channel_pair()
        with wire.closing([inits_end]) as ours:
            ours.append(portable.pidfd_open(os.getpid()))
            ours.append(keeper.open_channel())
            self._channel.send(" ".join(words), [*ours, *entrances])
        return channel

    def collect(self) -> int:
        """The pid of the init that was asked for."""
        self._init = self._collect(self.keeper)
        _continue_if_stopped(self._init)
        return self._init

    def _collect(self, keeper: KeeperHandle) -> int:
        word, rest = self._reply()
        if word == "spawned":
            init, keeper.pid = map(int, rest.split())
            return init
        pid, _, problem = rest.partition(" ")
        if int(pid):
            _end_child(int(pid))
        raise Unenforceable(f"the run's first process could not be made ({problem}). See: agent-ctl doctor")

    @property
    def holds_spare(self) -> bool:
        return self._spare is not None

    def request_spare(self, backend: str, namespaces: tuple[str, ...], purpose: object) -> None:
        """It is in the spawner's cgroup, and serves only a launch with an equal `purpose`."""
        self.drop_spare()
        keeper = KeeperHandle()
        self._spare = _Spare(purpose, self._ask(["spare", backend, *namespaces], keeper, []), keeper)

    def has_spare_for(self, purpose: object) -> bool:
        if (spare := self._spare) is None or spare.purpose != purpose:
            return False
        # Neither speaks first, unless it has failed.
        return bool(self._pid_of(spare)) and not (
            is_readable(spare.channel.fileno()) or spare.keeper.has_died()
        )

    def take_spare(self) -> tuple[int, wire.Channel]:
        """For after `has_spare_for`. It is then the attempt's init, and no longer a spare."""
        spare, self._spare = self._spare, None
        assert spare is not None and spare.pid
        self.keeper.end()
        self._init, self.keeper = spare.pid, spare.keeper
        for pid in (self._init, self.keeper.pid):
            _continue_if_stopped(pid)
        return self._init, spare.channel

    def drop_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare:
            if pid := self._pid_of(spare):
                _end_child(pid)
            spare.keeper.end()
            spare.channel.close()

    def _pid_of(self, spare: _Spare) -> int:
        if spare.pid is None:
            try:
                spare.pid = self._collect(spare.keeper)
            except Unenforceable:  # the launch that wanted it will try for itself, and report that
                spare.pid = 0
        return spare.pid

    def start_orphan(self, arguments: list[str], channel: int) -> None:
        """A Python in the spawner's cgroup, from which alone a process can be put in a scope's."""
        self._channel.send("python", [channel])
        self._channel.send_value(arguments)

    def continue_stopped(self) -> None:
        """For SIGCHLD. Nothing of ours stops the spawner or an init, and a caller would wait for them."""
        for pid in filter(None, (self.pid, self._init)):
            _continue_if_stopped(pid)

    def _reply(self) -> tuple[str, str]:
        word, rest, _ = self._channel.receive()
        if not word:
            raise Unenforceable("the launcher's helper process died. See: agent-ctl doctor")
        return word, rest

    def retire(self) -> None:
        """This run needs no more inits. Ending it now overlaps the building of the sandbox."""
        if not self.is_shared:
            self.close()

    def close(self) -> None:
        if self._channel.fileno() >= 0:
            self.drop_spare()
            self._channel.close()
            _end_child(self.pid)


def _continue_if_stopped(child: int) -> None:
    try:
        if os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG):
            os.kill(child, _SIGCONT)
    except ChildProcessError:
        return  # it has been reaped


def _end_child(pid: int) -> None:
    os.kill(pid, _SIGKILL)
    os.waitpid(pid, 0)
