"""agent-ctl's reports, detached runs, and bad input."""

import json
import os
import re
import signal
from datetime import datetime

import pytest

from support.account import CODING, refusal, succeeded

ONLINE = ["workspace_rw", "subprocess", "network"]
GUARDED = ("aider", "claude", "codex", "gemini", "opencode")


def test_detach_logs_wait_and_attach(account):
    script = "echo out; echo err >&2; until [ -e go ]; do sleep 0.05; done; echo late; exit 4"
    run = account.detach(*CODING, "--name", "job", "sh", "-c", script)
    assert re.fullmatch("[0-9a-f]{12}", run) and account.show("job")["state"] == "running"
    attached, following = (
        account.spawn("agent-ctl", "attach", "job"),
        account.spawn("agent-ctl", "logs", "-f", run),
    )
    interrupted = account.spawn("agent-ctl", "attach", "job")
    assert interrupted.stdout.readline() == "out\n"
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait(30) == 130 and account.show("job")["state"] == "running"
    account.write("go")
    assert account.ctl("wait", "job").returncode == 4
    assert attached.communicate()[0] == following.communicate()[0] == "out\nerr\nlate\n"
    assert (attached.returncode, following.returncode) == (4, 0)
    assert succeeded(account.ctl("logs", "job")) == "out\nerr\nlate\n"


def test_logs_are_capped_and_keep_the_end(me):
    run = me.detach("seq", "3000000")
    succeeded(me.ctl("wait", run))
    done = me.ctl("logs", run)
    numbers = [int(line) for line in done.stdout.splitlines()[1:]]
    assert numbers == list(range(numbers[0], 3000001)) and "capped" in done.stderr
    assert 5 << 20 <= sum(path.stat().st_size for path in me.state.glob("v1/*/logs/*")) <= 10 << 20


def test_a_name_is_unique_among_live_runs(me):
    launches = [me.spawn("agent-run", "--detach", "--name", "solo", "sleep", "100") for _ in range(6)]
    assert sorted(launch.wait(60) for launch in launches) == [0] + [125] * 5
    succeeded(me.ctl("kill", "solo"))
    succeeded(me.run("--name", "solo", "true"))
    assert me.show("solo")["outcome"] == "exited"


def test_runs_and_events_have_the_documented_fields(me):
    wrapper, run = me.start_sleeper("--profile", "coding", "--name", "n", "--tenant", "t")
    expected = {
        "name": "n", "agent": "coding", "tenant": "t", "grants": ["workspace_rw", "subprocess"],
        "state": "running", "outcome": None, "exit_code": None, "attempt": 1, "isolation": "namespaces",
        "supervisor_pid": wrapper.pid, "command": ["sh", "-c", "echo up; exec sleep 100"],
    }  # fmt: skip
    assert expected.items() <= run.items() and me.show(run["id"][:4]) == run
    succeeded(me.ctl("off"))
    events = me.events()
    assert [event["seq"] for event in events] == [1, 2, 3, 4]
    for event in events:
        assert {"time", "type", "run", "reason", "code"} <= set(event)
        assert datetime.fromisoformat(event["time"]).utcoffset().total_seconds() == 0
    assert me.events("--since", "1h") == events and me.events("--since", "1ms") == []


def test_events_can_be_followed(me):
    following = me.spawn("agent-ctl", "events", "-f", "--json", "--type", "sandbox-toggled")
    succeeded(me.ctl("off"))
    assert json.loads(following.stdout.readline())["state"] == "off"


def test_gc_forgets_only_when_given_an_age(me):
    old, live = me.detach("true"), me.detach("sleep", "100")
    me.ctl("wait", old)
    assert me.ctl_json("gc")["forgotten"] == me.ctl_json("gc", "--older-than", "1d")["forgotten"] == 0
    assert me.ctl_json("gc", "--older-than", "0")["forgotten"] == 1
    assert [run["id"] for run in me.ps("-a")] == [live] and me.types() == ["launched"]
    assert me.state_file("logs/*").name == f"{live}.log"


