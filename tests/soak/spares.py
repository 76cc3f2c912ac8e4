"""Spares a forked command the imports of its standby, proxy or worker.

Before the command begins, it forks a few children that wait. When it would start one of those Pythons, one of
them runs the same code on the same streams. A fork at that moment would share SQLite's state.
"""

import ctypes
import marshal
import os
import socket
import sys
import traceback

ROLES_BY_MODULE = {
    "agent_run._control.standby": "standby",
    "agent_run._supervisor.proxy": "proxy",
    "agent_run._supervisor.worker": "worker",
}
NAME_PREFIX = "soak-"
_PR_SET_NAME = 15


def keep_spares(count: int) -> None:
    from agent_run._sandbox.posix import portable

    spares, owner, really_spawn = list[tuple[int, socket.socket]](), os.getpid(), portable.spawn
    for _ in range(count):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if (pid := os.fork()) == 0:
            for other in (ours, *(channel for _, channel in spares)):
                other.close()
            _wait_for_work(theirs)
        theirs.close()
        spares.append((pid, ours))

    def spawn(words, environment, streams, *, new_session, **more) -> int:
        role = next((role for module, role in ROLES_BY_MODULE.items() if module in " ".join(words)), None)
        if not (role and spares and words[0] == sys.executable and os.getpid() == owner):
            return really_spawn(words, environment, streams, new_session=new_session, **more)
        pid, channel = spares.pop()
        with channel, open(os.devnull, "r+b") as nothing:
            work = (role, list(words[words.index("-c") + 1 :]), dict(environment), new_session)
            # As for posix_spawn, a stream's number means what it has become by then.
            files = list[int]()
            for stream in streams:
                files.append(
                    nothing.fileno() if stream is None else files[stream] if stream < len(files) else stream
                )
            socket.send_fds(channel, [marshal.dumps(work)], files)
            channel.recv(1)
        return pid

    portable.spawn = spawn


def _set_name(role: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_NAME, f"{NAME_PREFIX}{role}".encode(), 0, 0, 0)


def _wait_for_work(channel: socket.socket) -> None:
    try:
        _set_name("spare")
        message, files, _, _ = socket.recv_fds(channel, 1 << 16, 3)
        if message:
            role, (code, *arguments), environment, has_own_session = marshal.loads(message)
            _set_name(role)
            os.setsid() if has_own_session else os.setpgid(0, 0)
            for number, file in enumerate(files):
                os.dup2(file, number)
                os.close(file)
            channel.close()
            os.environ.clear()
            os.environ.update(environment)
            sys.argv = ["-c", *arguments]
            exec(code, {})
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
