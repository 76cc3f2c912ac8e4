"""Talking to this account's systemd over its own socket, as systemctl does. That needs no bus."""

import _socket  # `socket` makes enums, slowly
import errno
import os
import struct
import time
from collections.abc import Mapping

from agent_run._sandbox.linux.cgroups.systemd import dbus

TIMEOUT_SECONDS = 5.0


def socket_path() -> str:
    """The environment has no say: cron sets none, and `su` leaves another account's."""
    uid = os.geteuid()
    return f"/run/user/{uid}/systemd/private" if uid else "/run/systemd/private"


class Manager:
    """Every failure is an OSError. `timeout` bounds the whole conversation."""

    def __init__(self, path: str, timeout: float = TIMEOUT_SECONDS) -> None:
        self._socket, self._timeout = _socket.socket(_socket.AF_UNIX), timeout
        self._deadline, self._received = time.monotonic() + timeout, bytearray()
        try:
            self._socket.settimeout(timeout)
            self._socket.connect(path)
            credentials = self._socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            self.pid, uid, _ = struct.unpack("iII", credentials)
            # Outside our PID namespace, it would take the spawner's pid for some other process's.
            if uid != os.geteuid() or self.pid == 0:
                raise OSError(errno.EPERM, "it belongs to another account or container", path)
            self._greet()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def _greet(self) -> None:
        """Waits for the answer, so that a manager that is stuck has no request to act on long afterwards."""
        account = str(os.geteuid()).encode().hex()
        self._socket.sendall(f"\0AUTH EXTERNAL {account}\r\nBEGIN\r\n".encode(), _socket.MSG_NOSIGNAL)
        while b"\r\n" not in self._received:
            self._receive()
        answer, _, self._received = self._received.partition(b"\r\n")
        if not answer.startswith(b"OK "):
            raise OSError(errno.EACCES, "it turned this account away")

    def start_scope(self, name: str, properties: Mapping[str, dbus.Variant]) -> None:
        """Returns when the job is over, however it went: only /proc can say that a process has moved."""
        self._socket.sendall(dbus.start_transient_unit(name, properties), _socket.MSG_NOSIGNAL)
        while True:
            while (message := dbus.take_message(self._received)) is None:
                self._receive()
            kind, fields, body = message
            if kind == dbus.ERROR:
                raise OSError(errno.EINVAL, dbus.first_string(body).rstrip("."))
            if kind == dbus.SIGNAL and b"JobRemoved\0" in fields and name.encode() in body:
                return

    def _receive(self) -> None:
        try:
            if (seconds := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self._socket.settimeout(seconds)
            data = self._socket.recv(1 << 16)
        except TimeoutError:
            raise OSError(errno.ETIMEDOUT, f"no answer in {self._timeout:g} s") from None
        if not data:
            raise OSError(errno.ECONNRESET, "it hung up")
        self._received += data
