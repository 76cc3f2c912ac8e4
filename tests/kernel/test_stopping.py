import os
import signal
import time

import pytest

from support.account import CODING, ENDINGS, processes_with, refusal, succeeded, wait_until
from support.hostile import is_writing, start_stubborn


@pytest.mark.parametrize(
    ("command", "outcome", "mode"),
    [
        (("kill", "--all"), "user-killed", "emergency"),
        (("stop", "--all", "--grace", "0.3"), "user-killed", "clean"),
        (("off",), "toggle-killed", None),
    ],
)
def test_a_stubborn_tree_leaves_no_survivor_and_writes_nothing_more(account, command, outcome, mode):
    wrapper, run = start_stubborn(account, "--restart", "on-crash", "--backoff", "0")
    assert len(processes_with(account.marker)) > 1 and is_writing(account)
    succeeded(account.ctl(*command, "--reason", "because"))
    size = (account.workspace / "beats").stat().st_size
    assert processes_with(account.marker) == []
    time.sleep(0.3)
    assert (account.workspace / "beats").stat().st_size == size
    assert wrapper.wait(30) == 123 and "because" in wrapper.stderr.read()
    events = account.events("--run", run["id"])
    (ending,) = [event for event in events if event["type"] in ENDINGS]
    assert (ending["type"], ending.get("mode"), ending["reason"]) == (outcome, mode, "because")
    assert ending["actor"] and (events[-1]["type"], events[-1]["outcome"]) == ("ended", outcome)
    assert not (run["cgroup"] and os.path.exists(run["cgroup"]))


@pytest.mark.parametrize("script", ["sleep 99 | cat", "setsid sleep 99 & wait"])
def test_nothing_survives_a_timeout(account, script):
    script = script.replace("sleep 99", f"python -c 'import time; time.sleep(99)' {account.marker}")
    done = account.run_shell(script, "--timeout", "1")
    assert done.returncode == 124 and "timeout of 1s" in done.stderr
    assert processes_with(account.marker) == []
    assert [event["code"] for event in account.events("--type", "limit-exceeded")] == ["timeout"]


def test_a_timeout_kills_what_ignores_sigterm_even_if_nobody_reads_its_output(account):
    flood = "trap '' TERM; head -c 1000000 /dev/zero >&2"
    wrapper = account.spawn("agent-run", *CODING, "--timeout=0.5", "--grace=0.2", "sh", "-c", flood)
    wait_until(lambda: "ended" in account.types())
    wrapper.communicate()
    assert wrapper.returncode == 124


def test_what_the_command_leaves_behind_is_killed(account):
    leftover = f'setsid python -c \'import time; open("up", "w"); time.sleep(60)\' {account.marker}'
    succeeded(account.run_shell(f"{leftover} & until [ -e up ]; do sleep 0.05; done"))
    assert processes_with(account.marker) == []


def test_a_clean_stop_reaches_every_process_and_lets_each_finish(account):
    child = "trap 'sleep 0.5; echo saved >state; exit' TERM; echo up; sleep 60 & wait"
    wrapper, run = account.start(*CODING, "--grace", "60", "sh", "-c", f'setsid sh -c "{child}"; :')
    stopped = account.ctl("stop", run["id"][:6])
    assert succeeded(stopped) == f"stopped {run['id']}\n"
    assert (account.workspace / "state").read_text() == "saved\n"
    assert wrapper.wait(30) == 123


def test_the_countdown_is_visible(account):
    _, run = account.start("sh", "-c", "trap '' TERM; echo up; exec sleep 60")
    stopping = account.spawn("agent-ctl", "stop", run["id"], "--grace", "5")
    assert "in 5s" in stopping.stderr.readline()
    view = account.show(run["id"])
    assert view["state"] == "grace" and 0 < view["grace_remaining"] <= 5
    assert "in 1s" in stopping.communicate()[1]
    assert account.types("--run", run["id"]) == ["launched", "stop-requested", "user-killed", "ended"]


def test_the_kill_comes_even_if_agent_ctl_is_interrupted(account):
    wrapper, _ = start_stubborn(account)
    stopping = account.spawn("agent-ctl", "stop", "--all", "--grace", "1")
    stopping.stderr.readline()
    stopping.kill()
    assert wrapper.wait(30) == 123 and processes_with(account.marker) == []


def test_exit_zero_after_a_stop_is_still_a_stop(account):
    wrapper, run = account.start(*CODING, "sh", "-c", "trap 'exit 0' TERM; echo up; sleep 60 & wait")
    succeeded(account.ctl("stop", run["id"]))
    assert wrapper.wait(30) == 123
    assert (account.show(run["id"])["outcome"], account.show(run["id"])["exit_code"]) == ("user-killed", 0)
    assert "already ended" in account.ctl("stop", run["id"]).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_the_wrapper(account, number):
    wrapper, run = account.start_sleeper("--restart", "on-crash")
    wrapper.send_signal(number)
    assert wrapper.wait(30) == 128 + number
    assert account.types("--run", run["id"]) == ["launched", "stop-requested", "user-killed", "ended"]


