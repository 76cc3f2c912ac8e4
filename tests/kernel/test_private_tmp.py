"""--private-tmp. Each test's own files lie beneath the host's /tmp too, and are all that it aims at."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from support.account import CODING, SECRET, succeeded, wait_until

LANDLOCK = ("--isolation", "landlock")
PRIVATE = (*LANDLOCK, "--private-tmp")
PATH_CALLS = Path(__file__).with_name("path_calls.py").read_text()


@pytest.fixture
def theirs(account):
    """A directory of the same account's in the host's /tmp."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name, "secret").write_text(SECRET)
        for path in (name, f"{name}/secret"):
            os.chown(path, account.uid, -1)
        yield Path(name)


def is_untouched(theirs):
    return [(path.name, path.read_text(), path.stat().st_mode & 0o777) for path in theirs.iterdir()] == [
        ("secret", SECRET, 0o644)
    ]


@pytest.mark.parametrize(
    ("place", "abi", "more"),
    [
        ("/tmp", "99", ()),
        ("/tmp", "2", ()),
        ("/dev/shm", "6", ("--trace",)),
        pytest.param("/var/tmp", "4", (), marks=pytest.mark.thorough),
    ],
)
def test_every_call_on_a_path_gives_what_a_real_mount_does(account, place, abi, more):
    account.write("calls.py", PATH_CALLS)
    command = (*CODING, "--", "python", "-IS", "calls.py", f"{place}/{account.marker}")
    expected = succeeded(account.run("--isolation", "namespaces", "--private-tmp", *command))
    assert "(b'hello', True)" in expected and expected.endswith("False)\n")
    served = succeeded(account.run(*PRIVATE, *more, *command, env={"OLDER_LANDLOCK_ABI": abi}))
    assert served.splitlines() == expected.splitlines()


def test_the_run_sees_only_its_own_and_the_way_to_what_was_granted(account, theirs):
    script = f"""
        test ! -e {theirs}; mkdir {theirs}; echo mine > {theirs}/secret; echo kept > "$PWD/kept"
        cd /tmp; ls; cat {theirs}/secret
    """
    listed = succeeded(account.run_shell(script, *PRIVATE)).split()
    way = [account.workspace.parts[2]] if account.workspace.is_relative_to("/tmp") else []
    assert listed == [*sorted([*way, theirs.name]), "mine"]
    assert is_untouched(theirs) and (account.workspace / "kept").exists()
    assert succeeded(account.run_shell(f"test ! -e {theirs}", *PRIVATE)) == ""
    granted = account.run_shell(f"cd /tmp; cat {theirs.name}/secret", *PRIVATE, f"--grant=read:{theirs}")
    assert succeeded(granted) == SECRET
    missing = [event["missing"] for event in account.events("--type", "launched")]
    assert "private-tmp" not in missing[0] and "workspace-secrets" in missing[0]


def test_a_grant_of_tmp_itself_gives_the_hosts(me):
    outside = me.write(me.outside / "file", "the host's")
    options = (*PRIVATE, "--grant=read:/tmp", "--grant=subprocess")
    assert succeeded(me.run(*options, "cat", outside)) == "the host's"
    assert "private-tmp" in me.events("--type", "launched")[0]["missing"]


@pytest.mark.parametrize("abi", ["2", "99"])
def test_swapping_links_and_paths_leads_init_nowhere_that_the_run_may_not_go(account, abi):
    victim = account.write(account.outside / "closed/secret", SECRET).parent
    readable = account.write(account.outside / "readable/secret", "readable").parent
    code = f"""
        import ctypes, os, threading, time
        libc, end, own = ctypes.CDLL(None), time.monotonic() + 1, "/tmp/{account.marker}"
        # A way to the host's files that the private /tmp does not cover.
        targets = ["/proc/self/root{victim}", "{victim}", "{readable}", "/proc/%d/root{victim}" % os.getpid()]
        os.makedirs(own + "/d"); os.chdir(own)
        for index, target in enumerate(targets):
            os.symlink(target, str(index))
        path, name = ctypes.create_string_buffer(300), own.encode() + b"/d/secret"
        def swap():
            while time.monotonic() < end:
                for index in range(len(targets)):
                    for _ in range(2):
                        libc.renameat2(-100, b"d", -100, b"%d" % index, 2)
                        path.value = b"{victim}/secret" if path.value == name else name
        threading.Thread(target=swap).start()
        opened = 0
        while time.monotonic() < end:
            for one in (name, path):
                for flags in (os.O_RDONLY, os.O_RDWR | os.O_CREAT, os.O_RDONLY | os.O_TRUNC):
                    if (file := libc.open(one, flags, 0o600)) >= 0:
                        opened += 1
                        assert {SECRET!r}.encode() not in os.read(file, 100)
                        os.close(file)
                libc.chmod(one, 0o600), libc.truncate(one, 0), libc.link(one, own.encode() + b"/linked")
                libc.rename(one, own.encode() + b"/taken"), libc.unlink(one), libc.mkdir(name + b"s", 0o700)
        assert opened
    """
    options = (*PRIVATE, *CODING, f"--grant=read:{readable}")
    succeeded(account.run_python(code, *options, env={"OLDER_LANDLOCK_ABI": abi}))
    assert is_untouched(victim)
    assert [(path.name, path.read_text()) for path in readable.iterdir()] == [("secret", "readable")]


