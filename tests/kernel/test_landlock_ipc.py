"""Under landlock a run has System V IPC and message queues of its own, and leaves none on the host."""

import glob
import json
import os
import random
import signal
import textwrap
from pathlib import Path

import pytest

from support.account import CODING, succeeded, wait_until
from support.installation import NOBODY
from support.ipc import ALL, PRELUDE

LANDLOCK = ("--isolation", "landlock")
OLDEST = {"OLDER_LANDLOCK_ABI": "2"}
HOLDS_ONE_OF_EACH = "print(json.dumps(make_one_of_each({})), flush=True); sys.stdin.read()"


def inside(account, code, *options, **more):
    """The code's own assertions are the test."""
    source = PRELUDE + textwrap.dedent(code)
    return succeeded(account.run_python(source, *CODING, *(options or LANDLOCK), **more))


def outside(account, code):
    return succeeded(account.call("python", "-IS", "-c", PRELUDE + textwrap.dedent(code)))


def remaining(account, made):
    return outside(account, f"print(*remaining({made}))").split()


def start_holder(account, key=0):
    """A run that holds one object of each kind until its input ends."""
    code = PRELUDE + HOLDS_ONE_OF_EACH.format(key)
    wrapper = account.spawn("agent-run", *LANDLOCK, "--", "python", "-IS", "-c", code, stdin=-1)
    return wrapper, json.loads(wrapper.stdout.readline())


@pytest.fixture
def key():
    return random.randrange(2**24, 2**31)


@pytest.fixture
def the_hosts(account, key):
    """Objects that the account has made outside any run, open to all."""
    made = json.loads(outside(account, f"print(json.dumps(make_one_of_each({key})))"))
    yield made
    outside(account, f"remove({made})")