def test_gc_removes_the_files_that_a_run_without_a_record_left(me):
    live = me.detach("--grant", "network:@ask", "sleep", "100")
    kept = me.state_file("live/*.amendments")
    strays = [kept.with_name(f"0123456789ab.{kind}") for kind in ("amendments", "wake")]
    for path in (kept, *strays):
        path.touch()
        os.utime(path, (1, 1))
    assert me.ctl_json("gc")["stray_files"] == 2
    assert [path.exists() for path in (kept, *strays)] == [True, False, False]
    assert [run["id"] for run in me.ps()] == [live]


def test_a_record_left_unwritten_by_a_power_cut_becomes_lost(me):
    wrapper, run = me.start_sleeper()
    record = me.state_file("live/*.run")
    wrapper.kill()
    wrapper.wait()
    content = record.read_bytes()
    record.write_bytes(b"")
    assert me.show(run["id"])["outcome"] == "lost"
    record.write_bytes(content)  # so that its cgroup is removed
    assert me.types() == ["launched", "lost", "ended"]


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ("file", (), {"read": None, "write": "--grant workspace_rw"}),
        ("file", CODING, {"read": None, "write": None}),
        (".env", CODING, {"read": "--grant read:{}", "write": "--grant write:{}"}),
        (".envrc", CODING, {"read": None, "write": "--grant write:{}"}),
        ("../.ssh/key", (), {"read": "--grant read:{}", "write": "--grant write:{}"}),
    ],
)
def test_why_agrees_with_the_kernel_and_its_fix_works(account, target, options, expected):
    path = os.path.normpath(account.write(target, "x"))
    for answer in account.ctl_json("why", target, *options)["answers"]:
        fix = expected[answer["access"]]
        assert (answer["allowed"], answer["fix"]) == (fix is None, fix and fix.format(path))
        mode = "r" if answer["access"] == "read" else "r+"
        attempt = f"if not open('{path}', '{mode}').read(): raise OSError(errno.ENODATA, 'shown empty')"
        assert (account.errno_of(attempt, *options) == "OK") == answer["allowed"]
        assert account.errno_of(attempt, *options, *(answer["fix"] or "").split()) == "OK"


def test_why_for_hosts_and_for_the_leash(me):
    assert "Add: --grant network" in succeeded(me.ctl("why", "example.com"))
    assert "allowed" in succeeded(me.ctl("why", "example.com:443", "--profile", "coding-online"))
    succeeded(me.run("true"))
    assert {answer["fix"] for answer in me.ctl_json("why", me.state_file("switch"))["answers"]} == {None}


def test_dry_run_starts_nothing(me):
    assert str(me.workspace) in succeeded(me.run("--dry-run", "--profile", "coding", "touch", "made"))
    assert os.listdir(me.workspace) == [] and not me.state.exists()


def test_built_in_profiles_ship_in_the_wheel(me):
    assert {profile["name"]: profile["grants"] for profile in me.ctl_json("profiles")} == {
        "readonly": ["subprocess"],
        "coding": ["workspace_rw", "subprocess"],
        **dict.fromkeys(("coding-online", "aider", "claude-code", "codex"), ONLINE),
        **{f"guarded-{name}": ["workspace_rw", "subprocess"] for name in GUARDED},
    }


def test_a_profile_can_detach(me):
    run = succeeded(me.run("--profile", me.write("p.toml", "detach = true"), "true")).strip()
    assert me.ctl("wait", run).returncode == 0