def test_a_link_from_tmp_gives_no_more_than_its_target_has(account):
    readable = account.write(account.outside / "readable", "readable")
    script = f"""
        cd /tmp; ln -s {readable} r; ln -s /sys/kernel k; cat /tmp/r
        for attempt in 'echo x >> /tmp/r' 'chmod 600 /tmp/r' 'ln {readable} /tmp/h' 'mv {readable} /tmp/m' \\
            'rm /tmp/..{readable}' 'ls /tmp/..' 'mkdir /tmp/../var/{account.marker}' 'rmdir /dev/shm'; do
            if sh -c "$attempt" 2>/dev/null; then echo "$attempt"; fi
        done
    """
    assert succeeded(account.run_shell(script, *PRIVATE, f"--grant=read:{readable}")) == "readable"
    assert (readable.read_text(), readable.stat().st_nlink) == ("readable", 1)


def test_init_reads_none_of_its_own_links_for_the_run(account):
    code = """
        import os
        init, shown = os.open(f"/proc/{os.getppid()}", os.O_PATH), []
        os.symlink(f"/proc/self/fd/{init}", "/tmp/init")
        for start in (f"/proc/{os.getppid()}", "/tmp/init", f"/tmp/../proc/{os.getppid()}"):
            assert os.path.isfile(f"{start}/status")
            for name in ("cwd", "exe", "fd/0"):
                try:
                    shown.append(os.readlink(f"{start}/{name}"))
                except PermissionError:
                    pass
            assert not os.path.exists(f"{start}/root/etc")
        print(shown)
    """
    assert succeeded(account.run_python(code, *PRIVATE)) == "[]\n"


def test_a_long_path_is_not_written_past_the_end_of_a_small_stack(me, needs):
    needs("cc")
    source = """
        #include <stdio.h>
        #include <string.h>
        #include <sys/statfs.h>
        #include <ucontext.h>
        static char memory[16384], path[4000];
        static struct statfs status;
        static int result = -1;
        static void call(void) { result = statfs(path, &status); }
        int main(int count, char **words) {
            ucontext_t first, second;
            strcpy(path, words[1]);
            statfs("/", &status);  /* binds the symbol, which takes much stack */
            getcontext(&second);
            second.uc_stack.ss_sp = memory + 15360, second.uc_stack.ss_size = 1024, second.uc_link = &first;
            makecontext(&second, call, 0);
            swapcontext(&first, &second);
            int changed = 0;
            for (int i = 0; i < 15360; i++) changed += memory[i] != 0;
            printf("%d %d\\n", result, changed);
        }
    """
    me.write("small.c", source)
    me.shell("cc -o small small.c")
    path = "/tmp" + ("/" + "a" * 200) * 10
    assert succeeded(me.run_shell(f"mkdir -p {path}; ./small {path}", *PRIVATE)) == "0 0\n"


@pytest.mark.parametrize("interrupts", [False, True])
def test_signals_neither_starve_nor_break_a_redirected_call(me, interrupts):
    code = f"""
        import os, signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.siginterrupt(signal.SIGALRM, {interrupts})
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for _ in range(200):
            os.chdir("/tmp"); assert os.getcwd() == "/tmp"; os.chdir("/")
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    """
    succeeded(me.run_python(code, *PRIVATE))


