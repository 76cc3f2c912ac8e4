"""What has been released: names, parameters, flags, JSON keys and exit statuses. These lists only grow."""

import contextlib
import inspect
import json
import re

import pytest

from support.account import succeeded, wait_until
from support.agents import agent
from support.fleet import NATS_SERVER, Broker, Machine

_LAUNCH = "command, *, input=None, on_output=None, max_output=10 << 20, **options"
_HANDLE = {"stop": "self, *, grace=None, reason=None", "kill": "self, *, reason=None"}
_HANDLE |= {"pause": "self", "unpause": "self"}
_SANDBOX = _HANDLE | {
    "attach": "run_id",
    "exec": "self, command, *, timeout=None, input=None, env=None, cwd=None, on_output=None, "
    "max_output=10 << 20",
    "read_file": "self, path, *, max_bytes=256 << 20",
    "write_file": "self, path, content",
    "close": "self",
}
_SWITCH = {
    "off": "*, reason=None, agent=None, tenant=None, drain=False",
    "on": "*, reason=None, agent=None, tenant=None",
    "state": "*, agent=None, tenant=None",
}
PLAIN_CALLS = {
    "agent_run:run": _LAUNCH,
    "agent_run:start": _LAUNCH,
    "agent_run:Run.wait": "self, timeout=None",
    "agent_run:Sandbox": "*, idle_timeout=None, **options",
    "agent_run:AsyncSandbox": "*, idle_timeout=None, **options",
    **{f"agent_run:Run.{name}": parameters for name, parameters in _HANDLE.items()},
    **{f"agent_run:Sandbox.{name}": parameters for name, parameters in _SANDBOX.items()},
    **{f"agent_run.switch:{name}": parameters for name, parameters in _SWITCH.items()},
    "agent_run.guest:should_stop": "",
    "agent_run.guest:heartbeat": "",
    "agent_run.guest:report": "*, turns=0, tokens=0, usd=0, requests=0, errors=0",
    "agent_run.guest:checkpoint": "state",
    "agent_run.guest:last_checkpoint": "",
    "agent_run.guest:effect": "name, *, tier=2, key=None, compensate=None, detail=None, residue=None, "
    "check=None",
    "agent_run.guest:claim": "name, *, release",
    "agent_run.guest:unclaim": "name",
    "agent_run.guest:defer": "name, *, command, key=None",
    "agent_run.guest:delegate": "command, *, stdin=0, stdout=1, stderr=2, **options",
    "agent_run.guest:SubAgent.wait": "self",
    "agent_run.guest:SubAgent.kill": "self",
}
AWAITED_CALLS = {
    "agent_run:arun": _LAUNCH,
    "agent_run:astart": _LAUNCH,
    "agent_run:AsyncRun.wait": "self",
    **{f"agent_run:AsyncRun.{name}": parameters for name, parameters in _HANDLE.items()},
    **{f"agent_run:AsyncSandbox.{name}": parameters for name, parameters in _SANDBOX.items()},
    **{f"agent_run.switch:a{name}": parameters for name, parameters in _SWITCH.items()},
}
_ERRORS = "Error LaunchError PolicyError Unenforceable SwitchedOff Revoked SandboxClosed"
NAMES = {
    "agent_run": "run start arun astart Run AsyncRun Sandbox AsyncSandbox Result Chunk Options switch "
    + _ERRORS,
    "agent_run.switch": "off on state aoff aon astate",
    "agent_run.errors": _ERRORS,
    "agent_run.guest": "should_stop heartbeat report checkpoint last_checkpoint effect claim unclaim defer "
    "delegate Effect SubAgent Refused UnknownEffect StopRequested",
}
OPTIONS = (
    "grants profile workspace hide env name agent tenant timeout memory pids cpus grace restart max_restarts "
    "backoff detach isolation strict token publish budget on_stop lease health_cmd health_interval "
    "max_concurrent allow_irreversible breaker_failures breaker_cooldown"
)

