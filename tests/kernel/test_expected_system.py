"""Real programs, run by an ordinary user, find the accounts, names and directories that they expect."""

import glob
import os
import shlex

import pytest

from support.account import CODING, succeeded
from support.installation import NOBODY

QUICK_JAVA = "--env=JAVA_TOOL_OPTIONS=-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
PRINTS_JAVA_SETTINGS = ("java", "-XshowSettings:properties", "-XX:+PrintFlagsFinal", "-version")


@pytest.fixture
def on_another_host(user, me):
    """Runs the user's script after root's, which changes mounts and the host's name for these two alone."""
    if os.geteuid() != 0:
        pytest.skip("only root can stand in for another host")

    def call(roots, users):
        become = f"setpriv --reuid {user.uid} --regid {user.uid} --clear-groups"
        script = f"{roots}\ncd {user.workspace}; exec {become} sh -ec {shlex.quote(users)}"
        return me.call("unshare", "--mount", "--uts", "sh", "-ec", script, env=user.environment)

    return call


def test_the_account_has_a_name_and_its_home_is_the_runs(user):
    script = 'id -un; id -gn; test "$(getent passwd $(id -u) | cut -d: -f6)" = "$HOME"; id -u root'
    for options in ((), ("--home", "project")):
        assert succeeded(user.run_shell(script, *options)).split()[2] == "0"
    assert user.errno_of("open('/etc/passwd', 'a')", *CODING) == "EROFS"


def test_a_sub_agent_may_read_the_file_that_its_parent_has_a_version_of(on_another_host, me, user):
    """The parent's home is not the account's, and the sub-agent's is."""
    passwd = me.write("passwd", f"ada:x:{user.uid}:{user.uid}::{user.home}:/bin/sh\n")
    launch = "agent-run --home project --grant subprocess,delegate -- agent-run -- id -un"
    assert succeeded(on_another_host(f"mount --bind {passwd} /etc/passwd", launch)) == "ada\n"


def test_an_account_from_a_directory_service_keeps_its_name(user):
    """nss_wrapper answers the launcher as sssd would, and like sssd it is out of the run's reach."""
    libraries = glob.glob("/usr/lib/*/libnss_wrapper.so")
    if not libraries or os.geteuid() != 0:
        pytest.skip("it takes root, and libnss-wrapper")
    entry = f"ada@example.com:*:{user.uid}:{user.uid}:Ada \xe9:/nfs/ada:/bin/bash\n"
    directory = {
        "LD_PRELOAD": libraries[0],
        "NSS_WRAPPER_PASSWD": user.write(user.outside / "passwd", entry.encode("latin-1")),
        "NSS_WRAPPER_GROUP": user.write(user.outside / "group", f"domain users:*:{user.uid}:\n"),
    }
    assert succeeded(user.run_shell("id -un; id -gn", env=directory)) == "ada@example.com\ndomain users\n"
    succeeded(user.run("--dry-run", "--json", "true", env=directory))


def test_ssh_makes_a_key_and_reads_the_runs_own_configuration(user, needs):
    needs("ssh")
    script = """
        mkdir ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519
        echo text >message; ssh-keygen -q -Y sign -n file -f ~/.ssh/id_ed25519 message
        echo 'Port 2201' >~/.ssh/config; ssh -G example.com
    """
    assert "port 2201" in succeeded(user.run_shell(script)).splitlines()
    assert (user.workspace / "message.sig").exists()


def test_ssh_accepts_the_files_that_the_systems_configuration_includes(on_another_host, me, needs):
    """As on Fedora, one of them includes another, through a link."""
    needs("ssh")
    etc = me.outside / "ssh"
    me.write(etc / "ssh_config", "Include /etc/ssh/ssh_config.d/*.conf\n")
    me.write(etc / "ssh_config.d/site.conf", "Port 2202\r\n  include=policy\r\n")
    me.write(etc / "policies/default", "User builder\n")
    (etc / "policy").symlink_to("policies/default")
    roots = f"mount --bind {etc} /etc/ssh"
    settings = succeeded(on_another_host(roots, "agent-run -- ssh -G example.com")).splitlines()
    assert {"port 2202", "user builder"} <= set(settings)

    (etc / "policies/default").chmod(0o666)
    assert "Bad owner or permissions" in on_another_host(roots, "agent-run -- ssh -G example.com").stderr


