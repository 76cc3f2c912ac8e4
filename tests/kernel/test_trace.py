"""With --trace, each file that a run is kept from is logged with a grant that really allows it."""

import json
import os
import shlex
import signal
import socket
from pathlib import Path

import pytest

from support.account import CODING, SECRET, refusal, succeeded, wait_until

# Tries each statement, and prints the names of those that fail.
TRIER = """
import ctypes, json, os, socket, struct, subprocess, sys, threading
def in_thread(action):
    done = []
    thread = threading.Thread(target=lambda: done.append(action()))
    thread.start(), thread.join()
    assert done
def openat2(path):
    if ctypes.CDLL(None).syscall(437, -100, path.encode(), bytes(24), 24) < 0:
        open(path)
def through_link(target):
    link = os.environ["TMPDIR"] + "/link"
    os.symlink(target, link)
    try:
        open(link)
    finally:
        os.unlink(link)
failed = []
for name, statement in json.load(open("statements.json")).items():
    try:
        exec(statement)
    except Exception:
        failed.append(name)
print(*failed)
"""


def denials(account, run="job"):
    found = account.events("--run", run, "--type", "denied")
    return [event for event in found if event["code"] in ("read", "write")]


def notable(account, run="job"):
    found = [event for event in denials(account, run) if not event["routine"]]
    grants = {(event["code"], event["path"]): event["grant"] for event in found}
    assert len(grants) == len(found)
    return grants


def used(account, run="job"):
    (event,) = account.events("--run", run, "--type", "used")
    return event


def pasted_flags(done):
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("agent-run: to allow")]
    return shlex.split(line.partition("add: ")[2])


def traced(account, script, *options):
    return account.run(*CODING, "--trace", "--name", "job", *options, "--", "sh", "-c", script)


def test_each_kind_of_call_is_logged_and_the_flags_allow_them_all(account, backend):
    home, workspace = account.home, account.workspace
    reads = {
        "absolute": "open('{}')",
        "relative": "open('../project/../relative/file')",
        "dirfd": "os.open('../dirfd/file', 0, dir_fd=os.open('.', 0))",
        "tilde": "open(os.path.expanduser('~/tilde/file'))",
        "stat": "os.stat(os.path.expanduser('~/stat/file'))",
        "linked": "open('to-linked')",
        "own-link": "through_link('{}')",
        "thread": "in_thread(lambda: open('{}'))",
        "openat2": "openat2('{}')",
        "child": "subprocess.run(['cmp', '{0}', '/bin/true'], check=True)",
        "exec": "subprocess.run(['{}'], check=True)",
        "interpreter": "subprocess.run(['./script'], check=True)",
    }
    on_file = {
        "append": "open('{}', 'r+')",
        "truncate": "os.truncate('{}', 0)",
        "chmod": "os.chmod('{}', 0o700)",
        "utime": "os.utime('{}')",
    }
    on_folder = {
        "create": "open('{}.new', 'w')",
        "mkdir": "os.mkdir('{}.new')",
        "symlink": "os.symlink('x', '{}.new')",
        "unlink": "os.unlink('{}')",
        "rename": "os.rename('{0}', '{0}.new')",
    }
    statements, expected = {}, {}
    for name, statement in (reads | on_file | on_folder).items():
        file = account.write(home / name / "file", Path("/bin/true").read_bytes(), 0o755)
        statements[name] = statement.format(file)
        grant = f"read:{file}" if name in reads else f"write:{file if name in on_file else file.parent}"
        if name not in ("create", "mkdir", "symlink"):
            expected[grant.partition(":")[0], str(file)] = grant
        if ".new" in statement:
            expected["write", f"{file}.new"] = grant
    account.write(home / "listed/file")
    statements["list"] = f"assert os.listdir('{home}/listed')"
    expected["read", f"{home}/listed"] = f"read:{home}/listed"
    statements["connect"] = f"socket.socket(socket.AF_UNIX).connect('{home}/s')"
    expected["write", f"{home}/s"] = f"socket:{home}/s"
    (workspace / "to-linked").symlink_to("../linked/file")
    account.write("script", f"#!{home}/interpreter/file\n", 0o755)
    account.write("statements.json", json.dumps(statements))
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{home}/s")
        server.listen()
        account.own()
        done = account.run_python(TRIER, *CODING, *backend, "--trace", "--name", "job")
        assert succeeded(done).split() == list(statements)
        assert notable(account) == expected
        grants = [word for grant in set(expected.values()) for word in ("--grant", grant)]
        again = account.run_python(TRIER, *CODING, *backend, *grants, "--trace", "--name", "again")
    assert succeeded(again).split() == [] and notable(account, "again") == {}
    assert set(used(account, "again")["grants"]) == {"subprocess", *expected.values()}


