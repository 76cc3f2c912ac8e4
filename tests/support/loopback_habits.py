"""What programs expect of a loopback. This runs inside a run, where its own assertions are the test.

A network namespace passes too, which shows that the expectations are the kernel's.
"""

import asyncio
import errno
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from socket import AF_INET, AF_INET6, IPPROTO_TCP, SO_REUSEADDR, SO_REUSEPORT, SOL_SOCKET, TCP_NODELAY

HOME = "127.0.0.1"


def fails(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def new(host=HOME, *options):
    made = socket.socket(AF_INET6 if ":" in host else AF_INET)
    for option in options:
        made.setsockopt(SOL_SOCKET, option, 1)
    return made


def server_at(host=HOME, port=0, *options, v6_only=False, backlog=64):
    server = new(host, *options)
    if ":" in host:
        server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, v6_only)
    server.bind((host, port))
    server.listen(backlog)
    return server


def port_of(bound):
    return bound.getsockname()[1]


def converse(server, host, client=None):
    client = client or new(host)
    client.connect((host, port_of(server)))
    accepted, seen = server.accept()
    client.sendall(b"ping")
    assert accepted.recv(4) == b"ping"
    return client, accepted, seen


def habit_both_ends_agree_on_their_addresses():
    for bound, dialled, served, source in (
        (HOME, HOME, HOME, HOME),
        ("127.3.2.1", "127.3.2.1", "127.3.2.1", HOME),
        ("0.0.0.0", "127.0.0.9", "127.0.0.9", HOME),
        ("0.0.0.0", "0.0.0.0", HOME, HOME),
        ("::1", "::1", "::1", "::1"),
        ("::", "::1", "::1", "::1"),
        ("::", HOME, f"::ffff:{HOME}", f"::ffff:{HOME}"),
        (HOME, f"::ffff:{HOME}", HOME, HOME),
    ):
        for port in (0, 8000):
            with server_at(bound, port, SO_REUSEADDR) as server:
                assert server.getsockname()[0] == bound and port in (0, port_of(server))
                client, accepted, seen = converse(server, dialled)
                assert accepted.getsockname()[:2] == (served, port_of(server))
                assert seen == accepted.getpeername() and seen[:2] == (source, port_of(client))
                assert client.getpeername()[:2] == (dialled.replace("0.0.0.0", HOME), port_of(server))
                assert fails(server.getpeername) == "ENOTCONN"


def habit_a_server_gets_only_what_is_sent_to_its_address():
    for bound, v6_only, other in ((HOME, 0, "127.0.0.9"), ("0.0.0.0", 0, "::1"), ("::", 1, HOME)):
        with server_at(bound, v6_only=v6_only) as server:
            assert fails(new(other).connect, (other, port_of(server))) == "ECONNREFUSED"
            converse(server_at(other, port_of(server)), other)
    assert fails(new().bind, ("203.0.113.7", 0)) == "EADDRNOTAVAIL"


def habit_a_port_is_taken_until_its_socket_is_closed():
    first = new()
    first.bind((HOME, 8001))
    assert fails(first.bind, (HOME, 8002)) == "EINVAL"
    assert fails(new().connect, (HOME, 8001)) == "ECONNREFUSED"
    assert fails(new().bind, (HOME, 8001)) == fails(new().bind, ("0.0.0.0", 8001)) == "EADDRINUSE"
    copy = first.dup()
    first.close()
    assert fails(new().bind, (HOME, 8001)) == "EADDRINUSE"
    copy.listen()
    assert fails(server_at, "::", 8001) == "EADDRINUSE"
    copy.close()
    assert fails(new().connect, (HOME, 8001)) == "ECONNREFUSED"
    with new() as unused:
        unused.bind((HOME, 8001))
    converse(server_at(HOME, 8001), HOME)


def habit_reuse_options_mean_what_they_say():
    first, second = new(HOME, SO_REUSEADDR), new(HOME, SO_REUSEADDR)
    first.bind((HOME, 8003))
    second.bind((HOME, 8003))
    first.listen()
    assert fails(second.listen) == fails(server_at, HOME, 8003, SO_REUSEADDR) == "EADDRINUSE"
    group = [server_at(HOME, 8004, SO_REUSEPORT) for _ in range(2)]
    clients = [socket.create_connection((HOME, 8004)) for _ in range(40)]
    assert len(select.select(group, [], [], 0)[0]) == 2 and clients
    assert group[0].getsockopt(SOL_SOCKET, SO_REUSEPORT)


def habit_a_client_may_bind_and_a_server_need_not():
    server, client = new(), new()
    server.listen()
    server.listen(5)
    assert server.getsockname()[0] == "0.0.0.0" and port_of(server)
    client.bind(("127.0.0.7", 0))
    own = client.getsockname()
    assert converse(server, HOME, client)[2] == own == client.getsockname()


def habit_a_socket_stays_the_same_socket():
    server, client, events = new(), new(), select.epoll()
    for one in (server, client):
        one.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
        one.setsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 70, 0))
        events.register(one, select.EPOLLIN)
    server_copy, client_copy = server.dup(), client.dup()
    server.bind((HOME, 0))
    server.listen()
    client.connect(server.getsockname())
    assert events.poll(60) == [(server.fileno(), select.EPOLLIN)]
    accepted = server_copy.accept()[0]
    accepted.send(b"x")
    assert events.poll(60) == [(client.fileno(), select.EPOLLIN)] and client_copy.recv(1) == b"x"
    assert client.getsockopt(IPPROTO_TCP, TCP_NODELAY) and accepted.getsockopt(IPPROTO_TCP, TCP_NODELAY)
    assert client.getsockopt(SOL_SOCKET, socket.SO_RCVTIMEO, 16) == struct.pack("ll", 70, 0)
    assert os.get_blocking(client.fileno()) and not client.get_inheritable()