AS_IN_A_NAMESPACE = """
    for kind, by_index in KINDS.items():
        assert listed(kind) == [] and get(kind, 7) == "ENOENT"
        one = get(kind, 7, CREAT | 0o640)
        assert get(kind, 7) == get(kind, 7, CREAT | 0o600) == get(kind, 7, EXCL) == one
        assert get(kind, 7, CREAT | EXCL) == "EEXIST" and get(kind, 7, 0o700) == "EACCES"
        if kind != "msg":
            assert get(kind, 7, size=2) == get(kind, 8, CREAT, 0) == get(kind, 8, CREAT, -1) == "EINVAL"
        private = get(kind, 0, 0o200)
        assert len({one, private, extra := get(kind, 0, 0o600)}) == 3 and control(kind, extra, RMID) == 0
        assert listed(kind) == [one, "EACCES"] and control(kind, 1, by_index + 2) == private
        assert control(kind, private, STAT) == "EACCES" and control(kind, private, RMID) == 0
        assert key_and_mode(kind, one) == (7, 0o640)
        struct.pack_into("I", data, 20, 0o606)
        assert control(kind, one, SET) == 0 and key_and_mode(kind, one) == (7, 0o606)
        assert control(kind, one, STAT, None) == control(kind, one, SET, None) == "EFAULT"
        assert control(kind, one, 99) == control(kind, -1, STAT) == "EINVAL"
        assert control(kind, one, RMID) == 0 and control(kind, one, RMID) == "EINVAL"
        assert get(kind, 7) == "ENOENT" and get(kind, 7, CREAT | EXCL | 0o600, 2) not in (one, "EEXIST")

    segment, semaphores, queue = (get(kind, 7) for kind in KINDS)
    if (child := os.fork()) == 0:
        ctypes.memmove(attach(get("shm", 7)), b"hi", 2)
        os._exit(receive(queue, 0) != b"go" or semop(semaphores, 1) or semop(semaphores, 5, UNDO))
    assert send(queue, b"go") == 0 and semop(semaphores, -1, 0) == 0 and os.waitpid(child, 0)[1] == 0
    assert control("sem", semaphores, GETVAL) == 0 and semop(semaphores, -1) == "EAGAIN"
    take, a_moment = struct.pack("Hhh", 0, -1, 0), struct.pack("2l", 0, 1000)
    assert result(libc.semtimedop(semaphores, take, 1, a_moment)) == "EAGAIN"

    assert ctypes.string_at(address := attach(segment), 2) == b"hi" and send(queue, b"abc") == 0
    usages = ("shm", "i2Q", (1, 1, 1)), ("sem", "28xi4xi", (1, 2)), ("msg", "2i16xi", (1, 1, 3))
    for kind, layout, usage in usages:
        control(kind, 0, KINDS[kind] + 1)
        assert struct.unpack_from(layout, data) == usage, kind

    # A removed segment gives up its key at once, and lasts while it is attached.
    assert control("shm", segment, RMID) == 0 and get("shm", 7) == "ENOENT"
    assert key_and_mode("shm", segment) == (0, 0o1600) and struct.unpack_from("80xi", data) == (os.getpid(),)
    successor = get("shm", 7, CREAT | EXCL | 0o600)
    detach(attach(segment)), detach(address)
    assert attach(segment) == "EINVAL" and get("shm", 7) == successor

    os.umask(0o277)
    assert mq_open(b"/q") == mq_unlink(b"/q") == mq_open(b"/") == "ENOENT"
    assert mq_open(b"/a/b") == "EACCES" and mq_open(b"/" + b"x" * 256) == "ENAMETOOLONG"
    assert mq_open(b"/q", os.O_CREAT, messages=0) == "EINVAL" and mq_open(b"/q") == "ENOENT"
    writer = mq_open(b"/q", os.O_CREAT | os.O_WRONLY | os.O_NONBLOCK)
    assert mq_open(b"/q", os.O_CREAT | os.O_EXCL) == "EEXIST" and mq_open(b"/q") == "EACCES"
    reader = mq_open(b"/q", os.O_RDONLY)
    assert not os.get_inheritable(reader) and mq_unlink(b"/q") == 0 and mq_open(b"/q") == "ENOENT"
    assert [result(rt.mq_send(to, b"hi", 2, 0)) for to in (reader, writer, writer)] == ["EBADF", 0, "EAGAIN"]
    assert rt.mq_receive(reader, data, 16, None) == 2
"""


@pytest.mark.parametrize(
    ("options", "env"),
    [(("--isolation", "namespaces"), {}), (LANDLOCK, {}), ((*LANDLOCK, "--trace"), OLDEST)],
    ids=["the kernel's own answers", "landlock", "ABI 2, traced"],
)
def test_calls_are_answered_as_in_a_namespace(user, options, env):
    inside(user, AS_IN_A_NAMESPACE, *options, env=env)


def test_nobody_elses_object_exists_for_a_run(account, the_hosts, key):
    other_run, other_runs = start_holder(account, key)
    code = f"""
        for theirs in ({the_hosts}, {other_runs}):
            for kind in KINDS:
                assert get(kind, {key}) == "ENOENT" and listed(kind) == []
                for target in (theirs[kind], theirs[kind] % 2**15):
                    for command in set(range(32)) - {{INFO, KINDS[kind] + 1}}:
                        assert control(kind, target, command) == "EINVAL", (kind, command)
                for row in list(open("/proc/sysvipc/" + kind))[1:]:
                    key_on_the_host, number = map(int, row.split()[:2])
                    assert number != theirs[kind] or get(kind, key_on_the_host) == "ENOENT"
            assert attach(theirs["shm"]) == semop(theirs["sem"], 1) == "EINVAL"
            assert result(libc.semtimedop(theirs["sem"], struct.pack("Hhh", 0, 1, 0), 1, None)) == "EINVAL"
            assert send(theirs["msg"], b"x") == receive(theirs["msg"]) == "EINVAL"
            assert mq_open(theirs["mq"].encode()) == mq_unlink(theirs["mq"].encode()) == "ENOENT"
        make_one_of_each({key})
    """
    inside(account, code)
    assert remaining(account, the_hosts) == remaining(account, other_runs) == ALL
    other_run.communicate("")
    assert (remaining(account, the_hosts), remaining(account, other_runs)) == (ALL, [])


