"""What runtimes need to start under a profile, and what each allowance costs."""

import os

import pytest

from seatbelt.plans import confined, surveyed
from seatbelt.test_survey import Machine, reads


@pytest.fixture
def mac(tmp_path):
    return Machine(tmp_path.resolve())


def plan_of(mac, *grants, workspace=None, **more):
    return surveyed(mac.directory, workspace or mac.workspace, grants, **more)


def test_programs_that_ignore_tmpdir_are_led_to_where_they_can_write(mac):
    plan = plan_of(mac)
    for name in ("CLAUDE_CODE_TMPDIR", "TMPPREFIX", "xcrun_db", "CFFIXED_USER_HOME"):
        assert confined(plan).allows("file-write-create", path=f"{plan.variables[name]}/new")
    assert "TMPPREFIX" not in plan_of(mac, env=[("TMPPREFIX", "own")]).variables


def test_a_run_with_only_hosts_is_given_roots_in_place_of_trustd(mac):
    plan = plan_of(mac, "network:example.com")
    assert reads(confined(plan), plan.variables["SSL_CERT_FILE"])
    assert "SSL_CERT_FILE" not in plan_of(mac, "network").variables
    assert "SSL_CERT_FILE" not in plan_of(mac, "network:example.com", SSL_CERT_FILE="/own.pem").variables


def test_only_a_run_that_uses_bun_can_list_the_directories_above_it(mac):
    neighbour, bun = mac.make("home/notes"), mac.make("tools/bin/bun")
    planted = mac.make("home/project/bin/bun")
    for program in (bun, planted):
        program.chmod(0o755)
    with_bun = {"PATH": f"{bun.parent}:{os.defpath}"}
    assert not reads(confined(plan_of(mac, **with_bun)), mac.home)
    mac.make("home/project/bun.lock")
    assert not reads(confined(plan_of(mac, PATH=str(planted.parent))), mac.home)
    plan = plan_of(mac, **with_bun)
    assert all(reads(confined(plan), path) for path in mac.workspace.parents)
    assert not reads(confined(plan), neighbour)
    assert any("can see the names in" in text and str(mac.home) in text for text in plan.warnings)


def test_bun_does_not_open_a_credential_store_to_listing(mac):
    bun, workspace = mac.make("tools/bin/bun"), mac.make("home/.aws/project/bun.lock").parent
    bun.chmod(0o755)
    sandbox = confined(plan_of(mac, workspace=workspace, PATH=str(bun.parent)))
    assert reads(sandbox, mac.home) and not reads(sandbox, workspace.parent)


def test_a_search_from_the_home_enters_no_directory_that_raises_a_dialog(mac, monkeypatch):
    asking = [mac.make(f"home/{name}/deep/.env") for name in ("Desktop", "Documents", "Downloads", "Library")]
    entered, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: entered.append(os.fsdecode(path)) or scandir(path))
    sandbox = mac.sandbox(workspace=mac.home)
    assert str(mac.workspace) in entered
    assert not any(
        str(step) in entered or reads(sandbox, path) for path in asking for step in path.parents[:2]
    )
    granted = mac.sandbox(f"read:{mac.home}/Documents", workspace=mac.home)
    assert reads(granted, asking[1].with_name("notes")) and not reads(granted, asking[1])
