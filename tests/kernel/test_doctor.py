import json
import os

from support.account import SECRET, succeeded
from support.fake_answer import answering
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
    host = report["host"]
    assert (statuses(report)["this-directory"], host["kernel"]["release"]) == ("holds", os.uname().release)
    assert host["security"]["landlock_abi"] == report["landlock_abi"] and host["libseccomp"].startswith("2.")
    kind = account.shell("findmnt --noheadings --output FSTYPE --target .").split()[-1]
    assert host["file_systems"]["current"]["type"] == host["file_systems"]["state"]["type"] == kind
    assert '"error"' not in json.dumps(host)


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
    (signals,) = [check for check in json.loads(done.stdout)["checks"] if check["name"] == "signals"]
    inside, outside = signals["evidence"]
    assert "Permission denied" in inside["stderr"] and (inside["exit_code"], outside["stderr"]) == (0, "")


def test_when_no_run_starts_the_json_says_why_and_holds_no_variables_value(me):
    me.prefix = answering(me, "landlock_add_rule", 0)
    done = me.ctl("doctor", "--json", env={"KEY": SECRET, "TOOLS": str(me.venv)})
    launch = json.loads(done.stdout)["checks"][-1]
    assert (done.returncode, launch["name"], launch["status"]) == (1, "launch", "FAILS")
    python, shell = launch["evidence"]
    assert "Landlock denies it" in python["reason"] and shell["exit_code"] == 125
    assert not [value for value in (SECRET, me.venv, me.home, me.state) if str(value) in done.stdout]
    assert "$TOOLS/bin/python" in done.stdout
