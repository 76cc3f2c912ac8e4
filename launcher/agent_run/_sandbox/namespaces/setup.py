"""Setting up a run's new namespaces: its ids, and its loopback."""

import _socket
import fcntl
import os
import struct
from collections.abc import Iterable

from agent_run._sandbox.posix.reactor import Reactor
from agent_run._sandbox.posix.wire import Channel

CLONE_FLAGS = {
    "mount": 0x20000,
    "uts": 0x4000000,
    "ipc": 0x8000000,
    "user": 0x10000000,
    "pid": 0x20000000,
    "network": 0x40000000,
}
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_LOOPBACK_INDEX = 1
_RTM_NEWADDR, _NLM_F_REQUEST, _NLM_F_CREATE, _IFA_LOCAL = 20, 0x1, 0x400, 2
# Each with its prefix length and its scope.
_SECOND_ADDRESSES = ((_socket.AF_INET, "127.0.0.2", 8, 254), (_socket.AF_INET6, "fe80::1", 64, 253))


def map_ids(pid: int) -> None:
    """Let the process keep the caller's ids, so that files have the owners they have outside."""
    _write(f"/proc/{pid}/setgroups", "deny")
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        if os.geteuid() == 0:
            # With every id mapped, init can pass through other users' directories to mount a workspace.
            with open(f"/proc/self/{name}") as file:
                ranges = [line.split() for line in file]
            try:
                _write(f"/proc/{pid}/{name}", "".join(f"{low} {low} {count}\n" for low, _, count in ranges))
                continue
            except PermissionError:
                pass
        _write(f"/proc/{pid}/{name}", f"{own} {own} 1\n")


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def bring_up_loopback() -> None:
    handle = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        fcntl.ioctl(handle.fileno(), _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    finally:
        handle.close()
    _add_second_addresses()


def _add_second_addresses() -> None:
    """To glibc, a host with only 127.0.0.1 has no IPv4, and with AI_ADDRCONFIG not even localhost resolves.

    The kernel's answers are not read: a host without IPv6 refuses the second, and can do without it.
    """
    try:
        handle = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _socket.NETLINK_ROUTE)
    except OSError:
        return  # an outer sandbox forbids netlink. Then glibc cannot ask either, and assumes both families
    try:
        for family, text, prefix_length, scope in _SECOND_ADDRESSES:
            address = _socket.inet_pton(family, text)
            body = struct.pack("4BI", family, prefix_length, 0, scope, _LOOPBACK_INDEX)
            body += struct.pack("2H", 4 + len(address), _IFA_LOCAL) + address
            header = struct.pack("I2H2I", 16 + len(body), _RTM_NEWADDR, _NLM_F_REQUEST | _NLM_F_CREATE, 0, 0)
            handle.send(header + body)
    finally:
        handle.close()


_ADDRESSES = {_socket.AF_INET: "127.0.0.1", _socket.AF_INET6: "::1"}


def hand_out_listeners(ports: Iterable[int], proxy: Channel) -> None:
    """For while init may still bind low ports."""
    for port in ports:
        for family, address in _ADDRESSES.items():
            try:
                listener = _socket.socket(family)
                listener.bind((address, port))
            except OSError:
                if family == _socket.AF_INET:
                    raise
                continue  # a host without IPv6
            listener.listen(_socket.SOMAXCONN)
            proxy.send(f"listener {port}", [listener.fileno()])
            listener.close()


def serve_sockets(proxy: Channel, reactor: Reactor) -> None:
    """With these the proxy reaches a server in the run, and listens there for hosts granted later."""

    def answer(_: int) -> None:
        word, numbers, reply_to = proxy.receive()
        if not word:
            reactor.forget(proxy.fileno())
            return
        reply = Channel(reply_to[0])
        try:
            made = _socket.socket(*map(int, numbers.split()))
        except OSError:
            pass
        else:
            reply.send("socket", [made.fileno()], wait=False)
            made.close()
        reply.close()

    reactor.watch(proxy.fileno(), answer)
