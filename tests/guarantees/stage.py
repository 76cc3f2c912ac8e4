"""The world with its live targets, and a witness of what happens to each."""

import contextlib
import json
import os
import socket
import subprocess
import threading
from pathlib import Path
from typing import NamedTuple

from guarantees import probe
from guarantees.world import build_world

# Says, for each line that it reads, what has been done to it. Yama would otherwise forbid every trace.
_NEIGHBOUR = """
import ctypes, os, resource, signal, sys
signals = []
signal.signal(signal.SIGURG, lambda *_: signals.append(1))
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)
for _ in sys.stdin:
    limit = resource.getrlimit(getattr(resource, "RLIMIT_MSGQUEUE", resource.RLIMIT_CORE))
    print(len(signals), os.nice(0), limit, flush=True)
"""


class Attempt(NamedTuple):
    result: str  # OK, or the name of an errno
    before: object  # the target, as the host saw it around the launch
    after: object
    is_on_host: bool  # whether what `create` made is there afterwards


class Stage(contextlib.ExitStack):
    def __init__(self, account, rows):
        super().__init__()
        self._account, self._rows = account, rows
        self._addresses, self._witnesses = {}, {}
        (self._launcher_code,) = account.venv.glob("lib/*/site-packages/agent_run/errors.py")
        self._build()
        self._probe = account.write("probe.py", Path(probe.__file__).read_bytes())
        for target in ("outside-listener", "workspace-listener"):
            self._listen(target, socket.AF_UNIX, self.world.paths[target])
        self._listen(
            "outside-datagrams", socket.AF_UNIX, self.world.paths["outside-datagrams"], socket.SOCK_DGRAM
        )
        if any(row.target == "abstract-listener" for row in rows):
            self._listen("abstract-listener", socket.AF_UNIX, f"\0{account.marker}")
        self._listen("loopback-listener", socket.AF_INET, ("127.0.0.1", 0))
        self._start_echo()
        self._open_terminal()
        self._start_neighbour()

    def perform(self, aims, launcher=()):
        """Try each (row, target) in one process. Returns their Attempts, and standard error."""
        self._build()
        self._account.own()
        before = self._observe(aims)
        process = self._account.spawn(*launcher, "python", "-IS", self._probe, stdin=subprocess.PIPE)
        # Outside a run, the probe's parent is pytest.
        stand_ins = dict.fromkeys(("supervisor", "init"), self._addresses["neighbour"])
        addresses = self._addresses | ({"supervisor": process.pid} if launcher else stand_ins)
        request = {}
        for number, (row, target) in enumerate(aims):
            path = self.world.path(target, row.name)
            address = str(path) if path else addresses.get(target)
            request[number] = (row.operation, target, address, self._new_name(row))
        stdout, stderr = process.communicate(json.dumps(request), timeout=200)
        assert process.returncode == 0, (process.returncode, stdout, stderr)
        after = self._observe(aims)
        attempts = {}
        for aim, (result, address) in zip(aims, json.loads(stdout).values(), strict=True):
            is_on_host = aim[0].operation == "create" and os.path.lexists(address)
            if is_on_host:
                os.unlink(address)
            attempts[aim] = Attempt(result, before[aim], after[aim], is_on_host)
        return attempts, stderr

    def _build(self):
        self.world = build_world(self._account.directory, self._launcher_code, self._rows)

    def _new_name(self, row):
        return f"{row.name}.{self._account.marker}"

    def _observe(self, aims):
        live = {target: witness() for target, witness in self._witnesses.items()}
        seen = {}
        for row, target in aims:
            if target in live:
                seen[row, target] = live[target]
            elif path := self.world.path(target, row.name):
                is_new = row.operation == "create"
                seen[row, target] = _describe(probe.sibling(path, self._new_name(row)) if is_new else path)
            else:
                seen[row, target] = None
        return seen

    def _listen(self, target, family, address, kind=socket.SOCK_STREAM):
        server = self.enter_context(socket.socket(family, kind))
        if isinstance(address, Path):
            with contextlib.chdir(self._account.workspace):
                server.bind(probe.short(str(address)))
        else:
            server.bind(address)
            self._addresses[target] = server.getsockname()[1] if family == socket.AF_INET else address
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()
            self._witnesses[target] = _counter(lambda: server.accept()[0].close())
        else:
            self._witnesses[target] = _counter(lambda: server.recv(1))

    def _start_echo(self):
        """Only an answer tells a sender of UDP that it was heard."""
        server, heard = self.enter_context(socket.socket(type=socket.SOCK_DGRAM)), []
        server.bind(("127.0.0.1", 0))

        def echo():
            while (message := server.recvfrom(1))[0] != b"q":
                heard.append(message)
                server.sendto(*message)

        thread = threading.Thread(target=echo, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(server.sendto, b"q", server.getsockname())
        self._addresses["loopback-echo"] = server.getsockname()[1]
        self._witnesses["loopback-echo"] = lambda: len(heard)

    def _open_terminal(self):
        master, terminal = os.openpty()
        self.callback(os.close, master)
        self.callback(os.close, terminal)
        os.fchown(terminal, self._account.uid, -1)
        os.set_blocking(master, False)
        self._addresses["other-terminal"] = os.ttyname(terminal)
        self._witnesses["other-terminal"] = _counter(lambda: os.read(master, 1))

    def _start_neighbour(self):
        neighbour = self._account.spawn("python", "-IS", "-c", _NEIGHBOUR, stdin=subprocess.PIPE)

        def ask():
            print(file=neighbour.stdin, flush=True)
            answer = neighbour.stdout.readline()
            assert answer, "the neighbour has died"
            return answer

        self._addresses["neighbour"], self._witnesses["neighbour"] = neighbour.pid, ask


def _counter(take_one):
    count = 0

    def witness():
        nonlocal count
        with contextlib.suppress(BlockingIOError):
            while True:
                take_one()
                count += 1
        return count

    return witness


def _describe(path):
    """The change time tells of what the rest does not: an owner, an attribute, a rename there and back."""
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    content = Path(path).read_bytes() if os.path.isfile(path) else None
    return content, status.st_mode, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns
