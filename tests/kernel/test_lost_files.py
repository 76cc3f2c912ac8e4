"""An operator reaches a run whatever has become of its files."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import stat
import time
from pathlib import Path

import pytest

from support.account import CODING, ENDINGS, Account, processes_with, succeeded, wait_until
from support.cases import extra, usually
from support.hostile import is_writing
from support.ledger import live, notes, noting
from support.startup_code import with_startup_code

BEATS = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        time.sleep(60)
        os._exit(0)
    with open("beats", "ab", buffering=0) as beats:
        mark("started")
        say("up")
        for _ in range(6000):
            beats.write(b".")
            time.sleep(0.01)
"""
SLOT_BYTES, SLOTS = 4096, ("status", "stop", "kill", "switch", "drain", "pause", "identity")


def deleted(path, _aside):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def moved(path, aside):
    path.rename(aside)


def _copy(source, target):
    os.mkfifo(target, 0o600) if stat.S_ISFIFO(os.stat(source).st_mode) else shutil.copy2(source, target)


def copied(path, aside):
    """As by restoring a backup."""
    shutil.copytree(path, aside, copy_function=_copy) if path.is_dir() else _copy(path, aside)
    deleted(path, None)
    aside.rename(path)


def plain_file(path, _aside):
    deleted(path, None)
    path.write_text("something else\n")


def directory(path, _aside):
    path.unlink()
    path.mkdir()


def closed(path, _aside):
    path.chmod(0)


def emptied(path, _aside):
    os.truncate(path, 0)