# A flag that takes a value ends in `=`.
_VIEW = "--grant= --profile= --workspace= --hide= --isolation= --token="
_RUN = (
    f"{_VIEW} --env= --publish= --name= --agent= --tenant= --timeout= --memory= --pids= --cpus= --budget= "
    "--lease= --health-cmd= --health-interval= --on-stop= --grace= --strict"
)
_SELECT = "--all --agent= --tenant= --grant= --json"
_FLIP = "--agent= --tenant= --reason= --json"
_EVENTS = "--run= --type= --since= -f --follow --json"
_TERMS = "--grant= --workspace= --publish= --tenant= --timeout= --memory= --pids= --cpus= --budget= --ttl="
FLAGS = {
    "agent-run": f"{_RUN} --restart= --max-restarts= --backoff= --detach --dry-run --platform= --json",
    "agent-ctl ps": "-a --all --json",
    "agent-ctl show": "--json",
    "agent-ctl logs": "-f --follow",
    "agent-ctl attach": "",
    "agent-ctl wait": "--json",
    "agent-ctl stop": f"{_SELECT} --grace= --reason=",
    "agent-ctl kill": f"{_SELECT} --reason=",
    "agent-ctl pause": _SELECT,
    "agent-ctl unpause": _SELECT,
    "agent-ctl off": f"{_FLIP} --drain",
    "agent-ctl on": f"{_FLIP} --resume --fleet",
    "agent-ctl status": "--json",
    "agent-ctl resume": "--json",
    "agent-ctl effects": "--json",
    "agent-ctl approve": "--reason= --json",
    "agent-ctl deny": "--reason= --json",
    "agent-ctl resolve": "--json",
    "agent-ctl compensate": "--while-off --retry --json",
    "agent-ctl drill": "--json",
    "agent-ctl events": _EVENTS,
    "agent-ctl why": f"{_VIEW} --json",
    "agent-ctl doctor": "--isolation= --json",
    "agent-ctl profiles": "--json",
    "agent-ctl mcp": _RUN,
    "agent-ctl gc": "--older-than= --json",
    "agent-ctl dashboard": "--port= --allow-host=",
    "agent-ctl token mint": f"{_TERMS} --prices=",
    "agent-ctl token attenuate": f"{_TERMS} --no-grants",
    "agent-ctl token inspect": "--json",
    "agent-ctl token revoke": "--reason= --json",
    "agent-ctl fleet join": "--host= --lease= --creds= --nkey= --ca= --cert= --key= --no-relay",
    "agent-ctl fleet unit": "",
    "agent-ctl fleet off": f"{_FLIP} --drain --timeout=",
    "agent-ctl fleet on": f"{_FLIP} --timeout=",
    "agent-ctl fleet ps": "--timeout= --json",
    "agent-ctl fleet stop": f"{_SELECT} --host= --grace= --reason= --timeout=",
    "agent-ctl fleet events": f"{_EVENTS} --host=",
    "agent-ctl fleet forget": "",
}

RUN_KEYS = (
    "id name agent tenant command grants workspace isolation detached sandbox state grace_remaining outcome "
    "reason exit_code exit_status attempt cgroup parent token for_run spent supervisor_pid started ended "
    "usage"
)
EVENT_KEYS = "seq time type run code reason"
EFFECT_KEYS = (
    "id run attempt kind name key state time tier detail command residue result note approved_by receipt"
)
RECEIPT_KEYS = "effect action authorised_by result residue time run exit_code output spent"
FLIP_KEYS = "scope origin state toggle_id since actor reason"
STOP_KEYS = "stopped left problems"
PLAN_KEYS = (
    "command workspace name agent tenant timeout grace max_restarts backoff lease health_cmd max_concurrent "
    "restart environment grants budgets secrets on_stop isolation network subprocess mounts cwd home tmp "
    "cgroup limits missing warnings namespaces landlock_abi syscalls brokered listed proxy hosts "
    "forwarded published guest_socket guest_modules"
)