@pytest.mark.parametrize("hosts", ["", "127.0.0.1 localhost\n192.0.2.7 box.example.com Box # this host\n"])
def test_a_server_can_listen_on_the_hosts_own_name(on_another_host, me, user, hosts):
    """Outside, the name comes from DNS, or leads to an address that the run does not have."""
    user.write(
        "listen.py",
        """
        import socket
        for name in (socket.gethostname(), socket.getfqdn(), "localhost"):
            with socket.create_server((name, 0)) as server:
                socket.create_connection((name, server.getsockname()[1])).close()
        """,
    )
    roots = f"echo box >/proc/sys/kernel/hostname; mount --bind {me.write('hosts', hosts)} /etc/hosts"
    succeeded(on_another_host(roots, "agent-run -- python listen.py"))
    assert succeeded(on_another_host(roots, "agent-run --grant network -- cat /etc/hosts")) == hosts


def test_localhost_resolves_for_a_client_that_asks_which_families_are_configured(user):
    """As ssh -4 and many database drivers do."""
    code = """
        import socket
        for name, family in (("localhost", socket.AF_INET), ("127.0.0.1", socket.AF_INET), ("localhost", 0)):
            socket.getaddrinfo(name, 80, family, flags=socket.AI_ADDRCONFIG)
        if open("/proc/net/if_inet6").read():
            socket.getaddrinfo("::1", 80, socket.AF_INET6, flags=socket.AI_ADDRCONFIG)
        with socket.create_server(("", 0)) as server:
            print(socket.create_connection(("127.0.0.1", server.getsockname()[1])).getsockname()[0])
    """
    assert succeeded(user.run_python(code)) == "127.0.0.1\n"


def test_message_queues_and_locks_work_and_are_private(user):
    code = f"""
        import ctypes, os
        assert ctypes.CDLL("librt.so.1").mq_open(b"/{user.marker}", os.O_CREAT | os.O_EXCL, 0o600, None) >= 0
        open("/var/lock/{user.marker}", "x")
        assert os.path.samefile("/var/run/user", "/run/user")
    """
    for _ in range(2):
        succeeded(user.run_python(code))


def test_the_runtime_directory_is_private(user, backend):
    script = 'cd "$XDG_RUNTIME_DIR"; stat -c "%a %u" .; ls -A; touch left'
    for _ in range(2):
        done = user.run_shell(script, *backend, env={"XDG_RUNTIME_DIR": str(user.workspace)})
        assert succeeded(done) == f"700 {user.uid}\n"
    assert (
        succeeded(user.run(*backend, "--env", "XDG_RUNTIME_DIR=/a", "printenv", "XDG_RUNTIME_DIR")) == "/a\n"
    )


def test_the_host_looks_as_it_does_outside(user, backend):
    """The terminal's description lies in the home, where kitty and others put theirs."""
    user.shell(
        "mkdir -p ~/.terminfo/o; cp $(find /lib/terminfo /usr/share/terminfo -name xterm) ~/.terminfo/o/own"
    )
    user.environment |= {"TZ": "Asia/Kolkata", "TERM": "own", "LC_PAPER": "C.utf8"}
    script = """
        uname -n; cat /etc/machine-id 2>&1 || :; date +%z; locale; locale charmap; tput colors
        nproc; getconf _NPROCESSORS_CONF; getconf _PHYS_PAGES; cat /sys/devices/system/cpu/online
    """
    assert succeeded(user.run_shell(script, *backend)) == user.shell(script)


def test_tmux_and_script_get_terminals(user, needs):
    needs("tmux")
    script = """
        script -qec tty /dev/null
        tmux new-session -d 'tty >inner; tmux wait-for -S done; sleep 60'; tmux wait-for done; cat inner
    """
    terminals = succeeded(user.run_shell(script, env={"SHELL": "/bin/sh"})).split()
    assert [name.rpartition("/")[0] for name in terminals] == ["/dev/pts"] * 2


