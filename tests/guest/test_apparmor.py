"""The AppArmor rule that doctor suggests, typed as it is printed. For the guest only."""

import json
import os
import subprocess

import pytest

from support.account import succeeded

HOST = os.environ.get("AGENT_RUN_TEST_HOST")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the guest")

RULE = "/etc/apparmor.d/agent-run"
# Doctor knows Ubuntu by a sysctl that only Ubuntu's kernel has, so this shows it one in a mount namespace.
WITH_UBUNTUS_SYSCTL = """
    mount -t tmpfs tmpfs /mnt
    mkdir /mnt/real /mnt/shown
    mount --bind /proc/sys/kernel /mnt/real
    ln -s /mnt/real/* /mnt/shown
    echo 1 >/mnt/shown/apparmor_restrict_unprivileged_userns
    mount --bind /mnt/shown /proc/sys/kernel
    exec setpriv --reuid=tester --regid=tester --init-groups aa-exec --profile like-ubuntu -- env "$@"
"""


def backend_of_a_launch(account):
    succeeded(account.run("true"))
    return account.events("--type", "launched")[-1]["isolation"]


# Defined rather than skipped, so that --no-skips passes on every host.
if HOST == "apparmor":

    def test_doctors_rule_gives_agent_run_namespaces_and_no_other_program(me):
        variables = [f"{name}={value}" for name, value in me.environment.items()]
        as_on_ubuntu = ["sudo", "unshare", "--mount", "sh", "-ec", WITH_UBUNTUS_SYSCTL, "-", *variables]
        report = json.loads(succeeded(me.call(*as_on_ubuntu, "agent-ctl", "doctor", "--json")))
        (fix,) = [check["fix"] for check in report["checks"] if check["name"] == "namespaces"]
        commands = [line for line in fix.splitlines() if RULE in line]
        assert len(commands) == 2 and backend_of_a_launch(me) == "landlock"
        try:
            me.shell("\n".join(commands))
            assert backend_of_a_launch(me) == "namespaces"
            assert me.call("unshare", "--user", "--net", "true").returncode == 1
            # The run inherits the profile, so it is the seccomp filter that must refuse.
            inside = me.run("unshare", "--user", "true")
            assert inside.returncode == 1 and "Operation not permitted" in inside.stderr
        finally:
            subprocess.run(["sudo", "sh", "-c", f"apparmor_parser --remove {RULE}; rm {RULE}"], check=True)
