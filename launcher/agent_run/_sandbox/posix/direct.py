"""What init is told of a run's proxy. It is imported only by the type checker."""

from collections.abc import Sequence
from typing import TypedDict


class DirectSpec(TypedDict):
    """The ways to a run's proxy for clients that do not speak to it as to one."""

    port: int  # the proxy's own
    password: str
    name_servers: Sequence[str]
    aliases: bytes  # how the IPv4 addresses that the proxy gives to names begin
    addresses: Sequence[tuple[str, int]]  # those that are granted, each with a port
    highest_port: int  # that a grant names, other than one of the host's loopback
    gh_socket: str
    asks: bool  # the proxy gets connections to any address but the loopback's, to ask about them