def test_a_run_that_waits_for_a_fifo_can_be_paused_and_stopped(account):
    script = (
        "mkfifo /tmp/fifo; echo up; cat /tmp/fifo & read line; echo $line > /tmp/fifo; wait; cat /tmp/fifo"
    )
    wrapper, run = account.start(*PRIVATE, *CODING, "sh", "-c", script, stdin=-1)
    for verb in ("pause", "unpause"):
        succeeded(account.ctl(verb, run["id"]))
    print("through", file=wrapper.stdin, flush=True)
    assert wrapper.stdout.readline() == "through\n"
    succeeded(account.ctl("stop", run["id"]))
    assert wrapper.wait(30) == 123


def test_under_a_debugger_files_work_and_a_call_that_needs_ptrace_fails(me, needs):
    needs("strace")
    script = "echo text > /tmp/a; cat /tmp/a; python -ISc 'import os; os.chdir(\"/tmp\")' 2>&1 | tail -1"
    said = succeeded(me.run(*PRIVATE, *CODING, "--", "strace", "-fo", "/dev/null", "sh", "-c", script))
    assert said.startswith("text\nPermissionError: [Errno 1]")


@pytest.mark.parametrize("profile", ["readonly", "coding"])
def test_a_hidden_env_file_reads_as_empty_and_cannot_be_saved_over(account, profile):
    secret = account.write("app/.env", SECRET)
    account.shell("git init -q; ln -s app/.env link")
    script = """
        test -f app/.env; test ! -s app/.env; cat app/.env link; (cd app; cat < .env /dev/stdin)
        for attempt in 'echo A=1 >> app/.env' ': > link' 'sed -i s/a/b/ app/.env' 'rm app/.env' 'mv app b' \\
            'truncate -s0 app/.env' 'ln app/.env hard' 'mv app/.env b' 'git add -f app/.env' 'chmod 0 link'
        do
            if sh -c "$attempt" 2>/dev/null; then echo "$attempt"; fi
        done
        git add -A 2>/dev/null || :; git ls-files app; git clean -qfdx 2>/dev/null || :
    """
    options = (*PRIVATE, "--profile", profile, "--grant=subprocess")
    assert succeeded(account.run(*options, "--", "sh", "-ec", script)) == ""
    assert secret.read_text() == SECRET
    assert succeeded(account.run(*options, "--grant=read:app/.env", "cat", "app/.env")) == SECRET


def test_a_link_to_a_hidden_env_file_cannot_be_saved_over(me):
    me.write(".env", SECRET), me.write("shared/settings", SECRET)
    me.shell("mkdir a b; ln -s ../.env a/.env; ln -s ../shared/settings b/.env")
    script = """
        cat /proc/$$/cwd/.env "/proc/..$PWD/.env"
        for package in a b; do
            cat $package/.env
            for attempt in "sed -i s/a/b/ $package/.env" "rm $package/.env" "mv $package c"; do
                if sh -c "$attempt" 2>/dev/null; then echo "$attempt"; fi
            done
        done
    """
    assert succeeded(me.run_shell(script, *PRIVATE)) == ""
    assert me.shell("cat a/.env b/.env") == SECRET * 2


def test_git_never_sees_a_tracked_env_file_as_empty(me):
    me.write(".env", "A=1\n")
    identity = "-c user.name=a -c user.email=a@example.com"
    me.shell(f"git init -q; git add .env; git {identity} commit -qm first; echo B=2 >> .env")
    succeeded(me.run_shell(f"git {identity} commit -qam second", *PRIVATE))
    assert me.shell("git show HEAD:.env").startswith("A=1\n")


def test_a_sandboxs_commands_and_file_calls_share_it(account):
    account.write(".env", SECRET)
    account.check("""
        own = f"/tmp/{MARKER}"
        with agent_run.Sandbox(profile="coding", isolation="landlock", private_tmp=True) as box:
            box.write_file(f"{own}/bin/tool", f"#!{own}/sh\\necho $0 $(pwd -P) > out")
            assert box.exec(["sh", "-c", f"ln -s /bin/sh {own}/sh; chmod +x {own}/bin/tool"]).exit_code == 0
            assert box.exec(["tool"], cwd=own, env={"PATH": f"{own}/none:{own}/bin"}).exit_code == 0
            assert box.read_file(f"{own}/out") == f"{own}/bin/tool {own}\\n".encode()
            assert box.read_file(".env") == b""
            with pytest.raises(OSError):
                box.write_file(".env", "lost")
        assert not os.path.exists(own)
        """)
    assert (account.workspace / ".env").read_text() == SECRET


