"""--private-tmp: every call on a path comes here, and is served if the path leads through a stand-in.

Any other call goes on as it would without the option. A program that swaps its path meanwhile therefore meets
the host's /tmp, which Landlock keeps closed.
"""

from __future__ import annotations

import _socket
import errno
import os
import stat
import struct
from collections.abc import Mapping

from agent_run._sandbox.landlock.broker import attributes, private_files, redirects, scripts
from agent_run._sandbox.landlock.broker.call import MAX_SOCKET_PATH_BYTES, Call, Handler, failure
from agent_run._sandbox.landlock.broker.path_view import PathView, Place, own_link
from agent_run._sandbox.landlock.broker.redirects import Arguments
from agent_run._sandbox.linux.libc import AT_FDCWD
from agent_run._sandbox.linux.restarts.tracer import Tracer
from agent_run._sandbox.linux.tracing.calls import FILE_CALLS, Operand
from agent_run._sandbox.posix import command, wire

_UNIX_FAMILY = struct.pack("H", _socket.AF_UNIX)
_IN_DONT_FOLLOW = 0x2000000
_ON_THE_ENTRY = ("make", "symlink", "remove", "replace")  # even with a slash, these follow no last link
_FEW_ARGUMENTS = 32  # whose addresses fit beneath the smallest stacks, which are Go's
_MAX_ARGUMENTS = 1 << 18
# What a read-only mount over a file answers, by the action.
_ON_A_MASKED_FILE = {
    "make": errno.EEXIST, "symlink": errno.EEXIST, "link": errno.EXDEV, "remove": errno.EBUSY,
    "replace": errno.EBUSY, "create": errno.EROFS,
}  # fmt: skip


class PrivateTmp(command.Names):
    def __init__(self, spec: wire.SandboxSpec, ordinary: Mapping[str, Handler], tracer: Tracer) -> None:
        """`ordinary` has the handlers of a run without the option."""
        self._ordinary, self._brokered = dict(ordinary), spec["confinement"]["brokered"]
        self.view = PathView(spec["mounts"], spec["confinement"]["listed"])
        self._tracer = tracer
        _furnish(self.view, spec)
        command.names = self

    def handlers(self) -> dict[str, Handler]:
        return {
            **dict.fromkeys(FILE_CALLS, self._on_path),
            **dict.fromkeys(attributes.CALLS, self._through_the_view),
            **dict.fromkeys(("bind", "connect"), self._on_address),
            "getcwd": self._on_getcwd,
        }

    def own_path(self, path: str) -> str:
        place = self.view.locate(os.getpid(), AT_FDCWD, os.fsencode(path), follow=True)
        return os.fsdecode(place.real) if place and place.is_displaced else path

    def own_program(self, path: str, words: list[str]) -> tuple[str, list[str]]:
        if place := self.view.locate(os.getpid(), AT_FDCWD, os.fsencode(path), follow=True):
            program, first = scripts.interpreted(self.view, os.getpid(), place, os.fsencode(path))
            if place.is_displaced or program.is_displaced:
                return os.fsdecode(program.real), [
                    *(map(os.fsdecode, first) if first else words[:1]),
                    *words[1:],
                ]
        return path, words

    def _go_on(self, call: Call) -> None:
        is_only_for_us = call.name in ("bind", "connect") and not {"sockets", "loopback"} & {*self._brokered}
        if call.name in self._ordinary and not is_only_for_us:
            self._ordinary[call.name](call)
        else:
            call.notification.let_through()

    def _through_the_view(self, call: Call) -> None:
        """For the calls that init makes anyway."""
        call.view = self.view
        self._ordinary[call.name](call)

    def _on_path(self, call: Call) -> None:
        if redirects.is_repeat(self._tracer, call) or not self._serve(call, FILE_CALLS[call.name]):
            self._go_on(call)

    def _serve(self, call: Call, operands: tuple[Operand, ...]) -> bool:
        places: dict[int, Place] = {}
        for operand in operands:
            assert operand.path is not None
            try:
                path = call.text(operand.path)
            except OSError:  # the kernel will say so too, or the caller lets nobody read its memory
                return False
            directory = AT_FDCWD if operand.directory is None else call.integer(operand.directory)
            follow = _follows(call, operand, path)
            if place := self.view.locate(call.notification.thread, directory, path, follow=follow):
                self._keep_in_place(call, operand, place)
                places[operand.path] = place
        if not places:
            return False
        index, place = next(iter(places.items()))
        if operands[0].action == "exec":
            return self._execute(call, place, index)
        if (
            call.name.startswith("readlink")
            and not place.is_plain
            and self._read_own_link(call, place, index)
        ):
            return True
        changed: Arguments = {index: place.real for index, place in places.items() if place.is_displaced}
        if not changed:
            return False
        if len(places) < len(operands) or not private_files.answer(
            self.view, call, [*places.values()], index + 1
        ):
            is_opening = operands[0].action in ("open", "create")
            redirects.start(self._tracer, call, changed, can_block=is_opening and _can_block(place))
        return True

    def _keep_in_place(self, call: Call, operand: Operand, place: Place) -> None:
        """A program that has read an empty file must not save its changes over the real one."""
        assert operand.path is not None
        action, after = operand.action, call.integer(operand.path + 1)
        if place.seen in self.view.masked:
            if action == "open" and after & os.O_CREAT and after & os.O_EXCL:
                raise failure(errno.EEXIST)
            if after & {"open": os.O_ACCMODE | os.O_TRUNC, "access": os.W_OK}.get(action, 0):
                raise failure(errno.EROFS)
            if action in _ON_A_MASKED_FILE:
                raise failure(_ON_A_MASKED_FILE[action])
        elif action == "replace" and call.name == "renameat2" and call.integer(4) & 1:
            return  # RENAME_NOREPLACE, which `mv FILE FOLDER` tries first
        elif action in ("remove", "replace") and (
            place.seen in self.view.kept_links
            or (call.name.startswith("rename") and place.seen in self.view.pinned)
        ):
            raise failure(errno.EBUSY)

    def _execute(self, call: Call, place: Place, index: int) -> bool:
        name = call.text(index)
        is_from_a_descriptor = index == 1 and call.integer(0) != AT_FDCWD and not name.startswith(b"/")
        thread = call.notification.thread
        program, first = scripts.interpreted(
            self.view, thread, place, place.seen if is_from_a_descriptor else name
        )
        if not (place.is_displaced or program.is_displaced):
            return False
        changed: Arguments = {index: place.real}
        if first:
            rest = call.addresses(index + 1, _MAX_ARGUMENTS)[1:]
            # The kernel can start the others too, but gives them their real path as $0.
            if program.is_displaced or len(rest) <= _FEW_ARGUMENTS:
                changed = {index: program.real, index + 1: [*first, *rest]}
        redirects.start(self._tracer, call, changed)
        return True

    def _read_own_link(self, call: Call, place: Place, index: int) -> bool:
        target = own_link(call.notification.thread, place.real)
        if not (target and self.view.is_private(target)):
            return False
        private_files.give_link(call, self.view.seen(target), index + 1)
        return True

    def _on_getcwd(self, call: Call) -> None:
        real = own_link(call.notification.thread, b"/proc/self/cwd")
        if not (real and self.view.is_private(real) and os.fstat(call.file(AT_FDCWD)).st_nlink):
            call.notification.let_through()
            return
        if len(name := self.view.seen(real) + b"\0") > call.arguments[1]:
            raise failure(errno.ERANGE)
        call.write(0, name)
        call.notification.succeed(len(name))

    def _on_address(self, call: Call) -> None:
        if "sockets" in self._brokered:
            self._through_the_view(call)
            return
        path = b"" if redirects.is_repeat(self._tracer, call) else _socket_path(call)
        place = (
            self.view.locate(call.notification.thread, AT_FDCWD, path, follow=call.name == "connect")
            if path
            else None
        )
        if not (place and place.is_displaced):
            self._go_on(call)
        elif len(place.real) > MAX_SOCKET_PATH_BYTES:
            raise failure(errno.ENAMETOOLONG)
        else:
            address = _UNIX_FAMILY + place.real
            redirects.start(
                self._tracer, call, {1: address, 2: len(address)}, can_block=call.name == "connect"
            )


