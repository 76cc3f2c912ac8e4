"""What the backend assumes of macOS. Defined only there, so that --no-skips passes elsewhere."""

import os
import signal
import subprocess
import sys

from support.account import wait_until

if sys.platform == "darwin":
    from agent_run._sandbox.macos import libsystem, processes
    from agent_run._sandbox.macos.member_scan import MEMBER, OUTSIDER
    from agent_run._sandbox.macos.sweep import Sweep, new_marker

    def confined(profile):
        command = ["/usr/bin/sandbox-exec", "-p", profile, "/bin/sh", "-c", "echo up; read line"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdout.readline()
        return process

    def test_only_a_process_with_the_marker_and_without_the_control_is_a_member():
        marker = new_marker()
        closed = "(version 1) (allow default) (deny mach-lookup)"
        marked = f'{closed} (allow mach-lookup (global-name "{marker}"))'
        with confined(marked) as member, confined(closed) as stranger:
            sweep = Sweep(marker)
            verdicts = [sweep.examine(pid) for pid in (member.pid, stranger.pid, os.getpid())]
            assert verdicts == [MEMBER, OUTSIDER, OUTSIDER]
            assert sweep.count() and list(sweep.members) == [member.pid]

    def test_a_process_is_seen_to_stop_and_to_exit():
        with subprocess.Popen(["/bin/sleep", "60"]) as child:
            named = processes.identify(child.pid)
            assert named.started and not processes.wait_for_exit(named, 0)
            assert libsystem.proc_pidinfo(child.pid).name == "sleep"
            processes.send_signal(named, signal.SIGSTOP)
            wait_until(lambda: processes.is_stopped(named))
            processes.send_signal(named, signal.SIGKILL)
            assert processes.wait_for_exit(named, 60)

    def test_the_doctor_finds_no_failure(me):
        report = me.ctl_json("doctor")
        assert report["isolation"] == "seatbelt"