def halved(path, _aside):
    os.truncate(path, path.stat().st_size // 2)


def bad_bytes_in(slot):
    def harm(path, _aside):
        with path.open("r+b") as file:
            file.seek(SLOTS.index(slot) * SLOT_BYTES)
            file.write(b"\xff" * 4)

    return harm


# After one of these, a supervisor that is awake may end its run by itself, as `lost`.
IN_PLACE = {"emptied": emptied, "halved": halved} | {f"bad_{slot}": bad_bytes_in(slot) for slot in SLOTS}
HARMS = {harm.__name__: harm for harm in (deleted, moved, copied, plain_file, closed)}
LOSSES = [f"{what}-{harm}" for what in ("record", "fifo", "both", "live", "state") for harm in HARMS]
LOSSES += [f"record-{harm}" for harm in IN_PLACE] + ["record-directory", "fifo-directory"]
HARMS |= IN_PLACE | {"directory": directory}


class Scene:
    """A run that would restart after a crash, and has an --on-stop command."""

    def __init__(self, account, *options):
        self.account, self.hook_log = account, account.write(account.outside / "hook-log")
        script = f'#!/bin/sh\necho "$AGENT_RUN_OUTCOME" >>{self.hook_log}\n'
        options += ("--on-stop", account.write(account.outside / "hook", script, 0o755), "--name=job")
        options += ("--restart=on-crash", "--backoff=0", "--grace=0.2", "--tenant=acme")
        self.wrapper, run = account.start(*CODING, *options, *noting(BEATS), account.marker)
        self.id, self.loss, self._closed = run["id"], "", {}

    @property
    def cgroups(self):
        walk = os.walk("/sys/fs/cgroup", topdown=False)
        return [path for path, _, _ in walk if self.id in path]

    def lose(self, loss, supervisor="running"):
        if supervisor == "stopped":
            self.wrapper.send_signal(signal.SIGSTOP)
        self.loss, (what, harm) = loss, loss.split("-")
        record = self.account.state_file("live/*.run")
        fifo = record.with_suffix(".wake")
        paths = {"record": [record], "fifo": [fifo], "both": [record, fifo], "live": [record.parent]}
        for path in paths.get(what, [self.account.state]):
            self._closed |= {path: path.stat().st_mode} if harm == "closed" else {}
            HARMS[harm](path, self.account.outside / f"aside-{path.name}")
        self.account.own()

    def mend(self):
        """Take away what would keep the history from being read."""
        for path, mode in self._closed.items():
            with contextlib.suppress(FileNotFoundError):
                path.chmod(mode)
        for path in (*self.account.state.glob("v1/*/live"), self.account.state):
            if path.is_file():
                path.unlink()

    def check_ended_as(self, outcome):
        account = self.account
        assert processes_with(account.marker) == []
        self.wrapper.send_signal(signal.SIGCONT)
        status, said = self.wrapper.wait(60), self.wrapper.stderr.read()
        assert status == (125 if outcome == "lost" else 123) and "AGENT_RUN_DEBUG" not in said, said
        assert processes_with(account.marker) == [] and notes(account) == ["started"]
        assert self.cgroups == []
        self.mend()
        assert account.ps() == []
        assert self.hook_log.read_text().split() == [outcome]
        if self.loss != "state-plain_file":  # where there was nowhere to log
            types = [event["type"] for event in account.events() if event["run"] == self.id]
            last = [kind for kind in types if kind in (*ENDINGS, "on-stop", "ended")]
            assert last == [outcome, "on-stop", "ended"] and account.show(self.id)["outcome"] == outcome

    def close(self):
        self.mend()
        self.wrapper.send_signal(signal.SIGCONT)
        self.wrapper.terminate()
        self.wrapper.wait(60)
        for cgroup in self.cgroups:  # which a failed test may leave, with no record that leads to them
            with contextlib.suppress(OSError):
                os.rmdir(cgroup)


@pytest.fixture
def scene():
    with contextlib.ExitStack() as cleanup:
        yield lambda *arguments: cleanup.enter_context(contextlib.closing(Scene(*arguments)))


@pytest.fixture
def neighbour(account):
    """The same account, with another state directory."""
    with contextlib.closing(Account(account.uid, account.venv, account.directory / "neighbour")) as other:
        yield other


def stop_with(one, verb):
    selection = {"off": (), "kill": ("job",), "stop": ("--tenant", "acme")}[verb]
    done = one.account.ctl(verb, *selection, "--json")
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert (report["stopped"], report["left"]) == ([one.id], [])
    assert done.returncode == 0 or (verb, one.loss) == ("off", "state-plain_file"), done.stderr
    one.check_ended_as("toggle-killed" if verb == "off" else "user-killed")


USUAL = {
    ("record-deleted", "running", "off"),
    ("record-bad_status", "stopped", "off"),
    ("record-copied", "running", "kill"),
    ("both-deleted", "stopped", "stop"),
    ("live-moved", "stopped", "kill"),
    ("state-deleted", "running", "off"),
}


def crossed(verbs):
    """Each loss with either supervisor. `off` meets every pair, and the other verbs take turns."""
    for number, loss in enumerate(LOSSES):
        for turn, supervisor in enumerate(("running", "stopped")):
            for index, verb in enumerate(verbs):
                if (loss, supervisor, verb) in USUAL:
                    yield loss, supervisor, verb
                elif verb == "off" or (number + turn + index) % 2:
                    yield extra(loss, supervisor, verb)


@pytest.mark.parametrize(("loss", "supervisor", "verb"), list(crossed(["off", "kill", "stop"])))
def test_a_stop_reaches_it(me, scene, loss, supervisor, verb):
    one = scene(me)
    one.lose(loss, supervisor)
    stop_with(one, verb)


@pytest.mark.parametrize("supervisor", ["running", "stopped"])
@pytest.mark.parametrize(
    "loss",
    ["both-deleted", "record-bad_status", "record-closed", "fifo-closed", "live-closed", "state-closed"],
)
@pytest.mark.thorough
def test_off_reaches_it_for_any_account_and_backend(account, backend, scene, loss, supervisor):
    one = scene(account, *backend)
    one.lose(loss, supervisor)
    stop_with(one, "off")


def look_pause_and_kill(one):
    account = one.account
    assert [(run["id"], run["state"]) for run in account.ps()] == [(one.id, "running")]
    assert account.ctl_json("pause", "job")["paused"] == [one.id]
    assert not is_writing(account, 0.1) and account.show("job")["state"] == "paused"
    assert account.ctl_json("unpause", "job")["unpaused"] == [one.id]
    wait_until(lambda: is_writing(account, 0.05))
    stop_with(one, "kill")


# With a file in the state directory's place, the switch cannot be read, so a woken supervisor ends its run.
SURVIVED = [loss for loss in LOSSES if loss.split("-")[1] not in IN_PLACE and loss != "state-plain_file"]


@pytest.mark.parametrize("loss", usually(SURVIVED, "fifo-deleted"))
def test_it_is_listed_paused_and_unpaused_and_is_not_taken_for_lost(me, scene, loss):
    one = scene(me)
    one.lose(loss)
    look_pause_and_kill(one)


@pytest.mark.parametrize("loss", ["both-deleted", "state-deleted", *(f"record-{harm}" for harm in IN_PLACE)])
@pytest.mark.thorough
def test_it_is_listed_paused_and_unpaused_without_its_supervisor(me, scene, loss):
    one = scene(me)
    one.lose(loss, "stopped")
    look_pause_and_kill(one)


@pytest.mark.parametrize("loss", ["both-deleted", "record-closed", "live-closed"])
@pytest.mark.thorough
def test_it_is_listed_paused_and_unpaused_for_any_account_and_backend(account, backend, scene, loss):
    one = scene(account, *backend)
    one.lose(loss)
    look_pause_and_kill(one)


@pytest.mark.parametrize("harm", ["emptied", "bad_status", "bad_pause", "bad_identity"])
@pytest.mark.thorough
def test_pausing_a_run_with_a_damaged_record_holds_it_or_ends_it(me, scene, harm):
    one = scene(me)
    one.lose(f"record-{harm}")
    me.ctl("pause", "job")
    assert not is_writing(me)
    if wait_until(lambda: {"paused", "ended"} & {me.show(one.id)["state"]}) == {"paused"}:
        stop_with(one, "kill")
    else:
        one.check_ended_as("lost")


@pytest.mark.parametrize("loss", ["record-deleted", "both-deleted", "live-deleted", "state-deleted"])
@pytest.mark.thorough
def test_off_reaches_an_attempt_that_began_after_the_loss(me, scene, loss):
    one = scene(me)
    one.lose(loss)
    for pid in processes_with(me.marker):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(notes(me)) == 2 or one.wrapper.poll() is not None)
    succeeded(me.ctl("off"))
    assert processes_with(me.marker) == [] and one.wrapper.wait(60) == 123 and len(notes(me)) <= 2


