"""A supervisor remembers many sub-agents that have ended, so each must hold little of what its run sent."""

import gc
import socket
import weakref

from agent_run._sandbox.posix.reactor import Reactor
from agent_run._supervisor.guest_socket.connections import Connections
from agent_run._supervisor.guest_socket.subagents import SubAgent


def test_one_that_has_ended_keeps_no_long_text_and_no_connection():
    def tell(reply):
        told.append(len(reply["reason"]))

    told, child, is_held = [], SubAgent(None, tell, is_sandbox=False), weakref.ref(tell)
    del tell
    address = {"run_id": "a", "socket": "b", "detached": False}
    child.on_reply({"type": "result", "outcome": "crashed", "reason": "x" * 10**6, **address})
    gc.collect()
    assert told == [10**6] and is_held() is None
    assert child.address == address and len(repr(vars(child))) < 2000


def test_a_closed_connection_keeps_no_half_line():
    connections = Connections(reactor := Reactor(), lambda line, connection: None)
    ours, theirs = socket.socketpair()
    with theirs:
        connections.adopt(ours.detach())
        (connection,) = connections.open
        theirs.sendall(b"x" * 1000)
        reactor.turn()
        assert connection.buffered == 1000
        connection.close()
    assert connection.buffered == 0
