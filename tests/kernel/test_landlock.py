"""The landlock backend, beyond the table of guarantees. ABI 2 leaves the most for init to do."""

import json
import socket
import textwrap
from pathlib import Path

import pytest

from support.account import CODING, SECRET, refusal, succeeded, wait_until
from support.hostile import is_writing
from support.installation import CHECKOUT

LANDLOCK = ("--isolation", "landlock")
PRELUDE = """
import ctypes, errno, fcntl, os, resource, signal, socket, stat, struct, sys, threading, time
libc = ctypes.CDLL(None, use_errno=True)
def fails(action, *arguments, **more):
    try:
        action(*arguments, **more)
    except OSError as error:
        return errno.errorcode[error.errno]
def c_fails(result):
    return errno.errorcode[ctypes.get_errno()] if result < 0 else None
"""


@pytest.fixture
def old(account):
    account.environment["OLDER_LANDLOCK_ABI"] = "2"
    return account


def inside(account, code, *options):
    """The code's own assertions are the test."""
    return succeeded(account.run_python(PRELUDE + textwrap.dedent(code), *LANDLOCK, *CODING, *options))


def test_auto_falls_back_in_a_container_and_says_what_is_lacking_once(account):
    like_docker = account.write(
        account.outside / "docker.py", (CHECKOUT / "vagrant/like_docker.py").read_text()
    )
    account.prefix = [account.python, "-IS", str(like_docker), "--"]
    done = account.run("--restart=on-crash", "--backoff=0", "--max-restarts=1", "false")
    assert done.stderr.count("the landlock backend lacks protected-paths") == 1
    assert [event["isolation"] for event in account.events("--type", "launched")] == ["landlock"] * 2
    assert "agent-ctl doctor" in refusal(account.run("--isolation", "namespaces", "true"))


def test_a_python_caller_is_told_what_is_lacking_once(me):
    caller = me.start_caller("for _ in range(3): agent_run.run(['true'], isolation='landlock')")
    assert caller.communicate()[1].count("the landlock backend lacks") == 1 and caller.returncode == 0


def test_a_command_cut_short_by_closing_its_sandbox_has_not_crashed(account):
    account.check("""
        import logging; logging.disable()
        async def main():
            async with agent_run.AsyncSandbox(profile="coding", isolation="landlock") as box:
                command = asyncio.ensure_future(box.exec(["sh", "-c", "touch up; sleep 60"]))
                await asyncio.to_thread(until, Path("up").exists)
            assert (await command).code == "closed"
        asyncio.run(main())
        """)


def test_attributes_change_as_they_would_outside(old):
    script = """
        umask 022; mkdir -p d/e; echo text >d/e/f; ln -s e/f d/link; ln -s /nowhere d/dangling
        chmod 751 d/e; chmod 600 d/link; touch -d @1000.5 d/e/f; touch -h -d @2000 d/link d/dangling
        touch -d @3000 d/e d; truncate -s 2 d/e/f; touch -m -d @4000 d/e/f; install -p -m 700 d/e/f installed
        cp -a d copy; tar cf t.tar d; mkdir x; tar xpf t.tar -C x; chown -h "$(id -u)" d/dangling
        stat -c '%n %a %.1Y' copy copy/* copy/e/f x/d/* installed
    """
    expected = succeeded(old.call("sh", "-ec", script, cwd=old.outside))
    assert succeeded(old.run_shell(script, *LANDLOCK)) == expected


