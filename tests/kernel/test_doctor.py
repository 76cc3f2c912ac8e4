import json

from support.account import succeeded
from support.installation import CHECKOUT


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def test_it_agrees_with_a_launch_and_leaves_the_switch_and_history_alone(account):
    succeeded(account.run("true"))
    succeeded(account.ctl("off"))
    before = account.events()
    report = account.ctl_json("doctor")
    assert (report["isolation"], report["missing"]) == (before[0]["isolation"], before[0]["missing"])
    assert {statuses(report)[name] for name in ("workspace_rw", "signals", "stop", "private-tmp")} == {
        "holds"
    }
    assert statuses(report)["cgroup"] == ("holds" if before[0]["cgroup"] else "missing")
    assert account.events() == before


def test_in_a_container_it_names_what_is_missing_and_dockers_flags(me):
    me.prefix = [me.python, "-IS", str(CHECKOUT / "vagrant/like_docker.py"), "--"]
    table = succeeded(me.ctl("doctor"))
    rows = dict(line.split()[:2] for line in table.split("\n\n")[1].splitlines())
    assert (rows["namespaces"], rows["protected-paths"], rows["attributes"]) == (
        "missing",
        "missing",
        "holds",
    )
    assert table.startswith("Backend: landlock") and "--security-opt seccomp=unconfined" in table
    me.environment["OLDER_LANDLOCK_ABI"] = "0"
    done = me.ctl("doctor")
    assert done.returncode == 1 and "No run can start" in done.stdout and "lsm=" in done.stdout
    assert me.run("touch", "ran").returncode == 125


def test_it_fails_when_a_claimed_protection_does_not_hold(me):
    me.environment |= {"OLDER_LANDLOCK_ABI": "2", "OLDER_LANDLOCK_UNBROKERED": "1"}
    done = me.ctl("doctor", "--isolation", "landlock", "--json")
    failed = {name for name, status in statuses(json.loads(done.stdout)).items() if status == "FAILS"}
    assert done.returncode == 1 and failed == {"signals", "host-sockets", "abstract-sockets"}
