"""Under landlock, a signal that a process ignores disturbs no call, although init is its tracer."""

import os
import textwrap

import pytest

from support.account import CODING, succeeded

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86 keeps a call's arguments")

PRELUDE = """
import ctypes, errno, os, select, signal, socket, struct, time
libc = ctypes.CDLL(None, use_errno=True)
signal.signal(signal.SIGUSR1, lambda *_: None), signal.signal(signal.SIGUSR2, signal.SIG_IGN)
def pester():
    for _ in range(20):
        for number in (signal.SIGCHLD, signal.SIGWINCH, signal.SIGUSR2):
            os.kill(os.getppid(), number)
        time.sleep(0.002)
def meanwhile(action, call):
    if not (child := os.fork()):
        pester(), action(), os._exit(0)
    result = call()
    assert os.waitpid(child, 0)[1] == 0
    return result
data, (ours, theirs), (reader, writer) = os.urandom(1 << 20), socket.socketpair(), os.pipe()
"""


def inside(account, code):
    code = PRELUDE + textwrap.dedent(code)
    succeeded(account.run_python(code, "--isolation", "landlock", *CODING, "--timeout=60"))


def test_a_wait_goes_on(me):
    code = """
        (poller := select.epoll()).register(reader, select.EPOLLIN)
        wait = lambda: libc.epoll_wait(poller.fileno(), ctypes.create_string_buffer(16), 1, -1)
        assert meanwhile(lambda: os.write(writer, b"x"), wait) == 1
        semaphores = libc.semget(0, 1, 0o600)
        add = lambda amount: libc.semop(semaphores, struct.pack("Hhh", 0, amount, 0), 1)
        assert meanwhile(lambda: add(1), lambda: add(-1)) == 0
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        wait = lambda: libc.sigwaitinfo(b"\\1" + bytes(127), None)
        assert meanwhile(lambda: os.kill(os.getppid(), signal.SIGHUP), wait) == signal.SIGHUP
    """
    inside(me, code)


def test_a_long_transfer_is_whole(me):
    code = """
        def take(source):
            taken = b""
            while len(taken) < len(data):
                taken += os.read(source, len(data))
                os.kill(os.getppid(), signal.SIGCHLD), os.kill(os.getppid(), signal.SIGWINCH)
            assert taken == data
        assert meanwhile(lambda: take(reader), lambda: os.write(writer, data)) == len(data)
        assert meanwhile(lambda: take(theirs.fileno()), lambda: ours.send(data)) == len(data)
        give = lambda: (theirs.sendall(data[:9]), pester(), theirs.sendall(data[9:]))
        assert meanwhile(give, lambda: ours.recv(len(data), socket.MSG_WAITALL)) == data
    """
    inside(me, code)


def test_a_handled_signal_or_a_closed_pipe_still_ends_the_call(me):
    code = """
        interrupt = lambda: [os.kill(os.getppid(), signal.SIGUSR1) or time.sleep(0.05) for _ in range(10)]
        poller = select.epoll()
        wait = lambda: libc.epoll_wait(poller.fileno(), ctypes.create_string_buffer(16), 1, -1)
        assert meanwhile(interrupt, wait) == -1 and ctypes.get_errno() == errno.EINTR
        written = meanwhile(interrupt, lambda: os.write(writer, data))
        assert os.read(reader, len(data)) == data[:written] != data
        assert 0 < meanwhile(int, lambda: os.close(reader) or os.write(writer, data)) < len(data)
    """
    inside(me, code)
