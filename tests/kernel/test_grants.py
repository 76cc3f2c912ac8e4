"""Each denial has a control that succeeds with the grant."""

import http.server
import json
import os
import socket
import threading

import pytest

from support.account import SECRET, refusal, succeeded


def test_workspace_is_read_only_until_granted(account):
    note = account.write("note", "old")
    assert succeeded(account.run("cat", "note")) == "old"
    for statement in ("open('note', 'w')", "open('new', 'w')", "os.unlink('note')", "os.chmod('note', 0)"):
        assert account.errno_of(statement) == "EROFS"
    assert (note.read_text(), os.listdir(account.workspace)) == ("old", ["note"])
    assert account.errno_of("open('note', 'w').write('new')", "--grant", "workspace_rw") == "OK"
    assert note.read_text() == "new"


def test_fork_is_denied_logged_and_explained_once(account):
    done = account.run_python(
        """
        import os, subprocess
        spawn = lambda: os.posix_spawn("/bin/true", ["true"], {})
        for start in (os.fork, os.fork, spawn, lambda: subprocess.run("true")):
            try:
                start()
            except OSError as error:
                print(error.errno)
        """
    )
    assert done.stdout.split() == ["1"] * 4
    assert done.stderr == (
        "agent-run: python tried to start a process, which this run may not. Add: --grant subprocess\n"
    )
    (denied,) = account.events("--type", "denied")
    assert (denied["code"], denied["grant"]) == ("subprocess", "subprocess")
    assert account.errno_of("os.fork() or os._exit(0)", "--grant", "subprocess") == "OK"


def test_a_program_that_renames_itself_cannot_flood_the_log_or_the_terminal(account):
    done = account.run_python(
        """
        import ctypes
        libc = ctypes.CDLL(None)
        for number in range(100):
            libc.prctl(15, b"\\x1b[2J%d" % number)
            libc.fork()
        """
    )
    assert len(account.events("--type", "denied")) == len(done.stderr.splitlines()) == 20
    assert "\x1b" not in done.stderr + account.ctl("events").stdout


def test_network_needs_its_grant(account):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        connect = f"socket.create_connection(('127.0.0.1', {server.server_port}))"
        assert account.errno_of(connect) == "ECONNREFUSED"
        assert account.errno_of(connect, "--grant", "network") == "OK"
    assert succeeded(account.run_python("import socket; print(socket.if_nameindex())")) == "[(1, 'lo')]\n"


def test_read_and_write_open_one_more_path(account):
    data = account.write(account.outside / "data/file", SECRET)
    account.write(account.outside / "sibling", SECRET)
    read, write = f"open('{data}').read()", f"open('{data}', 'a').write('!')"
    assert account.errno_of(read) == "ENOENT"
    assert account.errno_of(read, "--grant", f"read:{data.parent}") == "OK"
    assert account.errno_of(write, "--grant", f"read:{data.parent}") == "EROFS"
    assert account.errno_of(f"open('{account.outside}/sibling')", "--grant", f"write:{data}") == "ENOENT"
    assert data.read_text() == SECRET
    assert account.errno_of(write, "--grant", f"write:{data}") == "OK"
    assert data.read_text() == SECRET + "!"


def test_a_read_grant_does_not_take_back_a_write_grant(account):
    account.write("docs/a")
    assert account.errno_of("open('docs/a', 'w')", "--grant", "read:docs", "--grant", "workspace_rw") == "OK"


def test_a_link_in_the_workspace_leads_nowhere(account):
    secret = account.write(account.outside / "secret", SECRET)
    (account.workspace / "link").symlink_to(secret)
    assert account.errno_of("open('link')", "--grant", "workspace_rw") == "ENOENT"
    assert f"write: read:{secret}" in refusal(account.run("--grant", "read:link", "true"))
    assert account.errno_of("open('link')", "--grant", f"read:{secret}") == "OK"


@pytest.fixture
def listen(account):
    sockets = []

    def listen(address, kind=socket.SOCK_STREAM):
        sockets.append(server := socket.socket(socket.AF_UNIX, kind))
        server.bind(str(address))
        if kind == socket.SOCK_STREAM:
            server.listen()
        account.own()
        reach = f"socket.socket(socket.AF_UNIX, {int(kind)}).connect({str(address)!r})"
        succeeded(account.call("python", "-c", f"import socket; {reach}"))
        return reach

    yield listen
    for server in sockets:
        server.close()


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_host_sockets_by_path_need_their_grant(account, listen, kind):
    everything = ("--grant", "workspace_rw,subprocess,network")
    for path, errno in ((account.outside / "s", "ENOENT"), (account.workspace / "s", "EACCES")):
        reach = listen(path, kind)
        assert account.errno_of(reach, *everything) == errno
        assert account.errno_of(reach, "--grant", f"socket:{path}") == "OK"


def test_abstract_host_sockets_are_out_of_reach_or_the_launch_says_so(account, listen):
    reach = listen(f"\0{account.marker}")
    assert account.errno_of(reach) == "ECONNREFUSED"
    plan = json.loads(account.run("--grant", "network", "--dry-run", "--json", "true").stdout)
    if plan["landlock_abi"] >= 6:
        assert account.errno_of(reach, "--grant", "network") == "EPERM"
    else:
        assert "abstract Unix sockets" in account.run("--grant", "network", "true").stderr
        refusal(account.run("--grant", "network", "--strict", "true"))


def test_descriptors_left_open_by_the_caller_are_closed(account):
    with open(account.write(account.outside / "secret", SECRET)) as file:
        read = f"os.read({file.fileno()}, 9)"
        succeeded(account.call("python", "-c", f"import os; {read}", pass_fds=[file.fileno()]))
        assert account.errno_of(read, pass_fds=[file.fileno()]) == "EBADF"
    assert succeeded(account.run("ls", "/proc/self/fd")).split() == ["0", "1", "2", "3"]


def test_a_file_on_standard_input_cannot_be_reopened_for_writing(account):
    data = account.write(account.outside / "input", "kept")
    with open(data) as file:
        assert account.errno_of("open('/dev/stdin').read()", stdin=file) == "OK"
        assert account.errno_of("open('/dev/stdin', 'w')", stdin=file) == "EACCES"
    assert data.read_text() == "kept"


@pytest.mark.parametrize("grant", ["workspace_rw", "write:~", "write:/"])
def test_home_and_above_cannot_be_made_writable(account, grant):
    assert "home directory" in refusal(account.run("--grant", grant, "true", cwd=account.home))
