"""Every transition of a run: (state, input, time) -> (state, actions).

Invariants:
- Once `cause` is set, no command is released again.
- A cooperative attempt gets no signal during an effect. The kill at the end of the grace is unconditional.
- A released attempt logs exactly one ending, and only after `Gone`.
- The last thing logged is `ended`, or `launch-refused` for a run that never began.
"""

from typing import Any

from msgspec.structs import replace

from agent_run import errors
from agent_run._policy.lifecycle import model as m
from agent_run._policy.lifecycle.model import ENDINGS, Action, Cause, Gone, Lifecycle, Log, Stop
from agent_run._text import duration, plural

Step = tuple[Lifecycle, list[Action]]

WAITING = ("queued", "backoff")  # the phases with no sandbox
_SIGINT, _SIGKILL, _SIGTERM = 2, 9, 15
_LEAST_TIME_TO_ANSWER_CTRL_C = 5.0  # seconds
HEALTHY_SECONDS = 60.0
MAX_DELAY_SECONDS = 300.0
JITTER = 0.2


def step(state: Lifecycle, happened: m.Input, now: float) -> Step:
    if state.phase == "ended":
        return state, []
    match happened:
        case m.Ready():
            return _open_gate(replace(state, at_gate=state.phase == "starting"), now)
        case Stop():
            return _stop(state, happened, now)
        case m.Drain(cause):
            return (state, []) if state.released else _stop(state, Stop(cause), now)
        case m.Pause():
            return (replace(state, paused_at=now) if state.paused_at is None else state), []
        case m.Unpause():
            return _unpause(state, now)
        case m.Admit() if state.phase == "queued":
            return replace(state, phase="starting"), [m.Spawn(state.attempt + 1)]
        case m.Admit():
            return state, []
        case m.GuestActivity():
            return _on_guest_activity(state, happened, now), []
        case m.Tick():
            return _tick(state, now)
        case Gone():
            return (state, []) if state.phase in WAITING else _gone(state, happened, now)


def next_deadline(state: Lifecycle) -> float | None:
    """When `Tick` next has something to do. None: sleep until something happens."""
    if state.phase == "grace":
        if state.signal_due and not state.effects:
            return min(state.signal_due[0], state.kill_at or 0)
        return state.kill_at
    if state.phase in ("killing", "ended") or state.paused_at is not None:
        return None
    times = (state.timeout_at, state.restart_at, state.lease_at)
    return min((at for at in times if at is not None), default=None)


def _on_guest_activity(state: Lifecycle, news: m.GuestActivity, now: float) -> Lifecycle:
    """One that first speaks after a stop has had its signal, or is about to."""
    if not state.released:
        return state
    if news.awaits_approval:
        state = replace(state, lease_at=None)
    elif news.is_heartbeat or state.awaits_approval:
        state = replace(state, lease_at=_lease_from(state.paused_at or now, state))
    # A sandbox's commands heed no flag just because its caller does. Only its effects are worth waiting for.
    is_worth_warning = state.cause is None and (news.is_from_inside or news.effects > news.by_rule)
    state = replace(state, is_cooperative=state.is_cooperative or is_worth_warning)
    return replace(state, effects=news.effects, awaits_approval=news.awaits_approval)


def _lease_from(now: float, state: Lifecycle) -> float | None:
    return None if state.rules.lease is None else now + state.rules.lease


def _log(kind: str, cause: Cause, **fields: Any) -> Log:
    optional = {"actor": cause.actor, "mode": cause.mode, "toggle_id": cause.toggle_id}
    return Log(kind, cause.code, cause.reason, {k: v for k, v in optional.items() if v} | fields)


def _open_gate(state: Lifecycle, now: float) -> Step:
    if not state.at_gate or state.paused_at is not None:
        return state, []
    if state.timeout_at is None and state.rules.timeout is not None:
        state = replace(state, timeout_at=now + state.rules.timeout)
    attempt, state = state.attempt + 1, replace(state, lease_at=_lease_from(now, state), exit_code=None)
    state = replace(state, phase="running", attempt=attempt, released=True, at_gate=False, released_at=now)
    return state, [Log("launched", None, f"attempt {attempt} started", {"attempt": attempt}), m.Release()]


