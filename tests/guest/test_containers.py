"""Real Docker and Podman: the file systems that people work on, and what doctor says. For the guest only."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.account import SECRET, succeeded

HOST = os.environ.get("AGENT_RUN_TEST_HOST")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the guest")

# Defined rather than skipped, so that --no-skips passes on every host.
if HOST in ("docker", "docker-unconfined", "podman"):

    @pytest.fixture
    def on_overlay():
        """The other tests have their workspace on a bind mount."""
        directory = Path(tempfile.mkdtemp(dir="/tmp"))
        assert subprocess.check_output(["stat", "--file-system", "--format=%T", directory]) == b"overlayfs\n"
        yield directory
        shutil.rmtree(directory)

    def test_a_workspace_on_the_overlay(me, on_overlay):
        workspace, beside = on_overlay / "project", on_overlay / "beside"
        workspace.mkdir()
        beside.write_text(SECRET)
        mode = beside.stat().st_mode
        work = "mkdir a; echo 1 >a/f; chmod 700 a/f; mv a b; ln b/f g; git init -q; git add -A; git ls-files"
        assert succeeded(me.run_shell(work, cwd=workspace)) == "b/f\ng\n"
        attempts = f"cat {beside} || chmod 700 {beside} || rm {beside} || echo denied"
        assert succeeded(me.run_shell(attempts, cwd=workspace)) == "denied\n"
        assert (beside.read_text(), beside.stat().st_mode) == (SECRET, mode)
        assert succeeded(me.run_shell(attempts, "--grant", f"read:{beside}", cwd=workspace)) == SECRET

    def test_doctor_finds_no_failure(me):
        report = me.ctl_json("doctor")
        assert report["isolation"] == ("namespaces" if HOST == "docker-unconfined" else "landlock")
        assert [check for check in report["checks"] if check["status"] == "FAILS"] == []
        (fix,) = [check["fix"] for check in report["checks"] if check["name"] == "namespaces"]
        if HOST == "docker":  # the host docker-unconfined is started with these
            flags = [f"--security-opt {name}=unconfined" for name in ("seccomp", "apparmor", "systempaths")]
            assert f"docker run {' '.join(flags)} ..." in fix


if HOST == "docker":

    def test_a_workspace_that_came_with_the_image(me):
        """As after COPY in a Dockerfile. The first write copies each file and directory up a layer."""
        work = "echo >>.profile; chmod 600 .bashrc; mv .bash_logout moved; touch new; ls -A"
        listed = succeeded(me.run_shell(work, cwd="/etc/skel"))
        assert listed.split() == [".bashrc", ".profile", "moved", "new"]

    def test_root_is_told_to_be_the_owner_of_a_mounted_checkout(me, account_of):
        owner = account_of(1000)
        done = me.run_shell("touch new", cwd=owner.workspace)
        assert done.returncode == 125 and "docker run --user" in done.stderr.splitlines()[-1]
        owner.directory.chmod(0o755)
        done = me.run_shell("touch new", cwd=owner.workspace)
        assert done.returncode == 1 and "docker run --user 1000:1000" in done.stderr
        assert "--user" not in owner.run_shell("touch new").stderr and (owner.workspace / "new").exists()
