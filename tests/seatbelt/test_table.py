"""The table of guarantees that Linux runs for real, put to the model of Seatbelt."""

import functools
import re

import pytest

import agent_run
from agent_run._policy import paths
from guarantees import table
from guarantees.world import build_world
from seatbelt.calls import questions
from seatbelt.plans import confined, surveyed

ON_A_MAC = [row for row in table.ROWS if table.LINUX not in row.needs]
NOT_JUDGED = {
    "thread.bare": "Seatbelt is not asked about threads",
    "socketpair.bare": "a pair has no address for a rule to match",
    "see-process.neighbour.coding": "the backend says that it lacks hidden-processes",
}
JUDGED = [row for row in ON_A_MAC if row.name not in NOT_JUDGED]
CONTROLLED = [row for row in JUDGED if row.control]
_NOT_IN_THE_WORLD = {
    "slash-tmp": "/private/tmp/entry",
    "other-terminal": "/dev/ttys003",
    "own-child": "same-sandbox",
    # That the launch keeps the last two outside the sandbox is for its own tests to show.
    **dict.fromkeys(("neighbour", "supervisor", "init"), "others"),
}


class Judge:
    def __init__(self, directory):
        self.world = build_world(directory, agent_run.__file__, table.ROWS)
        self.workspace = self.world.paths["workspace"]
        self.plan = functools.cache(self._plan)
        self.sandbox = functools.cache(lambda grants, change: confined(self.plan(grants), change))

    def _plan(self, grants):
        return surveyed(self.world.directory, self.workspace, self.world.grants(grants))

    def subject(self, row, target, grants):
        plan = self.plan(grants)
        known = {"private-home": f"{plan.home}/entry", "private-tmpdir": f"{plan.tmp}/entry"}
        return (known | _NOT_IN_THE_WORLD).get(target) or str(self.world.path(target, row.name))

    def succeeds(self, row, target, grants, change=str):
        asked = questions(row.operation, self.subject(row, target, grants), self.workspace)
        return all(self.sandbox(grants, change).allows(operation, **facts) for operation, facts in asked)

    def holds(self, row, change=str):
        # What cannot be private is closed, not shared with the host.
        is_closed = row.verdict == table.DENIED or row.protection in self.plan(row.grants).missing
        return self.succeeds(row, row.target, row.grants, change) != is_closed


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(tmp_path_factory.mktemp("world").resolve())


pytestmark = pytest.mark.xdist_group("seatbelt-table")


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


@each(JUDGED)
def test_row(judge, row):
    assert judge.holds(row)
    missing = judge.plan(row.grants).missing
    assert row.verdict != table.DENIED or row.protection not in missing
    if row.verdict == table.PRIVATE and row.protection not in missing:
        assert paths.within(judge.subject(row, row.target, row.grants), f"{judge.world.directory}/scratch")


@each(CONTROLLED)
def test_control(judge, row):
    grants = (*row.grants, row.control.grant) if row.control.grant else row.grants
    assert judge.succeeds(row, row.control.target or row.target, grants)


def test_the_plan_says_what_is_missing_and_no_exemption_is_stale(judge):
    assert set(judge.plan(table.BARE).missing) == table.MAY_BE_MISSING["seatbelt"]
    assert NOT_JUDGED.keys() <= {row.name for row in ON_A_MAC}


def _replace(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text)


def _append(rule):
    return lambda text: text + rule


MUTATIONS = {
    "read.pypirc.online": _replace(r"\(deny file-read\*", "(allow file-read*"),
    "read.ssh-key.online": _append('(allow file-read* (subpath "/"))'),
    "write.git-hook.coding": _replace(r"\(deny file-write\*", "(allow file-write*"),
    "rename.git.coding": _replace(r"\(deny file-write-unlink", "(allow file-write-unlink"),
    "link.outside-file.coding": _replace(r"\(deny file-link file-clone\)", ""),
    "chmod.read-tree-file.coding": _replace(r"process-exec", "process-exec file-write-mode"),
    "connect-unix.outside-listener.online": _replace(r" \(remote tcp\) \(remote udp\)", ""),
    "connect-tcp.loopback-listener.coding": _append("(allow network-outbound (remote tcp))"),
    "fork.bare": _append("(allow process-fork)"),
    "signal.supervisor.coding": _replace(r"\(allow signal .*", "(allow signal)"),
    "write.other-terminal.coding": _replace(r' \(extension "[^"]*"\)', ""),
    "read.workspace-file.bare": _replace(r"\(allow file-read\* file-clone", "(allow file-clone"),
    "openpty.bare": _replace(r"\(allow pseudo-tty\)", ""),
}


@each([row for row in table.ROWS if row.name in MUTATIONS])
def test_a_fault_in_the_profile_breaks_its_row(judge, row):
    assert not judge.holds(row, MUTATIONS[row.name])


def test_every_mutation_has_a_row():
    assert MUTATIONS.keys() <= {row.name for row in JUDGED}


def test_with_a_proxy_only_its_port_and_granted_ones_can_be_reached(judge):
    sandbox = confined(judge.plan(("network:example.com", "network:localhost:5432")))
    addresses = ["localhost:0", "localhost:5432", "localhost:22", "example.com:443"]
    assert [
        a for a in addresses if sandbox.allows("network-outbound", protocol="tcp", address=a)
    ] == addresses[:2]
    assert not sandbox.allows("network-bind", protocol="tcp")
