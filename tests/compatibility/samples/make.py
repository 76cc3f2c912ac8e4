"""Has a release write the samples: PYTHONPATH=tests .venv-dev/bin/python tests/compatibility/samples/make.py

    make.py 759fade         every scene
    make.py 5e31026 runs    history schema 1

Run it once for each release, on Linux with namespaces, a cgroup and nats-server. It builds that commit, plays
each scene in a fresh account, and keeps COMMIT/SCENE/. The tests find every release that has a scene. Never
make a release's samples again to get a test to pass: people have these files.

    state/            from v1/MACHINE-ID/. The history is an SQL dump, and padded files are compressed
    reported.jsonl    what that release's agent-ctl said about them

The bytes are the release's own but for these. The account's directory becomes @ROOT@, a loopback server
@SERVER@, and the host's name example.com. Boot ids become zeros, pids a number that Linux never gives out,
and cgroups a path that is not one, so that no record can name anything real; a slot with one of those gets a
new checksum. Every key and password is a dummy. A token is signed, so its workspace is /usr/share.
"""

import binascii
import contextlib
import gzip
import json
import os
import re
import shutil
import signal
import sqlite3
import sys
import tempfile
from pathlib import Path

from compatibility import releases
from compatibility.stored import NKEY_FILE, SAMPLES, ask, furnish, machine_directory
from support.account import CODING, Account, succeeded, wait_until
from support.fleet import Broker
from support.servers import Web, serving

LONGEST = "3650d"  # that a duration can be. Tokens and the open breaker lapse after it
EVERY_KEY = """\
version = 1
description = "Every key"
extends = "coding"
grants = ["network:example.com", "secret:EXAMPLE_API_KEY", "read:../../outside/data"]
hide = ["private.*"]
env = ["PASSED", "SET=1"]
workspace = "."
name = "nightly"
agent = "refactorer"
tenant = "acme"
timeout = "30m"
memory = "512M"
pids = 64
cpus = 1.5
grace = "7s"
restart = "on-crash"
max_restarts = 3
backoff = "2s"
detach = true
isolation = "namespaces"
strict = true
publish = [8000]
budget = ["usd=5", "tokens=500k", "errors=5/1m", "tool:mail=2"]
on_stop = "/bin/echo stopped"
lease = "45s"
health_cmd = "true"
health_interval = "9s"
max_concurrent = 4
allow_irreversible = ["mail"]
breaker_failures = 2
breaker_cooldown = "3m"

[secrets.EXAMPLE_API_KEY]
upstream = "https://api.example.com/v1"
header = "X-Key: {}"
base_url_env = "EXAMPLE_URL"

[prices."example-large-*"]
input = 3
output = 15
cache_read = 0.3
cache_write = 3.75
"""


class Stage(Account):
    def __init__(self, venv, directory, target):
        super().__init__(os.geteuid(), venv, directory)
        self.target, self.server, self.files = target, None, machine_directory(self)
        furnish(self)

    def do(self, *words):
        return succeeded(self.ctl(*words))

    def play(self, part, *options, name=None, **more):
        words = ("--detach", "--name", name or part, *options, "python", "-S", "agent.py", part)
        return succeeded(self.run(*words, **more)).strip()

    def until_up(self, run):
        wait_until(lambda: "up\n" in self.do("logs", run))
        return run

    def until_idle(self):
        wait_until(lambda: not self.ps() and not self.ctl_json("status")["outbox_owed"])

    def neutral(self, data):
        changes = {
            re.escape(str(self.directory)): "@ROOT@",
            rf"127\.0\.0\.1:{self.server}\b": "@SERVER@",
            rf"(?<![\w/+-]){re.escape(os.uname().nodename)}(?![\w/+-])": "example.com",
            r'"boot":"[^"]+"': '"boot":"00000000-0000-0000-0000-000000000000"',
            r'pid":\d+': 'pid":4200000',
            r'/sys/fs/cgroup[^"]*/': "/nonexistent/",
        }
        for pattern, replacement in changes.items():
            data = re.sub(pattern.encode(), replacement.encode(), data)
        for private in (self.files.name, str(self.venv), Path("/proc/sys/kernel/random/boot_id").read_text()):
            assert private.strip().encode() not in data, private
        return data

    def _neutral_line(self, line):
        if not re.match(rb"[0-9a-f]{8} {", line):
            return self.neutral(line)
        body = self.neutral(line[9:].rstrip())
        assert b"@ROOT@" not in body, "filling that in would break the checksum"
        return (b"%08x %s" % (binascii.crc32(body), body)).ljust(len(line) - 1) + b"\n"

    def save(self, name, data):
        (self.target / name).parent.mkdir(parents=True, exist_ok=True)
        (self.target / name).write_bytes(data)

    def save_slots(self, name, data):
        lines = map(self._neutral_line, data.splitlines(keepends=True))
        self.save(f"state/{name}.gz", gzip.compress(b"".join(lines), mtime=0))

    def keep(self, *patterns):
        for pattern in patterns:
            paths = list(self.files.glob(pattern))
            assert paths, pattern
            for path in paths:
                name = path.relative_to(self.files)
                if path.name == "history.db":
                    self.save("state/history.sql", self.neutral(dump(path)))
                elif path.name == "switch" or path.suffix in (".run", ".spent"):
                    self.save_slots(name, path.read_bytes())
                else:
                    self.save(f"state/{name}", self.neutral(path.read_bytes()))

    def report(self, *commands):
        lines = []
        for words in commands:
            status, answer = ask(self, words)
            if words == ["status"]:
                del answer["reach"]  # of whoever asks, and not stored
            lines.append(json.dumps([words, status, answer], separators=",:") + "\n")
        self.save("reported.jsonl", self.neutral("".join(lines).encode()))