def test_a_runs_objects_are_closed_to_other_accounts(me):
    code = """
        made = make_one_of_each()
        assert os.fstat(mq_open(b"/0")).st_mode & 0o777 == 0o600
        for kind in KINDS:
            def mode_on_the_host():
                rows = map(str.split, open("/proc/sysvipc/" + kind))
                return next(row[2] for row in rows if row[1] == str(made[kind]))
            assert key_and_mode(kind, made[kind]) == (0, 0o666) and mode_on_the_host() == "600"
            assert control(kind, made[kind], SET) == 0 and mode_on_the_host() == "600"
            struct.pack_into("I", data, 4, 54322)
            assert control(kind, made[kind], SET) == "EPERM"
    """
    inside(me, code)


def test_a_program_that_forbids_inspection_can_use_its_objects(user):
    code = """
        libc.prctl(4, 0)
        segment = get("shm", 7, CREAT | 0o600)
        assert attach(segment) > 0 and control("shm", segment, STAT) == control("shm", segment, RMID) == 0
        assert struct.unpack_from("88xQ", data) == (1,)
    """
    inside(user, code)


def test_an_id_that_has_passed_to_another_object_is_not_the_runs(me):
    """In a namespace of the test's own, where root can choose the next id."""
    if os.geteuid() != 0:
        pytest.skip("only root can choose an id")
    in_the_run = """
        print(json.dumps(made := make_one_of_each(7)), flush=True)
        input()
        assert attach(made["shm"]) == semop(made["sem"], 1) == control("shm", made["shm"], RMID) == "EINVAL"
        assert get("shm", 7) == get("sem", 7) == mq_open(b"/7") == "ENOENT"
    """  # its queue is left for whoever cleans up
    command = ["agent-run", *LANDLOCK, "--", "python", "-c", PRELUDE + textwrap.dedent(in_the_run)]
    code = f"""
        import subprocess
        run = subprocess.Popen({command!r}, stdin=-1, stdout=-1)
        remove(made := json.loads(run.stdout.readline()))
        for kind in KINDS:
            with open(f"/proc/sys/kernel/{{kind}}_next_id", "w") as file:
                file.write(str(made[kind]))
            assert get(kind, 0, 0o666) == made[kind]
        run.communicate(b"\\n")
        assert run.returncode == 0 and remaining(made) == list(KINDS)
    """
    me.prefix = ["unshare", "--ipc"]
    outside(me, code)


def test_a_run_takes_only_its_share_of_the_hosts_tables(me):
    """In a namespace of the test's own, with small tables."""
    if os.geteuid() != 0:
        pytest.skip("only root can set those limits")
    small = "kernel/shmmni=16 kernel/shmall=400 kernel/msgmni=16 'kernel/sem=50 400 32 16'"
    small += " fs/mqueue/queues_max=16"
    setup = f'for one in {small}; do echo "${{one#*=}}" >"/proc/sys/${{one%=*}}"; done; exec "$@"'
    me.prefix = ["unshare", "--ipc", "sh", "-ec", setup, "sh"]
    code = """
        page = os.sysconf("SC_PAGE_SIZE")
        for kind, half in (("shm", 50 * page), ("sem", 50)):
            *made, refused = (get(kind, 0, 0o600, size) for size in (half, half, 1))
            assert refused == "ENOSPC" and [control(kind, one, RMID) for one in made] == [0, 0]
        for kind, layout in (("shm", "16xQ"), ("sem", "4xi"), ("msg", "16xi")):
            *made, refused = (get(kind, 0, 0o600) for _ in range(5))
            assert refused == "ENOSPC" and listed(kind) == made
            assert control(kind, 0, INFO) == 3 and struct.unpack_from(layout, data) == (4,)
        # What has lost its name counts for as long as it is held.
        address = attach(segment := listed("shm")[0])
        assert control("shm", segment, RMID) == 0 and get("shm", 0, 0o600) == "ENOSPC"
        detach(address)
        assert get("shm", 0, 0o600) != "ENOSPC"
        held = [mq_open(b"/%d" % number, os.O_CREAT) for number in range(4)]
        os.close(held[0])
        assert mq_unlink(b"/1") == 0 and mq_open(b"/more", os.O_CREAT) == "ENOSPC"
        os.close(held[1])
        assert mq_open(b"/more", os.O_CREAT) != "ENOSPC"
    """
    inside(me, code)