def has(found, keys):
    """An object has these keys, or each in a list that is not empty does. Returns it."""
    assert found, "there is nothing to look at"
    for one in found if isinstance(found, list) else [found]:
        assert set(keys.split()) - set(one) == set(), one
    return found


def mentions(text, word):
    return re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text)


def test_the_documented_names_import(me):
    me.check(f"""
        import importlib, importlib.metadata, importlib.util
        for module, names in {NAMES!r}.items():
            exec(f"from {{module}} import *", found := {{}})
            assert set(names.split()) <= set(found), (module, set(names.split()) - set(found))
        for name in ("pydantic_ai", "inspect", "deepagents", "openai_agents"):
            assert importlib.util.find_spec(f"agent_run.integrations.{{name}}"), name
        package = importlib.metadata.distribution("agent-run")
        assert importlib.util.find_spec(package.entry_points.select(group="inspect_ai")["agent_run"].module)
        extras = {{"fleet", "dashboard", "mcp", "pydantic-ai", "inspect", "deepagents", "openai-agents"}}
        assert extras <= set(package.metadata.get_all("Provides-Extra"))
        assert set({OPTIONS!r}.split()) <= agent_run.Options.__optional_keys__
        assert not agent_run.Options.__required_keys__
    """)


def test_errors_keep_their_bases(me):
    me.check(f"""
        from agent_run import errors, guest
        for name in {_ERRORS!r}.split():
            assert getattr(agent_run, name) is getattr(errors, name)
            assert name == "Error" or issubclass(getattr(errors, name), errors.LaunchError)
        assert issubclass(errors.LaunchError, errors.Error) and issubclass(errors.Error, Exception)
        assert issubclass(errors.Revoked, errors.SwitchedOff)
        assert issubclass(guest.UnknownEffect, guest.Refused) and issubclass(guest.Refused, Exception)
        assert issubclass(guest.StopRequested, SystemExit)
    """)


def test_calls_keep_their_parameters(me):
    described = me.check(f"""
        import inspect, pkgutil
        found = {{}}
        for name in {[*PLAIN_CALLS, *AWAITED_CALLS]!r}:
            call = pkgutil.resolve_name(name)
            found[name] = inspect.iscoroutinefunction(call), [
                [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
                for one in inspect.signature(call).parameters.values()
            ]
        print(json.dumps(found))
    """)
    for name, (is_awaited, parameters) in json.loads(described).items():
        assert is_awaited == (name in AWAITED_CALLS), name
        released = inspect.signature(eval(f"lambda {(PLAIN_CALLS | AWAITED_CALLS)[name]}: None")).parameters
        found = {one: (place, kind, default) for place, (one, kind, default) in enumerate(parameters)}
        for place, one in enumerate(released.values()):
            if one.kind is one.VAR_KEYWORD:
                assert parameters[-1][1] == "VAR_KEYWORD", name
                continue
            assert one.name in found, (name, one.name)
            place_now, kind, default = found.pop(one.name)
            assert kind == one.kind.name, (name, one.name)
            assert one.kind is one.KEYWORD_ONLY or place_now == place, (name, one.name)
            assert one.default is one.empty or default == repr(one.default), (name, one.name)
        required = [one for one, (_, kind, default) in found.items() if not (default or "VAR_" in kind)]
        assert required == [], name


