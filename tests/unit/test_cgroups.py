import pytest

from agent_run._sandbox.linux.cgroups import hierarchy
from agent_run._sandbox.linux.cgroups.hierarchy import Obstacle
from agent_run._sandbox.linux.cgroups.systemd import advice, ceilings, scope
from agent_run._sandbox.linux.cgroups.systemd.advice import Caller, NoScope
from agent_run._sandbox.linux.mount_table import parse_mount_table

MANAGER = "/cg/user.slice/user-1000.slice/user@1000.service"
LOGIN = ("user.slice", "user-1000.slice", "session-3.scope")
CRON = ("system.slice", "cron.service")


def mounts(*rows):
    lines = (f"1 1 0:1 {root} {point} rw - {kind} none rw,{options}" for root, point, kind, options in rows)
    return parse_mount_table("\n".join(lines))


def test_v2_holds_a_run_wherever_it_is_mounted_and_else_the_freezer():
    legacy = [("/", "/cg/memory", "cgroup", "memory"), ("/", "/cg/freezer", "cgroup", "freezer")]
    membership = "2:memory:/a\n1:freezer:/b\n0::/c\n"
    hybrid = hierarchy.locate(mounts(*legacy, ("/", "/cg/unified", "cgroup2", "")), membership)
    assert (hybrid.base, hybrid.legacy) == ("/cg/unified/c", {"memory": "/cg/memory/a"})
    assert hierarchy.locate(mounts(*legacy), membership).base == "/cg/freezer/b"


@pytest.mark.parametrize("path", ["/other", "/../outside"])
def test_a_cgroup_outside_the_mount_is_not_used(path):
    assert hierarchy.locate(mounts(("/own", "/cg", "cgroup2", "")), f"0::{path}\n").base is None


def test_a_scope_stays_in_the_callers_slice_and_carries_what_it_leaves_behind():
    own = f"{MANAGER}/app.slice/app-editor.slice/window.scope"
    parent = scope.slice_for(own, MANAGER, "app.slice")
    assert parent == f"{MANAGER}/app.slice/app-editor.slice" and ceilings.left_behind(own, parent) == [own]
    parent = scope.slice_for("/cg/system.slice/job.service", MANAGER, "app.slice")
    assert ceilings.left_behind("/cg/system.slice/job.service", parent) == [
        "/cg/system.slice/job.service",
        "/cg/system.slice",
    ]


@pytest.mark.parametrize(
    ("text", "limit"),
    [("max\n", None), ("max 100000", None), ("9223372036854771712", None), ("77\n", 77), ("50 100", 500_000)],
)
def test_reading_a_limit(text, limit):
    assert ceilings.parse(text) == limit


def test_a_limit_that_is_absent_or_looser_is_lost():
    assert ceilings.lost({"a": 5, "b": 5, "c": 5}, {"a": 4, "b": 6}) == ["b", "c"]


def test_a_units_filters_are_noticed():
    assert ceilings.first_filter_in("DevicePolicy=auto\nIPAddressDeny=\n") is None
    assert ceilings.first_filter_in("DevicePolicy=auto\nIPAddressDeny=0.0.0.0/0\n") == "IPAddressDeny"
    assert ceilings.first_filter_in("BindNetworkInterface=\nRestrictFileSystems=~\n") is None
    assert ceilings.first_filter_in("BindNetworkInterface=vrf0\n") == "BindNetworkInterface"
    assert ceilings.first_filter_in("RestrictFileSystems=~tmpfs\n") == "RestrictFileSystems"


@pytest.mark.parametrize("is_lingering", [False, True])
def test_on_wsl_a_manager_out_of_reach_is_to_be_restarted(is_lingering):
    def fix(is_on_wsl):
        caller = Caller("u", False, is_lingering, LOGIN, is_on_wsl)
        return advice.explain(Obstacle("unwritable", "x"), NoScope("no-manager", "y"), caller)

    assert "sudo systemctl restart user@$(id -u u)" in fix(True) and "restart" not in fix(False)


def test_only_a_service_of_the_callers_own_is_named_for_delegation():
    def fix(units):
        return advice.explain(
            Obstacle("unwritable", "x"), NoScope("bound", "y"), Caller("u", False, True, units)
        )

    assert "Delegate=yes in job.service" in fix(("system.slice", "job.service"))
    assert "cron" not in fix(CRON)


@pytest.mark.parametrize(
    ("units", "is_lingering", "is_detached", "is_told"),
    [
        (LOGIN, False, True, True),
        (LOGIN, False, False, False),
        (LOGIN, True, True, False),
        (CRON, False, False, True),
    ],
)
def test_who_is_told_that_a_logout_can_end_the_run(units, is_lingering, is_detached, is_told):
    notes = advice.logout_notes(
        Caller("u", False, is_lingering, units), is_detached=is_detached, is_in_scope=True
    )
    assert bool(notes) == is_told