def init_of(supervisor):
    children = Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split()
    (init,) = (pid for pid in children if Path(f"/proc/{pid}/task/{pid}/children").read_text())
    return int(init)


@pytest.mark.parametrize("ending", ["kill", "off", "supervisor", "init", "both"])
@pytest.mark.parametrize("who", ["me", pytest.param("user", marks=pytest.mark.thorough)])
def test_nothing_is_left_however_the_attempt_ends(request, who, ending):
    account = request.getfixturevalue(who)
    wrapper, made = start_holder(account)
    assert remaining(account, made) == ALL
    if ending in ("kill", "off"):
        succeeded(account.ctl(ending, *["--all"] * (ending == "kill")))
    elif ending == "supervisor":
        wrapper.kill()
        wait_until(lambda: not remaining(account, made))  # init's doing, with no agent-ctl
    elif ending == "init":
        os.kill(init_of(wrapper.pid), signal.SIGKILL)
        wrapper.wait()
    else:
        wrapper.send_signal(signal.SIGSTOP)
        os.kill(init_of(wrapper.pid), signal.SIGKILL)
        wrapper.kill()
        wrapper.wait()
        assert remaining(account, made) == ALL
        succeeded(account.ctl("gc"))
    assert remaining(account, made) == []


def test_a_launch_loads_none_of_this_until_the_run_uses_ipc(me):
    code = "import sys, agent_run._sandbox.landlock.init, agent_run._control.switching; print(*sys.modules)"
    loaded = {name.rpartition(".")[2] for name in succeeded(me.call("python", "-c", code)).split()}
    assert "left_ipc" in loaded and not loaded & {"ipc_calls", "ipc_journal", "system_v", "posix_queues"}


def test_a_run_cannot_change_the_journal_of_its_objects(user):
    code = """
        make_one_of_each()
        root = os.path.dirname(os.environ["TMPDIR"])
        assert os.path.exists(journal := root + "/ipc.v1")
        for change, *arguments in (
            (open, journal, "r+"), (os.truncate, journal, 0), (os.unlink, journal), (os.chmod, journal, 0),
            (os.link, journal, root + "/tmp/link"), (os.rename, journal, root + "/x"), (os.chmod, root, 0),
        ):
            try:
                change(*arguments)
            except OSError as error:
                assert error.errno in (errno.EACCES, errno.EPERM, errno.EXDEV, errno.EROFS), error
            else:
                raise AssertionError(change)
    """
    inside(user, code, env=OLDEST)


def test_the_commands_of_a_sandbox_share_its_objects(user):
    user.check(f"""
        def python(code):
            return [sys.executable, "-IS", "-c", {PRELUDE!r} + code]
        with agent_run.Sandbox(isolation="landlock") as box:
            made = json.loads(box.exec(python("print(json.dumps(make_one_of_each(7)))")).stdout)
            assert int(box.exec(python("print(get('shm', 7))")).stdout) == made["shm"]
        subprocess.run(python(f"assert not remaining({{made}})"), check=True)
        """)


