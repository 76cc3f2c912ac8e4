"""The doctor's bug report, on the stand-in. Apple's programs are absent there, which it must survive."""

import json

from agent_run._sandbox.macos.host_report import mount_of
from macos.test_stand_in import pytestmark, venv  # noqa: F401


def test_a_profile_that_is_rejected_is_reported_with_what_sandbox_exec_printed(me):
    done = me.ctl("doctor", "--json", env={"MAC_FAULT": "rejects-profile"})
    report = json.loads(done.stdout)
    python, shell = report["checks"][-1]["evidence"]
    assert done.returncode == 1 and "status 65: sandbox-exec: unbound variable" in python["reason"]
    assert shell["reason"] == python["reason"]
    assert "(deny default" in report["profile"]["text"] and report["profile"]["parameters"]
    assert "log show" in report["denials_command"] and "sandbox_exec" in report["host"]
    assert str(me.home) not in done.stdout


def test_there_is_a_report_even_if_the_system_library_cannot_be_loaded(me):
    code = "import sys; sys.modules['agent_run._sandbox.macos.libsystem'] = None\n"
    code += "from agent_run._cli.ctl.main import main; main()"
    done = me.call("python", "-c", code, "doctor", "--json")
    (check,) = json.loads(done.stdout)["checks"]
    assert (done.returncode, check["status"]) == (1, "FAILS") and "libsystem" in check["evidence"][0][
        "stderr"
    ]


def test_a_file_system_is_found_by_its_device():
    mounts = (
        "/dev/disk3s1 on / (apfs, sealed)\n/dev/disk3s11 on /Volumes/a (b) (hfs, local, mounted by someone)"
    )
    assert mount_of("/dev/disk3s11", mounts) == {"type": "hfs", "options": ["local"]}
