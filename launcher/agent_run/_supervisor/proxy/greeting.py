"""The line that init sends first, where it makes a run's connections over the host's loopback.

It is a NUL, the proxy's password, and the address and port that the program asked for. So a program in the
run need not know the password, and other programs on the host are still kept out.
"""

import hmac
import socket

from agent_run._policy import hosts
from agent_run._sandbox.posix.polling import is_readable

_MAX_BYTES = 128
_WAIT_SECONDS = 120.0


def read(client: socket.socket, password: str) -> tuple[str, int] | None:
    """The address and port. None if the client starts with anything else, which is left unread."""
    if not is_readable(client.fileno(), _WAIT_SECONDS):
        raise TimeoutError
    start = client.recv(_MAX_BYTES, socket.MSG_PEEK)  # init writes the line in one piece
    if not start.startswith(b"\0"):
        return None
    line = client.recv(start.find(b"\n") + 1 or len(start))
    shown, _, rest = line[1:].partition(b" ")
    wanted = hosts.split_authority(rest.decode("latin-1").strip())
    if not hmac.compare_digest(shown, password.encode()) or not wanted or not wanted[1]:
        raise PermissionError
    return wanted[0], wanted[1]