def habit_connecting_without_waiting():
    for host in (HOME, "::1"):
        server, client, refused, events = server_at(host), new(host), new(host), select.epoll()
        address = server.getsockname()
        client.setblocking(False)
        assert [fails(client.connect, address) for _ in range(3)] == ["EINPROGRESS", None, "EISCONN"]
        server.close()
        refused.setblocking(False)
        events.register(refused, select.EPOLLOUT)
        assert fails(refused.connect, address) == "EINPROGRESS" and events.poll(60)
        assert refused.getsockopt(SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED
        refused.close()
        assert events.poll(0) == []


def habit_connecting_again_tells_how_it_went():
    client, address = new(), (HOME, 8009)
    client.setblocking(False)
    for outcome in ("ECONNREFUSED", "ECONNREFUSED", None):
        server = None if outcome else server_at(*address)
        assert fails(client.connect, address) == "EINPROGRESS" and select.select([], [client], [], 60)[1]
        assert fails(client.connect, address) == outcome
    assert server.accept()[1] == client.getsockname()


def habit_one_socket_may_try_until_its_server_is_up():
    for port, timeout in ((8005, None), (8006, 60)):
        client = new()
        client.settimeout(timeout)
        client.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
        assert fails(client.connect, (HOME, port)) == "ECONNREFUSED"
        with server_at(HOME, port):
            assert 0 in (client.connect_ex((HOME, port)) for _ in range(2))
            assert client.getpeername() == (HOME, port) and client.getsockopt(IPPROTO_TCP, TCP_NODELAY)


def habit_clients_wait_while_the_queue_is_full():
    server, clients = server_at(backlog=0), [new() for _ in range(3)]
    abandoned, doomed = server_at("::1", backlog=0), [new("::1") for _ in range(2)]
    for client, target in (*((one, server) for one in clients[:2]), *((one, abandoned) for one in doomed)):
        client.setblocking(False)
        client.connect_ex(target.getsockname())
    assert fails(clients[1].connect, server.getsockname()) == "EALREADY"
    abandoned.close()
    clients[1].close()

    def connect_and_speak():
        clients[2].connect(server.getsockname())
        # If two clients race for the last place, the kernel forgets the loser until it sends something.
        clients[2].sendall(b"x")

    waiting = threading.Thread(target=connect_and_speak)
    waiting.start()
    time.sleep(0.05)
    while (accepted := server.accept())[1] != clients[2].getsockname():
        pass
    waiting.join()
    assert accepted[0].recv(1) == b"x"
    assert accepted[0].getsockname() == server.getsockname() == clients[2].getpeername()
    assert select.select([], doomed[1:], [], 60)[1] and doomed[1].getsockopt(SOL_SOCKET, socket.SO_ERROR)


def habit_a_writer_learns_that_its_reader_has_gone():
    writers, kept = [], []
    for bound, host in ((HOME, HOME), ("::", HOME), ("::1", "::1")):
        for closing, has_server in ((0, True), (1, True), (0, False), (1, False)):
            ends = converse(server := server_at(bound), host)
            kept += [server] if has_server else []
            if closing == 0:  # as if it had closed long ago
                ends[0].setsockopt(IPPROTO_TCP, socket.TCP_LINGER2, 1)
            ends[closing].close()
            server = None
            writers.append(ends[1 - closing])
    time.sleep(0.25)  # for the last acknowledgements
    deadline = time.monotonic() + 40
    while writers := [one for one in writers if fails(one.send, b"x") not in ("EPIPE", "ECONNRESET")]:
        assert time.monotonic() < deadline, writers
        time.sleep(0.01)


def habit_a_child_serves_on_its_parents_socket():
    server = server_at()
    code = f"import socket; s = socket.socket(fileno={server.fileno()}); s.listen(); c = s.accept()[0]; "
    code += "c.send(str(c.getsockname()[1]).encode())"
    child = subprocess.Popen([sys.executable, "-Sc", code], pass_fds=[server.fileno()])
    address = server.getsockname()
    server.close()
    assert socket.create_connection(address).recv(5) == str(address[1]).encode() and child.wait() == 0
    assert fails(new().connect, address) == "ECONNREFUSED"


def habit_asyncio_finds_localhost():
    async def main():
        server = await asyncio.start_server(lambda _, writer: writer.write(b"hi"), "localhost", 8007)
        reader, writer = await asyncio.open_connection("localhost", 8007)
        assert await reader.read(2) == b"hi" and writer.get_extra_info("peername")[1] == 8007
        server.close()

    asyncio.run(main())
    assert (1, "lo") in socket.if_nameindex()


def habit_old_sockets_outlast_many_new_ones():
    server, idle = server_at(), new()
    idle.bind((HOME, 8008))
    client, accepted, _ = converse(server, HOME)
    for _ in range(520):
        new().close()
    for _ in range(140):
        converse(server_at(), HOME)
    assert accepted.getsockname() == client.getpeername() == server.getsockname()
    assert fails(new().bind, (HOME, 8008)) == "EADDRINUSE"
    idle.listen()
    converse(idle, HOME)


if __name__ == "__main__":
    for name, habit in list(globals().items()):
        if name.startswith("habit_"):
            habit()
    print("as expected")