def test_results_and_handles_keep_their_fields(me):
    me.check("""
        chunks = []
        run = agent_run.start(["sh", "-c", "echo out; echo err >&2; exit 3"], on_output=chunks.append)
        result = run.wait()
        assert isinstance(run, agent_run.Run) and isinstance(result, agent_run.Result)
        fields = {
            "outcome": "crashed", "code": "exit", "exit_code": 3, "stdout": b"out\\n", "stderr": b"err\\n",
            "truncated": False, "denials": [], "run_id": run.run_id,
        }
        assert {name: getattr(result, name) for name in fields} == fields and isinstance(result.reason, str)
        assert agent_run.Result(reason=result.reason, **fields) == result
        assert all(isinstance(chunk, agent_run.Chunk) for chunk in chunks)
        assert {chunk.stream: chunk for chunk in chunks} == {"stdout": b"out\\n", "stderr": b"err\\n"}

        with agent_run.Sandbox() as box:
            assert (box.cwd, box.run_id) == (os.getcwd(), box.exec(["true"]).run_id)

        async def main():
            run = await agent_run.astart(["true"])
            assert isinstance(run, agent_run.AsyncRun) and (await run.wait()).run_id == run.run_id
            async with agent_run.AsyncSandbox() as box:
                assert (box.cwd, box.run_id) == (os.getcwd(), (await box.exec(["true"])).run_id)

        asyncio.run(main())
    """)


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_takes_its_flags_and_its_help_names_them(me, command):
    """An unknown flag is refused even beside --help, so a mention in an example is not enough."""
    flags = FLAGS[command].split()
    given = [flag + "1" * flag.endswith("=") for flag in flags]
    text = succeeded(me.call(*command.split(), *given, "--help"))
    assert mentions(text, command.split()[-1])
    assert [flag for flag in flags if not mentions(text, flag.rstrip("="))] == []


@pytest.mark.parametrize("group", ["agent-ctl", "agent-ctl token", "agent-ctl fleet"])
def test_a_groups_help_names_its_commands(me, group):
    text = succeeded(me.call(*group.split(), "-h"))
    names = {command.removeprefix(group).split()[0] for command in FLAGS if command.startswith(f"{group} ")}
    assert names and [name for name in names if not mentions(text, name)] == []
    assert me.call(*group.split(), "--no-such-flag", "--help").returncode == 125


@pytest.mark.parametrize("program", ["agent-run", "agent-ctl"])
def test_a_program_gives_its_version(me, program):
    assert re.search(r"\d+\.\d+", succeeded(me.call(program, "--version")))


def test_json_of_runs_and_the_switch(me):
    runs = [me.detach("sleep", "100") for _ in range(3)]
    has(me.ps(), RUN_KEYS)
    has(me.show(runs[0]), RUN_KEYS)
    has(me.ctl_json("pause", runs[0]), "paused failed")
    has(me.ctl_json("unpause", runs[0]), "unpaused failed")
    has(me.ctl_json("stop", runs[0]), STOP_KEYS)
    has(me.ctl_json("kill", runs[1]), STOP_KEYS)
    has(me.ctl_json("off"), f"{FLIP_KEYS} {STOP_KEYS} reach")
    keys = "state switches live_runs reach breakers awaiting_approval claims_owed outbox_owed"
    status = has(me.ctl_json("status"), keys)
    has(status["switches"], FLIP_KEYS)
    has(status["reach"], "account host directory")
    ended = has(json.loads(me.ctl("wait", runs[0], "--json").stdout), RUN_KEYS)
    has(ended["usage"], "wall_seconds cpu_seconds peak_memory_bytes peak_pids")
    has(me.ctl_json("on", "--resume"), "scope state changed resumed failed receipts switches")
    has(me.ctl_json("resume", runs[0]), "resumed")
    has(me.ctl_json("gc"), "lost forgotten stray_files damaged_history")

    events = has(me.events(), EVENT_KEYS)
    for kind, keys in {
        "launched": "attempt name agent tenant command grants isolation cgroup missing warnings parent token "
        "for_run",
        "stop-requested": "actor mode grace",
        "user-killed": "actor attempt exit_code signal mode",
        "toggle-killed": "actor attempt exit_code signal toggle_id",
        "sandbox-toggled": "actor toggle_id state scope origin",
        "ended": "outcome attempt exit_code usage spent",
    }.items():
        has([event for event in events if event["type"] == kind], keys)


