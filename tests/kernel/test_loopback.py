"""A run's own loopback, above all under the landlock backend, where init stands in for a namespace."""

import socket
import textwrap
from pathlib import Path

import pytest

from support import loopback_habits
from support.account import CODING, succeeded
from support.servers import Sink, Web, free_port

LANDLOCK = ("--isolation", "landlock")
HABITS = Path(loopback_habits.__file__).read_text()
PRELUDE = HABITS.partition("def habit_")[0]
ELSEWHERE = "127.0.0.2"
# ABI 2 has no rules for ports. From 9, Unix sockets are the kernel's, and from 10 it has rules for UDP.
ABIS = ["2", "9", "99"]
FAR = "192.0.2.7"
# It runs its arguments in a network of its own, with a name server's port and a server that is not local.
OWN_NETWORK = f"""
import fcntl, socket, struct, subprocess, sys
from agent_run._sandbox.system.redirects import socket_for
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
names, server = socket.socket(type=socket.SOCK_DGRAM), socket_for(socket.socket, "{FAR}")
names.bind(("127.0.0.1", 53))
server.bind(("{FAR}", 80))
server.listen()
subprocess.run(sys.argv[1:])
"""
IN_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "python", "-c", OWN_NETWORK]
WITHOUT_SIGNATURES = """
import errno, os, pyseccomp as seccomp, sys
rules = seccomp.SyscallFilter(seccomp.ALLOW)
option = seccomp.Arg(1, seccomp.EQ, 6), seccomp.Arg(2, seccomp.EQ, 32)
rules.add_rule(seccomp.ERRNO(errno.ENOPROTOOPT), "setsockopt", *option)
rules.load()
os.execvp(sys.argv[1], sys.argv[1:])
"""


def inside(account, code, *options):
    return account.run_python(PRELUDE + textwrap.dedent(code), *LANDLOCK, *CODING, *options)


def start(account, code, *options):
    command = ("python", "-uc", PRELUDE + textwrap.dedent(code))
    return account.spawn("agent-run", *LANDLOCK, *CODING, *options, "--", *command)


@pytest.mark.parametrize(
    ("abi", "options"),
    [
        pytest.param("99", ("--isolation", "namespaces"), marks=pytest.mark.thorough),
        ("99", LANDLOCK),
        ("2", LANDLOCK),
        pytest.param("9", (*LANDLOCK, "--trace"), marks=pytest.mark.thorough),
    ],
    ids=["namespaces", "landlock", "abi-2", "traced"],
)
def test_it_behaves_as_programs_expect(account, abi, options):
    account.environment["OLDER_LANDLOCK_ABI"] = abi
    account.write("habits.py", HABITS)
    assert succeeded(account.run(*options, *CODING, "python", "habits.py")) == "as expected\n"
    assert not [
        event for event in account.events() if event["type"] == "denied" and event["code"] == "network"
    ]


def test_two_runs_and_the_host_each_have_their_own_server_on_one_port(user, serve):
    host = serve(Sink)
    code = f"""
        assert fails(new().connect, (HOME, {host.port})) == "ECONNREFUSED"
        server = server_at("0.0.0.0", {host.port})
        print("up")
        while not os.path.exists("go"):
            time.sleep(0.01)
        converse(server, HOME)
        assert not select.select([server], [], [], 0)[0]
        server.close()
        print(fails(new().connect, (HOME, {host.port})))
    """
    runs = [start(user, code) for _ in range(2)]
    assert [run.stdout.readline() for run in runs] == ["up\n"] * 2
    user.write("go")
    assert [run.communicate()[0] for run in runs] == ["ECONNREFUSED\n"] * 2 and not host.seen


def _real_port(inode):
    tables = "".join(Path("/proc/net", table).read_text() for table in ("tcp", "tcp6"))
    rows = map(str.split, tables.splitlines())
    return next(int(row[1].partition(":")[2], 16) for row in rows if row[9] == inode)


def test_a_stranger_who_finds_the_real_port_cannot_connect(me):
    run = start(
        me,
        """
        servers = [server_at("0.0.0.0", 0, SO_REUSEADDR, SO_REUSEPORT), server_at("::")]
        for level, option in ((SOL_SOCKET, socket.SO_BINDTODEVICE), (IPPROTO_TCP, 14), (IPPROTO_TCP, 32)):
            assert fails(servers[1].setsockopt, level, option, bytes(216)) == "EPERM"
        print(*(os.fstat(server.fileno()).st_ino for server in servers))
        while not os.path.exists("go"):
            time.sleep(0.01)
        print(len(select.select(servers, [], [], 0)[0]), len(converse(servers[1], "::1")))
        """,
    )
    first, second = map(_real_port, run.stdout.readline().split())
    for address in (("127.0.0.1", first), ("127.0.0.1", second), ("::1", second)):
        for source in (None, *([(ELSEWHERE, 0)] if address[0] != "::1" else [])):
            with pytest.raises(TimeoutError):
                socket.create_connection(address, 0.05, source)
    me.write("go")
    assert run.stdout.readline() == "0 3\n"