def test_a_folder_or_a_link_on_the_way_is_part_of_the_grant(me):
    me.write("file")
    (me.home / "link").symlink_to(me.write(me.home / "real/file").parent)
    (me.home / "passed").mkdir()
    command = ("cat", "../link/file", "../passed/../project/file")
    flags = pasted_flags(me.run("--trace", *command))
    assert flags[1::2] == [f"read:{me.home}/link/file", f"read:{me.home}/passed"]
    succeeded(me.run(*flags, *command))


def test_no_flag_is_offered_where_only_the_full_path_helps(me):
    file = me.write(me.home / "data/file")
    done = traced(me, f"cat ~/data/file; ls ~; cat {file}", "--grant", f"read:{me.home}")
    assert notable(me) == {("read", str(file)): None, ("read", str(me.home)): None}
    assert done.returncode == 0 and done.stderr.count("use this full path") == 2


def test_the_summary_can_be_pasted(account, backend):
    for name in ("a b", "c", "d", "e"):
        account.write(account.home / "it's data" / name)
    account.write(account.home / "odd" / os.fsdecode(b"\x1b[2J\xff\n"))
    script = r"""cat ../"it's data"/"a b" ../"it's data"/c ../"it's data"/d ../"it's data"/e
        cat "$(printf '../odd/\033[2J\377')
" 2>/dev/null; echo >result"""
    options = (*backend, "--grant", "subprocess")
    done = account.run(*options, "--trace", "--", "sh", "-c", script)
    flags = pasted_flags(done)
    assert flags[1::2] == [f"read:{account.home}/it's data", f"read:{account.home}/odd", "workspace_rw"]
    assert "\x1b" not in done.stderr and "\\x1b[2J" in done.stderr
    succeeded(account.run(*options, *flags, "--", "sh", "-ec", script))


def test_what_would_fail_outside_too_is_left_out(account, backend):
    closed = account.write(account.home / "data/closed", mode=0)
    script = f"""
        cat ../absent ../data/absent /absent; echo >../absent/file; mkdir /usr; rm ../data/absent
        echo >$TMPDIR/own; cat $TMPDIR/own; mkdir -p ~/data; echo >~/data/own; cat ~/data/own >/dev/stdout
        [ $(id -u) = 0 ] || {{ cat {closed}; touch /usr/file; }}
        python -c 'import multiprocessing, os; multiprocessing.Lock(); os.openpty()'; git init -q; git status
    """
    done = traced(account, script, *backend)
    assert notable(account) == {} and "the trace found no file to grant" in done.stderr


def test_no_flag_is_offered_for_what_is_guarded(account):
    key = account.write(account.home / ".ssh/id_ed25519", SECRET)
    account.write(".env", SECRET)
    account.write("notes/private", SECRET)
    account.write(".vscode/tasks.json")
    succeeded(account.run("true"))
    script = f"cat {key} .env notes/private; ls {account.state}; echo >.vscode/tasks.json; mv notes elsewhere"
    done = traced(account, script, "--hide", "notes/private")
    found = {Path(e["path"]).name: (e["grant"], e["guard"]) for e in denials(account) if not e["routine"]}
    assert found == {
        "id_ed25519": (None, "secret"), ".env": (None, "secret"), "tasks.json": (None, "protected"),
        "private": (None, None), "state": (None, None), "notes": (None, None),
    }  # fmt: skip
    assert "--grant" not in done.stderr and "the launcher's state" in done.stderr


