"""The addresses that the two ends of each connection have, as the run sees them.

Init does not see `accept`. When it is asked about a socket that it does not know, it has the kernel say which
socket is at the far end of each connection that it made.
"""

from __future__ import annotations

import _socket
import struct

from agent_run._sandbox.landlock.broker.loopback import addresses
from agent_run._sandbox.landlock.broker.loopback.addresses import Address

_FIRST_SWEEP = 256
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_LOOPBACK_DEVICE, _EVERYTHING = 1, 0xFFFFFFFF
_NOT_A_CONNECTION = (6, 10)  # the states TIME_WAIT and LISTEN
_BEING_ACCEPTED = (1, 3, 8)  # ESTABLISHED, SYN_RECV and CLOSE_WAIT
_STATE_OFFSET, _INODE_OFFSET = 17, 84


class End:
    def __init__(self, family: int, own: Address, peer: Address, real: tuple[Address, Address]) -> None:
        self.family, self.own, self.peer, self.real = family, own, peer, real
        self.inode = 0
        self.is_reported = True  # a `connect` has told the run of its success


class Connections:
    def __init__(self) -> None:
        self._by_inode: dict[int, End] = {}
        self._unaccepted: dict[End, None] = {}  # for all that init knows; oldest first
        self._next_sweep = _FIRST_SWEEP
        self._diagnostics: _socket.socket | None = None

    def add(self, inode: int, client: End, server_family: int | None) -> None:
        """The family is None if the server is not the run's."""
        if len(self._by_inode) + len(self._unaccepted) >= self._next_sweep:
            self._sweep()
        client.inode, self._by_inode[inode] = inode, client
        if server_family:
            self._unaccepted[End(server_family, client.peer, client.own, client.real[::-1])] = None

    def remove(self, inode: int) -> None:
        self._by_inode.pop(inode, None)

    def find(self, inode: int) -> End | None:
        return self._by_inode.get(inode)

    def find_accepted(self, inode: int) -> End | None:
        """Most often it is the oldest, in a queue, or else the newest."""
        ends = list(self._unaccepted)
        for turn in range(len(ends)):
            self._identify(end := ends[~(turn // 2) if turn % 2 else turn // 2])
            if end.inode == inode:
                return end
        return None

    def ports_in_use(self, ports: set[int]) -> set[int]:
        """Those of these real ports at which a program still has one end of a connection."""
        found: set[int] = set()
        for end in (*self._by_inode.values(), *self._unaccepted) if ports else ():
            if (own := ports & {end.real[0][1], end.real[1][1]}) - found and self._look_up(*end.real)[1]:
                found |= own
        return found

    def _identify(self, end: End) -> None:
        state, end.inode = self._look_up(*end.real)
        if end.inode:
            self._by_inode[end.inode] = end
        # A server with a full queue knows nothing of a client that still tries.
        if end.inode or (state not in _BEING_ACCEPTED and not self._look_up(*end.real[::-1])[1]):
            del self._unaccepted[end]

    def _sweep(self) -> None:
        self._by_inode = {n: end for n, end in self._by_inode.items() if self._look_up(*end.real)[1] == n}
        for end in list(self._unaccepted):
            self._identify(end)
        self._next_sweep = 2 * (len(self._by_inode) + len(self._unaccepted)) + _FIRST_SWEEP

    def _look_up(self, own: Address, peer: Address) -> tuple[int, int]:
        """The socket's state and inode. That is 0 if no program has it, and both are if there is none."""
        request = struct.pack("BBxxI", addresses.family_of(own[0]), _socket.IPPROTO_TCP, _EVERYTHING)
        request += struct.pack("!HH16s16s", own[1], peer[1], own[0], peer[0])
        request += struct.pack("III", _LOOPBACK_DEVICE, _EVERYTHING, _EVERYTHING)
        header = struct.pack("IHHII", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0)
        try:
            if self._diagnostics is None:
                self._diagnostics = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
            self._diagnostics.send(header + request)
            reply = self._diagnostics.recv(4096, _socket.MSG_DONTWAIT)
        except OSError:
            return 0, 0
        is_found = struct.unpack_from("H", reply, 4)[0] == _SOCK_DIAG_BY_FAMILY
        if not is_found or reply[_STATE_OFFSET] in _NOT_A_CONNECTION:
            return 0, 0
        return reply[_STATE_OFFSET], struct.unpack_from("I", reply, _INODE_OFFSET)[0]