@pytest.mark.parametrize("abi", ABIS)
def test_no_other_way_leads_to_the_hosts_servers(me, serve, abi):
    me.environment["OLDER_LANDLOCK_ABI"] = abi
    host = serve(Sink)
    code = f"""
        import ctypes
        libc, there = ctypes.CDLL(None), (HOME, {host.port})
        packed = struct.pack("H", AF_INET) + struct.pack("!H4s8x", {host.port}, socket.inet_aton(HOME))
        server, datagrams = server_at(), socket.socket(type=socket.SOCK_DGRAM)
        client = converse(server, HOME)[0]
        libc.connect(client.fileno(), bytes(16), 16)
        print(*(bool(fails(*attempt)) for attempt in (
            (client.connect, there),
            (new().sendto, b"x", socket.MSG_FASTOPEN, there),
            (lambda: socket.socket(proto=262).connect(there),),
            (datagrams.sendto, b"x", there),
            (datagrams.sendmsg, [b"x"], [], 0, there),
            (lambda: (datagrams.connect(there), datagrams.send(b"x")),),
        )))

        def swap():  # so that init sees one kind of socket, and the kernel another
            others = [socket.socket(socket.AF_UNIX), new(), socket.socket(type=socket.SOCK_DGRAM)]
            for turn in range(30000):
                libc.dup2(others[turn % 3].fileno(), 100)
        (swapper := threading.Thread(target=swap)).start()
        while swapper.is_alive():
            libc.connect(100, packed, 16)
            libc.send(100, b"x", 1, socket.MSG_NOSIGNAL)
    """
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", host.port))
        udp.setblocking(False)
        assert succeeded(inside(me, code)) == "True True True True True True\n"
        with pytest.raises(BlockingIOError):
            udp.recv(1)
        assert not host.seen
        if abi == ABIS[-1]:
            assert succeeded(inside(me, code, "--grant", "network")).endswith("False False False\n")
            assert udp.recv(1) == b"x" and host.seen


@pytest.mark.parametrize(
    "attempt",
    [
        "socket.socket(type=socket.SOCK_DGRAM).connect, (HOME, 53)",
        "socket.socket(type=socket.SOCK_DGRAM).sendto, b'x', (HOME, 53)",
        f"new().connect, ('{FAR}', 80)",
    ],
    ids=["lookup", "datagram", "outside"],
)
def test_a_denial_names_the_grant(me, attempt):
    me.prefix = IN_OWN_NETWORK
    done, granted = (inside(me, f"print(fails({attempt}))", *more) for more in ((), ("--grant", "network")))
    assert done.stdout == "EPERM\n" and "Add: --grant network\n" in done.stderr
    assert granted.stdout == "None\n"
    me.prefix = []
    assert [event["grant"] for event in me.events() if event["type"] == "denied"] == ["network"]


def test_closed_connections_do_not_use_up_the_ports(me):
    few_ports = 'echo 40000 40031 >/proc/sys/net/ipv4/ip_local_port_range; exec "$@"'
    me.prefix = [*IN_OWN_NETWORK[:3], "sh", "-ec", few_ports, "sh", *IN_OWN_NETWORK[3:]]
    code = """
        server = server_at()
        for _ in range(100):
            client, accepted, _ = converse(server, HOME)
            client.close()
            accepted.close()
        print("done")
    """
    assert succeeded(inside(me, code)) == "done\n"


@pytest.mark.parametrize("bound", ["0.0.0.0", "::1"])
def test_a_published_server_works_beside_the_proxys_other_jobs(account, serve, bound):
    forwarded, granted, port, private = serve(Web), serve(Web, ELSEWHERE), free_port(), free_port()
    code = f"""
        import urllib.request
        server, hidden = server_at("{bound}", {port}), server_at(HOME, {private})
        assert fails(server_at, HOME, {forwarded.port}) == "EADDRINUSE"
        for address in ((HOME, {forwarded.port}), ("{ELSEWHERE}", {granted.port})):
            client = socket.create_connection(address)
            client.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
            assert client.recv(12).endswith(b"200") and client.getpeername() == address
        print(urllib.request.urlopen("http://{ELSEWHERE}:{granted.port}/").read().decode())
        accepted = server.accept()[0]
        server.close()
        accepted.sendall(accepted.recv(4) + b" at %d" % port_of(accepted))
        time.sleep(100)
    """
    grants = f"network:localhost:{forwarded.port},network:{ELSEWHERE}:{granted.port}"
    run = start(account, code, "--grant", grants, "--publish", str(port))
    assert run.stdout.readline() == "hello\n", run.stderr.read()
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"ping")
        assert client.recv(20) == b"ping at %d" % port
    with pytest.raises(ConnectionResetError), socket.create_connection(("127.0.0.1", port)) as late:
        late.recv(1)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", private))