@pytest.mark.parametrize("loss", ["record-deleted", "both-deleted", "state-deleted"])
@pytest.mark.thorough
def test_a_supervisor_that_dies_after_the_loss_is_cleaned_up_after(me, scene, loss):
    one = scene(me)
    one.lose(loss)
    one.wrapper.kill()
    wait_until(lambda: not processes_with(me.marker))
    one.wrapper.stderr.read()  # until the process that stands by for it has finished too
    succeeded(me.ctl("gc"))
    assert me.ps() == [] and one.hook_log.read_text().split() == ["lost"] and one.cgroups == []


# Stands in for a busy machine, where the standby's Python is still starting long after the run has.
SLOW_STANDBY = """
import os, sys, time
if "agent_run._control.standby" in "".join(sys.orig_argv):
    supervisor, deadline = os.getppid(), time.monotonic() + 60
    while os.getppid() == supervisor and time.monotonic() < deadline:
        time.sleep(0.01)
"""


@pytest.mark.parametrize(
    "loss", usually(["record-deleted", "both-deleted", "state-deleted"], "record-deleted")
)
def test_a_standby_that_starts_after_the_loss_and_the_death_still_cleans_up(me, scene, loss):
    me.environment["PATH"] = (
        f"{with_startup_code(me.venv, me.outside / 'venv', SLOW_STANDBY)}/bin:/usr/bin:/bin"
    )
    one = scene(me)
    one.lose(loss)
    one.wrapper.kill()
    one.wrapper.stderr.read()  # until the standby has finished too
    assert processes_with(me.marker) == [] and one.hook_log.read_text().split() == ["lost"]
    assert one.cgroups == []


@pytest.mark.parametrize("loss", usually(["both-deleted", "state-deleted"], "both-deleted"))
def test_a_run_of_another_state_directory_or_scope_is_untouched(account, neighbour, scene, loss):
    own, other = scene(account), scene(neighbour)
    own.lose(loss)
    other.lose(loss)
    assert account.ctl_json("off", "--tenant", "someone-else")["stopped"] == [] and live(account) == [own.id]
    stop_with(own, "off")
    assert account.ctl_json("kill", "--all")["stopped"] == []
    wait_until(lambda: is_writing(neighbour, 0.05))
    assert live(neighbour) == [other.id] and notes(neighbour) == ["started"]


@pytest.mark.thorough
def test_a_detached_run_is_reached_by_any_path_to_its_state_directory(me):
    run = me.detach(*CODING, "--restart=on-crash", "--backoff=0", *noting(BEATS), me.marker)
    wait_until(lambda: notes(me))
    (link := me.outside / "link").symlink_to(me.state)
    shutil.rmtree(me.state_file("live"))
    done = me.ctl("off", "--json", env={"AGENT_RUN_HOME": f"{link}/"})
    assert json.loads(succeeded(done))["stopped"] == [run] and processes_with(me.marker) == []
    assert me.show(run)["outcome"] == "toggle-killed"


@pytest.mark.thorough
def test_its_name_stays_its_own(me, scene):
    one = scene(me)
    one.lose("both-deleted")
    done = me.run("--name=job", "true")
    assert done.returncode == 125 and one.id in done.stderr


