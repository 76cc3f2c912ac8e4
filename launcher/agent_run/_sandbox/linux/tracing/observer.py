"""Init's part in a trace: it copies each call's path for the judge, who is outside the sandbox.

It reads no file but those in /proc, and hears nothing back. So no path can hang it, and the run can
learn nothing from it.
"""

from __future__ import annotations

import _socket
import errno
import fcntl
import os
import select
import struct
import sys
from collections.abc import Container

from agent_run._sandbox.linux import libc, seccomp, threads
from agent_run._sandbox.linux.seccomp import Notification
from agent_run._sandbox.linux.tracing import calls
from agent_run._sandbox.posix import portable, trace_records, wire

assert sys.platform == "linux"

_COMMAND_BYTES = 512
_PIPE_BYTES = 1 << 20
_MAX_REMEMBERED = 20_000
_PATIENCE_MILLISECONDS = 250
_OWN_NAME = b"agent-run"  # a command's process until its exec. The supervisor reports what that is asked
_RENAME_NOREPLACE = 1
_RESOLVE_IN_ROOT = 0x10
_ADDRESS_BYTES = {_socket.AF_INET: slice(4, 8), _socket.AF_INET6: slice(8, 24)}


class Observer:
    def __init__(
        self, pipe: int, spec: wire.SandboxSpec, supervisor: wire.Channel, commands: Container[int]
    ) -> None:
        self._pipe, self._supervisor, self._commands = pipe, supervisor, commands
        self._enforced: dict[str, seccomp.Conditions] = spec["confinement"]["traced"]
        self._spawns = spec["stays_behind"]  # those processes start the commands, and do not become them
        self._sent: set[int] = set()  # hashes, as paths can be long
        self._threads: set[int] | None = set()  # None once a child process has been seen
        self._is_judge_stuck = self._has_dropped = False
        self._room = select.poll()
        self._room.register(pipe, select.POLLOUT)
        try:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        except OSError:
            return  # the account has many pipes. A small one only makes the run wait for the judge sooner

    def is_only_traced(self, name: str, arguments: list[int]) -> bool:
        """Whether an untraced run's filter would have allowed the call. Only the registers decide."""
        return name in self._enforced and not seccomp.matches(self._enforced[name], arguments)

    def observe(self, name: str, call: Notification) -> None:
        if name not in self._enforced:
            return
        try:
            self._note_process(call)
            for operand in calls.FILE_CALLS.get(name, ()):
                self._note_file(name, operand, call)
            if name in calls.SOCKET_CALLS:
                self._note_address(name, call)
            elif name == "socket" and call.arguments[0] == _socket.AF_INET:
                self._send(call, "network")
        except PermissionError:
            self._send(call, "opaque")
        except Exception:  # no argument may end init
            return  # the thread has gone, or the kernel will refuse these arguments too

    def _note_process(self, call: Notification) -> None:
        if self._threads is None or call.thread in self._threads:
            return
        process, parent = map(int, threads.fields(call.thread, "status", b"Tgid", b"PPid"))
        if process in self._commands or (self._spawns and parent in self._commands):
            self._threads = {call.thread} if len(self._threads) > _MAX_REMEMBERED else self._threads
            self._threads.add(call.thread)
        else:
            self._threads = None
            self._send(call, "subprocess")

    def _note_file(self, name: str, operand: calls.Operand, call: Notification) -> None:
        arguments, action = call.arguments, operand.action
        follows, path, detail = operand.follows(arguments), b"", b""
        if operand.path is not None and arguments[operand.path]:
            path, after = threads.text(call.thread, arguments[operand.path]), arguments[operand.path + 1]
            if action == "access":
                action = "probe-write" if after & os.W_OK else "probe"
            elif action == "open" and name == "openat2":
                flags, _, resolve = struct.unpack("3Q", threads.memory(call.thread, after, 24))
                action, follows = _opening(flags)
                path = b"./" + path if resolve & _RESOLVE_IN_ROOT else path
            elif action == "open":
                action, follows = _opening(after)
            elif action == "replace" and name == "renameat2" and arguments[4] & _RENAME_NOREPLACE:
                action, detail = "make", b"rename"  # `mv FILE FOLDER` tries this first
        if action == "symlink":
            detail = threads.text(call.thread, arguments[0])
            self._sent.clear()  # a path may lead elsewhere now
        elif path.endswith(b"/index.lock"):  # some of git's commands can do without it
            detail = threads.read(call.thread, "cmdline", _COMMAND_BYTES).replace(b"\0", b" ")
        if path or action in ("change", "exec"):  # which can name a file by its descriptor alone
            directory = libc.AT_FDCWD if operand.directory is None else call.integer(operand.directory)
            if path or directory != libc.AT_FDCWD:
                path = threads.absolute(call.thread, directory, path)
                self._send(call, action, follows, path, detail)

    def _note_address(self, action: str, call: Notification) -> None:
        address = threads.memory(call.thread, call.arguments[1], min(call.integer(2), 110))
        (family,) = struct.unpack_from("H", address)
        if family == _socket.AF_UNIX and (path := address[2:].partition(b"\0")[0]):
            self._send(call, action, action == "connect", threads.absolute(call.thread, libc.AT_FDCWD, path))
        elif family in _ADDRESS_BYTES and (port := int.from_bytes(address[2:4])):
            protocol = portable.getxattr(f"/proc/{call.thread}/fd/{call.integer(0)}", "system.sockprotoname")
            action = "serve" if action == "bind" else "dial" if protocol.startswith(b"TCP") else "datagram"
            host = _socket.inet_ntop(family, address[_ADDRESS_BYTES[family]])
            self._send(call, action, False, host.encode(), b"%d" % port)

    def _send(
        self, call: Notification, action: str, follows: bool = False, path: bytes = b"", detail: bytes = b""
    ) -> None:
        if (key := hash((action, follows, path, detail))) in self._sent:
            return
        try:
            program = threads.read(call.thread, "comm", 64)[:-1]
            call.check_waiting()
        except OSError:
            return
        if action == "opaque" and program == _OWN_NAME:
            return
        if len(self._sent) >= _MAX_REMEMBERED:
            self._sent.clear()
        self._sent.add(key)
        record = trace_records.encode(action, follows, path, program, detail)
        if not (record and self._write(record)) and not self._has_dropped:
            self._has_dropped = self._supervisor.send("trace-cut", wait=False)

    def _write(self, record: bytes) -> bool:
        """A judge that is busy may slow the run. One that is stuck is waited for only once."""
        try:
            os.write(self._pipe, record)
        except OSError as error:
            if error.errno != errno.EAGAIN or self._is_judge_stuck:
                return False
            self._is_judge_stuck = True
            return bool(self._room.poll(_PATIENCE_MILLISECONDS)) and self._write(record)
        self._is_judge_stuck = False
        return True


def _opening(flags: int) -> tuple[str, bool]:
    """The action, and whether a last link is followed."""
    follows = not flags & os.O_NOFOLLOW
    if flags & os.O_PATH:
        return "probe", follows
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        return "write", follows
    if flags & os.O_CREAT:
        if flags & os.O_EXCL:
            return "make", False
        return "create", follows
    return "write" if flags & (os.O_ACCMODE | os.O_TRUNC) else "read", follows