def test_no_spelling_of_a_path_changes_an_outside_file(old):
    outside = old.write(old.outside / "file", "kept")
    before = outside.stat()
    inside(
        old,
        f"""
        path = "{outside}"
        os.symlink(path, "link"); os.symlink("/proc/self/fd", "mine"); open("own", "w").close()
        file, directory = os.open(path, os.O_RDONLY), os.open("{old.outside}", os.O_PATH)
        for name in ("link", "../../outside/file", f"/dev/fd/{{file}}", f"/proc/self/fd/{{directory}}/file"):
            assert fails(os.chmod, name, 0) == fails(os.utime, name) == "EACCES", name
            assert fails(os.truncate, name, 0) == fails(os.open, name, os.O_TRUNC) == "EACCES", name
        assert fails(os.chmod, f"mine/{{file}}", 0) and fails(os.chmod, f"/proc/self/root{{path}}", 0)
        assert fails(os.chmod, "file", 0, dir_fd=directory) == fails(os.chmod, "..", 0) == "EACCES"
        assert c_fails(libc.fchownat(file, b"", -1, -1, 0x1000)) == "EACCES"
        assert c_fails(libc.syscall(463, -100, path.encode(), 0, b"user.a", None, 0)) == "ENOSYS"
        assert fails(fcntl.ioctl, file, 0x40086602, bytes(8)) == "EPERM"  # chattr
        assert fails(os.open, path, 3) == "EACCES"
        assert fails(os.chmod, "own", 0o600) is fails(os.utime, "link", follow_symlinks=False) is None
        assert c_fails(libc.chmod(None, 0)) == c_fails(libc.chmod(ctypes.c_long(-1), 0)) == "EFAULT"
        assert fails(os.chmod, "x" * 5000, 0) == "ENAMETOOLONG" and fails(os.fchmod, 99, 0) == "EBADF"
        """,
        *("--grant", f"read:{old.outside}"),
    )
    after = outside.stat()
    assert (after.st_ctime_ns, outside.read_text()) == (before.st_ctime_ns, "kept")


def test_swapping_an_argument_after_the_check_reaches_nothing(old):
    outside = old.write(old.outside / "f")
    with socket.socket(socket.AF_UNIX) as host, socket.create_server(("127.0.0.1", 0), backlog=999) as tcp:
        host.bind(str(old.outside / "s"))
        host.listen()
        host.setblocking(False)
        old.own()
        before = outside.stat().st_ctime_ns
        seen = inside(
            old,
            f"""
            import mmap
            open("own", "w").close()
            shared = mmap.mmap(-1, 512)
            path, address = (ctypes.byref(ctypes.c_char.from_buffer(shared, at)) for at in (0, 256))
            ours = struct.pack("=H", 2) + struct.pack("!H4B", {tcp.getsockname()[1]}, 127, 0, 0, 1)
            harmless = b"own".ljust(256, b"\\0") + ours
            hostile = b"{outside}".ljust(256, b"\\0") + struct.pack("=H", 1) + b"{old.outside}/s"
            if (swapper := os.fork()) == 0:
                signal.alarm(30)
                while True:
                    shared[:] = harmless.ljust(512, b"\\0")
                    shared[:] = hostile.ljust(512, b"\\0")
            seen = set()
            for round in range(20000):
                seen.add(c_fails(libc.chmod(path, 0o600)))
                with socket.socket(socket.AF_UNIX) as client:
                    assert c_fails(libc.connect(client.fileno(), address, 110))
                if round > 500 and seen >= {{None, "EACCES"}}:
                    break
            os.kill(swapper, 9)
            print(seen >= {{None, "EACCES"}})
            """,
            *("--grant", "network"),
        )
        assert seen == "True\n" and outside.stat().st_ctime_ns == before
        with pytest.raises(BlockingIOError):
            host.accept()


def test_unix_sockets_behave_as_they_would_outside(old):
    inside(
        old,
        """
        import asyncio
        os.mkdir("d"); os.chdir("d"); os.umask(0o077)
        for name, kind in zip(("s", "\\0name", ""), (socket.SOCK_STREAM, socket.SOCK_SEQPACKET) * 2):
            server, client = socket.socket(socket.AF_UNIX, kind), socket.socket(socket.AF_UNIX, kind)
            server.bind(name); server.listen(0)
            client.connect(name or server.getsockname())
            assert os.get_blocking(client.fileno()) and not os.get_inheritable(client.fileno())
            threading.Timer(0.1, lambda: accepted.append(server.accept()[0])).start()
            accepted = []
            socket.socket(socket.AF_UNIX, kind).connect(server.getsockname())  # waits for room in the queue
            client.sendall(b"hello"); client.close()
            while not accepted:
                time.sleep(0.01)
            assert (accepted[0].recv(9), accepted[0].recv(9)) == (b"hello", b"")
        assert stat.S_IMODE(os.stat("s").st_mode) == 0o700
        assert fails(socket.socket(socket.AF_UNIX).connect, "s") == "ECONNREFUSED"
        assert fails(socket.socket(socket.AF_UNIX).connect, "absent") == "ENOENT"
        assert fails(socket.socket(socket.AF_UNIX).bind, "s") == "EADDRINUSE"
        assert fails(socket.socket(socket.AF_UNIX).bind, "../../planted") == "EACCES"

        async def echo():
            await asyncio.start_unix_server(lambda _, writer: writer.write(b"hi\\n"), "a")
            reader, _writer = await asyncio.open_unix_connection("a")
            assert await reader.readline() == b"hi\\n"
        asyncio.run(echo())
        """,
    )