def test_routine_denials_stay_in_the_back(account, backend):
    library = account.write(account.home / "library/module.py")
    account.write(account.home / ".inputrc")
    script = f"PYTHONPATH={library.parent} python -c 'import module'; read line <~/.inputrc"
    done = traced(account, script, *backend, "--grant", f"read:{library.parent}")
    routine = {Path(event["path"]).name for event in denials(account) if event["routine"]}
    assert routine >= {"__pycache__", ".inputrc"} and notable(account) == {}
    assert "usually do without" in done.stderr and "--grant" not in done.stderr


def test_only_a_git_command_that_needs_the_index_asks_for_a_writable_workspace(me):
    me.shell("git init -q; touch file")
    assert "--grant" not in me.run("--grant", "subprocess", "--trace", "git", "status").stderr
    assert pasted_flags(me.run("--grant", "subprocess", "--trace", "git", "add", "file"))[1] == "workspace_rw"


def test_a_trace_lifts_no_denial(account, backend):
    file = account.write(account.outside / "file", "kept")
    code = f"""
        import os, socket
        for statement in (
            "os.chmod(file, 0o600)", "os.utime(file, (1, 1))", "os.open(file, os.O_TRUNC)",
            "os.open(file, 3)", "os.unlink(file)", "os.truncate(file, 0)", "os.fork()", "os.chroot('/')",
            "socket.socket(socket.AF_UNIX).connect(file + '.sock')", "os.open('/dev/shm/x', 0o302)",
        ):
            try:
                print(exec(statement, globals(), {{"file": "{file}"}}))
            except OSError as error:
                print(error.errno)
    """
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{file}.sock")
        server.listen()
        before, options = file.stat(), (*backend, "--grant", f"read:{file}")
        plain, with_trace = (
            succeeded(account.run_python(code, *options, *more)) for more in ((), ["--trace"])
        )
    assert with_trace == plain and plain.split().count("None") <= 2
    assert (file.stat().st_ctime_ns, file.read_text()) == (before.st_ctime_ns, "kept")


def test_the_grants_in_use_are_logged(account, backend):
    data, idle, out = (account.write(account.home / name / "file").parent for name in ("data", "idle", "out"))
    grants = [f"--grant={grant}" for grant in (f"read:{data}", f"read:{idle}", f"write:{out}", "network")]
    succeeded(
        traced(account, f"read x <{data}/file; echo >{out}/new; read y <{data}/absent; :", *backend, *grants)
    )
    event = used(account)
    assert (event["read"], event["written"], event["complete"]) == ([f"{data}/file"], [str(out)], True)
    assert set(event["grants"]) == {f"read:{data}", f"write:{out}"}
    code = "import os, socket; socket.socket(); open('new', 'w'); os.fork() and os.wait()"
    succeeded(account.run_python(code, *CODING, *backend, *grants, "--trace", "--name", "other"))
    assert set(used(account, "other")["grants"]) == {"workspace_rw", "subprocess", "network"}


def test_a_flood_is_cut_and_that_is_said(me):
    late = me.write(me.home / "late/file")
    me.write(me.home / "many/file")
    done = traced(me, f"for n in $(seq 3000); do true >../many/$n; done 2>/dev/null; cat {late}")
    found = notable(me)
    assert ("read", str(late)) in found and len(found) == 251
    assert not used(me)["complete"] and "the trace is incomplete" in done.stderr
    assert len([line for line in done.stderr.splitlines() if line.startswith("agent-run")]) < 16


def test_a_program_that_cannot_be_followed_is_named(me):
    code = "import ctypes, os; ctypes.CDLL(None).prctl(4, 0); os.path.exists('../file')"
    done = me.run_python(code, "--trace", "--name", "job")
    assert "python does not let its memory be read" in done.stderr and not used(me)["complete"]


