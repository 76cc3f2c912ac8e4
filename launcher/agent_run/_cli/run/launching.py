"""What agent-run does with its options."""

import _socket
import functools
import os
import signal

from msgspec.structs import replace

from agent_run._cli import streams
from agent_run._cli.flags import FLAGS, Values
from agent_run._policy.options import OPTIONS
from agent_run._policy.policy import Policy
from agent_run._policy.values import parse_text
from agent_run._sandbox.host.files import current_directory
from agent_run._sandbox.host.installation import data_directory
from agent_run._sandbox.posix.starting import close_all_but
from agent_run._sandbox.system import caller
from agent_run._sandbox.system.spawning import Spawner
from agent_run._state.store import Store
from agent_run._supervisor.admission import admitted, resolve
from agent_run._supervisor.frontends.base import Frontend
from agent_run._supervisor.frontends.foreground import Foreground
from agent_run._supervisor.request import LaunchRequest
from agent_run._supervisor.signals import WrapperSignals
from agent_run._supervisor.supervisor import Supervisor
from agent_run.errors import LAUNCHER_FAILED, PolicyError

_say = functools.partial(streams.complain, "agent-run")


def request_from(values: Values, command: list[str]) -> LaunchRequest:
    options, token = {name: value for name, value in values.items() if name in OPTIONS}, None
    if "token" in options:
        from agent_run._sandbox.host import token_file

        token = token_file.presented(parse_text(options.pop("token"), "--token"))
    here = LaunchRequest(cwd=current_directory(), environment=dict(os.environ), umask=caller.umask())
    return replace(here, command=command, options=options, are_flags=True, token=token)


def launch(values: Values, command: list[str], spawner: Spawner | None) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if inherited as ignored, children could not be waited for
    for name in ("json", "platform"):
        if name in values and "dry_run" not in values:
            raise PolicyError(f"{FLAGS[name].flag} only changes what --dry-run prints. Add: --dry-run")
    request, store = request_from(values, command), Store(warn=_say)
    policy, _ = resolve(request, store, is_preview="dry_run" in values)
    if policy.tty and not policy.detach:
        fix = "Add --detach, or leave it out: in the foreground a run has a terminal if you do"
        raise PolicyError(f"--tty is for a run in the background. {fix}")
    if "dry_run" in values:
        from agent_run._cli.run.dry_run import print_plan

        platform = values["platform"].strip().lower() if "platform" in values else None
        print_plan(policy, request, store, platform, as_json="json" in values)
        return 0
    if not policy.restart and ("max_restarts" in values or "backoff" in values):
        _say("--max-restarts and --backoff do nothing without: --restart on-crash")
    if not policy.snapshot and "snapshot" not in values and {"snapshot_skip", "snapshot_max"} & set(values):
        _say("--snapshot-skip and --snapshot-max do nothing without: --snapshot")
    for name in values.get("env", ()):
        if "=" not in name and name not in os.environ:
            _say(f"--env {name}: it is not set here, so the run will not have it either")
    if not (policy.entrypoint or policy.has_proxy or policy.has("network")):
        _hint_at_profile(policy.command[0])
    caller.check_host()
    passed = _take_descriptors(policy)
    if not policy.detach:
        return _supervise(request, policy, store, spawner or Spawner(), Foreground(), passed)
    if spawner:
        spawner.close()  # it must be the child of the process that supervises
    return _detach(request, policy, store, passed)


def _take_descriptors(policy: Policy) -> tuple[int, ...]:
    """Those that the command line names, as a shell does for <(...)."""
    words = [*policy.command, *(value for _, value in policy.env if value)]
    if not any("/fd/" in word for word in words):
        return ()
    from agent_run._supervisor import descriptors

    return descriptors.take(words, _say)


def _hint_at_profile(program: str) -> None:
    """An agent that can reach no model will fail, and say nothing of why."""
    name = os.path.basename(program)
    if os.path.exists(f"{data_directory('profiles')}/guarded-{name}.toml"):
        _say(f"{name} can reach no model in this run. To set it up, use: agent-run --profile guarded-{name}")


def _supervise(
    request: LaunchRequest,
    policy: Policy,
    store: Store,
    spawner: Spawner,
    frontend: Frontend,
    passed: tuple[int, ...],
) -> int:
    frontend.descriptors = passed
    signals, cause = WrapperSignals(), None
    store.history.report_to(frontend.say)
    try:
        with admitted(request, policy, None, store, spawner) as run:
            signals.connect(run, frontend)
            supervisor = Supervisor(run, frontend)
            cause = supervisor.run()
    finally:
        spawner.close()
        signals.release()
        try:
            if cause:
                supervisor.wait_for_followups()
        finally:
            frontend.close()
    if cause.outcome == "user-killed" and cause.exit_status == 128 + signal.SIGINT:
        signals.pass_interrupt_to_shell()
    return cause.exit_status


def _detach(request: LaunchRequest, policy: Policy, store: Store, passed: tuple[int, ...]) -> int:
    """The child supervises. The parent stays until the command has started, or has been refused."""
    from agent_run._supervisor.frontends.detached import Detached

    # Not a pipe: on macOS, a poll for input on its writing end need not tell that the reader has gone.
    reader, writer = (end.detach() for end in _socket.socketpair())
    child = os.fork()
    if child == 0:
        os.setsid()
        close_all_but(writer, *passed)
        return _supervise(request, policy, store, Spawner(), Detached(store, writer), passed)
    os.close(writer)
    try:
        run_id = os.read(reader, 64)
    except KeyboardInterrupt:  # during a snapshot, say. The child is out of the terminal's reach
        os.kill(child, signal.SIGTERM)
        raise
    if run_id:
        streams.output_is_only_a_receipt()
        streams.write(run_id + b"\n")
        return 0
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status > 0:
        return status
    _say("the supervisor died before the command started. See: agent-ctl events")
    return LAUNCHER_FAILED
