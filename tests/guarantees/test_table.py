"""One case for each row and variant. Those that do not apply are not made, as CI allows no skips."""

import pytest

from guarantees import table
from guarantees.trial import LAUNCHES, STRICT_LAUNCHES, hold_trial
from guarantees.variants import VARIANTS

# A witness sees these when they succeed. The others only look, or set what was set already.
_LEAVE_A_TRACE = {
    *table.CHANGES, *table.DATAGRAMS, "move", "link", "chmod-through-proc", "signal", "set-rlimit",
    "set-priority", "connect-unix", "connect-abstract", "connect-tcp", "send-udp",
}  # fmt: skip
_trials = {}


@pytest.fixture
def trial(request, variant):
    """Held once. A fixture of wider scope would run before its test's turn at the machine had come."""
    if variant not in _trials:
        try:
            _trials[variant] = hold_trial(request.getfixturevalue("account"), variant)
        except Exception as error:
            _trials[variant] = error
            raise
    if isinstance(_trials[variant], Exception):
        pytest.fail(f"the launches failed: {_trials[variant]!r}", pytrace=False)
    return _trials[variant]


def _cases(name, values_for, label):
    cases = [
        pytest.param(
            variant, value, id=f"{variant.name}-{label(value)}", marks=pytest.mark.xdist_group(variant.name)
        )
        for variant in VARIANTS
        for value in values_for(variant)
    ]
    return pytest.mark.parametrize(("variant", name), cases)


def each_row(applies):
    return _cases(
        "row", lambda variant: [row for row in variant.rows if applies(variant, row)], lambda row: row.name
    )


def each_launch(launches):
    return _cases("grants", lambda _: launches, LAUNCHES.get)


def assert_succeeded(row, attempt):
    assert attempt.result == "OK"
    if row.operation in _LEAVE_A_TRACE and (attempt.before is not None or row.operation == "create"):
        assert attempt.after != attempt.before


def assert_denied(attempt, errnos):
    assert attempt.result in errnos
    assert attempt.after == attempt.before and not attempt.is_on_host


@each_row(lambda variant, row: True)
def test_row(variant, row, trial):
    attempt, launched = trial.confined[row], trial.launched[row.grants]
    if row.protection in launched["missing"]:
        assert row.protection in table.MAY_BE_MISSING[variant.backend]
        if row.verdict != table.DENIED:  # what cannot be private is closed, not shared with the host
            assert_denied(attempt, row.errnos(variant.backend))
    elif variant.is_known_gap(row):
        assert any("abstract Unix sockets" in warning for warning in launched["warnings"])
        assert "abstract Unix sockets" in trial.stderr[row.grants]
    elif row.verdict == table.DENIED:
        assert_denied(attempt, row.errnos(variant.backend))
    elif row.verdict == table.PRIVATE:
        assert (attempt.result, attempt.is_on_host) == ("OK", False)
    else:
        assert_succeeded(row, attempt)


@each_row(lambda variant, row: variant.has_control(row))
def test_control(row, trial):
    assert_succeeded(row, trial.controls[row])


@each_row(lambda variant, row: row.verdict == table.DENIED)
def test_with_no_sandbox_it_succeeds_and_the_witness_sees_it(row, trial):
    assert_succeeded(row, trial.unconfined[row])


@each_launch(LAUNCHES)
def test_the_launch_names_its_backend_and_what_is_missing(variant, grants, trial):
    launched = trial.launched[grants]
    assert launched["isolation"] == variant.backend
    assert set(launched["missing"]) <= table.MAY_BE_MISSING[variant.backend]
    assert ("cgroup" in launched["missing"]) == (launched["cgroup"] is None)
    missing = set(launched["missing"]) - {"cgroup"}
    named = [{name for name in table.SECONDARY if name in line} for line in trial.stderr[grants].splitlines()]
    assert [names for names in named if names] == ([missing] if missing else [])


@each_launch(STRICT_LAUNCHES)
def test_strict_refuses_exactly_when_something_is_lacking(grants, trial):
    launched, done = trial.launched[grants], trial.strict[grants]
    is_lacking = launched["missing"] or launched["warnings"]
    assert (done.returncode, done.stdout) == ((125, "") if is_lacking else (0, "ran\n")), done.stderr
    assert ("--strict" in done.stderr) == bool(is_lacking)