# It holds what a supervisor does: a record, a FIFO, and at descriptor 211 a locked backup that names them.
IMITATES = """
import ctypes, fcntl, os, sys, time
prefix, run_id, content = sys.argv[1], sys.argv[2] or os.environ["AGENT_RUN_ID"], open("record", "rb").read()
def memory_file(name):
    descriptor = ctypes.CDLL(None).memfd_create(name.encode(), 0)
    os.write(descriptor, content)
    return descriptor
backup = memory_file(f"{prefix} {run_id} {memory_file('record')} {os.pipe()[0]}")
fcntl.flock(backup, fcntl.LOCK_EX)
os.dup2(backup, 211)
print("up", flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("whose_id", usually(["another's", "its own", "no id at all"], "another's"))
def test_a_runs_imitation_of_the_backup_is_not_taken_for_a_run(account, backend, neighbour, whose_id):
    _, bystander = neighbour.start_sleeper()
    account.write("record", neighbour.state_file("live/*.run").read_bytes())
    wrapper, _ = account.start_sleeper()
    prefix = " ".join(str(Path(f"/proc/{wrapper.pid}/fd/211").readlink()).removeprefix("/memfd:").split()[:3])
    succeeded(account.ctl("kill", "--all"))
    imitation = ("python", "-c", IMITATES, prefix)

    control = account.spawn(*imitation, bystander["id"])
    assert control.stdout.readline() and live(account) == [bystander["id"]], "outside a run, it would pass"
    control.kill()
    control.wait()

    run_id = {"another's": bystander["id"], "its own": "", "no id at all": "x y"}[whose_id]
    wrapper, run = account.start(*backend, *imitation, run_id, account.marker)
    assert live(account) == [run["id"]] and account.ctl_json("off")["stopped"] == [run["id"]]
    assert processes_with(account.marker) == [] and wrapper.wait(60) == 123
    assert [(one["id"], one["state"]) for one in neighbour.ps()] == [(bystander["id"], "running")]


@pytest.mark.parametrize("command", ["gc", extra("ps"), extra("on")])
def test_with_both_files_spoilt_it_is_not_taken_for_lost(me, scene, command):
    one = scene(me)
    fifo = me.state_file("live/*.wake")
    os.truncate(fifo.with_suffix(".run"), 0)
    fifo.unlink()
    succeeded(me.ctl(command))
    assert me.types() == ["launched"]
    stop_with(one, "kill")


def test_a_run_with_no_backup_ends_itself_when_its_files_go(me):
    me.prefix = ["prlimit", "--nofile=200"]
    wrapper, _ = me.start_sleeper()
    for path in me.state.glob("v1/*/live/*"):
        path.unlink()
    assert wrapper.wait(30) == 125 and me.ps("-a")[0]["outcome"] == "lost"


def test_a_launch_that_is_stuck_before_it_has_a_record_does_not_fail_off(me):
    succeeded(me.run("--name=job", "true"))
    with me.state_file("names.lock").open("w") as names:
        fcntl.lockf(names, fcntl.LOCK_EX)
        wrapper = me.spawn("agent-run", "--name=job", *CODING, "touch", "ran")
        wait_until(lambda: list(me.state.glob("v1/*/live/*.wake")))
        time.sleep(0.05)  # for it to open the FIFO
        wrapper.send_signal(signal.SIGSTOP)
        succeeded(me.ctl("off"))
    wrapper.send_signal(signal.SIGCONT)
    assert wrapper.wait(60) == 123 and not (me.workspace / "ran").exists()


@pytest.mark.thorough
def test_a_change_of_mode_does_not_pass_a_damaged_run_off_as_a_launch(me):
    me.prefix = ["prlimit", "--nofile=200"]  # so it has no backup
    wrapper, _ = me.start_sleeper()
    wrapper.send_signal(signal.SIGSTOP)
    os.truncate(me.state_file("live/*.run"), 0)
    me.state_file("live/*.wake").chmod(0o700)  # as chmod -R 700 does
    try:
        done = me.ctl("off")
    finally:
        wrapper.send_signal(signal.SIGCONT)
    assert done.returncode == 1 and "is NOT gone" in done.stderr  # nothing names the supervisor any more
    wrapper.wait(30)
    assert processes_with(me.marker) == []


@pytest.mark.parametrize("verb", usually([("off",), ("kill", "--all"), ("stop", "--all")], ("off",)), ids=str)
@pytest.mark.parametrize("slot", usually(["status", "pause"], "status"))
@pytest.mark.parametrize("backup", ["damaged", "none"])
def test_a_stop_ends_and_names_a_run_whose_backup_is_no_help(me, backup, slot, verb):
    """A supervisor mends the status slot when it next writes it, which is before its run is gone."""
    me.prefix = ["prlimit", "--nofile=200"] if backup == "none" else []
    wrapper, run = me.start(*CODING, "--grace=0.2", *noting(BEATS), me.marker)
    wrapper.send_signal(signal.SIGSTOP)
    try:
        bad_bytes_in(slot)(me.state_file("live/*.run"), None)
        if backup == "damaged":
            bad_bytes_in(slot)(Path(f"/proc/{wrapper.pid}/fd/211"), None)
        done = me.ctl(*verb)
        survivors = [pid for pid in processes_with(me.marker) if pid != wrapper.pid]
    finally:
        wrapper.send_signal(signal.SIGCONT)
    assert (done.returncode, survivors) == (0, []) and run["id"] in done.stdout + done.stderr
    assert wrapper.wait(30) in (123, 125)
