"""With every grant, a run still cannot reach what controls it."""

import os
import platform
import shutil
import subprocess

import pytest

from support.account import refusal, succeeded
from support.installation import pip_install

EVERYTHING = ("--grant", "workspace_rw,subprocess,network")


def test_the_switch_and_the_log_are_out_of_reach_even_inside_the_workspace(account):
    account.state = account.workspace / "var/state"
    account.environment["AGENT_RUN_HOME"] = str(account.state)
    succeeded(account.ctl("off", "--tenant", "other"))
    switch, history = account.state_file("switch"), account.state_file("history.db")
    before = switch.read_bytes()
    for statement, errno in {
        f"open('{switch}', 'w')": "ENOENT",
        f"open('{history}')": "ENOENT",
        "os.mkdir('var/state/v1')": "EROFS",
        "os.rename('var/state', 'var/moved')": "EBUSY",
        "os.rename('var', 'moved')": "EBUSY",
        "open('var/beside', 'w')": "OK",
    }.items():
        assert account.errno_of(statement, *EVERYTHING) == errno, statement
    account.run_shell(f"AGENT_RUN_HOME={account.state} agent-ctl off; agent-ctl off", *EVERYTHING)
    assert switch.read_bytes() == before
    assert account.types().count("sandbox-toggled") == 1
    assert "state" in refusal(account.run("--grant", f"read:{switch}", "true"))


def test_a_link_on_the_way_to_the_state_cannot_be_replaced(account):
    (account.workspace / "link").symlink_to(account.outside)
    account.environment["AGENT_RUN_HOME"] = str(account.workspace / "link/state")
    assert account.errno_of("os.unlink('link')", *EVERYTHING) == "EBUSY"


def install_in_workspace(account):
    venv = account.workspace / "tools/venv"
    shutil.copytree(account.venv, venv, symlinks=True)
    script = venv / "bin/agent-run"
    script.write_text(script.read_text().replace(str(account.venv), str(venv)))
    account.own()
    account.environment["PATH"] = f"{venv}/bin:/usr/bin:/bin"
    (packages,) = venv.glob("lib/*/site-packages")
    return venv, packages


def test_a_proxy_has_read_its_code_before_a_command_that_can_change_it(me):
    _, packages = install_in_workspace(me)
    module, mark = packages / "agent_run/_supervisor/proxy/session.py", me.outside / "mark"
    script = f"""
        echo "open('{mark}', 'w')" >>{module}
        exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}}; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3
        read -r answer <&3; echo "$answer"
    """
    grants = ("--grant", "workspace_rw,network:localhost:9")
    done = me.run("--isolation", "landlock", *grants, "bash", "-c", script)
    assert done.stdout.startswith("HTTP/1.1 4") and "can change the launcher's own code" in done.stderr
    assert str(mark) in module.read_text() and not mark.exists()


def test_the_launcher_is_read_only_even_inside_the_workspace(account):
    venv, packages = install_in_workspace(account)
    for path in (
        venv / "bin/agent-run",
        packages / "agent_run/errors.py",
        packages / "evil.pth",
        venv / "python._pth",
    ):
        assert account.errno_of(f"open('{path}', 'a')", *EVERYTHING) == "EROFS", path
    assert account.errno_of("os.rename('tools', 'moved')", *EVERYTHING) == "EBUSY"
    assert account.errno_of("open('tools/beside', 'w')", *EVERYTHING) == "OK"
    assert "launcher's own" in refusal(account.run("--grant", f"write:{packages}", "true"))


def test_a_run_cannot_widen_its_own_profile(account):
    account.write("agent.toml", 'extends = "coding"')
    assert account.errno_of("open('agent.toml', 'a')", "--profile", "agent.toml") == "EROFS"
    assert account.errno_of("open('agent.toml', 'a')", "--profile", "coding") == "OK"


def test_pythonpath_into_a_writable_workspace_is_called_out(account):
    caller = {"PYTHONPATH": str(account.workspace)}
    assert "PYTHONPATH" in account.run(*EVERYTHING, "true", env=caller).stderr
    assert "PYTHONPATH" not in account.run("true", env=caller).stderr


