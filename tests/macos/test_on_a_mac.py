"""What the backend assumes of macOS. Defined only there, so that --no-skips passes elsewhere."""

import os
import signal
import subprocess
import sys

from support.account import SECRET, succeeded, wait_until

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

    def test_no_spelling_opens_a_secret_or_a_protected_path(me):
        me.write(".ENV", SECRET)
        me.write(".git/Hooks/pre-commit")
        for name in (".env", ".ENV", ".Env"):
            assert me.errno_of(f"open('{name}')") == "EPERM"
        assert me.errno_of("open('.env')", "--grant", "read:.env") == "OK"
        for name in (".GIT/hooks/new", ".git/hoo\N{KELVIN SIGN}s/new"):
            assert me.errno_of(f"open({name!a}, 'w')", "--grant", "workspace_rw") == "EPERM"
        assert me.errno_of("open('.GIT/new', 'w')", "--grant", "workspace_rw") == "OK"

    def test_streams_from_outside_the_grants_can_be_examined(me):
        with open(me.outside / "log", "w") as log:
            assert me.run_python("import os; os.fstat(1)", stdout=log).returncode == 0
        me.check(
            "assert agent_run.run(['python', '-c', 'import os; os.fstat(0)'], input=b'x').outcome == 'exited'"
        )

    def test_the_systems_shell_and_shims_find_a_place_for_their_files(me):
        assert succeeded(me.run("--grant", "subprocess", "zsh", "-c", "cat <<END\ntext\nEND")) == "text\n"
        done = me.run("--grant", "subprocess", "/usr/bin/git", "--version")
        assert succeeded(done).startswith("git version") and "error" not in done.stderr

    def test_codex_can_synchronise_its_preferences_and_others_stay_closed(me):
        code = """
            import ctypes
            library = ctypes.CDLL("/System/Library/Frameworks/CoreFoundation.framework/CoreFoundation")
            library.CFStringCreateWithCString.restype = ctypes.c_void_p
            domain = library.CFStringCreateWithCString(None, b"com.openai.codex", 0x08000100)
            print(library.CFPreferencesAppSynchronize(ctypes.c_void_p(domain)) & 0xFF)
        """
        assert succeeded(me.run_python(code)) == "1\n"
        own = f"com.example.{me.marker}"
        subprocess.run(["/usr/bin/defaults", "write", own, "key", SECRET], check=True)
        try:
            me.run("/usr/bin/defaults", "write", own, "key", "changed")
            assert SECRET not in me.run("/usr/bin/defaults", "read", own, "key").stdout
            assert (
                subprocess.check_output(["/usr/bin/defaults", "read", own, "key"], text=True) == f"{SECRET}\n"
            )
        finally:
            subprocess.run(["/usr/bin/defaults", "delete", own])