def test_restarts_log_each_file_once_and_a_detached_run_sums_up_in_its_log(me):
    file = me.write(me.home / "data/file")
    run = me.detach(
        "--trace", "--restart=on-crash", "--max-restarts", "1", "--backoff", "0.01", "--", "cat", str(file)
    )
    me.ctl("wait", run)
    assert (
        notable(me, run) == {("read", str(file)): f"read:{file}"}
        and me.types("--run", run).count("used") == 2
    )
    wait_until(lambda: f"--grant read:{file}" in me.ctl("logs", run).stdout)


def test_the_command_itself_and_a_sandboxs_own_calls_are_traced(account, backend):
    tool, data = (account.write(account.home / "x" / name, "#!/bin/sh\n", 0o755) for name in ("tool", "data"))
    caller = account.start_caller(f"""
        with agent_run.Sandbox(trace=True, name="job", isolation={backend[-1]!r}) as box:
            assert box.exec([{str(tool)!r}]).exit_code != 0
            with pytest.raises(OSError):
                box.read_file({str(data)!r})
            result = box.exec(["touch", "file"])
            assert result.exit_code == 1 and "data" not in str(result.denials)
    """)
    errors = caller.communicate()[1]
    assert caller.returncode == 0 and "the run was denied 3 files" in errors, errors
    assert notable(account) == {
        ("read", str(tool)): f"read:{tool}",
        ("read", str(data)): f"read:{data}",
        ("write", f"{account.workspace}/file"): "workspace_rw",
    }
    assert used(account)["complete"]