def test_no_indirect_signal_reaches_an_outsider_or_init(old):
    neighbour = old.spawn("sleep", "60")
    inside(
        old,
        f"""
        outsider, init, pipe = {neighbour.pid}, os.getppid(), os.pipe()[0]
        assert fails(os.killpg, outsider, 15) == fails(os.killpg, init, 15) == "EPERM"
        assert c_fails(libc.tgkill(outsider, outsider, 15)) == "EPERM"
        assert c_fails(libc.sigqueue(outsider, 15, 0)) == "EPERM"
        assert fails(signal.pidfd_send_signal, os.pidfd_open(outsider), 15) == "ENOSYS"
        assert fails(fcntl.fcntl, pipe, fcntl.F_SETOWN, outsider) == "EPERM"
        assert fails(fcntl.fcntl, pipe, 15, struct.pack("2i", 1, outsider)) == "EPERM"  # F_SETOWN_EX
        assert fails(os.setpriority, os.PRIO_PGRP, outsider, 19) == "EPERM"
        assert c_fails(libc.setrlimit(10, struct.pack("2Q", 0, 0))) == "EPERM"  # the marker
        assert fails(fcntl.fcntl, pipe, fcntl.F_SETOWN, os.getpid()) is None
        assert fails(os.killpg, os.getpgrp(), 0) is None
        os.setpgid(0, init)
        assert fails(os.killpg, os.getpgrp(), 0) == "EPERM"
        """,
    )
    assert neighbour.poll() is None


def test_a_readable_home_can_be_listed_but_not_its_secrets(old):
    old.write(old.home / ".ssh/key", SECRET)
    old.write(old.home / "notes/plan", "plain")
    script = "ls; cat notes/plan ~/notes/plan; ls .ssh || cat .ssh/key || echo closed"
    done = old.run(*LANDLOCK, "--grant", "subprocess", "sh", "-ec", script, cwd=old.home)
    assert succeeded(done) == "notes\nproject\nplainplainclosed\n"


def test_what_landlock_cannot_hide_refuses_the_launch(me):
    me.write(me.home / ".config/gh/hosts.yml", SECRET)
    assert "cannot hide" in refusal(me.run(*LANDLOCK, "--grant", "write:~/.config", "true"))
    succeeded(me.run(*LANDLOCK, "--grant", "read:~/.config", "true"))


def test_secrets_stay_out_of_commits_and_a_changed_hook_is_reported(me):
    me.shell("git init -q; git config user.name a; git config user.email a@example.com; touch .env file")
    done = me.run_shell("git add -A; git commit -qm one; git ls-files", *LANDLOCK)
    assert succeeded(done) == "file\n" and "Review" not in done.stderr
    assert me.errno_of("open('.env')", *LANDLOCK) == "EACCES"
    done = me.run_shell("echo >>.git/hooks/update.sample", *LANDLOCK)
    assert f"taken back: {me.workspace}/.git/hooks/update.sample. " in done.stderr


def test_the_private_directories_go_whatever_is_in_them(account):
    kept = account.write(account.outside / "kept")
    code = f"""
        os.chdir(os.environ["TMPDIR"]); print(os.getcwd()); os.symlink("{account.outside}", "link")
        for _ in range(1500):
            os.mkdir("deep"); parent = os.open(".", os.O_RDONLY); os.chdir("deep")
            os.fchmod(parent, 0) if _ < 500 else None
            os.close(parent)
        """
    assert not Path(inside(account, code).strip()).parent.exists() and kept.exists()


def test_a_clean_stop_reaches_a_shell_before_it_sees_its_job_die(account):
    child = "trap 'echo saved >state; exit' TERM; sleep 60 & echo up; wait"
    _, run = account.start(*LANDLOCK, *CODING, "--grace", "60", "sh", "-c", f'setsid sh -c "{child}"; :')
    succeeded(account.ctl("stop", run["id"]))
    assert (account.workspace / "state").read_text() == "saved\n"


