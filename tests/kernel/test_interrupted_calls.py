"""Under landlock, a signal fails no call that it would not fail outside a run."""

import textwrap

import pytest

from support.account import CODING, succeeded

LANDLOCK = ("--isolation", "landlock")
# Python sets no SA_RESTART, and repeats none of these calls.
PRELUDE = """
import ctypes, errno, fcntl, os, signal, socket, threading, time
libc = ctypes.CDLL(None, use_errno=True)
def work():
    open(name := f"file{threading.get_native_id()}", "w").close()
    for _ in range(300):
        os.chmod(name, 0o600), os.utime(name), os.link(name, name + "~"), os.unlink(name + "~")
        os.kill(os.getpid(), 0)
def pester(send):
    def loop():
        for _ in range(20_000):
            send(), time.sleep(0.0005)
    threading.Thread(target=loop, daemon=True).start()
def start_timer():
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
"""
SCENES = {
    "timer": "signal.signal(signal.SIGALRM, lambda *_: None); start_timer(); work()",
    "any-signal": """
        signal.signal(number := signal.SIGRTMIN + 5, lambda *_: None)
        pester(lambda main=threading.get_ident(): signal.pthread_kill(main, number))
        work()
    """,
    "child": """
        signal.signal(signal.SIGALRM, lambda *_: None)
        if os.fork():
            assert os.wait()[1] == 0
        else:
            start_timer(), work()
    """,
    "older-and-newer-threads": """
        go, done = threading.Event(), []
        def start():
            (thread := threading.Thread(target=lambda: done.append(go.wait() and work()))).start()
            return thread
        older = start()
        signal.signal(signal.SIGUSR1, lambda *_: None)
        both = older, start()
        pester(lambda: [signal.pthread_kill(each.ident, signal.SIGUSR1) for each in both if not done])
        go.set(), [each.join() for each in both]
        assert len(done) == 2
    """,
    "sockets": """
        signal.signal(signal.SIGALRM, lambda *_: None); start_timer()
        for n in range(200):
            with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
                server.bind(f"socket{n}"), server.listen(), client.connect(f"socket{n}"), client.send(b"x")
    """,
}


def inside(account, code, *options):
    code = PRELUDE + textwrap.dedent(code) + "\nos._exit(0)"
    return succeeded(account.run_python(code, *LANDLOCK, *CODING, "--timeout=200", *options))


@pytest.mark.parametrize("abi", ["99", "2"])
@pytest.mark.parametrize("scene", SCENES)
def test_no_call_fails(account, scene, abi):
    account.environment["OLDER_LANDLOCK_ABI"] = abi
    inside(account, SCENES[scene])


def test_a_signal_still_ends_a_call_that_really_waits(me):
    me.environment["OLDER_LANDLOCK_ABI"] = "2"  # where init sees some uses of fcntl and open
    code = """
        def is_interrupted(action):
            signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
            return action() == -1 and ctypes.get_errno() == errno.EINTR
        signal.signal(signal.SIGALRM, lambda *_: None)
        os.mkfifo("fifo")
        assert is_interrupted(lambda: libc.open(b"fifo", os.O_RDONLY | os.O_NOFOLLOW | os.O_CLOEXEC))
        held, wanted = (os.open("lock", os.O_RDWR | os.O_CREAT) for _ in range(2))
        fcntl.fcntl(held, fcntl.F_OFD_SETLK, lock := b"\\1" + bytes(31))
        assert is_interrupted(lambda: libc.fcntl(wanted, fcntl.F_OFD_SETLKW, lock))
        (server := socket.socket(socket.AF_UNIX)).bind("socket"), server.listen()
        assert is_interrupted(lambda: libc.accept(server.fileno(), None, None))
    """
    inside(me, code)


def test_only_a_process_with_such_a_handler_has_a_tracer(me):
    code = """
        import subprocess
        is_free = lambda: "TracerPid:\\t0\\n" in open("/proc/self/status").read()
        assert is_free()
        signal.signal(signal.SIGALRM, print)
        assert not is_free()
        subprocess.run(["grep", "-q", "TracerPid:.0$", "/proc/self/status"], check=True)
    """
    inside(me, code)


def test_a_leak_checker_still_works(me, needs):
    needs("gcc")
    source = """
        #include <signal.h>
        #include <stdlib.h>
        static void handler(int number) {}
        int main(void) {
            struct sigaction action = {.sa_handler = handler};
            for (int i = 0; i < 9; i++) *(volatile char *)malloc(77) = 0;
            return sigaction(SIGALRM, &action, 0);
        }
    """
    me.write("leak.c", source)
    me.shell("gcc -fsanitize=leak -o leak leak.c")
    assert "detected memory leaks" in me.run(*LANDLOCK, *CODING, "./leak").stderr


def test_a_debugger_does_not_wait_for_a_thread_that_cannot_stop(me):
    code = """
        is_refused = lambda pid: libc.ptrace(16, pid, 0, 0) == -1 and ctypes.get_errno() == errno.EPERM
        signal.signal(signal.SIGALRM, print)
        assert is_refused(os.getpid())
        if not (child := os.fork()):  # its first thread ends, and another stays
            threading.Thread(target=time.sleep, args=[60]).start()
            libc.syscall({"x86_64": 60, "aarch64": 93}[os.uname().machine], 0)
        while "zombie" not in open(f"/proc/{child}/status").read():
            time.sleep(0.01)
        assert is_refused(child)
    """
    inside(me, code)


def test_a_sandbox_outlasts_the_timeout_of_a_command_whose_threads_have_a_tracer(account):
    account.write(
        "threads.py",
        """
        import signal, threading, time
        signal.signal(signal.SIGALRM, print)
        threading.Thread(target=time.sleep, args=[60]).start()
        """,
    )
    account.check("""
        import logging; logging.disable()
        with agent_run.Sandbox(profile="coding", isolation="landlock") as box:
            assert box.exec(["python", "threads.py"], timeout=1).outcome == "limit-exceeded"
            assert box.exec(["true"]).exit_code == 0
        """)
