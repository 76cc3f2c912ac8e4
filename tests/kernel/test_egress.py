"""The proxy. 127.0.0.2 stands for a host elsewhere: it is not in NO_PROXY, and is granted by its address."""

import os
import shutil
import signal
import socket
import sys
import urllib.request
from pathlib import Path

import pytest

from support.account import CODING, refusal, succeeded, wait_until
from support.broken import broken_copy
from support.servers import Corporate, Sink, Web, free_port, tls_for

ELSEWHERE = "127.0.0.2"
PRELUDE = """
import base64, os, socket, time, urllib.parse
proxy = urllib.parse.urlsplit(os.environ["https_proxy"])
def ask(line, more=b""):
    connection = socket.create_connection((proxy.hostname, proxy.port))
    login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode())
    head = [line + b" HTTP/1.1", b"Host: x", b"Proxy-Authorization: Basic " + login, more]
    connection.sendall(b"\\r\\n".join(head) + b"\\r\\n")
    return int(connection.recv(4096).split()[1]), connection
"""
WRITER = """
_, connection = ask(b"CONNECT 127.0.0.2:%d")
print("up", flush=True)
for _ in range(6000):
    connection.send(b"x")
    time.sleep(0.01)
"""


def grant(server):
    return ("--grant", f"network:{ELSEWHERE}:{server.port}")


def proxy_of(run):
    children = (
        Path(f"/proc/{run['supervisor_pid']}/task/{run['supervisor_pid']}/children").read_text().split()
    )
    return next(int(pid) for pid in children if b"proxy.process" in Path(f"/proc/{pid}/cmdline").read_bytes())


CLIENTS = {
    "curl": "curl -fsS {url}",
    "urllib": "python -c 'import urllib.request as r; print(r.urlopen(\"{url}\").read().decode())'",
    "httpx": sys.executable + " -c 'import httpx; print(httpx.get(\"{url}\").raise_for_status().text)'",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_granted_host_answers_and_another_gets_a_403_that_names_the_grant(
    me, backend, serve, needs, client
):
    needs("curl")
    tls, authority = tls_for(me.workspace, ELSEWHERE)
    plain, secure, other = serve(Web, ELSEWHERE), serve(Web, ELSEWHERE, tls), serve(Web, ELSEWHERE)
    urls = [f"http://{ELSEWHERE}:{plain.port}/", f"https://{ELSEWHERE}:{secure.port}/"]
    urls += [f"{scheme}://{ELSEWHERE}:{other.port}/" for scheme in ("http", "https")]
    script = "".join(CLIENTS[client].format(url=url) + " || echo failed; " for url in urls)
    trust = {"SSL_CERT_FILE": str(authority), "PATH": f"{me.environment['PATH']}:{sys.prefix}/bin"}
    done = me.run_shell(script, *backend, *grant(plain), *grant(secure), env=trust)
    assert done.stdout.replace("\n", "") == "hellohellofailedfailed" and not other.seen, done.stderr
    assert "403" in done.stderr and f"Add: --grant network:{ELSEWHERE}:{other.port}" in done.stderr
    denials = [(event["port"], event["count"], event["repeat"]) for event in me.events("--type", "denied")]
    assert denials == [(other.port, 1, False), (other.port, 1, True)]
    assert {event["port"] for event in me.events("--type", "connected")} == {plain.port, secure.port}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "command",
    [
        "git ls-remote {url}/r",
        f"{sys.executable} -m pip download --retries 0 --disable-pip-version-check -i {{url}} x",
        "npm view --fetch-retries 0 --no-update-notifier --registry {url} x",
    ],
    ids=["git", "pip", "npm"],
)
def test_package_managers_and_git_go_through_it(me, backend, serve, command):
    program = shutil.which(command.split()[0]) or pytest.skip("it is not installed")
    tls, authority = tls_for(
        me.workspace, ELSEWHERE, "localhost"
    )  # in a tunnel, npm takes an address for that
    server = serve(Web, ELSEWHERE, tls)
    trust = [f"--env={name}={authority}" for name in ("GIT_SSL_CAINFO", "PIP_CERT", "npm_config_cafile")]
    words = (*backend, *CODING, *trust, *command.format(url=f"https://{ELSEWHERE}:{server.port}").split())
    path = {"PATH": f"{me.environment['PATH']}:{os.path.dirname(program)}"}
    assert "Add: --grant network:" in me.run("--grant", "network:other.invalid", *words, env=path).stderr
    assert not server.seen
    done = me.run(*grant(server), *words, env=path)
    assert server.seen, done.stderr