def test_the_commands_of_a_sandbox_share_it(me):
    me.check("""
        fetch = "import socket; print(socket.create_connection(('localhost', 8000)).getpeername()[1])"
        with agent_run.Sandbox(isolation="landlock", grants=["subprocess"]) as box:
            box.exec(["sh", "-c", "python -m http.server 8000 >/dev/null 2>&1 &"])
            until(lambda: box.exec(["python", "-c", fetch]).stdout == b"8000\\n")
            assert b"Refused" in agent_run.run(["python", "-c", fetch], isolation="landlock").stderr
    """)


def test_a_socket_that_has_been_to_the_proxy_cannot_be_made_to_listen(me, serve):
    granted = serve(Sink)
    code = f"""
        import ctypes
        libc, client = ctypes.CDLL(None), socket.create_connection((HOME, {granted.port}))
        def swap():
            others = [socket.socket(socket.AF_UNIX), client]
            for turn in range(30000):
                libc.dup2(others[turn % 2].fileno(), 100)
        (swapper := threading.Thread(target=swap)).start()
        while swapper.is_alive():
            libc.connect(100, bytes(16), 16)
            libc.listen(100, 1)
        print(client.getsockopt(SOL_SOCKET, socket.SO_ACCEPTCONN))
    """
    assert succeeded(inside(me, code, "--grant", f"network:localhost:{granted.port}")) == "0\n"


def test_an_accepted_socket_is_left_no_port_to_listen_on(me):
    """Its key is for one peer only, and some kernels let a socket listen once it is disconnected."""
    code = """
        IP_LOCAL_PORT_RANGE = 51
        for bound, host in ((HOME, HOME), ("::", HOME), ("::1", "::1")):
            accepted = converse(server_at(bound), host)[1]
            print(*struct.unpack("HH", accepted.getsockopt(socket.IPPROTO_IP, IP_LOCAL_PORT_RANGE, 4)))
        time.sleep(100)
    """
    try:
        socket.socket().getsockopt(socket.IPPROTO_IP, 51)
    except OSError:
        pytest.skip("before Linux 6.3, where init lets no `listen` through")
    run = start(me, code)
    (port,) = {int(word) for _ in range(3) for word in run.stdout.readline().split()}
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", port))


def test_a_client_that_waited_long_for_a_busy_server_has_a_peer(me):
    """Without one, Python's `ssl` takes the socket for unconnected."""
    code = """
        server = server_at(backlog=0)
        first, second = (socket.create_connection(server.getsockname()) for _ in range(2))
        print(second.getpeername() == server.getsockname())
    """
    assert succeeded(inside(me, code)) == "True\n"


def test_without_signatures_a_run_is_warned_has_no_server_and_keeps_its_proxy(me, serve):
    granted = serve(Sink)
    me.prefix = ["python", "-c", WITHOUT_SIGNATURES]
    code = f"socket.create_connection((HOME, {granted.port})); print(fails(server_at))"
    done = inside(me, code, "--grant", f"network:localhost:{granted.port}")
    assert done.stdout == "EPERM\n" and "CONFIG_TCP_MD5SIG" in done.stderr


def test_a_real_server_and_client(me, needs):
    needs("redis-server")
    port = free_port()
    script = f"""
        redis-server --port {port} --save '' >/dev/null &
        until redis-cli -p {port} ping 2>/dev/null; do sleep 0.02; done
        redis-cli -h ::1 -p {port} client info
    """
    assert f"laddr=[::1]:{port} " in succeeded(me.run_shell(script, *LANDLOCK, "--timeout", "60"))


def test_a_waiting_connect_that_is_turned_to_the_hosts_server_fails(me, serve):
    granted, other = serve(Sink), serve(Sink, ELSEWHERE)
    code = f"""
        import ctypes
        libc, server, client = ctypes.CDLL(None, use_errno=True), server_at(backlog=0), new()
        first = socket.create_connection(server.getsockname())
        def packed(host, port):
            return struct.pack("H", AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton(host))
        address = ctypes.create_string_buffer(packed(*server.getsockname()), 16)
        def swap():
            while not port_of(client):
                time.sleep(0.01)
            address.raw, fresh = packed("{ELSEWHERE}", {other.port}), new()
            os.dup2(fresh.fileno(), client.fileno())
        threading.Thread(target=swap).start()
        print(libc.connect(client.fileno(), address, 16), errno.errorcode[ctypes.get_errno()])
    """
    done = inside(me, code, "--grant", f"network:localhost:{granted.port}", "--timeout", "30")
    assert succeeded(done) == "-1 EPERM\n" and not other.seen