def _unpause(state: Lifecycle, now: float) -> Step:
    if state.paused_at is None:
        return state, []
    paused_for = now - state.paused_at

    def later(at: float | None) -> float | None:
        return None if at is None else at + paused_for

    state = replace(state, timeout_at=later(state.timeout_at), lease_at=later(state.lease_at))
    return _open_gate(replace(state, paused_at=None, released_at=state.released_at + paused_for), now)


def _tick(state: Lifecycle, now: float) -> Step:
    deadline = next_deadline(state)
    if deadline is None or now < deadline:
        return state, []
    if state.phase == "grace":
        if state.signal_due and now < (state.kill_at or 0):
            return replace(state, signal_due=None), [m.Signal(state.signal_due[1])]
        return replace(state, phase="killing", kill_at=None), [m.Kill()]
    for code, due, reason in (
        ("timeout", state.timeout_at, f"the timeout of {duration(state.rules.timeout or 0)} ran out"),
        ("lease", state.lease_at, f"it sent no heartbeat for {duration(state.rules.lease or 0)}"),
    ):
        if due is not None and now >= due:
            cause = Cause("limit-exceeded", code, reason, errors.LIMIT_EXCEEDED)
            return _stop(state, Stop(cause, now + state.rules.grace, _SIGTERM), now)
    return replace(state, phase="starting", restart_at=None), [m.Spawn(state.attempt + 1)]


def _stronger(old: Cause | None, new: Cause) -> Cause:
    if old is None or ENDINGS.index(new.outcome) < ENDINGS.index(old.outcome):
        return new
    return new if (old.outcome, old.mode, new.mode) == (new.outcome, "clean", "emergency") else old


def stop_requested(stop: Stop, now: float) -> Log:
    grace = 0 if stop.kill_at is None else round(max(0, stop.kill_at - now), 1)
    return _log("stop-requested", stop.cause, grace=grace)


def _stop(state: Lifecycle, stop: Stop, now: float) -> Step:
    cause = _stronger(state.cause, stop.cause)
    is_news = cause != state.cause and cause.outcome in ("user-killed", "limit-exceeded")
    logs: list[Action] = [stop_requested(stop, now)] if is_news else []
    state = replace(state, cause=cause, at_gate=False)
    if state.phase in WAITING:
        return _end_between_attempts(state, cause, logs)
    if state.phase == "killing":
        return state, logs
    # A grace would thaw it, and only whoever stops it by hand may lift a pause.
    is_held = state.paused_at is not None and state.phase == "running" and stop.cause.code == "budget"
    if stop.kill_at is None or not state.released or is_held:
        return replace(state, phase="killing", kill_at=None), [m.Kill(), *logs]
    if state.kill_at is not None:
        return replace(state, kill_at=min(state.kill_at, stop.kill_at)), logs
    state = replace(state, phase="grace", kill_at=stop.kill_at)
    if state.is_cooperative:
        due = ((now + stop.kill_at) / 2, stop.signal or _SIGTERM)
        return replace(state, signal_due=due), [m.NotifyGuest(), *logs]
    return state, [*([] if stop.signal is None else [m.Signal(stop.signal)]), *logs]