def test_a_program_that_ignores_the_proxy_reaches_nothing_else(account, backend, serve):
    server, granted = serve(Sink, ELSEWHERE), serve(Sink, ELSEWHERE)
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind((ELSEWHERE, server.port))
        code = f"""
import os, socket
there = ("{ELSEWHERE}", {server.port})
same_port = ("{ELSEWHERE}", int(os.environ.get("https_proxy", ":1").rpartition(":")[2]))
for attempt in (
    lambda: socket.create_connection(there).send(b"x"),
    lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, there),
    lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", there),
    lambda: socket.create_connection(same_port),
):
    try:
        attempt()
    except OSError:
        pass
"""
        succeeded(account.run_python(code, *backend, *grant(granted)))
        datagram = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('{ELSEWHERE}', {server.port}))"
        account.errno_of(datagram, *backend, *grant(server))  # a grant opens no UDP
        udp.setblocking(False)
        with pytest.raises(BlockingIOError):
            udp.recv(1)
        assert server.seen == []
        succeeded(account.run_python(code, *backend, "--grant", "network"))
        assert udp.recv(1) == b"x" and wait_until(lambda: 1 in server.seen)


def test_under_landlock_strangers_cannot_use_its_proxy(me, serve):
    server, options = serve(Web, ELSEWHERE), ("--isolation", "landlock")
    wrapper = me.spawn("agent-run", *options, *grant(server), "sh", "-c", "echo $https_proxy; exec sleep 100")
    address = wrapper.stdout.readline().strip().rpartition("@")[2]
    with socket.create_connection(("127.0.0.1", int(address.partition(":")[2]))) as stranger:
        stranger.sendall(f"GET http://{ELSEWHERE}:{server.port}/ HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        assert stranger.recv(12) == b"HTTP/1.1 407" and not server.seen


def test_a_host_port_is_plain_tcp_inside(account, backend, serve):
    granted, other = serve(Sink), serve(Sink)
    options = (*backend, "--grant", f"network:localhost:{granted.port}")
    statement = "socket.create_connection(('localhost', {})).send(b'last words')"
    assert account.errno_of(statement.format(other.port), *options) == "ECONNREFUSED"
    assert account.errno_of(statement.format(granted.port), *options) == "OK"
    assert wait_until(lambda: granted.seen == [10, "closed"]) and not other.seen


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
@pytest.mark.parametrize("host", ["localhost", ELSEWHERE])
def test_a_command_that_is_over_before_the_proxy_has_started_is_still_served(me, serve, isolation, host):
    server = serve(Sink, host.replace("localhost", "127.0.0.1"))
    line = f"printf 'last words' >/dev/tcp/{host.replace('localhost', '127.0.0.1')}/{server.port}"
    succeeded(
        me.run("--isolation", isolation, "--grant", f"network:{host}:{server.port}", "bash", "-c", line)
    )
    assert wait_until(lambda: server.seen == [10, "closed"], 10)
    assert len(me.events("--type", "connected")) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_a_proxy_that_is_slow_to_load_still_delivers_a_short_commands_words(me, serve, isolation):
    slow = broken_copy(me, {"_supervisor/proxy/process.py": "time.sleep(1.5)"})
    me.environment["PATH"] = f"{slow}/bin:/usr/bin:/bin"
    server = serve(Sink)
    line = f"printf 'last words' >/dev/tcp/127.0.0.1/{server.port}"
    grant = f"network:localhost:{server.port}"
    succeeded(me.run("--isolation", isolation, "--grant", grant, "bash", "-c", line))
    assert wait_until(lambda: server.seen == [10, "closed"], 10)


@pytest.mark.thorough
def test_a_thousand_host_ports_fit_the_usual_limit_on_files_which_the_command_keeps(me):
    me.prefix = ["prlimit", "--nofile=1024:4096"]
    grants = [f"--grant=network:localhost:{port}" for port in range(20000, 20999)]
    assert succeeded(me.run("--isolation", "landlock", *grants, "sh", "-c", "ulimit -Sn")) == "1024\n"


def test_a_host_port_and_a_published_server_both_answer_whatever_no_proxy_says(
    account, backend, serve, needs
):
    needs("curl")
    outside, port = serve(Web), free_port()
    account.write("inner", "inner")
    both = f"curl -fsS http://localhost:{outside.port}/ http://localhost:{port}/inner"
    script = f"""
        python -m http.server -b 127.0.0.1 {port} >/dev/null 2>&1 &
        until curl -so /dev/null localhost:{port}; do sleep 0.05; done
        {both}; no_proxy= NO_PROXY= {both}; echo; wait
    """
    options = (*backend, *CODING, "--grant", f"network:localhost:{outside.port}", "--publish", str(port))
    wrapper = account.spawn("agent-run", *options, "sh", "-c", script)
    assert wrapper.stdout.readline() == "helloinnerhelloinner\n"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(f"http://127.0.0.1:{port}/inner").read() == b"inner"
    assert "in use" in refusal(account.run("--publish", str(port), "true"))
    succeeded(account.ctl("kill", "--all"))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_odd_names_and_oversized_heads_are_refused_and_bodies_pass_whole(me, serve):
    server = serve(Web, ELSEWHERE)
    code = f"""
for host in b"2130706434 0x7f.0.0.2 127.2 127.0.0.02 a@127.0.0.2 \\xff a\\0 [::ffff:7f00:2]".split():
    print(ask(b"CONNECT %s:{server.port}" % host)[0])
print(ask(b"GET http://{ELSEWHERE}:{server.port}/", b"A: " + b"a" * 70000 + b"\\r\\n")[0])
import urllib.request
body = os.urandom(3 << 20)
for data in (body, iter([body[:5], body[5:]])):
    print(urllib.request.urlopen("http://{ELSEWHERE}:{server.port}/", data).read() == body)
"""
    printed = succeeded(me.run_python(PRELUDE + code, *grant(server))).split()
    assert printed == ["403"] * 5 + ["400", "400", "200", "431", "True", "True"]


def test_connections_past_the_limit_are_turned_away(me, serve):
    server = serve(Sink, ELSEWHERE)
    code = f"""
held = [ask(b"CONNECT {ELSEWHERE}:{server.port}") for _ in range(257)]
print([status for status, _ in held].count(200), held[-1][0])
"""
    assert succeeded(me.run_python(PRELUDE + code, *grant(server))) == "256 503\n"
    assert [event["count"] for event in me.events("--type", "connected")] == [1, 255]


def test_it_chains_to_the_callers_proxy_and_keeps_its_password(me, serve, needs):
    needs("curl")
    tls, authority = tls_for(me.workspace, "api.corp.invalid")
    corporate = serve(Corporate)
    corporate.tunnels_to = serve(Web, tls=tls).port
    own = f"http://ada:p%40ss@127.0.0.1:{corporate.port}"
    script = (
        "curl -s http://API.corp.invalid./a https://api.corp.invalid/; curl -sf http://corp.invalid || env"
    )
    variables = {"HTTPS_PROXY": own, "http_proxy": own, "SSL_CERT_FILE": str(authority)}
    printed = succeeded(me.run_shell(script, "--grant", "network:*.corp.invalid", env=variables))
    assert printed.startswith("hellohello") and "ada" not in printed
    assert [(path, headers["Proxy-Authorization"]) for path, headers, _ in corporate.seen] == [
        ("http://api.corp.invalid:80/a", "Basic YWRhOnBAc3M="),
        ("api.corp.invalid:443", "Basic YWRhOnBAc3M="),
    ]
    done = me.run("--grant", "network:a.invalid", "true", env={"ALL_PROXY": "socks5://127.0.0.1:1"})
    assert "only to an http:// proxy" in refusal(done)


def test_pause_holds_and_off_cuts_a_connection_while_the_supervisor_sleeps(account, backend, serve):
    server = serve(Sink, ELSEWHERE)
    wrapper, run = account.start(*backend, *grant(server), "python", "-c", PRELUDE + WRITER % server.port)
    proxy = proxy_of(run)
    wrapper.send_signal(signal.SIGSTOP)
    succeeded(account.ctl("pause", "--all"))
    assert Path(f"/proc/{proxy}/stat").read_text().split()[2] == "T"
    succeeded(account.ctl("unpause", "--all"))
    before = len(server.seen)
    wait_until(lambda: len(server.seen) > before)
    succeeded(account.ctl("off"))
    assert Path(f"/proc/{proxy}/stat").read_text().split()[2] == "Z"
    wait_until(lambda: server.seen[-1] == "reset")
    wrapper.send_signal(signal.SIGCONT)
    assert wrapper.wait(60) == 123


def test_a_paused_proxy_dies_with_its_supervisor_and_a_run_with_its_proxy(me, serve):
    server = serve(Sink, ELSEWHERE)
    command = (*grant(server), "python", "-c", PRELUDE + WRITER % server.port)
    wrapper, _ = me.start(*command)
    succeeded(me.ctl("pause", "--all"))
    wrapper.kill()
    wait_until(lambda: server.seen[-1:] == ["reset"])
    wrapper, run = me.start_sleeper(*grant(server))
    os.kill(proxy_of(run), signal.SIGKILL)
    assert wrapper.wait(60) == 125 and "proxy died" in wrapper.stderr.read()


def test_a_sandbox_tells_the_model_and_why_tells_the_operator(me, serve):
    server = serve(Web, ELSEWHERE)
    me.check(f"""
        fetch = ["python", "-c", "import sys, urllib.request as r; r.urlopen(sys.argv[1])"]
        with agent_run.Sandbox(grants=["network:{ELSEWHERE}:{server.port}"]) as box:
            assert box.exec([*fetch, "http://{ELSEWHERE}:{server.port}"]).exit_code == 0
            assert "`network:denied.invalid`" in box.exec([*fetch, "https://denied.invalid"]).denials[0]
    """)
    (denied,), (allowed,) = (
        me.ctl_json("why", host, "--grant", "network:*.a.invalid")["answers"]
        for host in ("a.invalid:22", "b.a.invalid")
    )
    assert (denied["fix"], allowed["allowed"]) == ("--grant network:a.invalid:22", True)
