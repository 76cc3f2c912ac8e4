"""Protected paths are put back however an attempt ends, and whoever ends it."""

import os
import signal
from pathlib import Path

import pytest

from support.account import CODING, succeeded, wait_until
from support.set_aside import LANDLOCK, OWN_HOOK, PLANT, events, git_runs_a_plant, kept, run, with_repository

HOOKS = "plant .git/hooks/pre-commit; plant .git/hooks/post-commit"


@pytest.fixture
def repository(account):
    return with_repository(account)


def start(account, script, *arguments):
    return account.start(
        *CODING, *LANDLOCK, *arguments, "--", "sh", "-ec", f"{PLANT}{script}; echo up; sleep 100"
    )


def is_put_back(account):
    hook = account.workspace / ".git/hooks/pre-commit"
    return hook.exists() and hook.read_text() == OWN_HOOK and not hook.with_name("post-commit").exists()


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.parametrize("verb", [("kill", "--all"), ("off",)])
@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_stop_returns_with_the_hooks_gone(repository, verb, is_stuck):
    wrapper, _ = start(repository, HOOKS)
    assert not is_put_back(repository)
    if is_stuck:
        wrapper.send_signal(signal.SIGSTOP)
    done = repository.ctl(*verb)
    assert done.returncode == 0 and is_put_back(repository)
    wrapper.send_signal(signal.SIGCONT)
    said = wrapper.communicate()[1]
    assert "taken back" in (done.stderr if is_stuck else said) and len(events(repository)) == 1


def test_a_search_that_off_cuts_short_is_finished_by_gc(repository):
    wrapper, _ = start(repository, f"{HOOKS}; git init -q new; plant new/.git/hooks/post-commit")
    wrapper.send_signal(signal.SIGSTOP)
    hurried = """if 1:
        from agent_run._cli.ctl.main import main
        from agent_run._state.actions import finishing
        finishing._SECONDS_TO_SEARCH = 0
        main()"""
    assert "agent-ctl gc" in repository.call("python", "-c", hurried, "off").stderr
    planted = repository.workspace / "new/.git/hooks/post-commit"
    assert is_put_back(repository) and planted.exists()
    assert str(planted) in repository.ctl("gc").stderr and not planted.exists()
    wrapper.send_signal(signal.SIGCONT)


def test_a_live_run_whose_record_is_deleted_keeps_its_baseline(repository):
    wrapper, _ = start(repository, HOOKS)
    repository.shell('rm "$AGENT_RUN_HOME"/v1/*/live/*')
    run(repository, ":")
    assert repository.state_file("baselines/*.baseline")
    wrapper.terminate()
    wrapper.communicate()


def test_each_attempt_starts_clean_and_a_timeout_is_no_exception(repository):
    script = f"{PLANT} test ! -e .git/hooks/post-commit; {HOOKS}; test $AGENT_RUN_ATTEMPT = 2; sleep 100"
    done = repository.run_shell(script, *LANDLOCK, "--restart", "on-crash", "--timeout", "3")
    assert done.returncode == 124 and is_put_back(repository) and len(events(repository)) == 2


@pytest.mark.parametrize("options", [(), ("--snapshot",)])
def test_a_killed_supervisor_needs_no_agent_ctl(repository, options):
    wrapper, _ = start(repository, HOOKS, *options)
    wrapper.kill()
    assert "taken back" in wrapper.communicate()[1] and is_put_back(repository)
    assert repository.types()[-3:] == ["protected-path-changed", "lost", "ended"]


def test_a_job_that_is_killed_half_way_is_finished_by_the_next(repository):
    wrapper, _ = start(repository, HOOKS)
    (standby,) = [
        pid for pid in children(wrapper.pid) if b"standby" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    os.kill(standby, signal.SIGKILL)
    wrapper.kill()
    wrapper.communicate()
    dying = """if 1:
        import os
        from agent_run._cli.ctl.main import main
        rename = os.rename
        os.rename = lambda *arguments, **more: (rename(*arguments, **more), os._exit(9))
        main()"""
    deaths = 0
    while deaths < 4 and repository.call("python", "-c", dying, "ps").returncode == 9:
        deaths += 1
    assert deaths == 4 and repository.ps() == [] and is_put_back(repository)
    assert len(kept(repository)) == 2 and not list(repository.workspace.rglob(".agent-run-*"))


def test_a_sandbox_that_closes_or_loses_its_caller(repository):
    opening = f"""
        box = agent_run.Sandbox(grants=["workspace_rw", "subprocess"], isolation="landlock").__enter__()
        assert box.exec(["sh", "-c", {PLANT + HOOKS!r}]).exit_code == 0
    """
    said = repository.start_caller(opening + "    box.close()").communicate()[1]
    assert is_put_back(repository) and "taken back" in said, said
    repository.start_caller(opening + "    os.kill(os.getpid(), 9)").communicate()
    wait_until(lambda: len(events(repository)) == 2)
    assert is_put_back(repository)


def test_a_persons_edit_is_kept(repository):
    wrapper, _ = start(repository, ":")
    repository.shell("echo '# mine' >>.git/hooks/pre-commit")
    wrapper.terminate()
    assert "may be your own" in wrapper.communicate()[1] and is_put_back(repository)
    repository.shell(f"sh -e {events(repository)[0]['kept_in']}/README; test -x .git/hooks/pre-commit")
    assert repository.shell("cat .git/hooks/pre-commit") == OWN_HOOK + "# mine\n"


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_runs_do_not_put_back_each_others_hooks(repository, order):
    plants = (
        f"{HOOKS}; plant x; git config core.fsmonitor ./x; git init -q new; plant new/.git/hooks/post-commit"
    )
    runs = [start(repository, plants)[1], start(repository, ":")[1]]
    for index in order:
        succeeded(repository.ctl("kill", runs[index]["id"]))
        assert is_put_back(repository)
    assert not git_runs_a_plant(repository) and not git_runs_a_plant(repository, "new")


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_undo_brings_no_plant_back(repository, is_killed):
    script = f"{HOOKS}; echo b >a; git config pull.ff only; git config alias.x '!x'; git commit -qnam work"
    if is_killed:
        succeeded(repository.ctl("kill", start(repository, script, "--snapshot")[1]["id"]))
    else:
        run(repository, script, "--snapshot")
    run_id = events(repository)[0]["run"]
    assert "post-commit" not in succeeded(repository.ctl("diff", run_id, ".git/hooks"))
    succeeded(repository.ctl("undo", run_id))
    assert repository.shell("git log --format=%s; cat a") == "first\na\n"
    assert is_put_back(repository) and len(kept(repository)) == 3


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a small disk")
def test_on_a_full_disk_the_plant_goes_and_gc_does_the_rest(me):
    script = """mount -t tmpfs -o size=4m none . ; cd "$PWD"; git init -q w; cd w
        export AGENT_RUN_HOME=$PWD/../state
        echo own >.git/hooks/pre-commit
        agent-run --isolation landlock --grant workspace_rw,subprocess -- sh -c \
            'echo planted >.git/hooks/pre-commit; cat /dev/zero >filler; :'
        ! grep -r planted .git/hooks || exit 1
        rm filler; agent-ctl gc >&2; cat .git/hooks/pre-commit
        grep -rh '^planted$' ../state/v1/*/set-aside .git"""
    done = me.call("unshare", "--mount", "sh", "-ec", script)
    assert succeeded(done) == "own\nplanted\n" and "run agent-ctl gc" in done.stderr
