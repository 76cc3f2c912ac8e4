"""The spawner: a small, single-threaded process that creates each attempt's init, and its keeper.

Init is a copy of this process, so this one holds no secret, loads only the standard library, and has
imported all that init will need before any root directory changes.
"""

from __future__ import annotations

import _socket
import gc
import os
import signal
from collections.abc import Callable

from agent_run._sandbox.linux import libc, privileges
from agent_run._sandbox.linux.init import reset_inherited_signals
from agent_run._sandbox.namespaces import init, mounts, setup  # noqa: F401  (init is loaded ahead of need)
from agent_run._sandbox.namespaces.keeper.process import keep
from agent_run._sandbox.posix import portable, wire
from agent_run._sandbox.posix.init import Init
from agent_run._sandbox.posix.starting import close_all_but, start_python
from agent_run._sandbox.posix.wire import Channel
from agent_run.errors import describe

# One of each kind of mount that a host may refuse.
_PROBE_MOUNTS: list[wire.MountSpec] = [
    {"path": "/", "kind": "empty"},
    {"path": "/dev/null", "kind": "device", "create": True},
    {"path": "/dev/pts", "kind": "devpts", "create": True},
    {"path": "/proc", "kind": "proc-read", "create": True},
]


_SIGKILL = 9
# A spare makes these only when it is used, as each begins as a copy of the host's.
_COPIED = setup.CLONE_FLAGS["mount"] | setup.CLONE_FLAGS["uts"]


def main() -> None:
    """Serves the supervisor on standard input, until it goes."""
    close_all_but()
    reset_inherited_signals()
    # Word of a pause would kill an init that has no handlers yet. The supervisor holds its command anyway.
    for number in (signal.SIGSTOP, signal.SIGCONT):
        signal.signal(wire.BROADCASTS[number], signal.SIG_IGN)
    os.chdir("/")
    supervisor = Channel(os.dup(0))
    os.dup2(1, 0)
    gc.freeze()  # a collection in a clone would otherwise copy every page that holds an object
    while True:
        word, wanted, descriptors = supervisor.receive()
        if not word:
            os._exit(0)
        with wire.closing(descriptors):
            if word == "load-proxy-support":
                __import__("agent_run._sandbox.namespaces.listeners")
                continue
            if word == "python":
                os.waitpid(start_python(supervisor.receive_value()[0], descriptors[0]), 0)
                continue
            reply = _probe() if word == "probe" else _spawn([word, *wanted.split()], *descriptors)
        supervisor.send(reply)


def _probe() -> str:
    """Tries every step, since hosts refuse different ones. Nothing in a workspace can sway the result."""
    ours, theirs = wire.channel_pair()

    def try_out() -> None:
        try:
            setup.bring_up_loopback()
            mounts.enter_new_root(_PROBE_MOUNTS)
        except OSError as error:
            Channel(theirs).send(f"refused {error.errno} {describe(error)}")
        else:
            Channel(theirs).send("works")

    with wire.closing([theirs]):
        pid, error = _clone(sum(setup.CLONE_FLAGS.values()), [], [theirs], try_out)
    word, rest, _ = ("refused", f"{error.errno} {describe(error)}", []) if error else ours.receive()
    ours.close()
    if pid:
        os.waitpid(pid, 0)
    return f"{word} {rest}" if word else "refused 1 the attempt was killed"


def _spawn(request: list[str], channel: int, supervisor_pidfd: int, for_keeper: int, *entrances: int) -> str:
    word, backend, *wanted = request
    kind = __import__(f"agent_run._sandbox.{backend}.init", fromlist=["INIT"]).INIT
    # As the supervisor's own child, init can be waited for there, and its pid cannot be reused early.
    flags = libc.CLONE_PARENT | sum(setup.CLONE_FLAGS[name] for name in wanted)
    later = flags & _COPIED if word == "spare" else 0
    with wire.closing(_socket_pair() if "mount" in wanted else []) as pair:
        to_keeper = pair[:1]

        def be_init() -> None:
            _be_init(kind, Channel(channel), supervisor_pidfd, to_keeper, flags, later)

        pid, error = _clone(flags & ~later, [*entrances], [channel, supervisor_pidfd, *to_keeper], be_init)
        keeper = 0
        if pair and not error:
            keeper, error = _start_keeper(pid, pair[1], for_keeper)
    return f"failed {pid} {describe(error)}" if error else f"spawned {pid} {keeper}"


def _start_keeper(init_pid: int, to_init: int, to_supervisor: int) -> tuple[int, OSError | None]:
    """It is outside the run's cgroup, so it works even while the run is paused."""

    def be_keeper() -> None:
        os.setsid()
        keep(Channel(to_init), Channel(to_supervisor), init_exit)

    # The supervisor has yet to hear of init, so it cannot have reaped it.
    with wire.closing([portable.pidfd_open(init_pid)]) as (init_exit,):
        return _clone(libc.CLONE_PARENT, [], [to_init, to_supervisor, init_exit], be_keeper)


def _socket_pair() -> list[int]:
    return [end.detach() for end in _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)]


def _clone(
    flags: int, entrances: list[int], kept: list[int], body: Callable[[], None]
) -> tuple[int, OSError | None]:
    """The child's pid, or 0, and what went wrong."""
    pid = 0
    with wire.closing([*os.pipe()]) as (ids_are_mapped, announcer):
        try:
            if (pid := libc.clone(flags, entrances)) == 0:
                try:
                    libc.enter(entrances)
                    close_all_but(ids_are_mapped, *kept)
                    if os.read(ids_are_mapped, 1):
                        os.close(ids_are_mapped)
                        body()
                finally:
                    os._exit(1)
            if flags & setup.CLONE_FLAGS["user"]:
                setup.map_ids(pid)
        except OSError as error:
            step = "mapping user ids" if pid else "clone"
            return pid, OSError(error.errno, error.strerror, step)
        os.write(announcer, b"!")
    return pid, None


def _be_init(
    kind: Callable[..., Init],
    supervisor: Channel,
    supervisor_pidfd: int,
    keeper: list[int],
    flags: int,
    later: int,
) -> None:
    """`flags` are its namespaces. It makes those of `later` itself, once it knows what to build."""
    os.setsid()
    libc.set_name(b"agent-run")  # or `pkill python` inside would hit our processes
    try:
        if flags & setup.CLONE_FLAGS["pid"]:
            privileges.on_death_of_parent(_SIGKILL)  # for an init that someone has stopped
        if flags & setup.CLONE_FLAGS["network"]:
            setup.bring_up_loopback()
        if later:
            libc.syscall("unshare", 0)  # an outer filter may allow only clone. This spare then goes unused
    except OSError as error:
        supervisor.send(f"failed {describe(error)}")
        return
    spec, streams = supervisor.receive_value()
    if spec is None:
        return
    try:
        if later:
            libc.syscall("unshare", later)
        if spec["confinement"]["traced"]:  # while the launcher's files are still in sight
            __import__("agent_run._sandbox.linux.restarts.tracer")
            __import__("agent_run._sandbox.linux.tracing.observer")
        process = kind(supervisor, spec, streams, *map(Channel, keeper))
        os.chdir(spec["cwd"])
    except Exception as error:
        is_kept_out = isinstance(error, PermissionError) and error.filename == spec["cwd"]
        supervisor.send("no-entry" if is_kept_out else f"failed {describe(error)}")
        return
    process.serve(supervisor_pidfd)
    os._exit(0)