def _gone(state: Lifecycle, gone: Gone, now: float) -> Step:
    if not state.released:
        return _never_released(state, gone)
    cause = _stronger(state.cause, _interruption(state, gone, now) or own_ending(gone))
    state = replace(state, released=False, kill_at=None, exit_code=gone.exit_code, lease_at=None)
    state = replace(state, is_cooperative=False, effects=0, awaits_approval=False, signal_due=None)
    ending = _log(cause.outcome, cause, attempt=state.attempt, exit_code=gone.exit_code, signal=gone.signal)
    if cause.outcome != "crashed" or state.cause or gone.failure or not state.rules.restart:
        return _end(state, cause, [ending])
    was_healthy = (state.paused_at or now) - state.released_at >= HEALTHY_SECONDS
    failures = 1 if was_healthy else state.failures + 1
    if failures > state.rules.max_restarts:
        reason = f"gave up after {plural(failures - 1, 'restart')}: {cause.reason}"
        gave_up = Log("gave-up", "max-restarts", reason, {"attempt": state.attempt})
        return _end(state, cause, [ending, gave_up])
    if gone.blocked:
        return _end_between_attempts(state, gone.blocked, [ending])
    delay = restart_delay(state.rules.backoff, failures, gone.jitter)
    reason = f"{cause.reason}; restart {failures} of {state.rules.max_restarts} in {duration(delay)}"
    fields = {"attempt": state.attempt + 1, "delay": round(delay, 3)}
    state = replace(state, phase="backoff", failures=failures, restart_at=now + delay)
    return state, [ending, Log("restart-scheduled", cause.code, reason, fields)]


def _interruption(state: Lifecycle, gone: Gone, now: float) -> Cause | None:
    """A failure soon after a Ctrl-C is the answer to it, whatever the status. Much later, only 130 is.

    Status 0 counts too if the run has used the guest socket, or its outbox would be sent.
    """
    if gone.interrupted_at is None or gone.failure or gone.exit_code is None:
        return None
    if gone.exit_code == 0 and not state.is_cooperative:
        return None
    is_soon = now - gone.interrupted_at <= max(state.rules.grace, _LEAST_TIME_TO_ANSWER_CTRL_C)
    if not is_soon and gone.exit_code != 128 + _SIGINT:
        return None
    return Cause("user-killed", "interrupt", "interrupted with Ctrl-C", gone.exit_code, mode="clean")


def own_ending(gone: Gone) -> Cause:
    """What the attempt's end means if nobody asked for it."""
    if gone.failure:
        return gone.failure
    code = gone.exit_code
    if gone.out_of_memory:
        reason = "the run ran out of memory and the kernel killed it. Raise --memory"
        return Cause("crashed", "oom", reason, code or 128 + _SIGKILL)
    if code is None:
        return Cause("crashed", "launcher-failed", "the sandbox ended unexpectedly", errors.LAUNCHER_FAILED)
    if gone.signal:
        return Cause("crashed", "signal", f"the command died of signal {gone.signal}", code)
    return Cause("crashed" if code else "exited", "exit", f"the command exited with status {code}", code)


def _never_released(state: Lifecycle, gone: Gone) -> Step:
    cause = state.cause or own_ending(Gone(failure=gone.failure))
    if state.attempt > 0 or state.is_known:
        return _end_between_attempts(state, cause, [])
    if cause.outcome in ("revoked", "toggle-killed", "crashed"):
        return replace(state, phase="ended", cause=cause), [_log("launch-refused", cause)]
    state = replace(state, attempt=1)
    return _end(state, cause, [_log(cause.outcome, cause, attempt=1, exit_code=None, signal=None)])


def _end_between_attempts(state: Lifecycle, cause: Cause, logs: list[Action]) -> Step:
    """The last attempt has its ending already; only the run needs one."""
    if cause.outcome == "toggle-killed":
        logs = [*logs, _log("parked", cause, attempt=state.attempt + 1)]
    return _end(state, cause, logs)


def _end(state: Lifecycle, cause: Cause, logs: list[Action]) -> Step:
    state = replace(state, phase="ended", cause=cause, restart_at=None)
    return state, [*logs, closing_log(state)]


def closing_log(state: Lifecycle) -> Log:
    assert state.cause is not None
    fields = {"outcome": state.cause.outcome, "attempt": state.attempt, "exit_code": state.exit_code}
    return _log("ended", state.cause, **fields)


def restart_delay(backoff: float, failures: int, jitter: float) -> float:
    """Doubles with each failure. `jitter`, from 0 to 1, keeps runs that crashed together apart."""
    doubled = min(backoff * 2.0 ** min(failures - 1, 64), max(backoff, MAX_DELAY_SECONDS))
    return doubled * (1 + JITTER * (2 * jitter - 1))
