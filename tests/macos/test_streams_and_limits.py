"""Where macOS's poll, fstat and limit on descriptors differ from Linux's, on the stand-in."""

import os
import resource
import select
import socket

import pexpect

from agent_run._sandbox.posix.darwin_poll import DarwinPoll
from macos.test_stand_in import pytestmark, venv  # noqa: F401
from support.account import succeeded, wait_until

HALF_CLOSING = """
    import os, socket
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["AGENT_RUN_SOCKET"])
        connection.sendall(b'{"op": "delegate", "command": ["true"]}\\n')
        connection.shutdown(socket.SHUT_WR)
        print(connection.makefile().read().splitlines()[-1])
"""


def test_a_guest_that_has_only_stopped_sending_gets_its_answer(me):
    assert '"exited"' in succeeded(me.run_python(HALF_CLOSING, "--grant", "delegate"))


def test_a_guest_that_hangs_up_is_noticed_while_a_terminal_is_watched(me):
    """Its sub-agent ends with it."""
    script = "agent-run -- sh -c 'echo up; exec sleep 100' & read line; kill -9 $!; read line"
    words = ["--grant", "delegate,subprocess", "sh", "-c", script]
    options = {"env": me.environment, "cwd": me.workspace, "timeout": 60}
    with pexpect.spawn(str(me.venv / "bin/agent-run"), words, **options) as child:
        child.expect("up\r")
        assert len(me.ps()) == 2
        child.sendline()
        wait_until(lambda: len(me.ps()) == 1)


def test_the_proxy_tells_a_client_that_has_finished_from_one_that_has_gone(me):
    me.check("""
        import socket
        from agent_run._sandbox.posix.polling import hangs_up, stops_sending
        ours, theirs = socket.socketpair()
        theirs.sendall(b"unread")
        assert not stops_sending(ours.fileno(), 0)
        theirs.shutdown(socket.SHUT_WR)
        assert stops_sending(ours.fileno(), 0) and not hangs_up(ours.fileno(), 0.1)
        threading.Timer(0.1, theirs.close).start()
        assert hangs_up(ours.fileno(), 60)
        ours.close()
    """)


def test_the_command_keeps_the_callers_limit_and_the_supervisor_outgrows_it(me):
    code = """
        import os, resource, socket
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, 1000))
        connections = [socket.socket(socket.AF_UNIX) for _ in range(100)]
        for connection in connections:
            connection.settimeout(30)
            connection.connect(os.environ["AGENT_RUN_SOCKET"])
            connection.sendall(b"{}\\n")
            assert connection.recv(4096)
    """
    me.prefix = ["prlimit", "--nofile=64:4096"]
    assert succeeded(me.run_python(code)) == "64\n"


def test_a_stream_from_outside_the_grants_can_be_examined_and_not_opened(me):
    path = me.outside / 'log "1".judged'
    with open(path, "w") as log:
        assert me.run("echo", "out", stdout=log).returncode == 0
    assert path.read_text() == "out\n"
    assert (me.outside / f"{path.name}.verdicts").read_text() == "True False\n"


def test_the_poll_takes_a_terminal_beside_a_descriptor_that_select_cannot():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    (ours, theirs), terminal = socket.socketpair(), os.openpty()
    high = os.dup2(ours.fileno(), 2000)
    try:
        poller = DarwinPoll()
        for descriptor in (terminal[0], high):
            poller.register(descriptor, select.POLLIN)
        assert poller.poll(1) == []
        theirs.send(b"x")
        assert poller.poll(None) == [(high, select.POLLIN)]
    finally:
        for descriptor in (high, *terminal, ours.detach(), theirs.detach()):
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