def dump(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        names = ("user_version", "journal_mode")
        pragmas = [f"PRAGMA {name} = {database.execute(f'PRAGMA {name}').fetchone()[0]};" for name in names]
        return "\n".join([*database.iterdump(), *pragmas, ""]).encode()


def runs(stage):
    """The common endings, with nothing that schema 1 lacked."""
    stage.do("wait", stage.detach(*CODING, "--name=exited", "sh", "-c", "echo out; echo err >&2"))
    restart = ("--restart=on-crash", "--max-restarts=1", "--backoff=0")
    stage.run("--name=crashed", "--tenant=acme", *restart, "sh", "-c", "exit 3")
    stage.run("--name=timed-out", "--timeout=0.2", "sleep", "100")
    stage.detach("--name=stopped", "sleep", "100")
    for verb in ("pause", "unpause"):
        stage.do(verb, "stopped")
    stage.do("stop", "stopped", "--reason=done for today")
    stage.detach("--name=switched", "sleep", "100")
    stage.do("off", "--reason=bad prompt shipped")
    stage.run("true")
    stage.do("on")
    stage.keep("history.db", "logs/*")
    stage.report(["ps", "-a"], ["events"], ["show", "crashed"], ["logs", "exited"])


def ledger(stage):
    """Policies, checkpoints, each kind of effect, receipts and a breaker."""
    stage.play("finished", *CODING)
    stage.do("approve", wait_until(lambda: stage.ctl_json("effects"))[0]["id"])
    stage.until_idle()
    stage.do("compensate", "finished")
    brittle = stage.write(stage.outside / "p.toml", f'breaker_failures = 2\nbreaker_cooldown = "{LONGEST}"')
    stage.play("tripping", "--tenant=acme", "--profile", brittle)
    stage.play("spending", "--budget=turns=3", "--grace=0")
    stage.play("threads", "--pids=8")
    with serving(Web) as server:
        stage.server = server.port
        route = f'upstream = "http://127.0.0.1:{server.port}/v1"\nheader = "X-Key: {{}}"\n'
        route = f'[secrets.EXAMPLE_API_KEY]\n{route}base_url_env = "EXAMPLE_URL"'
        options = ("--profile", stage.write(stage.outside / "keyed.toml", route), "--hide=private.*")
        options += ("--grant=secret:EXAMPLE_API_KEY", f"--grant=read:{stage.outside}/data")
        options += ("--env=PASSED", "--env=SET=first", "--on-stop=/bin/echo stopped")
        stage.play("keyed", *options, env={"PASSED": "first", "EXAMPLE_API_KEY": "dummy-first-key"})
        stage.until_idle()
    stage.until_up(stage.play("halted", *CODING, "--agent=worker", "--budget=turns=9"))
    stage.do("off", "--agent=worker", "--reason=bad prompt shipped")
    stage.keep("history.db", "switch", "logs/*")
    effects = (["effects", name] for name in ("finished", "tripping", "halted"))
    stage.report(["ps", "-a"], ["events"], ["status"], ["logs", "halted"], *effects)


def live(stage):
    """As a power cut would leave them: a run with each of the operators' slots in use."""
    names = ("paused", "stopping", "killed", "switched")
    options = (*CODING, "--budget=turns=9", "--on-stop=/bin/echo stopped", "--restart=on-crash")
    ids = {n: stage.until_up(stage.play("stubborn", *options, f"--agent={n}", name=n)) for n in names}
    stage.do("pause", "paused")
    ids["drained"] = stage.detach("--name=drained", "--restart=on-crash", "--backoff=2m", "false")
    wait_until(lambda: "restart-scheduled" in stage.types("--run=drained"))
    stage.spawn("agent-ctl", "stop", "stopping", "--grace=90", "--reason=done for today")
    wait_until(lambda: "stop-requested" in stage.types("--run", ids["stopping"]))
    stage.keep("history.db", "live/*.run", "live/*.spent")
    # These slots are filled only just before the record is removed, so it is held open.
    for name, *words in (
        ("killed", "kill", "killed"),
        ("switched", "off", "--agent=switched"),
        ("drained", "off", "--drain", "--agent=false"),
    ):
        supervisor, path = stage.show(name)["supervisor_pid"], f"live/{ids[name]}.run"
        with open(stage.files / path, "rb") as record:
            os.kill(supervisor, signal.SIGSTOP)
            try:
                stage.do(*words, "--reason=runaway")
                stage.save_slots(path, record.read())
            finally:
                os.kill(supervisor, signal.SIGCONT)
    stage.do("off")


def spool(stage):
    """A whole run, while the history was locked."""
    stage.do("events")
    with contextlib.closing(sqlite3.connect(stage.files / "history.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        stage.run("--name=spooled", "sh", "-c", "echo again; exit 3")
    stage.keep("spool/*.json")
    stage.report(["events"], ["ps", "-a"])


def tokens(stage):
    """The key, valid and revoked tokens, and a run that held one which is now revoked."""

    def make(name, *words):
        text = stage.do("token", *words)
        stage.save(f"{name}.token", text.encode())
        return stage.write(f"{name}.token", text)

    stage.write(stage.files / "token.key", b"a dummy key, for these tests....", 0o600)
    mint = ("mint", "--workspace=/usr/share", f"--ttl={LONGEST}", "--tenant=acme")
    valid = make("valid", *mint, "--grant=subprocess,delegate", "--timeout=1h", "--budget=turns=3")
    make("narrowed", "attenuate", valid, "--grant=subprocess", "--timeout=10m")
    prices = stage.write("prices.toml", EVERY_KEY[EVERY_KEY.index("[prices") :])
    limits = ("--publish=8000", "--memory=1G", "--pids=64", "--cpus=1.5", "--budget=usd=5")
    make("full", *mint, "--grant=network:example.com,read:/usr/lib", *limits, "--prices", prices)
    revoked = make("revoked", *mint)
    child = make("child-of-revoked", "attenuate", revoked, "--timeout=10m")
    stage.detach("--name=holder", "--token", child, "sleep", "100")
    stage.do("token", "revoke", revoked, "--reason=leaked")
    stage.keep("token.key", "revoked/*", "history.db")
    inspections = (["token", "inspect", path.name] for path in sorted(stage.workspace.glob("*.token")))
    stage.report(["ps", "-a"], ["events"], *inspections)


@contextlib.contextmanager
def joined(stage, *options):
    broker = Broker(stage.directory)
    try:
        stage.server = broker.port
        relay = stage.spawn("agent-ctl", "fleet", "join", broker.url, "--host=alpha", *options)
        said = relay.stderr.readline()
        assert " joined " in said, said
        stage.do("fleet", "off", "--tenant=globex", "--reason=unpaid")
        yield broker
    finally:
        broker.stop()


def switch(stage):
    """A flip of each scope, state and origin."""
    with joined(stage, "--lease=2s"):
        stage.do("off", "--drain", "--reason=maintenance")
        stage.do("off", "--agent=worker", "--reason=naïve prompt")
        stage.do("off", "--tenant=acme")
    wait_until(lambda: any(flip["origin"] == "lease" for flip in stage.ctl_json("status")["switches"]))
    stage.keep("switch")
    stage.report(["status"])


def fleet(stage):
    """Without the switch, so that only the relay's progress knows of the order."""
    with joined(stage, "--lease=1h", "--nkey", NKEY_FILE):
        wait_until(lambda: json.loads((stage.files / "fleet-progress.json").read_text())["events_sent"])
        stage.keep("fleet.json", "fleet-progress.json", "credential-files")


def profile(stage):
    """People write these, so the release only has to take it."""
    path = stage.write("every-key.toml", EVERY_KEY)
    succeeded(stage.run("--profile", path, "--dry-run", "true", env={"EXAMPLE_API_KEY": "dummy-first-key"}))
    stage.save(path.name, path.read_bytes())


SCENES = {scene.__name__: scene for scene in (runs, ledger, live, spool, tokens, switch, fleet, profile)}


def main(commit, *scenes):
    with tempfile.TemporaryDirectory() as directory:
        base = Path(directory).resolve()
        venv = releases.install(base / "venv", f"{releases.build_release(commit, base)}[fleet]")
        for name in scenes or SCENES:
            shutil.rmtree(target := SAMPLES / commit / name, ignore_errors=True)
            with contextlib.closing(Stage(venv, base / name, target)) as stage:
                SCENES[name](stage)


if __name__ == "__main__":
    main(*sys.argv[1:])