def test_util_linux_and_fakeroot(user, needs):
    needs("fakeroot-sysv")
    script = """
        segment=$(ipcmk -M 4096 | tr -dc 0-9); ipcmk -S 2 -Q >/dev/null
        ipcs -m -i $segment | grep -o 'bytes=[0-9]*'; ipcrm -m $segment
        ipcs -u | grep -E 'segments alloc|used arrays|allocated queues'
        fakeroot-sysv sh -ec 'touch file; chown 12:34 file; stat -c %u:%g file'
    """
    said = succeeded(user.run_shell(script, *LANDLOCK, env=OLDEST)).splitlines()
    assert said == ["bytes=4096", "allocated queues = 1", "segments allocated 0", "used arrays = 1", "12:34"]


def test_pythons_shared_memory(user):
    code = """
        from multiprocessing import get_context, shared_memory
        def fill(name):
            same = shared_memory.SharedMemory(name)
            same.buf[:2] = b"hi"
        memory = shared_memory.SharedMemory(create=True, size=4096)
        with get_context("fork").Pool(1) as pool:
            pool.map(fill, [memory.name])
        assert memory.buf[:2] == b"hi"
        memory.unlink()
    """
    inside(user, code)


DATABASE = """
    start() { pg_ctl -s -w -D data -l log -o "-k $PWD -h '' -F -c parallel_setup_cost=0 $1" start; }
    ask() { psql -h "$PWD" -qAt postgres "$@"; }
    initdb --no-sync data >/dev/null; start
    ask -c 'create table t with (parallel_workers = 2) as select generate_series(1, 20000) n'
    ask -c 'explain analyze select sum(n) from t' | grep -o 'Workers Launched.*'
    test "$(ask -c 'show dynamic_shared_memory_type')" = posix
    server=$(head -1 data/postmaster.pid); segment=$(awk 'NR == 7 { print $2 }' data/postmaster.pid)
    kill -9 $server
    for _ in $(seq 600); do ipcs -m -i $segment | grep -q nattch=0 && break; sleep 0.05; done
    start '-c shared_memory_type=sysv -c dynamic_shared_memory_type=sysv'
    ask -c 'select sum(n) from t'
    pg_ctl -s -D data stop; ipcs -um | grep allocated | head -1
"""


@pytest.mark.parametrize(
    "env", [{}, pytest.param(OLDEST, marks=pytest.mark.thorough)], ids=["native", "ABI 2"]
)
def test_postgresql_runs_a_parallel_query_and_recovers_from_a_kill(account_of, env):
    user = account_of(os.geteuid() or NOBODY)  # initdb wants an account with a name
    programs = glob.glob("/usr/lib/postgresql/*/bin")
    if not programs:
        pytest.skip("PostgreSQL is not installed")
    user.environment["PATH"] += f":{programs[0]}"
    said = succeeded(user.run_shell(DATABASE, *LANDLOCK, env=env))
    assert said == "Workers Launched: 2\n200010000\nsegments allocated 0\n"


def test_a_signal_ends_only_the_calls_that_wait(user):
    code = """
        semaphores, queue = get("sem", 0, 0o600), get("msg", 0, 0o600)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        assert semop(semaphores, -1, 0) == receive(queue, 0) == "EINTR"
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        answers = {semop(semaphores, 1) for _ in range(2000)}
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert (answers, control("sem", semaphores, GETVAL)) == ({0}, 2000), answers
    """
    inside(user, code)


def test_a_signal_to_init_does_not_spoil_the_handing_over_of_a_descriptor(user):
    """Init gets SIGCHLD for each signal to the children here, whose tracer it is."""
    code = """
        for _ in range(2):
            if os.fork() == 0:
                signal.signal(signal.SIGALRM, lambda *_: None)
                signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
                time.sleep(60)
                os._exit(0)
        for _ in range(1500):
            assert (queue := mq_open(b"/q", os.O_CREAT)) == 3, queue
            os.close(queue)
    """
    inside(user, code)