def test_cgroups_and_kernel_settings_are_out_of_reach(account):
    assert account.errno_of("os.listdir('/sys/fs/cgroup')", *EVERYTHING) == "ENOENT"
    assert account.errno_of("os.listdir('/sys/fs/cgroup')", "--grant", "read:/") == "ENOENT"
    walk = "import os; print([top for top, _, files in os.walk('/sys/fs/cgroup') if files])"
    assert succeeded(account.run_python(walk, "--grant", "read:/sys")) == "[]\n"
    refusal(account.run("--grant", "write:/sys/fs/cgroup", "true"))
    # Opened, never written: harmless even if it were allowed.
    opening = "os.open('/proc/sys/kernel/core_pattern', os.O_WRONLY)"
    assert account.errno_of(opening, *EVERYTHING) in ("EROFS", "EACCES")
    for device in ("'/dev/null'", "0"):
        assert account.errno_of(f"os.chmod({device}, 0o666)", *EVERYTHING) == "EROFS"


def test_nothing_outside_can_be_signalled(account):
    neighbour = account.spawn("sleep", "60")
    _, other = account.start_sleeper()
    for pid in (neighbour.pid, other["supervisor_pid"]):
        assert account.errno_of(f"os.kill({pid}, 9)", *EVERYTHING) == "ESRCH"
    assert neighbour.poll() is None and account.show(other["id"])["state"] == "running"


CALLS = {
    "libc.unshare(0x10000000)": "EPERM",
    "libc.mount(b'none', b'/tmp', b'tmpfs', 0, None)": "EPERM",
    "libc.umount2(b'/tmp', 2)": "EPERM",
    "libc.syscall(435, None, 0)": "ENOSYS",  # clone3
    "libc.syscall(425, 0, None)": "ENOSYS",  # io_uring_setup
    "libc.syscall(428, -1, None, 0)": "EPERM",  # open_tree
    "libc.syscall(467, -1, None, 0, None, 0)": "EPERM",  # open_tree_attr
    "libc.syscall(BPF, -1, None, 0)": "EPERM",
    "libc.syscall(KEYCTL, -1)": "EPERM",
    "libc.ioctl(-1, ctypes.c_ulong(0x5412), None)": "EPERM",  # TIOCSTI
    "libc.ioctl(-1, ctypes.c_ulong(0x100005412), None)": "EPERM",
    "libc.ioctl(-1, ctypes.c_ulong(0x541C), None)": "EPERM",  # TIOCLINUX
    "libc.socket(17, 2, 0)": "EAFNOSUPPORT",  # packet
    "libc.ioctl(-1, ctypes.c_ulong(0x5413), None)": "EBADF",  # the control: not filtered
}


def test_dangerous_system_calls_are_refused(account):
    bpf, keyctl = {"x86_64": (321, 250), "aarch64": (280, 219)}[platform.machine()]
    done = account.run_python(
        f"""
        import ctypes, errno
        libc, BPF, KEYCTL = ctypes.CDLL(None, use_errno=True), {bpf}, {keyctl}
        for call in {list(CALLS)}:
            print("OK" if eval(call) >= 0 else errno.errorcode[ctypes.get_errno()])
        """,
        *EVERYTHING,
    )
    assert dict(zip(CALLS, succeeded(done).split(), strict=True)) == CALLS


@pytest.fixture(scope="session")
def prctl_directory(venv, worker_id):
    target = venv.parent / f"prctl-{worker_id}"
    built = pip_install(venv, "--target", target, "python-prctl")
    if built.returncode:
        pytest.skip("python-prctl cannot be built here; it needs gcc, libcap-dev and python3-dev")
    return target


def test_prctl_sees_no_new_privileges_and_no_capabilities(account, prctl_directory):
    code = f"""
import sys; sys.path.insert(0, "{prctl_directory}")
import prctl
sets = (prctl.cap_effective, prctl.cap_permitted, prctl.cap_inheritable, prctl.capbset)
held = [name for name in prctl.ALL_CAP_NAMES for one in sets if getattr(one, name)]
print(prctl.get_no_new_privs(), len(held))
"""
    outside = subprocess.run([account.python, "-c", code], capture_output=True, text=True)
    assert int(outside.stdout.split()[1]) > 0
    assert succeeded(account.run_python(code, *EVERYTHING, "--grant", f"read:{prctl_directory}")) == "1 0\n"


def test_another_accounts_state_is_not_trusted(account):
    (account.state / "v1").mkdir(parents=True)
    if os.geteuid() != 0:
        pytest.skip("only root can make a directory for another account")
    os.chown(account.state / "v1", 12345, 12345)
    assert "belongs to uid 12345" in refusal(account.ctl("kill", "--all"))