def _follows(call: Call, operand: Operand, path: bytes) -> bool:
    """Whether a link in the last step is followed."""
    assert operand.path is not None
    flags = call.integer(operand.path + 1)
    if path.endswith(b"/"):
        return operand.action not in _ON_THE_ENTRY
    if operand.action == "open":
        return not (flags & os.O_NOFOLLOW or (flags & os.O_CREAT and flags & os.O_EXCL))
    if call.name == "inotify_add_watch":
        return not flags & _IN_DONT_FOLLOW
    return operand.follows(call.arguments)


def _can_block(place: Place) -> bool:
    try:
        return not place.is_plain or stat.S_IFMT(os.lstat(place.real).st_mode) in (stat.S_IFIFO, stat.S_IFCHR)
    except OSError:
        return False


def _socket_path(call: Call) -> bytes:
    """Empty for any address but a Unix socket's file."""
    try:
        address = call.read(1, min(max(call.integer(2), 0), len(_UNIX_FAMILY) + MAX_SOCKET_PATH_BYTES + 1))
    except OSError:
        return b""
    return address[len(_UNIX_FAMILY) :].partition(b"\0")[0] if address.startswith(_UNIX_FAMILY) else b""


def _furnish(view: PathView, spec: wire.SandboxSpec) -> None:
    """Listing /tmp shows the way to what is granted beneath it. No command has started yet."""
    for source in view.folders.values():
        os.chmod(source, 0o1777)
    for link in (mount for mount in spec["mounts"] if mount["kind"] == "link"):
        if view.is_private(own := view.real(os.fsencode(link["path"]))):
            os.makedirs(os.path.dirname(own), exist_ok=True)
            os.symlink(link["content"], own)
    for path in sorted(view.granted):
        folder, _, name = path.rpartition(b"/")
        if view.is_private(above := view.real(folder)):
            os.makedirs(above, exist_ok=True)
            if os.path.isdir(path):
                os.makedirs(above + b"/" + name, exist_ok=True)
            else:
                os.close(os.open(above + b"/" + name, os.O_CREAT, 0o600))
