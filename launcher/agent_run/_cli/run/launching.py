"""What agent-run does with its options."""

from __future__ import annotations

import os
import signal

from agent_run._cli.entry import complain
from agent_run._policy.options import Values, spell
from agent_run._policy.policy import Policy
from agent_run._policy.settings import KEYS, parse_settings, parse_text
from agent_run._sandbox.host import installation
from agent_run._sandbox.host.resolve import check_secrets, current_directory
from agent_run._sandbox.posix.starting import close_all_but
from agent_run._sandbox.system.spawning import Spawner
from agent_run._state.history.history import History
from agent_run._state.store import Store
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.frontends.foreground import Foreground
from agent_run._supervisor.launch import admitted, policy_for
from agent_run._supervisor.signals import WrapperSignals
from agent_run.errors import LAUNCHER_FAILED, PolicyError


def policy_from(values: Values, command: list[str]) -> Policy:
    flags = parse_settings({key: value for key, value in values.items() if key in KEYS}, spell)
    profile = parse_text(values["profile"], "--profile") if "profile" in values else None
    return policy_for(flags, profile, token_of(values), command, current_directory(), Store())


def token_of(values: Values) -> tuple[str, str | None] | None:
    if "token" not in values:
        return None
    from agent_run._sandbox.host import token_file

    return token_file.presented(parse_text(values["token"], "--token"))


def launch(values: Values, command: list[str], spawner: Spawner | None) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if inherited as ignored, children could not be waited for
    _check_mode(values)
    policy, state = policy_from(values, command), Store()
    installation.forget_importing_from(policy.writable)
    if "dry_run" in values:
        from agent_run._cli.run.dry_run import print_plan

        check_secrets(policy)
        platform = str(values["platform"]).strip().lower() if "platform" in values else None
        print_plan(policy, state, platform, as_json="json" in values)
        return 0
    if not policy.restart and ("max_restarts" in values or "backoff" in values):
        complain("agent-run", "--max-restarts and --backoff do nothing without: --restart on-crash")
    asked_for = values.get("env")
    for name in asked_for if isinstance(asked_for, tuple) else ():
        if "=" not in name and name not in os.environ:
            complain("agent-run", f"--env {name}: it is not set here, so the run will not have it either")
    if not policy.detach:
        return _supervise(policy, state, spawner or Spawner(), Foreground())
    if spawner:
        spawner.close()  # it must be the child of the process that supervises
    return _detach(policy, state)


def _check_mode(values: Values) -> None:
    for key in ("json", "platform"):
        if key in values and "dry_run" not in values:
            raise PolicyError(f"{spell(key)} only changes what --dry-run prints. Add: --dry-run")


def _supervise(policy: Policy, state: Store, spawner: Spawner, frontend: Frontend) -> int:
    signals = WrapperSignals()
    journal = History(state.path, frontend.say)
    cause = None
    try:
        with admitted(policy, dict(os.environ), state, journal, spawner, frontend) as supervisor:
            signals.connect(supervisor, frontend)
            cause = supervisor.run()
    finally:
        spawner.close()
        signals.release()
        try:
            if cause:
                supervisor.see_debts_settled()
        finally:
            frontend.close()
    if cause.outcome == "user-killed" and cause.exit_status == 128 + signal.SIGINT:
        signals.pass_interrupt_to_shell()
    return cause.exit_status


def _detach(policy: Policy, state: Store) -> int:
    """The child supervises. The parent stays until the command has started, or has been refused."""
    from agent_run._supervisor.frontends.detached import Detached

    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        os.setsid()
        close_all_but(writer)
        return _supervise(policy, state, Spawner(), Detached(state, writer))
    os.close(writer)
    if run_id := os.read(reader, 64):
        print(run_id.decode())
        return 0
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status > 0:
        return status
    complain("agent-run", "the supervisor died before the command started. See: agent-ctl events")
    return LAUNCHER_FAILED
