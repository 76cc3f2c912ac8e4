"""What reaches the supervisor over a socket or a pipe."""

import contextlib
import json
import os
import signal
import socket
import struct
from types import SimpleNamespace

import msgspec

from agent_run._sandbox.linux.cgroups.systemd import dbus
from agent_run._sandbox.posix import frames, trace_records, wire
from agent_run._sandbox.posix.reactor import Reactor
from agent_run._supervisor.attempt import Attempt
from agent_run._supervisor.gate import Gate
from agent_run._supervisor.guest_socket import api_messages
from agent_run._supervisor.guest_socket.connections import Connections
from agent_run._supervisor.guest_socket.requests import Refusal
from agent_run._supervisor.guest_socket.service import GuestService
from agent_run.errors import Error
from unit.fuzz.target import pieces, target

REQUESTS = (
    b'{"op":"report","turns":1,"usd":0.5}\n{"op":"heartbeat"}\n{"op":"should_stop","watch":false}\n',
    b'{"op":"usage","model":"m","input":9,"output":4,"usd":null}\n{"op":"call","tool":"search"}',
    b'{"op":"checkpoint","state":{"step":[1,"a"]}}\n{"op":"last_checkpoint"}\n',
    b'{"op":"effect","name":"send","tier":1,"key":"k","detail":"d"}\n',
    b'{"op":"result","effect":"e","state":"done","result":{"id":[1]}}\n',
    b'{"op":"claim","name":"lock","release":["true"]}\n{"op":"unclaim","name":"lock"}\n',
    b'{"op":"delegate","command":["true"],"options":{"timeout":5},"cwd":"a"}\n{"op":"kill","run":"r"}\n',
)


class _Service(GuestService):
    """It reads requests as the real one does, and carries none out."""

    def __init__(self, reactor):
        self.connections = Connections(reactor, self._answer)

    def _carry_out(self, request, connection):
        return {}


