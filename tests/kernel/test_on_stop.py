import signal

import pytest

from support.account import CODING, refusal, succeeded


@pytest.fixture
def hook(account):
    log = account.outside / "log"
    script = (
        f'#!/bin/sh\necho "$AGENT_RUN_OUTCOME $(pwd) $REVOKER $PATH" >>{log}\necho said\nexit ${{1:-0}}\n'
    )
    account.environment["REVOKER"] = "own"
    account.write(log)
    return str(account.write(account.outside / "revoke", script, 0o755)), log


def endings(log):
    return [line.split()[:3] for line in log.read_text().splitlines()]


def test_it_runs_once_from_the_root_after_the_last_attempt(account, hook):
    program, log = hook
    path = {"PATH": f"{account.environment['PATH']}:{account.workspace}/bin"}
    options = (*CODING, "--on-stop", program, "--restart=on-crash", "--max-restarts=1", "--backoff=0")
    assert account.run(*options, "false", env=path).returncode == 1
    assert endings(log) == [["crashed", "/", "own"]] and "project" not in log.read_text()
    assert account.types()[-2:] == ["on-stop", "ended"]


def test_it_runs_after_the_switch_even_if_the_supervisor_is_wedged(account, hook):
    program, log = hook
    wrapper, _ = account.start_sleeper("--on-stop", program)
    wrapper.send_signal(signal.SIGSTOP)
    succeeded(account.ctl("off"))
    assert endings(log) == [["toggle-killed", "/", "own"]]
    wrapper.send_signal(signal.SIGCONT)
    assert wrapper.wait(60) == 123 and len(endings(log)) == 1


def test_a_lost_run_needs_no_operator_and_a_failure_is_loud(account, hook):
    program, log = hook
    wrapper, _ = account.start_sleeper("--on-stop", f"{program} 3")
    wrapper.kill()
    assert "--on-stop FAILED" in wrapper.stderr.read() and endings(log) == [["lost", "/", "own"]]
    (event,) = account.events("--type", "on-stop")
    assert (event["code"], event["exit_code"], event["output"]) == ("failed", 3, "said")


def test_whoever_stops_it_hears_of_a_failure(account, hook):
    wrapper, _ = account.start_sleeper("--on-stop", f"sh -c 'sleep 2.5; {hook[0]} 3'")
    done = account.ctl("kill", "--all")
    assert done.returncode == 0 and done.stderr.count("--on-stop FAILED") == 1
    assert "--on-stop FAILED" in wrapper.stderr.read() and len(endings(hook[1])) == 1


def test_it_is_refused_if_the_agent_could_write_it(me):
    own = me.write("revoke", "#!/bin/sh\n", 0o755)
    (me.outside / "link").symlink_to(own)
    through = me.write(me.outside / "through", f"#!{own}\n", 0o755)
    for command in ("./revoke", me.outside / "link", through, f"sh {own}", f"sh -c '. {own}.later'"):
        assert "could write" in refusal(me.run(*CODING, "--on-stop", command, "true"))
    succeeded(me.run("--on-stop", "./revoke", "true"))
    assert "not read by a shell" in refusal(me.run("--on-stop", "true && true", "true"))
    assert "no program" in refusal(me.run("--on-stop", "no-such-program", "true"))
