"""Which of a run's connections go to its proxy. Pure."""

from __future__ import annotations

from agent_run._sandbox.landlock.broker.loopback import addresses
from agent_run._sandbox.landlock.broker.loopback.addresses import LOOPBACK_4, LOOPBACK_6

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent_run._sandbox.posix.direct import DirectSpec

_DNS_PORT = 53


class ProxyRoutes:
    def __init__(self, ports: dict[int, int], direct: DirectSpec | None) -> None:
        """`ports` says which of the proxy's listeners stands for each port of the loopback."""
        self._ports, self._direct, self.exist = ports, direct, direct is not None

    def has(self, host: bytes, port: int) -> bool:
        """Whether the address is the proxy's, or is granted."""
        if self._direct is None:
            return False
        address = addresses.text(host)
        is_listed = host in (LOOPBACK_4, LOOPBACK_6) and port in self._ports
        is_alias = len(host) == 4 and host.startswith(self._direct["aliases"])
        is_lookup = port == _DNS_PORT and address in self._direct["name_servers"]
        return is_listed or is_alias or is_lookup or (address, port) in self._direct["addresses"]

    def find(self, host: bytes, port: int) -> tuple[int, bytes] | None:
        """The port of the proxy's listener, and what to send there first."""
        if (direct := self._direct) is None:
            return None
        if not (self.has(host, port) or (direct["asks"] and port and not addresses.is_loopback(host))):
            return None
        is_listed = host in (LOOPBACK_4, LOOPBACK_6) and port in self._ports
        if is_listed and self._ports[port] != direct["port"]:
            return self._ports[port], b""
        address = addresses.text(host) if len(host) == 4 else f"[{addresses.text(host)}]"
        greeting = f"\0{direct['password']} {address}:{port}\n"  # see _supervisor/proxy/greeting.py
        return direct["port"], greeting.encode()
