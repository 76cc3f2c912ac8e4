import collections
import contextlib
import fcntl
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support.account import Account  # noqa: E402
from support.installation import NOBODY, can_run, install  # noqa: E402
from support.private_machine import PrivateMachine  # noqa: E402

_BASE = "AGENT_RUN_TEST_BASE"
# In full, these would make a plain run take seven minutes.
_SAMPLED, _TESTS_OF_EACH_FILE = ("tests/kernel", "tests/remote"), 3


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any test that would be skipped")
    parser.addoption("--thorough", action="store_true", help="add the long tests, and a second account")


def pytest_configure(config):
    config.addinivalue_line("markers", "alone: it swamps the machine, so no other test runs meanwhile")
    config.addinivalue_line("markers", "thorough: it is long, and runs only with --thorough")
    if not hasattr(config, "workerinput"):
        # Not pytest's own temp directory, which only its owner can enter.
        base = os.environ[_BASE] = os.path.realpath(tempfile.mkdtemp(prefix="agent-run-tests-"))
        os.chmod(base, 0o755)
        config.add_cleanup(lambda: shutil.rmtree(base, ignore_errors=True))


def pytest_collection_modifyitems(config, items):
    def is_extra(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        is_second_account = parameters.get("account") == "user" and os.geteuid() == 0
        variant = parameters.get("variant")
        return item.get_closest_marker("thorough") or is_second_account or (variant and variant.is_extra)

    if not config.getoption("--thorough"):
        usual = [item for item in items if not is_extra(item)]
        kept = set(_sample(usual) if _is_sampling(config) else usual)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def _is_sampling(config):
    """Whoever names a path or a test gets all of it."""
    is_narrowed = config.args_source != pytest.Config.ArgsSource.TESTPATHS or config.getoption("-k")
    has_sampled = set(_SAMPLED).intersection(config.getini("testpaths"))
    return bool(has_sampled) and not (is_narrowed or config.getoption("--thorough"))


def _sample(items):
    taken = collections.defaultdict(set)  # the functions, by file
    for item in items:
        functions = taken[item.path]
        if not item.nodeid.startswith(_SAMPLED):
            yield item
        elif item.originalname not in functions and len(functions) < _TESTS_OF_EACH_FILE:
            functions.add(item.originalname)
            yield item


def pytest_terminal_summary(terminalreporter, config):
    if _is_sampling(config):
        terminalreporter.write_line(
            f"Of {' and '.join(_SAMPLED)}, only the first {_TESTS_OF_EACH_FILE} tests of each file were run. "
            "For more, name a path or add --thorough."
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def _own_state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_RUN_HOME", str(tmp_path / "state"))


@pytest.fixture(autouse=True)
def _take_turns(request):
    base = Path(os.environ[_BASE])
    with open(base / "machine.lock", "w") as machine:
        # Whoever waits to be alone holds the turnstile, so that others cannot keep overtaking.
        with open(base / "turnstile.lock", "w") as turnstile:
            fcntl.flock(turnstile, fcntl.LOCK_EX)
            fcntl.flock(machine, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        yield


@pytest.fixture(scope="session")
def venv():
    return install(Path(os.environ[_BASE]))


@pytest.fixture(scope="session")
def _nobody_can_run_it(venv):
    return can_run(venv / "bin/python", NOBODY)


def _account(uid, venv):
    directory = Path(tempfile.mkdtemp(dir=os.environ[_BASE]))
    account = Account(uid, venv, directory)
    yield account
    account.close()
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture
def me(venv):
    """The account that runs the tests."""
    yield from _account(os.geteuid(), venv)


@pytest.fixture(params=["root", "user"] if os.geteuid() == 0 else ["user"])
def account(request, venv):
    """Root, and an ordinary user, who on most hosts can have no cgroup."""
    if request.param == "root" or os.geteuid() != 0:
        yield from _account(os.geteuid(), venv)
    elif request.getfixturevalue("_nobody_can_run_it"):
        yield from _account(NOBODY, venv)
    else:
        pytest.skip("no Python 3.11 that an ordinary user can run")


@pytest.fixture
def account_of(request, venv):
    """For tests that choose the uid themselves."""
    with contextlib.ExitStack() as cleanup:

        def make(uid):
            if uid != os.geteuid() and not request.getfixturevalue("_nobody_can_run_it"):
                pytest.skip("no Python 3.11 that an ordinary user can run")
            return cleanup.enter_context(contextlib.contextmanager(_account)(uid, venv))

        yield make


@pytest.fixture
def user(account_of):
    """Always an ordinary user. Where the tests run as root, it has no entry in /etc/passwd.

    It is not `nobody`, who seems to own root's files in a run.
    """
    return account_of(54321 if os.geteuid() == 0 else os.geteuid())


@pytest.fixture(params=["namespaces", pytest.param("landlock", marks=pytest.mark.thorough)])
def backend(request):
    """The options that choose it."""
    return ("--isolation", request.param)


@pytest.fixture
def serve():
    from support.servers import serving

    with contextlib.ExitStack() as cleanup:
        yield lambda *arguments, **more: cleanup.enter_context(serving(*arguments, **more))


@pytest.fixture
def needs():
    def check(program):
        if not shutil.which(program, path="/usr/local/bin:/usr/bin:/bin"):
            pytest.skip(f"{program} is not installed")

    return check


@pytest.fixture
def private_machine(me, _nobody_can_run_it):
    if sys.platform != "linux" or os.geteuid() != 0 or not _nobody_can_run_it:
        pytest.skip("it needs root on Linux, and a Python 3.11 that an ordinary user can run")
    with contextlib.closing(PrivateMachine(me)) as machine:
        yield machine
