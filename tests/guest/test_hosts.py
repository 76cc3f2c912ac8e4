"""Each guest is what its name says. The expectations are written out here, apart from vagrant/hosts.json."""

import ctypes
import errno
import importlib.util
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

HOST = os.environ.get("AGENT_RUN_TEST_HOST")
pytestmark = pytest.mark.skipif(not HOST, reason="needs the guest")

HOSTS = {
    # kernel, Landlock ABI, root, cgroups, the result of making a user namespace
    "v2": ("6.12", 6, False, "v2", "OK"),
    "old-kernel": ("6.1", 2, False, "v2", "OK"),
    "no-userns": ("6.1", 2, False, "v2", "ENOSPC"),
    "docker-like": ("6.12", 6, False, "v2", "EPERM"),
    "hybrid": ("6.1", 2, True, "hybrid", "OK"),
    "v1": ("6.1", 2, True, "v1", "OK"),
    "docker": ("6.12", 6, True, "v2", "EPERM"),
    "docker-unconfined": ("6.12", 6, False, "v2", "OK"),
    "podman": ("6.12", 6, True, "v2", "OK"),
    "apparmor": ("6.12", 6, False, "v2", "OK"),
    "shares": ("6.12", 6, False, "v2", "OK"),
    "arm64": ("6.12", 6, False, "v2", "OK"),
    "musl": ("6.12", 6, False, "v2", "OK"),
    "oldest-kernel": ("5.10", -1, False, "v2", "OK"),
}
KERNEL, LANDLOCK_ABI, IS_ROOT, CGROUPS, USER_NAMESPACE = HOSTS[HOST or "v2"]
IS_REAL_CONTAINER = HOST in ("docker", "docker-unconfined", "podman")
IS_CONTAINER = IS_REAL_CONTAINER or HOST == "docker-like"
MACHINE = "aarch64" if HOST == "arm64" else "x86_64"
CGROUP_ROOT = Path("/sys/fs/cgroup")
CLONE_NEWUSER, CLONE_THREAD = 0x10000000, 0x10000
# x86-64's numbers, and those of aarch64 where they differ.
ON_AARCH64 = {56: 220, 165: 40, 250: 219, 272: 97, 308: 268, 312: 272, 321: 280}


def syscall(number, *arguments):
    number = ON_AARCH64.get(number, number) if MACHINE == "aarch64" else number
    return ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (number, *arguments)))


def errno_of(number, *arguments):
    """In a child, in case it works."""
    if (child := os.fork()) == 0:
        os._exit(ctypes.get_errno() if syscall(number, *arguments) < 0 else 0)
    return errno.errorcode.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) or None, "OK")


def output(*command):
    return subprocess.check_output(command, text=True).strip()


def test_kernel_and_user():
    assert os.uname().release.startswith(f"{KERNEL}.") and os.uname().machine == MACHINE
    assert syscall(444, 0, 0, 1) == LANDLOCK_ABI
    assert (os.geteuid() == 0) == IS_ROOT


def test_the_c_library():
    mapped = Path("/proc/self/maps").read_text()
    assert ("-musl/libc.so" in mapped, "/libc.so.6" in mapped) == (HOST == "musl", HOST != "musl")


def test_cgroup_layout():
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    unified = [path for _, path, kind, *_ in mounts if kind == "cgroup2"]
    assert unified == {"v2": ["/sys/fs/cgroup"], "hybrid": ["/sys/fs/cgroup/unified"], "v1": []}[CGROUPS]
    legacy = {word for _, _, kind, options, *_ in mounts if kind == "cgroup" for word in options.split(",")}
    if CGROUPS == "v2":
        assert not legacy and bool(os.statvfs(CGROUP_ROOT).f_flag & os.ST_RDONLY) == IS_CONTAINER
    else:
        assert legacy >= {"cpu", "freezer", "memory", "pids"}


def test_user_namespaces():
    assert errno_of(272, CLONE_NEWUSER) == USER_NAMESPACE


def test_only_the_containers_are_filtered():
    is_like_docker = HOST in ("docker", "docker-like")
    status = Path("/proc/self/status").read_text()
    mode = 2 if is_like_docker or HOST == "podman" else 0
    assert f"Seccomp:\t{mode}\n" in status and "NoNewPrivs:\t0\n" in status
    # The arguments are invalid, so that an unfiltered call fails too, but otherwise.
    calls = {
        "clone": (56, CLONE_NEWUSER | CLONE_THREAD, 0, 0, 0, 0),
        "unshare": (272, 1),
        "setns": (308, -1, 0),
        "mount": (165, 0, 0, 0, 0, 0),
        "open_tree": (428, -1, 0, 0),
        "pidfd_getfd": (438, -1, 0, 0),
        "kcmp": (312, -1, -1, 0, 0, 0),
        "keyctl": (250, -1),
        "bpf": (321, -1, 0, 0),
        "io_uring_setup": (425, 0, 0),
    }
    refused = {name for name, call in calls.items() if errno_of(*call) == "EPERM"}
    # Linux 5.10 itself refuses bpf to an ordinary user before it looks at the arguments.
    elsewhere = {"podman": {"kcmp", "bpf"}, "oldest-kernel": {"bpf"}}.get(HOST, set())
    assert refused == (set(calls) if is_like_docker else elsewhere)
    assert errno_of(435, 0, 0) == ("ENOSYS" if is_like_docker else "EINVAL")