def test_a_jvm_has_a_home_a_name_and_its_tools(user, needs):
    needs("javac")
    user.write(
        "Main.java",
        """
        import java.nio.file.*;
        public class Main {
            public static void main(String[] words) throws Exception {
                Files.createDirectory(Path.of(System.getProperty("user.home"), ".tool"));
                System.out.println(java.net.InetAddress.getLocalHost().isLoopbackAddress());
                System.out.flush();
                new ProcessBuilder("jps").inheritIO().start().waitFor();
            }
        }
        """,
    )
    words = succeeded(user.run_shell("javac Main.java; java Main; test -d ~/.tool", QUICK_JAVA)).split()
    assert words[0] == "true" and "Main" in words


@pytest.mark.thorough
def test_maven_makes_its_repository(user, backend, needs):
    needs("mvn")
    names = "<groupId>com.example</groupId><artifactId>a</artifactId><version>1</version>"
    user.write("pom.xml", f"<project><modelVersion>4.0.0</modelVersion>{names}</project>")
    succeeded(
        user.run_shell("mvn --offline --quiet validate; test -d ~/.m2/repository", *backend, QUICK_JAVA)
    )


def test_runtimes_size_themselves_by_the_variables_for_the_limits(me, needs):
    """That a limit is enforced is for the guest's tests. Here the real runtimes read what a run is told."""
    from agent_run._policy.environment import sized_for
    from agent_run._policy.policy import Limits

    needs("java")
    variables = sized_for(Limits(memory=400 << 20, cpus=6.5))
    flags = [line.split() for line in succeeded(me.call(*PRINTS_JAVA_SETTINGS, env=variables)).splitlines()]
    settings = {words[1]: words[3] for words in flags if len(words) > 3}
    assert (settings["MaxHeapSize"], settings["ActiveProcessorCount"]) == (str(300 << 20), "7")
    heap = ("node", "-p", "v8.getHeapStatistics().heap_size_limit")
    assert 300 << 20 <= int(succeeded(me.call(*heap, env=variables))) < 600 << 20  # with its young space


def test_postgresql(user, account_of, backend):
    if "landlock" in backend:  # there, as outside a run, initdb needs an account that has a name
        user = account_of(os.geteuid() or NOBODY)
    programs = glob.glob("/usr/lib/postgresql/*/bin")
    if not programs:
        pytest.skip("PostgreSQL is not installed")
    user.environment["PATH"] += f":{programs[0]}"
    script = """
        initdb --no-sync data >/dev/null; pg_ctl -s -w -D data -l log -o "-k $XDG_RUNTIME_DIR" start
        for host in localhost "$XDG_RUNTIME_DIR"; do psql -h $host -Atc 'select 6 * 7' postgres; done
        pg_ctl -s -D data stop
    """
    assert succeeded(user.run_shell(script, *backend)) == "42\n42\n"


def test_redis(user, needs):
    needs("redis-server")
    script = """
        redis-server --daemonize yes --logfile log
        for _ in $(seq 600); do redis-cli set key value 2>/dev/null && break; sleep 0.1; done
        redis-cli bgsave >/dev/null
        for _ in $(seq 600); do test -e dump.rdb && break; sleep 0.1; done
    """
    assert succeeded(user.run_shell(script)) == "OK\n"
    assert b"value" in (user.workspace / "dump.rdb").read_bytes()


def test_sqlite_shares_a_write_ahead_log_with_the_host(user, backend):
    holds_it_open = """
import sqlite3, sys
database = sqlite3.connect("data.db", isolation_level=None)
database.executescript("pragma journal_mode = wal; create table t (n)")
print("open", flush=True)
sys.stdin.read()
print(*database.execute("select n from t").fetchone())
"""
    host = user.spawn("python", "-c", holds_it_open, stdin=-1)
    assert host.stdout.readline() == "open\n"
    writes = "import sqlite3; sqlite3.connect('data.db').executescript('insert into t values (7)')"
    succeeded(user.run_python(writes, *backend, *CODING))
    assert host.communicate("")[0] == "7\n"
