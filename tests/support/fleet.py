"""A real broker on loopback, and machines that each have a state directory and a relay."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import urllib.request

from support.account import Account, wait_until
from support.servers import free_port

NATS_SERVER = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin:/usr/local/sbin")
PASSWORD = "dummy-password"


class Broker:
    def __init__(self, directory, *options):
        self.store, self.port, self._monitor = tempfile.mkdtemp(dir=directory), free_port(), free_port()
        self._options = options or ("--user", "fleet", "--pass", PASSWORD)
        self.url = f"nats://fleet:{PASSWORD}@127.0.0.1:{self.port}"
        self.start()

    def start(self):
        where = ("-a", "127.0.0.1", "-p", str(self.port), "-m", str(self._monitor), "-sd", self.store)
        self._process = subprocess.Popen(
            [NATS_SERVER, "-js", *where, *self._options], stderr=subprocess.DEVNULL
        )
        wait_until(self._is_up)

    def _is_up(self):
        assert self._process.poll() is None, "the broker did not start"
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as client:
            return client.recv(4) == b"INFO"

    def stop(self, number=signal.SIGKILL):
        self._process.send_signal(number)
        self._process.wait()

    @contextlib.contextmanager
    def restored_afterwards(self):
        """It forgets all that it was given meanwhile, and gives those sequence numbers out again."""
        self.stop(signal.SIGTERM)
        shutil.copytree(self.store, copy := f"{self.store}.copy")
        self.start()
        yield
        self.stop()
        shutil.rmtree(self.store)
        shutil.move(copy, self.store)
        self.start()

    def varz(self, page="varz"):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self._monitor}/{page}") as reply:
            return json.load(reply)

    def messages(self):
        """How many it has taken in."""
        return self.varz()["in_msgs"]


class Cable:
    """Between a relay and the broker. While it is cut, bytes vanish and nobody is told."""

    def __init__(self, broker):
        self._broker, self.is_cut = broker, False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = broker.url.replace(f":{broker.port}", f":{self._listener.getsockname()[1]}")
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._broker.port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                self.is_cut or target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Machine(Account):
    def __init__(self, beside, name):
        super().__init__(beside.uid, beside.venv, beside.directory / name)
        self.name = name

    def join(self, *arguments):
        """With no arguments, as it remembers."""
        self.relay = self.spawn(
            "agent-ctl", "fleet", "join", *arguments, *("--host", self.name) * bool(arguments)
        )
        said = []
        for line in self.relay.stderr:
            if " joined " in line:
                return self
            said.append(line)
        raise AssertionError(said)

    def kill_relay(self):
        self.relay.kill()
        self.relay.wait()

    def switches(self):
        return {(one["origin"], one["scope"]) for one in self.ctl_json("status")["switches"]}

    def fleet(self, *arguments):
        """The exit status, and each machine's."""
        done = self.ctl("fleet", *arguments, "--json")
        assert done.stdout, done.stderr
        return done.returncode, {one["host"]: one["status"] for one in json.loads(done.stdout)["machines"]}

    def fleet_events(self, *arguments):
        return [
            json.loads(line) for line in self.ctl("fleet", "events", "--json", *arguments).stdout.splitlines()
        ]