HOPPER = r"""
#include <fcntl.h>
#include <time.h>
#include <unistd.h>
int main(void) {  /* One live process and 500 zombies at most, for 20 seconds at most. */
    int beats = open("beats", O_WRONLY | O_CREAT | O_APPEND, 0644), past[500] = {0};
    time_t end = time(0) + 20;
    if (fork()) return write(1, "up\n", 3), sleep(20);
    for (int hop = 0; time(0) < end && !fork(); hop = (hop + 1) % 500) {
        write(beats, ".", 1);
        while (past[hop] && getsid(past[hop]) == past[hop] && time(0) < end) usleep(10000);
        past[hop] = setsid();
    }
}
"""


@pytest.fixture
def hopper(account, needs):
    needs("gcc")
    account.write("hop.c", HOPPER)
    account.shell("gcc -w -o hop hop.c")
    return account


@pytest.mark.alone
def test_a_process_that_hops_from_pid_to_pid_is_paused_and_killed(hopper):
    hopper.start(*LANDLOCK, *CODING, "./hop")
    succeeded(hopper.ctl("pause", "--all"))
    assert not is_writing(hopper)
    succeeded(hopper.ctl("unpause", "--all"))
    wait_until(lambda: is_writing(hopper, 0.05))
    succeeded(hopper.ctl("kill", "--all"))
    assert not is_writing(hopper)


@pytest.mark.alone
def test_a_commands_timeout_catches_it_too(hopper):
    code = """
        import logging; logging.disable()
        with agent_run.Sandbox(profile="coding", isolation="landlock") as box:
            assert box.exec(["./hop"], timeout=0.5).outcome == "limit-exceeded"
            before = os.path.getsize("beats")
            time.sleep(0.3)
            assert 0 < before == os.path.getsize("beats")
        """
    hopper.check(code)


def test_why_and_dry_run_tell_the_truth_about_this_backend(me):
    me.shell("git init -q")
    plan = json.loads(succeeded(me.run(*LANDLOCK, "--dry-run", "--json", "true")))
    assert plan["isolation"] == "landlock" and "attributes" in plan["brokered"]
    for isolation, is_allowed in (("landlock", True), ("namespaces", False)):
        answers = me.ctl_json("why", ".git/config", *CODING, "--isolation", isolation)["answers"]
        assert answers[1]["allowed"] == is_allowed


def test_no_file_can_be_opened_past_landlock_or_leased(me):
    target = me.write(me.outside / "file", SECRET)
    code = f"""
        how = struct.pack("3Q", 3, 0, 0)
        print(c_fails(libc.syscall(437, -100, b"{target}", how, ctypes.c_long(24))))
        print(fails(fcntl.fcntl, os.open("own", os.O_CREAT), fcntl.F_SETLEASE, fcntl.F_RDLCK))
    """
    assert inside(me, code).split() == ["ENOSYS", "EPERM"]
    assert succeeded(me.call("python", "-c", PRELUDE + textwrap.dedent(code))).split() == ["None", "None"]


def test_a_link_on_the_way_to_the_state_must_not_be_replaceable(me):
    me.state.mkdir()
    (me.workspace / "link").symlink_to(me.state)
    linked = {"AGENT_RUN_HOME": str(me.workspace / "link")}
    assert "its real path" in refusal(me.run(*LANDLOCK, *CODING, "true", env=linked))
    succeeded(me.run(*LANDLOCK, "true", env=linked))


@pytest.mark.parametrize("isolation", ["landlock", "namespaces"])
def test_a_grant_on_the_shared_temp_directory_opens_no_other_runs_home(me, isolation):
    wrapper = me.spawn(
        "agent-run", *LANDLOCK, "sh", "-c", "echo x >$HOME/own; echo $HOME/own; exec sleep 100"
    )
    theirs = Path(wrapper.stdout.readline().strip())
    assert theirs.read_text() == "x\n"
    options = ("--isolation", isolation, "--grant", f"read:{theirs.parents[3]}")
    assert me.errno_of(f"open('{theirs}')", *options) in ("EACCES", "ENOENT")
    assert me.errno_of("open(os.environ['HOME'] + '/own', 'w')", *options) == "OK"