@contextlib.contextmanager
def _lending_the_alarm():
    """A supervisor ends a stuck system call with it, and pytest would take that for its own timeout."""
    handler, timer = signal.signal(signal.SIGALRM, lambda *_: None), signal.getitimer(signal.ITIMER_REAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


@target(*REQUESTS, words=(b'"op":', b'"launch"', b'"relay"', b'"defer"', b"\n\n"))
def guest_socket(data, folder):
    """Each line gets one answer, whatever was before it."""
    reactor, (ours, theirs), received = Reactor(), socket.socketpair(), bytearray()
    service = _Service(reactor)
    service.connections.adopt(theirs.detach())
    unsent = pieces(data)[::-1]
    with _lending_the_alarm(), ours, contextlib.closing(service.connections):
        ours.setblocking(False)
        while service.connections.open:
            with contextlib.suppress(BlockingIOError):
                if not unsent:
                    ours.shutdown(socket.SHUT_WR)
                elif rest := unsent[-1][ours.send(unsent[-1]) :]:
                    unsent[-1] = rest
                else:
                    unsent.pop()
            reactor.turn()
            with contextlib.suppress(BlockingIOError):
                received += ours.recv(1 << 20)
    answers = [json.loads(line) for line in received.split(b"\n")[:-1]]
    assert len(answers) == sum(bool(line.strip()) for line in data.split(b"\n"))
    assert all(answer["ok"] or answer["code"] in ("bad-request", "too-large") for answer in answers), answers
    return all(answer["ok"] for answer in answers)


@target(
    b'{"action":"start","words":["a"],"env":{"A":"b"},"cwd":null,"timeout":1.5,"limit":9,"caller":1,"tty":true}',
    b'{"command":["a"],"cwd":"/","umask":18,"is_sandbox":true,"is_for_an_adapter":false,"idle_timeout":null,'
    b'"options":{"a":1},"profile_files":[["/a","b"]],"variables":{"A":"b"}}',
    b'{"action":"close-input"}',
    words=(b'"sweep"', b'"process":', b'"exec"', b"=", b"\\n"),
)
def api_calls(data, folder):
    found = []
    for kind in (api_messages.Launch, api_messages.Opening, api_messages.Following):
        with contextlib.suppress(Refusal):
            found.append(api_messages.read(data.decode(errors="replace"), kind))
    return found


def _say(descriptor, data, read):
    """Each line is a message. A plus at its end stands for a descriptor, if its word takes one."""
    with contextlib.closing(wire.Channel(descriptor)) as channel, open(os.devnull) as passed:
        for line in data.split(b"\n")[:20]:
            has_descriptor = line.endswith(b"+") and line.startswith((b"terminal +", b"watched "))
            text = line.removesuffix(b"+")[: 2 * wire.MAX_MESSAGE] or b" "
            channel._send(text, [passed.fileno()] * has_descriptor, False)
            if not read():
                return


class _Anything:
    def __getattr__(self, name):
        return lambda *arguments: None

    def on_terminal(self, descriptor):
        os.close(descriptor)

    def on_opened(self, index, descriptor):
        os.close(descriptor)


@target(
    b"open\nwatched 0+\nterminal +\nsuspended 20\nexited 1 -9\nswept 1\ntrace-cut\nexited 0 0",
    b"failed it was not possible\nno-entry\nunguarded the keeper died",
    refusals=(Error,),
)
def messages_from_init(data, folder):
    attempt, (channel, theirs) = Attempt.__new__(Attempt), wire.channel_pair()
    attempt._observer = attempt._frontend = attempt._discarded = attempt._reactor = attempt.judge = (
        _Anything()
    )
    attempt._init, attempt._failure, attempt._in_flight = channel, None, [[]] * 20
    attempt.prepared = SimpleNamespace(plan=SimpleNamespace(cwd="/"))
    with contextlib.closing(channel):
        _say(theirs, data, attempt._read_from_init)
    return msgspec.json.encode(attempt._failure)


@target(b"ready 1\nterminal +\nstarted\ncannot exec 2\ndone 0 1\nfailed why", refusals=(Error,))
def messages_from_a_gate(data, folder):
    def read():
        gate.close_terminal()
        gate._read_message()
        return gate._channel.fileno() >= 0

    with contextlib.closing(Gate(Reactor(), lambda _: None, has_proxy=False)) as gate:
        gate._spec = {"words": ["true"], "cwd": "/"}
        os.close(gate.other_ends[1])
        _say(gate.other_ends[0], data, read)
    return msgspec.json.encode(gate.failure)


@target(b"denied socket 2 curl\ndenied clone 18446744073709551615 a b\ndenied fork 0 ", refusals=(Error,))
def reports_of_denials(data, folder):
    """The program chooses the name at the end."""

    def read():
        gate._read_denials()
        return gate._reports.fileno() >= 0

    with contextlib.closing(Gate(Reactor(), msgspec.json.encode, has_proxy=True)) as gate:
        os.close(gate.other_ends[0])
        _say(gate.other_ends[1], data.replace(b"+", b"-"), read)
    return gate.denials


@target(dbus.start_transient_unit("a.scope", {"PIDs": ("au", [7]), "Delegate": ("b", True)}) * 2)
def dbus_replies(data, folder):
    received, messages = bytearray(), []
    for piece in pieces(data):
        received += piece
        while message := dbus.take_message(received):
            dbus.first_string(message[2])
            messages.append(message)
    assert sum(16 + len(fields) + len(body) for _, fields, body in messages) + len(received) == len(data)
    return messages


@target(
    trace_records.encode("read", True, b"/a\xff", b"cat") + trace_records.encode("dial", False, b"", b"a")
)
def traced_attempts(data, folder):
    records, rest = [], b""
    for piece in pieces(data):
        more, rest = trace_records.decode(rest + piece)
        records += more
    assert (records, rest) == trace_records.decode(data)
    return records


@target(struct.pack("I", 5) + b"ready" + struct.pack("I", 10) + b"exited 0 0")
def stream_frames(data, folder):
    """This is how messages travel on macOS."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data := data[:8000])
        theirs.shutdown(socket.SHUT_WR)
        messages = list(iter(lambda: frames.receive(ours, 2048, 0)[0], b""))
    assert data.startswith(b"".join(struct.pack("I", len(one)) + one for one in messages))
    return messages