@pytest.mark.parametrize("stalled", ["supervisor", "judge"])
def test_a_run_goes_on_and_stops_while_the_tracing_is_stalled(me, stalled):
    code = "import os, sys, time; print(flush=True); input()\n"
    code += "for n in range(1500): os.path.exists(f'/{n}' + '/x' * 500)\nprint(flush=True); time.sleep(60)"
    wrapper, run = me.start("--trace", "--name", "job", "--", "python", "-c", code, stdin=-1)
    children = Path(f"/proc/{wrapper.pid}/task/{wrapper.pid}/children").read_text().split()
    (judge,) = [int(pid) for pid in children if b"judge" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(wrapper.pid if stalled == "supervisor" else judge, signal.SIGSTOP)
    print(file=wrapper.stdin, flush=True)
    assert wrapper.stdout.readline()
    wrapper.send_signal(signal.SIGCONT)
    succeeded(me.ctl("kill", run["id"]))
    errors = wrapper.communicate(timeout=60)[1]
    assert not Path(f"/proc/{judge}").exists() and (stalled != "judge" or "incomplete" in errors)


def test_a_port_of_the_hosts_is_named_if_something_listens_there(me):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as idle:
        idle.bind(("127.0.0.1", 0))
        port, idle_port = server.getsockname()[1], idle.getsockname()[1]
        code = f"import socket\nfor port in {port}, {idle_port}:\n"
        code += "    print(socket.socket().connect_ex(('127.0.0.1', port)) == 0)"
        done = me.run_python(code, "--trace")
        assert done.stdout.split()[0] == "False"
        assert pasted_flags(done) == ["--grant", f"network:localhost:{port}"]
        again = me.run_python(code, "--trace", *pasted_flags(done))
    assert again.stdout.split()[0] == "True" and "--grant" not in again.stderr


def test_signals_fail_no_call_that_they_would_not_fail_untraced(account, backend):
    account.write(
        "timer.py",
        """
        import ctypes, os, signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        for _ in range(1000):
            os.stat("."), os.chmod("timer.py", 0o644)
        call, name = ctypes.CDLL(None).syscall, b"timer.py"
        for _ in range(3000):  # with the same registers each time. Python would try again by itself
            os.close(call(257, -100, name, 0, 0, 0, 0))
        os.mkfifo("fifo")
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        signal.signal(signal.SIGALRM, lambda *_: print("interrupted", flush=True) or os._exit(0))
        open("fifo")
        """,
    )
    loop = "for i in $(seq 60); do true & for j in 1 2 3 4 5; do [ -f timer.py ] || echo missed; done; done"
    is_free = "grep -c 'TracerPid:.0$' /proc/self/status"
    done = traced(account, f"{loop}; ({loop}); {is_free} | cat; python timer.py", *backend, "--timeout=60")
    assert succeeded(done).split() == ["1", "interrupted"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_handler_that_ends_the_work_cleanly_fails_no_call(me, name):
    code = f"""
        import os, signal
        asked, parent = [], os.getpid()
        signal.signal(signal.{name}, lambda *_: asked.append(True))
        reader, writer = os.pipe()
        if not os.fork():
            while os.read(reader, 1):
                os.kill(parent, signal.{name})
        for _ in range(50):
            asked.clear(), os.write(writer, b"x")
            while not asked:
                os.stat(".")
    """
    succeeded(me.run_python(code, *CODING, "--trace", "--timeout=60"))


def test_threads_that_start_during_an_exec_do_not_hang_init(me, backend):
    # The kernel looks an interpreter up with the exec's lock held. This one takes it a while.
    for n in range(30):
        (me.workspace / f"link{n}").symlink_to("d/../" * 800 + f"link{n + 1}" if n < 29 else "/bin/true")
    me.write("d/file")
    me.write("slow", "#!./link0\n", 0o755)
    code = """
        import _thread, ctypes, os, signal, time
        libc, thread = ctypes.CDLL(None), ctypes.byref(ctypes.c_ulong())
        def start_threads():
            for _ in range(50):
                libc.pthread_create(thread, None, libc.pause, None)
        for n in range(20):
            if not os.fork():
                signal.signal(signal.SIGALRM, print)
                for _ in range(3):
                    _thread.start_new_thread(start_threads, ())
                time.sleep(n / 20_000)
                libc.execl(b"./slow", b"slow", None)
                os._exit(1)
            assert os.wait()[1] == 0
    """
    succeeded(me.run_python(code, *CODING, *backend, "--trace", "--timeout=60"))


def test_init_gives_way_to_a_debugger(me, backend):
    code = """
        import ctypes, os, signal
        libc = ctypes.CDLL(None)
        signal.signal(signal.SIGALRM, print)
        for request in (0, 16, 0x4206):  # TRACEME, ATTACH, SEIZE
            reader, writer = os.pipe()
            if not (child := os.fork()):
                os.write(writer, b"%d" % (request or libc.ptrace(0, 0, 0, 0)))
                signal.pause()
            assert int(os.read(reader, 9)) == request
            assert not request or libc.ptrace(request, child, 0, 0) == 0
            assert f"TracerPid:\\t{os.getpid()}\\n" in open(f"/proc/{child}/status").read()
    """
    succeeded(me.run_python(code, *CODING, *backend, "--trace", "--timeout=60"))


def test_a_trace_that_cannot_work_is_refused(me):
    holder = """
import struct, subprocess, sys
from agent_run._sandbox.linux import libc, seccomp
libc.prctl(38, 1)
seccomp.load(allow_all := struct.pack("HBBI", 6, 0, 0, 0x7FFF0000), allow_all, waits_killably=False)
sys.exit(subprocess.call(sys.argv[1:]))
"""
    me.prefix = [me.python, "-c", holder]
    succeeded(me.run("true"))
    assert "which --trace needs" in refusal(me.run("--trace", "true"))


def test_a_busy_traced_run_can_be_paused_and_stopped_and_keeps_its_trace(account, backend):
    file = account.write(account.home / "data/file")
    code = f"""
import contextlib, os, signal, time
signal.signal(signal.SIGUSR1, print)  # so that init attaches to it
with contextlib.suppress(OSError):
    open("{file}")
print(flush=True)
end = time.time() + 60
while time.time() < end:
    os.stat(".")
"""
    wrapper, run = account.start(*backend, "--trace", "--name", "job", "--", "python", "-c", code)
    wait_until(lambda: notable(account))
    for verb in ("pause", "unpause", "pause", "unpause", "pause", "stop"):
        succeeded(account.ctl(verb, run["id"]))
    assert f"--grant read:{file}" in wrapper.communicate()[1]
    assert account.events("--type", "user-killed")[0]["signal"] == signal.SIGTERM
