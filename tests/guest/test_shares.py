"""9p, as in WSL 2, and stacked file systems, on which a Landlock rule can grant nothing. And gVisor."""

import contextlib
import json
import os
import socket
import subprocess

import pytest

from support.account import CODING, succeeded, wait_until

HOST = os.environ.get("AGENT_RUN_TEST_HOST")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the guest")
BOTH = pytest.mark.parametrize("isolation", ["--isolation=namespaces", "--isolation=landlock"])
PORT = 5640


def sudo(*command, **options):
    return subprocess.run(["sudo", *map(str, command)], check=True, text=True, **options)


def is_listening():
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", PORT)) == 0


@contextlib.contextmanager
def mounted(me, kind):
    """A share that holds the directories `one` and `two`, each with a file."""
    source, point = me.directory / "source", me.directory / "share"
    source.mkdir()
    point.mkdir()
    if kind == "9p":
        me.spawn("/usr/sbin/diod", "--foreground", "--no-auth", f"--listen=127.0.0.1:{PORT}", "-e", source)
        wait_until(is_listening)
        options = f"trans=tcp,port={PORT},aname={source},uname=tester,access={me.uid},cache=none"
        sudo("mount", "-i", "-t", "9p", "-o", options, "127.0.0.1", point)
    elif kind == "fuse":
        sudo("modprobe", "fuse")
        sudo("bindfs", "-o", "entry_timeout=0,attr_timeout=0", source, point)
    else:
        sudo("modprobe", "ecryptfs")
        options = "key=passphrase:passphrase_passwd=dummy,no_sig_cache,ecryptfs_passthrough=n"
        options += ",ecryptfs_cipher=aes,ecryptfs_key_bytes=16,ecryptfs_enable_filename_crypto=n"
        sudo("mount", "-t", "ecryptfs", "-o", options, source, point)
    try:
        for name in ("one", "two"):
            (point / name).mkdir()
            (point / name / "file").write_text(f"{name}\n")
        yield point
    finally:
        sudo("umount", "--lazy", point)


# Defined rather than skipped, so that --no-skips passes on every host.
if HOST == "shares":

    @BOTH
    @pytest.mark.parametrize("kind", ["9p", "fuse"])
    def test_granted_trees_work_and_no_others(me, kind, isolation):
        with mounted(me, kind) as share:
            script = f"cat {share}/one/file; echo new >{share}/two/new; cat {share}/two/new"
            grants = ("--grant", f"read:{share}/one", "--grant", f"write:{share}/two")
            assert succeeded(me.run_shell(script, isolation, *grants)) == "one\nnew\n"
            assert me.run(isolation, *grants[:2], "cat", share / "two/file").returncode == 1

    @BOTH
    def test_a_workspace_on_9p_that_is_allowed_entry_by_entry(me, isolation):
        with mounted(me, "9p") as share:
            (share / ".env").write_text("dummy")
            done = me.run(isolation, "cat", "one/file", "two/file", ".env", cwd=share)
            assert done.stdout == "one\ntwo\n"

    def test_a_workspace_on_9p_outlasts_leaving_it(me):
        with mounted(me, "9p") as share:
            me.check(f"""
                with agent_run.Sandbox(isolation="landlock", workspace="{share}/one") as box:
                    assert box.exec(["cat", "{share}/one/file"], cwd="/").stdout == b"one\\n"
            """)

    def test_too_few_open_files_for_the_rules_on_9p(me):
        with mounted(me, "9p") as share:
            for name in (".env", *map(str, range(140))):
                (share / name).write_text("x")
            command = ("--isolation=landlock", "sh", "-c", "exec cat [0-9]*")
            assert succeeded(me.run(*command, cwd=share)) == "x" * 140
            me.prefix = ["prlimit", "--nofile=256"]
            done = me.run(*command, cwd=share)
            assert done.returncode == 125 and "Raise `ulimit -Hn`" in done.stderr

    @BOTH
    def test_a_stacked_file_system_is_refused_by_name(me, isolation):
        with mounted(me, "ecryptfs") as share:
            for options, cwd in (((), share / "one"), (("--grant", f"read:{share}/one"), me.workspace)):
                done = me.run(isolation, *options, "cat", share / "one/file", cwd=cwd)
                assert done.returncode == 125 and f"{share}/one is granted" in done.stderr, done
                assert "ecryptfs. Move the files" in done.stderr
            sudo("mount", "--mkdir", "--bind", share / "one", inner := me.workspace / "src")
            try:
                assert f"{inner} is granted" in me.run(isolation, *CODING, "true").stderr
            finally:
                sudo("umount", inner)

    @BOTH
    def test_a_toolchain_in_an_encrypted_home_bars_no_launch(me, isolation):
        with mounted(me, "ecryptfs") as share:
            (tool := share / ".cargo/bin/tool").parent.mkdir(parents=True)
            tool.write_text("#!/bin/sh\necho works")
            tool.chmod(0o755)
            variables = {"HOME": str(share), "PATH": f"{tool.parent}:{me.environment['PATH']}"}
            assert succeeded(me.run(isolation, "tool", env=variables)) == "works\n"

    def test_the_doctor_examines_the_current_directory(me):
        with mounted(me, "ecryptfs") as share:
            report = json.loads(me.ctl("doctor", "--json", cwd=share).stdout)
        (failed,) = [check for check in report["checks"] if check["status"] == "FAILS"]
        assert failed["name"] == "this-directory" and "ecryptfs" in failed["reason"]
        assert report["host"]["file_systems"]["current"]["type"] == "ecryptfs"

    def test_gvisor_is_refused_by_name(me):
        call = "import agent_run\ntry: agent_run.run(['true'])\nexcept agent_run.Unenforceable as e: print(e)"
        script = f'export AGENT_RUN_HOME=/tmp/state; {me.venv}/bin/agent-run true; {me.python} -c "$0"'
        runsc = ("runsc", "--network=none", "--platform=ptrace", "--ignore-cgroups", "do")
        done = sudo(*runsc, "sh", "-c", script, call, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert [("this is gVisor" in line, "runc" in line) for line in done.stdout.splitlines()] == [
            (True, True)
        ] * 2