def test_a_login_session_everywhere_but_in_a_container():
    cgroup = Path("/proc/self/cgroup").read_text()
    if IS_CONTAINER:
        assert cgroup == "0::/\n" and "XDG_RUNTIME_DIR" not in os.environ
        assert not any(
            Path("/run", name).exists() for name in ("systemd/system", "user/1000", "dbus/system_bus_socket")
        )
    else:
        assert f"/user-{os.geteuid()}.slice/session-" in cgroup
        assert output("systemctl", "is-active", "cron", f"user@{os.geteuid()}").split() == ["active"] * 2


def test_the_apparmor_profile():
    expected = {"docker": "docker-default (enforce)", "apparmor": "like-ubuntu (enforce)"}
    profile = Path("/proc/self/attr/current").read_text().strip()
    assert profile == expected[HOST] if HOST in expected else "unconfined" in profile


def test_tools():
    assert output("sudo", "--non-interactive", "id", "-u") == "0"
    for path in ("bin/cc", "bin/crontab", "bin/git", "bin/make", "include/stdio.h"):
        assert Path("/usr", path).exists()


@pytest.mark.parametrize("module", ["agent_run._cli.run.main", "click", "pathlib"])
def test_bytecode_came_with_the_guest_and_is_valid(module):
    spec = importlib.util.find_spec(module)
    source, cached = Path(spec.origin).stat(), Path(spec.cached)
    header = importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, int(source.st_mtime), source.st_size)
    assert cached.read_bytes().startswith(header)
    # Anything newer than both the payload and the boot was compiled by an import in this guest.
    booted = int(Path("/proc/stat").read_text().partition("btime")[2].split()[0])
    assert cached.stat().st_mtime <= max(booted, Path(sys.prefix, "pyvenv.cfg").stat().st_mtime)


# Defined rather than skipped, so that --no-skips passes on the other hosts.
if IS_REAL_CONTAINER:

    def test_the_engine_made_the_container(me):
        assert Path("/run/.containerenv" if HOST == "podman" else "/.dockerenv").exists()
        assert output("findmnt", "--noheadings", "--output=FSTYPE", "/") == "overlay"
        assert output("findmnt", "--noheadings", "--output=SOURCE", "--target", me.workspace).endswith(
            "[/work]"
        )
        outer_uid_of_root = Path("/proc/self/uid_map").read_text().split()[1]
        assert outer_uid_of_root == ("1000" if HOST == "podman" else "0")
        assert os.path.ismount("/proc/acpi") == (HOST != "docker-unconfined")


if HOST == "apparmor":

    def test_a_user_namespace_brings_no_capability():
        command = ["unshare", "--user", "--net", "true"]
        denied = subprocess.run(command, capture_output=True, text=True)
        assert denied.returncode == 1 and "Operation not permitted" in denied.stderr
        subprocess.run(["sudo", "setpriv", "--reuid=tester", *command], check=True)  # sudo leaves the profile


if CGROUPS != "v2":

    def test_cgroup_utils_reads_a_v1_cgroup():
        from cgutils.cgroup import get_cgroup

        for controller, setting, value in [
            ("memory", "limit_in_bytes", 64 << 20),
            ("pids", "max", 7),
            ("cpu", "cfs_quota_us", 20000),
            ("freezer", "state", "THAWED"),
        ]:
            lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
            (own,) = [path for _, names, path in lines if controller in names.split(",")]
            folder = Path(f"{CGROUP_ROOT}/{controller}{own}/witness")
            folder.mkdir()
            sleeper = subprocess.Popen(["sleep", "60"])
            try:
                (folder / f"{controller}.{setting}").write_text(str(value))
                (folder / "cgroup.procs").write_text(str(sleeper.pid))
                seen = get_cgroup(str(folder))
                assert (seen.subsystem.name, seen.pids) == (controller, [sleeper.pid])
                assert str((seen.get_configs() | seen.get_stats())[setting]) == str(value)
            finally:
                sleeper.kill()
                sleeper.wait()
                folder.rmdir()