def test_a_second_signal_to_the_wrapper_ends_the_grace(account):
    wrapper, _ = start_stubborn(account, "--grace", "10m")
    wrapper.terminate()
    assert "asked to stop" in wrapper.stderr.readline()
    time.sleep(0.3)
    wrapper.terminate()
    assert wrapper.wait(20) == 143 and processes_with(account.marker) == []


@pytest.mark.thorough
def test_nothing_runs_while_paused_and_the_timeout_stands_still(account):
    wrapper, run = start_stubborn(account, "--timeout", "6", "--grace", "0")
    succeeded(account.ctl("pause", run["id"]))
    assert not is_writing(account, 6.5)
    assert account.show(run["id"])["state"] == "paused"
    succeeded(account.ctl("unpause", run["id"]))
    assert wrapper.wait(30) == 124
    paused, unpaused = account.events("--type", "paused", "--type", "unpaused")
    assert (paused["type"], unpaused["type"]) == ("paused", "unpaused")


def test_a_paused_run_goes_on_and_can_be_stopped_cleanly(account):
    script = (
        "trap 'echo saved >state; exit' TERM; echo up; for i in $(seq 999); do echo >>beats; sleep .05; done"
    )
    _, run = account.start(*CODING, "--grace", "60", "sh", "-c", script)
    succeeded(account.ctl("pause", "--all"))
    succeeded(account.ctl("unpause", "--all"))
    wait_until(lambda: is_writing(account))
    succeeded(account.ctl("pause", "--all"))
    succeeded(account.ctl("stop", run["id"]))
    assert (account.workspace / "state").read_text() == "saved\n"


@pytest.mark.parametrize("paused", [False, True])
def test_a_run_does_not_outlive_its_supervisor(account, paused):
    wrapper, run = start_stubborn(account, "--restart", "on-crash")
    if paused:
        succeeded(account.ctl("pause", "--all"))
    wrapper.kill()
    wait_until(lambda: not processes_with(account.marker), 20)  # with no help from agent-ctl
    assert account.show(run["id"])["outcome"] == "lost"
    assert account.types("--run", run["id"])[-2:] == ["lost", "ended"]
    assert not (run["cgroup"] and os.path.exists(run["cgroup"]))


@pytest.mark.parametrize("command", [("kill",), ("stop", "--grace", "0.3")])
def test_a_wedged_supervisor_blocks_nothing_and_logs_nothing_twice(account, command):
    wrapper, run = start_stubborn(account, "--restart", "on-crash")
    wrapper.send_signal(signal.SIGSTOP)
    succeeded(account.ctl("pause", "--all"))
    assert not is_writing(account)
    succeeded(account.ctl(*command, "--all"))
    assert processes_with(account.marker) == [] and account.show(run["id"])["outcome"] == "user-killed"
    wrapper.send_signal(signal.SIGCONT)
    assert wrapper.wait(30) == 123
    assert account.types("--run", run["id"]) == [
        "launched",
        "paused",
        "stop-requested",
        "user-killed",
        "ended",
    ]


def test_selectors(account):
    options = {
        "by-name": (),
        "by-agent": ("--agent", "crawler"),
        "by-tenant": ("--tenant", "acme"),
        "by-grant": ("--grant", "read:../../outside"),
        "spared": ("--agent", "crawler2", "--tenant", "other"),
    }
    for name, more in options.items():
        account.detach("--name", name, *more, "sleep", "100")
    refusal(account.ctl("kill"))
    refusal(account.ctl("kill", "--all", "--tenant", "acme"))
    assert "no run 'absent'" in refusal(account.ctl("kill", "by-name", "absent"))
    assert account.ctl_json("kill", "--agent", "crawler", "--tenant", "acme")["stopped"] == []
    selectors = (
        ["by-name"],
        ["--agent", "crawler"],
        ["--tenant", "acme"],
        ["--grant", f"read:{account.outside}"],
    )
    for count, selector in enumerate(selectors, 1):
        succeeded(account.ctl("kill", *selector))
        assert [run["name"] for run in account.ps()] == list(options)[count:]


def test_continuing_the_wrapper_does_not_undo_an_operators_pause(account):
    wrapper, run = account.start_sleeper(start_new_session=False, process_group=0)
    wrapper.send_signal(signal.SIGTSTP)
    os.waitpid(wrapper.pid, os.WUNTRACED)
    succeeded(account.ctl("pause", "--all"))
    wrapper.send_signal(signal.SIGCONT)
    assert [event["code"] for event in account.events("--type", "paused")] == ["job-control", "operator"]
    assert account.show(run["id"])["state"] == "paused"


def test_a_kill_during_a_grace_is_the_one_logged(account):
    wrapper, run = start_stubborn(account)
    wrapper.send_signal(signal.SIGSTOP)
    stopping = account.spawn("agent-ctl", "stop", "--all", "--grace", "60")
    stopping.stderr.readline()
    succeeded(account.ctl("kill", "--all", "--reason", "now"))
    assert stopping.wait(30) == 0 and account.show(run["id"])["reason"] == "now"
