"""Hypothesis drives the state machine through any order of events that a supervisor could see."""

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._policy.lifecycle import state_machine
from agent_run._policy.lifecycle.model import (
    ENDINGS,
    Cause,
    Drain,
    Gone,
    Kill,
    Lifecycle,
    Log,
    Pause,
    Ready,
    Release,
    Rules,
    Signal,
    Spawn,
    Stop,
    Tick,
    Unpause,
)
from agent_run._policy.lifecycle.state_machine import next_deadline, step

CLEAN = Cause("user-killed", "stop", "why", 123, mode="clean")
EMERGENCY = Cause("user-killed", "kill", "why", 123, mode="emergency")
SWITCH = Cause("toggle-killed", "switch", "why", 123, toggle_id="t")
LOST = Cause("lost", "supervisor-died", "why", 125)
CRASH = Gone(exit_code=1)


class Run:
    def __init__(self, **rules):
        self.state, self.now, self.actions = Lifecycle(Rules(**rules)), 0.0, []

    def feed(self, *inputs, after=0.0):
        self.now += after
        actions = []
        for happened in inputs:
            self.state, more = step(self.state, happened, self.now)
            actions += more
        self.actions += actions
        return actions

    def logs(self, *types):
        return [a for a in self.actions if isinstance(a, Log) and (not types or a.type in types)]


rules = st.fixed_dictionaries(
    {
        "timeout": st.sampled_from([None, None, 50.0]),
        "grace": st.sampled_from([0.0, 5.0]),
        "restart": st.sampled_from([True, True, False]),
        "max_restarts": st.integers(0, 4),
        "backoff": st.sampled_from([0.0, 1.0]),
    }
)
any_ending = st.builds(
    Gone,
    exit_code=st.sampled_from([None, 0, 1, 130, 137]),
    out_of_memory=st.booleans(),
    interrupted_at=st.sampled_from([None, 0.0]),
    failure=st.sampled_from([None, None, Cause("crashed", "not-found", "why", 127)]),
    blocked=st.sampled_from([None, None, SWITCH]),
)
causes = st.sampled_from([CLEAN, EMERGENCY, SWITCH, LOST])
anything = st.one_of(
    st.sampled_from([Ready(), Tick(), Pause(), Unpause(), Drain(SWITCH), CRASH]),
    st.builds(Stop, causes, st.none() | st.floats(0, 200)),
    any_ending,
)
# Whole crash-and-restart cycles are mixed in, or few examples would get past the first attempt.
pieces = st.one_of(anything.map(lambda one: [one]), st.just([Ready(), CRASH, Tick()]), st.just([Ready()]))
histories = st.lists(st.tuples(pieces, st.sampled_from([0.0, 0.0, 2.0, 70.0])), max_size=25)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(rules, histories)
def test_no_order_of_events_restarts_a_stopped_run_or_ends_an_attempt_twice(rules, history):
    run, stops = Run(**rules), []
    for happened, delay in ((happened, delay) for piece, delay in history for happened in piece):
        before = run.state
        if isinstance(happened, Stop) and before.phase != "ended":
            stops.append(happened.cause.outcome)
        actions = run.feed(happened, after=delay)
        starts = [action for action in actions if isinstance(action, Spawn | Release)]
        assert not (starts and (stops or run.state.paused_at is not None))
        assert not (actions and before.phase == "ended")
        if any(isinstance(action, Log) and action.type in ENDINGS for action in actions):
            assert isinstance(happened, Gone)
        if any(isinstance(action, Spawn) for action in actions):
            assert run.logs(*ENDINGS)[-1].type == "crashed" and rules["restart"]
    if run.state.phase != "ended":
        stops.append("lost")
        run.feed(Stop(LOST), Gone())

    launched = [log.fields["attempt"] for log in run.logs("launched")]
    ended = [log.fields["attempt"] for log in run.logs(*ENDINGS)]
    assert launched == list(range(1, len(launched) + 1))
    (closing,) = run.logs("ended", "launch-refused")
    assert closing is run.logs()[-1]
    assert ended == (launched or ([1] if closing.type == "ended" else []))
    if stops and closing.type == "ended":
        assert ENDINGS.index(closing.fields["outcome"]) <= min(map(ENDINGS.index, stops))


def test_backoff_doubles_up_to_a_cap_with_jitter():
    assert [state_machine.restart_delay(1, failures, 0.5) for failures in (1, 2, 3, 9, 10, 10**6)] == [
        1,
        2,
        4,
        256,
        300,
        300,
    ]
    assert (
        state_machine.restart_delay(10, 1, 0),
        state_machine.restart_delay(10, 1, 1),
        state_machine.restart_delay(900, 3, 0.5),
    ) == (8, 12, 900)


def test_the_ceiling_resets_after_a_healthy_stretch():
    run = Run(restart=True, max_restarts=2)
    for seconds_run in (1, 1, 60, 1):
        run.feed(Ready())
        run.feed(CRASH, after=seconds_run)
        run.feed(Tick(), after=10)
    run.feed(Ready(), CRASH)
    assert [log.fields["delay"] for log in run.logs("restart-scheduled")] == [1, 2, 1, 2]
    assert [log.type for log in run.logs()[-3:]] == ["crashed", "gave-up", "ended"]


def test_a_pause_is_neither_timed_nor_healthy():
    run = Run(timeout=10, restart=True, max_restarts=1, backoff=0)
    run.feed(Ready(), CRASH, Tick(), Ready())
    run.feed(Pause(), after=4)
    assert next_deadline(run.state) is None and run.feed(Tick(), after=100) == []
    run.feed(Unpause())
    assert next_deadline(run.state) == 110
    run.feed(CRASH)
    assert run.logs("gave-up")


def test_a_timeout_is_a_clean_stop():
    run = Run(timeout=10, grace=5)
    run.feed(Ready())
    assert run.feed(Tick(), after=10)[0] == Signal(15)
    assert run.feed(Tick(), after=4) == [] and run.feed(Tick(), after=1) == [Kill()]


def test_a_later_stop_can_shorten_the_grace_but_not_lengthen_it():
    run = Run()
    run.feed(Ready(), Stop(CLEAN, 30), Stop(CLEAN, 60))
    assert next_deadline(run.state) == 30
    assert Kill() in run.feed(Stop(SWITCH))
    run.feed(Gone(137))
    assert run.state.cause == CLEAN


def test_the_switch_refuses_a_launch_at_the_gate():
    run = Run()
    assert Release() not in run.feed(Stop(SWITCH), Ready(), Gone())
    assert [log.type for log in run.logs()] == ["launch-refused"]
