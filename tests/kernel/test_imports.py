"""A command loads the code of a feature only when it uses that feature."""

import pytest

from support.account import SECRET, succeeded

# Prints the modules that a command has loaded by the time it exits.
WATCHED = """
import os, sys
from agent_run._cli.{}.main import main
leave = os._exit
os._exit = lambda status: (print(*sys.modules, flush=True), leave(status))
main()
"""

FEATURES = {
    "agent_run._supervisor.proxy.handle": ("--grant", "network:example.com"),
    "agent_run._policy.routes": ("--grant", "secret:OPENAI_API_KEY"),
    "agent_run._policy.budgets": ("--budget", "turns=5"),
    "agent_run._policy.profile": ("--profile", "readonly"),
    "agent_run._state.homes": ("--home", "project"),
    "agent_run._supervisor.tracing.handle": ("--trace",),
    "agent_run._sandbox.linux.traced_filter": ("--trace",),
    "agent_run._supervisor.health": ("--health-cmd", "true"),
    "agent_run._supervisor.standby": ("--on-stop", "/bin/true"),
    "agent_run._sandbox.host.hide_patterns": ("--hide", "*.pem"),
    "agent_run._sandbox.landlock.planner": ("--isolation", "landlock"),
}
NEVER_IN_A_PLAIN_LAUNCH = (
    "agent_run._control", "agent_run._remote", "agent_run._api", "agent_run._supervisor.guest_socket",
    "agent_run._supervisor.worker", "agent_run._state.history.ledger", "agent_run._state.tokens",
    "agent_run._sandbox.seatbelt", "click", "asyncio", "h11", "pymacaroons", "json", "hmac", "inspect",
    "agent_run._sandbox.host.git.git_commands", "agent_run._state.protected", "agent_run._state.standing",
    "agent_run._state.live.spending", "agent_run._supervisor.budget_watch",
)  # fmt: skip


def loaded_by(me, command, *arguments):
    done = me.call("python", "-c", WATCHED.format(command), *arguments, env={"OPENAI_API_KEY": SECRET})
    return set(succeeded(done).split())


def test_a_plain_launch_loads_no_feature(me):
    loaded = loaded_by(me, "run", "--", "true")
    assert "agent_run._supervisor.supervisor" in loaded
    assert loaded & {*FEATURES, *NEVER_IN_A_PLAIN_LAUNCH} == set()


@pytest.mark.parametrize("module", FEATURES)
def test_an_option_loads_its_feature(me, module):
    assert module in loaded_by(me, "run", *FEATURES[module], "--", "true")


def test_repairs_are_loaded_only_when_a_protected_path_has_changed(me):
    me.shell("git init -q")
    writing, repairs = ("--grant", "workspace_rw", "--isolation"), "agent_run._state.protected.repairs"
    assert "agent_run._state.protected" not in loaded_by(me, "run", *writing, "namespaces", "true")
    assert repairs not in loaded_by(me, "run", *writing, "landlock", "touch", "plain")
    assert repairs in loaded_by(me, "run", *writing, "landlock", "touch", ".git/hooks/update")


def test_off_loads_nothing_that_starts_or_resumes_a_run(me):
    succeeded(me.ctl("budget", "set", "usd=1/1d"))
    me.detach("--", "sleep", "60")
    loaded = loaded_by(me, "ctl", "off")
    assert me.ps() == [] and "agent_run._control.switching" in loaded
    unneeded = (
        "_supervisor",
        "_remote",
        "_api",
        "_sandbox.backend",
        "_control.resuming",
        "_control.followups",
        "_state.standing",
    )
    assert loaded & {"asyncio", *(f"agent_run.{name}" for name in unneeded)} == set()


# Prints the modules that are loaded when the switch is written.
AT_THE_SWITCH = """
import os, sys
from agent_run._cli.ctl.main import main
write = os.pwrite
def watched(descriptor, data, offset):
    if b'"off"' in data:
        print(*sys.modules, flush=True)
        os.pwrite = write
    return write(descriptor, data, offset)
os.pwrite = watched
main()
"""


def test_off_writes_the_switch_before_it_loads_what_kills_and_logs(me):
    me.detach("--", "sleep", "60")
    done = me.call("python", "-c", AT_THE_SWITCH, "off", "--reason", "at once")
    loaded = set(succeeded(done).splitlines()[0].split())
    assert me.ps() == [] and "agent_run._state.switch" in loaded
    later = ("_control.switching", "_control.lookup", "_state.actions", "_state.live", "_sandbox.linux.tree")
    assert loaded & {"click", "json", "sqlite3", *(f"agent_run.{name}" for name in later)} == set()


def test_status_loads_only_what_it_reports_on(me):
    succeeded(me.run("--", "true"))
    loaded = loaded_by(me, "ctl", "status")
    unneeded = ("_control.switching", "_control.lookup", "_policy.hosts", "_state.membership")
    assert "agent_run._state.history.ledger" in loaded
    assert loaded & {"click", "json", "inspect", *(f"agent_run.{name}" for name in unneeded)} == set()


def test_the_spawner_and_both_inits_load_nothing_slow(me):
    code = "import sys; sys.path.append(sys.argv[1]); from agent_run import _startup"
    code += "; _startup.use_plain_modules(); import agent_run._sandbox.spawner"
    code += ", agent_run._sandbox.landlock.init; print(*sys.modules)"
    (packages,) = me.venv.glob("lib/python3.??/site-packages")
    loaded = set(succeeded(me.call("python", "-ISc", code, packages)).split())
    assert "agent_run._sandbox.namespaces.init" in loaded
    assert (
        loaded
        & {"typing", "re", "socket", "msgspec", "threading", "contextlib", "array", "enum", "functools"}
        == set()
    )