BAD_LAUNCHES = {
    "--grant subproces": "Did you mean subprocess?",
    "--grant network:": "names no host",
    "--grant network:https://example.com": "is not a host",
    "--grant read:absent": "No such file",
    "--grant socket:.": "not a Unix socket",
    "--grnt x": "--grant",
    "--timeout soon": "like 90",
    "--timeout -5": "not a duration",
    "--memory 2,5G": "not a size",
    "--pids 0": "whole number",
    "--restart always": "on-crash",
    "--profile codign": "Did you mean coding?",
    "--profile typo.toml": "unknown key 'timout'. Did you mean timeout?",
    "--profile loop.toml": "circle",
    "--profile /dev/zero": "64 KiB",
    "--profile ./": "Is a directory",
    "--workspace absent": "not a directory",
    "--name a\x1bb": "control character",
    "--env 1=2": "variable's name",
    "--json": "--dry-run",
    "--isolation seatbelt": "only on macOS",
}


def test_bad_input_is_refused_in_one_line_and_nothing_starts(me):
    me.write("typo.toml", 'timout = "1m"')
    me.write("loop.toml", 'extends = "loop.toml"')
    for options, expected in BAD_LAUNCHES.items():
        assert expected in refusal(me.run(*CODING, *options.split(), "--", "touch", "ran")), options
    assert "no command" in refusal(me.run())
    assert not (me.workspace / "ran").exists() and me.ps("-a") == []
    for words in (
        "bogus",
        "show absent",
        "stop --all --grace x",
        "events --type crash",
        "off --agent a --tenant b",
    ):
        refusal(me.ctl(*words.split()))


def test_a_state_directory_that_cannot_be_made(me):
    assert "AGENT_RUN_HOME" in refusal(
        me.run("true", env={"AGENT_RUN_HOME": str(me.write("file") / "state")})
    )


def test_control_characters_never_reach_the_terminal(me):
    nasty = "\x1b[2J\x07\x9b\u202e\r\n"
    program = me.write(f"p{nasty}", "#!/bin/sh\necho up; exec sleep 100", 0o755)
    wrapper, run = me.start("--grant", f"read:{program}", program, nasty)
    commands = [
        ("off", "--reason", nasty + "x" * 9000),
        ("ps", "-a"),
        ("show", run["id"]),
        ("status",),
        ("events",),
    ]
    outputs = [me.ctl(*command, *form, text=False) for command in commands for form in ((), ("--json",))]
    outputs += [
        me.run("true", text=False),
        me.ctl("show", nasty, text=False),
        me.run(f"--{nasty}", text=False),
    ]
    printed = b"".join(done.stdout + done.stderr for done in outputs).decode() + wrapper.communicate()[1]
    assert "\\x1b[2J" in printed and not set(printed) & set("\x1b\x07\x9b\u202e\r")
    assert me.show(run["id"])["command"][1] == nasty


def test_help_has_examples_and_completion_knows_live_runs(me):
    for program in ("agent-run", "agent-ctl"):
        assert "Examples:" in succeeded(me.call(program, "--help"))
    me.detach("--name", "nightly", "sleep", "100")

    def complete(*words):
        variable = f"_{words[0].upper().replace('-', '_')}_COMPLETE"
        script = f'eval "$({variable}=bash_source {words[0]})"; COMP_WORDS=({" ".join(words)})'
        script += (
            f"; COMP_CWORD={len(words) - 1}; {variable.lower()[:-1]}ion {words[0]}; echo ${{COMPREPLY[@]}}"
        )
        return succeeded(me.call("bash", "-c", script)).split()

    assert complete("agent-ctl", "stop", "nig") == ["nightly"]
    assert complete("agent-run", "--profile", "cod") == ["codex", "coding", "coding-online"]


def test_an_ended_runs_name_is_not_taken_for_a_live_runs_id(me):
    bystander = me.detach("sleep", "100")
    succeeded(me.run("--name", bystander[:2], "true"))
    assert "already ended" in me.ctl("kill", bystander[:2]).stderr
    assert "--agent sleep" in me.ctl("kill", "--agent", "slep").stderr
    assert me.show(bystander)["state"] == "running"


def test_a_relative_state_directory_is_refused(me):
    assert "relative" in refusal(me.ctl("off", env={"AGENT_RUN_HOME": "state"}))
