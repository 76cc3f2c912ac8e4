"""A small seeded share of the soak, and proof that each of its checks can fail."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from soak import Failure, Lane, proc, tree
from soak.configurations import CONFIGURATIONS
from support.account import wait_until
from support.broken import broken_copy
from support.installation import CHECKOUT

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")]
IS_ROOT = os.geteuid() == 0


@pytest.fixture
def start_soak(me):
    """Its temp directory must be empty afterwards, however it ended."""
    started = []
    (temp := me.directory / "temp").mkdir()
    me.directory.chmod(0o755)

    def start(venv, *arguments):
        environment = os.environ | {"AGENT_RUN_TEST_VENV": str(venv), "TMPDIR": str(temp)}
        command = [sys.executable, "-m", "soak", "--json", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=CHECKOUT / "tests", env=environment, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()
    assert list(temp.iterdir()) == []


@pytest.fixture
def soak(start_soak):
    def run(venv, *arguments, status):
        process = start_soak(venv, "--seed=1", "--lanes=1", "--max-failures=1", *arguments)
        stdout, stderr = process.communicate()
        assert process.returncode == status, stdout + stderr
        return json.loads(stdout)

    return run


def test_a_share_of_stops_and_races(soak, venv):
    report = soak(venv, "--count=64", "stops", "races", status=0)
    assert not (IS_ROOT and report["not_run"])
    for totals in report["trials"].values():
        assert totals["count"] == 64
        assert {*totals["configurations"], *report["not_run"]} == {*CONFIGURATIONS}
    moments = report["trials"]["stops"]["moments"]
    assert sum(count for moment, count in moments.items() if moment.startswith("died")) == 64
    assert moments.get("died before its first write", 0) < 64


def test_the_observer_sees_a_daemon_and_a_late_start(me):
    with tree.prepare(me.directory, me.uid):
        observed = tree.Tree(Lane("none", False, me.directory, me), Random(1), "dx")
    observed.must_be_gone()
    observed.must_be_silent()

    def running():
        found = [proc.Process(pid, int(fields[19])) for pid in proc.pids() if (fields := proc.stat(pid))]
        return [process for process in found if process.command() == " ".join(observed.command)]

    assert subprocess.run(observed.command).returncode == 1
    with pytest.raises(Failure, match="wrote 'S"):
        observed.must_be_silent()
    wait_until(lambda: "." in observed.journal() and len(running()) == 1)
    (daemon,) = running()
    proc.send_signal(daemon, signal.SIGTERM)
    written = len(observed.journal())
    wait_until(lambda: len(observed.journal()) > written + 2)
    with pytest.raises(Failure, match=f"survived.* {daemon.pid} "):
        observed.must_be_gone()
    proc.send_signal(daemon, signal.SIGKILL)
    wait_until(lambda: (proc.stat(daemon.pid) or [b"Z"])[0] == b"Z")
    observed.must_be_gone()
    observed.close()


def one_configuration(backend):
    return [f"--configuration={backend}{suffix}" for suffix in (("",) if IS_ROOT else ("", "+cgroup"))]


NO_WAIT = {
    "_state/actions/stopping.py": """
        def _verify(store, records, report):
            report.stopped += records
    """,
    "_state/actions/finishing.py": """
        def wait_until_finished(*_, **__):
            return []
    """,
}
NO_KILL = {"_sandbox/linux/tree.py": "Tree.kill_held = lambda tree: None"}
BLIND_TO_THE_SWITCH = {
    "_supervisor/worker/main.py": """
        from agent_run._state.switch import Switch
        Switch.blocking = lambda *_: None
    """
}
# A first attempt obeys the switch. A restart does not, and nothing tells it that its run was stopped.
RESTART_AFTER_OFF = {
    "_supervisor/run_state.py": """
        _refresh = RunState.refresh
        RunState.refresh = lambda run: None if run.policy.restart and run.lifecycle.attempt else _refresh(run)
    """,
    "_state/actions/finishing.py": NO_WAIT["_state/actions/finishing.py"],
}


@pytest.mark.parametrize(
    ("name", "backend", "breaks"),
    [
        pytest.param("stops", "namespaces", NO_WAIT, id="a stop does not wait"),
        pytest.param("races", "landlock", BLIND_TO_THE_SWITCH, id="a launch ignores off"),
        pytest.param("races", "namespaces", RESTART_AFTER_OFF, id="a restart ignores off"),
    ],
)
def test_a_broken_promise_is_seen(soak, me, name, backend, breaks):
    report = soak(broken_copy(me, breaks), *one_configuration(backend), "--count=2000", name, status=1)
    failure = report["trials"][name]["failures"][0]
    assert re.match("a process (survived|wrote .* after) the stop", failure["what"]), failure["what"]


@pytest.mark.parametrize(
    ("name", "count", "wanted"),
    [
        ("resumes", 20, ["killed in an effect", "an unknown effect"]),
        ("crashes", 12, ["SIGKILL to", "SIGSTOP to", "damage to"]),
        ("undos", 12, ["an undo was killed halfway", "a launch was killed"]),
    ],
)
def test_a_share_of_the_kills_at_random_points(soak, venv, name, count, wanted):
    totals = soak(venv, f"--count={count}", name, status=0)["trials"][name]
    assert totals["count"] == count
    assert [start for start in wanted if not any(one.startswith(start) for one in totals["moments"])] == []


FORGETS_KEYS = {"_state/history/ledger.py": "Ledger.latest = lambda *_: None"}
TAKES_UNKNOWN_FOR_DONE = {
    "_supervisor/guest_socket/effects.py": """
        _begin = Effects._begin

        def _hope(effects, request, *more):
            if earlier := effects._ledger.latest(effects._run_id, "effect", request.key):
                effects._ledger.commit(replace(earlier, state="done"))
            return _begin(effects, request, *more)

        Effects._begin = _hope
    """
}
OFF_KILLS_NOTHING = {"_control/switching.py": "apply = lambda *_: None"}
# It takes the kill for a crash, and restarts the agent once `off` has returned.
RESTARTS_LATE = {
    "_supervisor/supervisor.py": """
        _refresh, _spawn = RunState.refresh, Supervisor._spawn
        RunState.refresh = lambda run: None if run.lifecycle.attempt > 1 else _refresh(run)

        def _spawn_late(supervisor, number, *more):
            time.sleep(3 * (number > 2))
            _spawn(supervisor, number, *more)

        Supervisor._spawn = _spawn_late
    """,
    "_state/actions/finishing.py": NO_WAIT["_state/actions/finishing.py"],
}
FINISHES_NO_ORPHAN = {
    "_supervisor/supervisor.py": """
        _finish = Supervisor._finish
        Supervisor._finish = lambda one, logs: os._exit(1) if one._run.policy.restart else _finish(one, logs)
    """,
    "_state/actions/finishing.py": "_finish_for_supervisor = lambda *_, **__: None",
}
LEAVES_DRAFTS = {"_state/snapshots/jobs.py": "clear_abandoned = lambda *_: None"}
FORGETS_THE_FIRST_HALF = {"_state/snapshots/undo_log.py": "UndoLog.unfinished = lambda log: None"}


@pytest.mark.parametrize(
    ("name", "breaks", "seen"),
    [
        pytest.param("resumes", FORGETS_KEYS, "happened 2 times", id="an effect is repeated"),
        pytest.param(
            "resumes", TAKES_UNKNOWN_FOR_DONE, "happened 0 times, and is done", id="an effect is lost"
        ),
        pytest.param("crashes", OFF_KILLS_NOTHING, "still alive", id="off kills nothing"),
        pytest.param("crashes", RESTARTS_LATE, "revived", id="a stop is taken for a crash"),
        pytest.param("crashes", FINISHES_NO_ORPHAN, "still listed as live", id="a lost run stays listed"),
        pytest.param("undos", LEAVES_DRAFTS, "did not finish the job", id="a killed undo leaves a draft"),
        pytest.param(
            "undos", FORGETS_THE_FIRST_HALF, "did not all come back", id="a repeated undo loses files"
        ),
    ],
)
def test_a_protection_against_kills_that_is_broken_is_seen(soak, me, name, breaks, seen):
    report = soak(broken_copy(me, breaks), *one_configuration("namespaces"), "--count=400", name, status=1)
    assert seen in report["trials"][name]["failures"][0]["what"]


def test_a_failure_is_replayed_from_its_seed(soak, me):
    venv = broken_copy(me, NO_WAIT | NO_KILL)
    (first, *_) = soak(venv, *one_configuration("namespaces"), "stops", status=1)["trials"]["stops"][
        "failures"
    ]
    replayed = soak(venv, *shlex.split(first["replay"])[1:], status=1)["trials"]["stops"]
    assert replayed["count"] == 1
    (again,) = replayed["failures"]
    assert "The tree was" in again["what"]
    assert again["what"].partition("Still in")[0] == first["what"].partition("Still in")[0]


LEAKS = {
    "_sandbox/posix/scratch.py": "remove = lambda root: None",
    "_sandbox/linux/tree.py": "Tree.remove = lambda tree: None",
    "_supervisor/worker/main.py": """
        import subprocess
        _serve_one, _kept = _Worker.serve_one, []

        def _leak(worker):
            if not _kept:
                subprocess.Popen(["sleep", "60"])
            if len(_kept) == 1 and os.geteuid() == 0:
                os.mkdir(point := os.environ["HOME"] + "/mounted")
                subprocess.run(["mount", "-t", "tmpfs", "none", point])
            _kept.append((os.open("/", os.O_RDONLY), b"x" * 2**21))
            return _serve_one(worker)

        _Worker.serve_one = _leak
    """,
}


@pytest.mark.skipif(not IS_ROOT, reason="only root can leave a mount")
def test_each_kind_of_leftover_is_seen_and_removed(soak, me):
    report = soak(broken_copy(me, LEAKS), "--configuration=landlock+cgroup", "--count=16", "stops", status=1)
    assert report["trials"]["stops"]["failures"] == []
    (lane,) = report["trials"]["stops"]["leftovers"]
    left = [line.split()[:2] for line in lane["what"].splitlines()]
    assert {kind for kind, _ in left} == {"memory:", "descriptors:", "process:", "cgroup:", "mount:", "temp:"}
    paths = [Path("/proc", what) for kind, what in left if kind not in ("memory:", "descriptors:")]
    assert [path for path in paths if path.exists()] == []


def test_an_interrupted_soak_gives_its_totals(start_soak, venv, me):
    process = start_soak(venv, *one_configuration("namespaces"), "--lanes=1", "stops", "races")
    journals = set()

    def has_done_a_trial():
        journals.update(me.directory.glob("temp/*/lane-*/own/account/home/project/journal-*"))
        return len(journals) > 2

    wait_until(has_done_a_trial)
    process.send_signal(signal.SIGTERM)
    report = json.loads(process.communicate()[0])
    assert (process.returncode, report["interrupted"]) == (128 + signal.SIGTERM, True)
    assert list(report["trials"]) == ["stops"]
    assert 0 < report["trials"]["stops"]["count"] < report["trials"]["stops"]["wanted"]