def test_a_sub_agent_has_a_tmp_of_its_own(me):
    me.write(".env", SECRET)
    script = (
        "echo outer > /tmp/a; agent-run --grant subprocess sh -c 'cat .env; ls /tmp/a || echo in > /tmp/a'"
    )
    assert succeeded(me.run_shell(f"{script}; cat /tmp/a", *PRIVATE, "--grant=delegate")) == "outer\n"


def test_a_profile_and_learning_carry_it_and_a_trace_takes_tmp_for_the_runs_own(me):
    profile = me.write(
        me.outside / "p.toml", 'private_tmp = true\nisolation = "landlock"\ngrants = ["subprocess"]'
    )
    script = "mkdir /tmp/d; cd /tmp/d; echo x > /tmp/d/a; cat /tmp/d/a"
    assert succeeded(me.run("--profile", profile, "--name=job", "--trace", "sh", "-ec", script)) == "x\n"
    assert not [event for event in me.events("--type", "denied") if "tmp/d" in json.dumps(event)]
    assert "private_tmp = true" in succeeded(me.ctl("learn", "job"))


def test_a_write_beside_the_workspace_fails_or_is_reported_as_discarded(me):
    done = me.run_shell("mkdir ../beside; echo x > ../beside/report", *PRIVATE)
    assert "beside/report" in done.stderr or (done.returncode and not me.workspace.is_relative_to("/tmp"))


def test_without_it_a_failure_on_tmp_names_it(me):
    failed = me.run_shell(f"echo x > /tmp/{me.marker}", *LANDLOCK)
    assert failed.returncode and failed.stderr.endswith("add: --private-tmp\n")
    assert "add: --private-tmp" not in me.run_shell(f"cat {me.workspace}/none", *LANDLOCK).stderr
    traced = me.run_shell(f"echo x > /tmp/{me.marker}", *LANDLOCK, "--trace")
    assert "--private-tmp" in json.dumps(me.events("--type", "denied")), traced.stderr
    assert "--private-tmp" in me.ctl("why", *LANDLOCK, "/tmp/file").stdout
    me.check("""
        with agent_run.Sandbox(profile="coding", isolation="landlock") as box:
            assert "private_tmp=True" in box.exec(["touch", f"/tmp/{MARKER}"]).denials[-1]
            assert "private_tmp" not in str(box.exec(["sh", "-c", "cat $PWD/none $TMPDIR/none"]).denials)
        """)


def test_without_it_runtimes_are_led_to_tmpdir(me, needs):
    needs("java"), needs("tmux")
    script = """
        java -XshowSettings:properties -version 2>&1 | grep -c -e "java.io.tmpdir = $TMPDIR$" -e 'own = kept'
        tmux -f /dev/null start-server; ls "$TMPDIR"
    """
    said = succeeded(me.run_shell(script, *LANDLOCK, "--env=JAVA_TOOL_OPTIONS=-Down=kept"))
    assert said.split() == ["2", f"tmux-{me.uid}"]


def test_a_timeout_ends_only_its_command_though_a_thread_waits_for_a_fifo(user):
    user.check("""
        code = "import threading; threading.Thread(target=open, args=['/tmp/f']).start()"
        with agent_run.Sandbox(profile="coding", isolation="landlock", private_tmp=True) as box:
            box.exec(["mkfifo", "/tmp/f"])
            assert box.exec(["python", "-ISc", code], timeout=1).code == "timeout"
            assert box.exec(["test", "-p", "/tmp/f"]).exit_code == 0
        """)


def test_a_resumed_run_keeps_it_and_a_snapshot_covers_a_masked_file(me):
    secret = me.write(".env", SECRET)
    script = "[ -e again ] || { touch again; echo up; sleep 60; }; echo served > /tmp/a; cat /tmp/a .env"
    wrapper, run = me.start(*PRIVATE, *CODING, "--snapshot", "sh", "-ec", script)
    secret.write_text("changed")
    succeeded(me.ctl("stop", run["id"]))
    wrapper.wait(30)
    assert ".env" in [change["path"] for change in me.ctl_json("diff", run["id"])["changes"]]
    succeeded(me.ctl("resume", run["id"]))
    wait_until(lambda: me.ctl("logs", run["id"]).stdout.endswith("served\n"))