def test_json_of_effects(me):
    code = """
        try:
            with guest.effect("denied", tier=3):
                pass
        except guest.Refused:
            with guest.effect("approved", tier=3, compensate=["true"]):
                os._exit(1)
    """
    run = me.detach(*agent(code))
    for verb, name in (("deny", "denied"), ("approve", "approved")):
        waiting = wait_until(lambda name=name: [e for e in me.ctl_json("effects") if e["name"] == name])
        effect = has(waiting, EFFECT_KEYS)[0]["id"]
        has(me.ctl_json(verb, effect), EFFECT_KEYS)
    assert me.ctl("wait", run).returncode == 1
    has(me.ctl_json("resolve", effect, "done"), EFFECT_KEYS)
    has(me.ctl_json("compensate", run), RECEIPT_KEYS)
    has(has(me.ctl_json("effects", run), EFFECT_KEYS)[-1]["receipt"], RECEIPT_KEYS)


def test_json_of_plans_profiles_and_tokens(me):
    plan = has(json.loads(succeeded(me.run("--dry-run", "--json", "true"))), PLAN_KEYS)
    has(plan["mounts"], "path kind why content pins create")
    has(plan["syscalls"], "syscall verdict when")
    has(plan["limits"], "memory pids cpus")
    for_a_mac = json.loads(succeeded(me.run("--dry-run", "--json", "--platform=macos", "true")))
    has(has(for_a_mac, PLAN_KEYS)["seatbelt"], "profile parameters")
    for target in (me.outside, "example.com"):
        has(has(me.ctl_json("why", target), "target kind answers")["answers"], "access allowed reason fix")
    profiles = has(me.ctl_json("profiles"), "name grants description")
    names = {"readonly", "coding", "coding-online", "claude-code", "codex", "aider"}
    assert names <= {profile["name"] for profile in profiles}
    token = me.write(me.outside / "t", succeeded(me.ctl("token", "mint")))
    keys = "id status expires workspace tenant grants publish budgets ancestors"
    has(me.ctl_json("token", "inspect", token), keys)
    has(me.ctl_json("token", "revoke", token), f"token revoked {STOP_KEYS}")


def test_json_of_the_doctor(me):
    report = has(
        json.loads(me.ctl("doctor", "--json").stdout), "isolation landlock_abi missing warnings checks"
    )
    has(report["checks"], "name status reason fix")


@pytest.mark.thorough
def test_json_of_the_drill(me):
    report = has(json.loads(me.ctl("drill", "--json").stdout), "passed checks")
    has(report["checks"], "name passed seconds detail")


def test_json_of_the_fleet(me, tmp_path):
    if not NATS_SERVER:
        pytest.skip("nats-server is not installed")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((broker := Broker(tmp_path)).stop)
        alpha = cleanup.enter_context(contextlib.closing(Machine(me, "alpha"))).join(broker.url)
        run = alpha.detach("sleep", "100")

        def machines(*words):
            return has(has(alpha.ctl_json("fleet", *words), "confirmed machines")["machines"], "host status")

        has(has(machines("ps"), "switches runs")[0]["runs"], RUN_KEYS)
        has(machines("stop", run), STOP_KEYS)
        has(machines("off"), STOP_KEYS)
        machines("on")
        has(wait_until(alpha.fleet_events), f"{EVENT_KEYS} host")


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (0, ["true"]),
        (7, ["sh", "-c", "exit 7"]),
        (128 + 9, ["sh", "-c", "kill -9 $$"]),
        (124, ["--timeout=0.1", "sleep", "100"]),
        (125, ["--grant=no-such-grant", "true"]),
        (125, ["--no-such-flag", "true"]),
        (126, ["./not-executable"]),
        (127, ["no-such-program"]),
    ],
)
def test_exit_statuses(me, status, words):
    me.write("not-executable")
    assert me.run("--name=job", *words).returncode == status
    assert me.ctl("wait", "job").returncode == status  # with 125 there is no such run, which is bad input


@pytest.mark.parametrize("words", [("stop", "--all"), ("kill", "--all"), ("off",)])
def test_what_an_operator_ends_or_refuses_exits_123(me, words):
    wrapper, run = me.start_sleeper()
    succeeded(me.ctl(*words))
    assert wrapper.wait(60) == me.ctl("wait", run["id"]).returncode == 123
    assert me.run("true").returncode == (123 if words == ("off",) else 0)
