"""`agent-ctl allow`, `refuse` and `resume --grant`, and network:@ask.

The caller's own proxy leads names to a server on loopback. 127.0.0.2 stands for a host granted by address.
"""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from support.account import CODING, SECRET, refusal, succeeded, wait_until
from support.installation import NOBODY
from support.servers import Corporate, Web
from support.windows import Puppet, eventually, opening

NAME, OTHER, ADDRESS = "app.example.com", "other.example.com", "127.0.0.2"
A_HOST, ASK = ("--grant", "network:first.example.com"), ("--grant", "network:@ask")
# It runs each line of its input as Python, and prints the value or the error.
AGENT = """
import http.client, os, socket, sys, urllib.parse, base64
proxy = urllib.parse.urlsplit(os.environ.get("https_proxy", ""))
login = b"Basic " + base64.b64encode(f"{proxy.username}:{proxy.password}".encode())
kept, held = http.client.HTTPConnection(proxy.hostname or "", proxy.port), []

def plain(host, port):
    kept.request("GET", f"http://{host}:{port}/", headers={"Proxy-Authorization": login})
    return kept.getresponse().read().decode()

def send(host, port):
    connection = socket.create_connection((proxy.hostname, proxy.port))
    head = [f"CONNECT {host}:{port} HTTP/1.1".encode(), b"Host: x", b"Proxy-Authorization: " + login]
    connection.sendall(b"\\r\\n".join(head) + b"\\r\\n\\r\\n")
    return connection

def tunnel(host, port):
    connection = send(host, port)
    head = connection.recv(4096).decode()
    return get(connection) if " 200 " in head else head.splitlines()[0]

def direct(host, port):
    return get(socket.create_connection((host, port)))

def half_closed(host, port):
    return get(socket.create_connection((host, port)), is_done=True)

def get(connection, is_done=False):
    connection.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
    if is_done:
        connection.shutdown(socket.SHUT_WR)
    return connection.makefile().read().rpartition("\\n")[2] or "closed"

print("up", flush=True)
for line in sys.stdin:
    try:
        print(str(eval(line)).strip(), flush=True)
    except OSError:
        print("closed", flush=True)
"""
# It runs its arguments in a network of its own, whose loopback has these addresses, and serves on them.
FAR_ADDRESSES = ("192.0.2.7", *["2001:db8::7"] * os.path.exists("/proc/net/if_inet6"))
OWN_NETWORK = f"""
import fcntl, socket, struct, subprocess, sys, threading
from agent_run._sandbox.system.redirects import socket_for
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

def serve(server, address):
    while True:
        with server.accept()[0] as client:
            client.recv(4096)
            client.sendall(address.encode())

for address in {FAR_ADDRESSES}:
    server = socket_for(socket.socket, address)
    server.bind((address, 5432))
    server.listen()
    threading.Thread(target=serve, args=(server, address), daemon=True).start()
subprocess.run(sys.argv[1:])
"""


class Agent:
    def __init__(self, account, *options):
        self.wrapper = account.spawn("agent-run", *options, "python", "-c", AGENT, stdin=subprocess.PIPE)
        assert self.result() == "up", self.end()
        account.prefix = []
        (run,) = account.ps()
        self.id, self.supervisor = run["id"], run["supervisor_pid"]

    def begin(self, way, *arguments):
        print(f"{way}{arguments}" if arguments else way, file=self.wrapper.stdin, flush=True)

    def result(self):
        return self.wrapper.stdout.readline().strip()

    def __call__(self, way, *arguments):
        self.begin(way, *arguments)
        return self.result()

    def end(self):
        """Returns what the wrapper said."""
        return self.wrapper.communicate(timeout=60)[1]


def lead_names_to(web, account, serve):
    corporate = serve(Corporate)
    corporate.tunnels_to = web.port
    account.environment["ALL_PROXY"] = f"http://127.0.0.1:{corporate.port}"
    return corporate


def questions(account, count=None):
    def listed():
        return account.ctl_json("status")["awaiting_hosts"]

    if count is None:
        return listed()
    return wait_until(lambda: len(found := listed()) == count and [found])[0]


def paste(account, message, **options):
    """Run the commands at the end of a refusal, as a person would."""
    commands = message.partition("again with that: ")[2]
    assert commands.startswith("agent-ctl "), message
    return succeeded(account.call("bash", "-c", commands, **options))


@pytest.fixture
def account(account_of):
    """Only an ordinary user, who has fewer rights in the run's network. Other tests have root."""
    return account_of(os.geteuid() or NOBODY)


@pytest.fixture(params=["namespaces", "landlock"])
def either_backend(request):
    return ("--isolation", request.param)


def test_an_allowed_host_is_reached_by_every_way_at_the_next_connection(account, either_backend, serve):
    local, elsewhere = serve(Web), serve(Web, ADDRESS)
    lead_names_to(local, account, serve)
    agent = Agent(account, *either_backend, *A_HOST)
    hosts = [(NAME, 80), (ADDRESS, elsewhere.port), ("localhost", local.port), ("first.example.com", 7000)]
    assert agent("direct", "first.example.com", 443) == "hello"
    alias = agent("socket.gethostbyname('first.example.com')")
    ways = [(way, *host) for host in hosts for way in ("plain", "tunnel", "direct")] + [
        ("direct", alias, 7000)
    ]
    assert "hello" not in [agent(*way) for way in ways] and not elsewhere.seen
    assert agent("plain", "first.example.com", 80) == "hello"  # this connection is kept, and used again
    typed = ["HTTP://App.Example.com./a?b#c", f"{ADDRESS}:{elsewhere.port}"]
    typed += [f"network:localhost:{local.port},network:first.example.com:7000", "first.example.com"]
    report = account.ctl_json("allow", agent.id, *typed)
    assert [agent(*way) for way in ways] == ["hello"] * len(ways)
    assert agent("tunnel", OTHER, 443).startswith("HTTP/1.1 403")
    grants = [f"network:{NAME}", *(f"network:{host}:{port}" for host, port in hosts[1:])]
    assert (report["granted"], report["already_held"]) == (grants, [A_HOST[1]])
    (event,) = account.events("--type", "granted")
    assert (event["run"], event["grants"]) == (agent.id, grants) and event["actor"]
    assert account.show(agent.id)["grants"] == [A_HOST[1], *grants]
    assert account.ctl_json("kill", "--grant", grants[0])["stopped"] == [agent.id]
    assert account.show(agent.id)["grants"] == [A_HOST[1], *grants]


def test_a_paused_run_has_the_host_as_it_goes_on_and_a_stuck_one_is_reported(me, backend, serve):
    first, second = serve(Web, ADDRESS), serve(Web, ADDRESS)
    agent = Agent(me, *backend, *A_HOST)
    succeeded(me.ctl("pause", agent.id))
    agent.begin("direct", ADDRESS, first.port)
    assert "is paused" in me.ctl_json("allow", agent.id, f"{ADDRESS}:{first.port}")["notes"][0]
    assert not first.seen
    succeeded(me.ctl("unpause", agent.id))
    assert agent.result() == "hello"
    os.kill(agent.supervisor, signal.SIGSTOP)
    code = "from agent_run._control import widening as w; w._CONFIRM_SECONDS = 0.1\n"
    code += "from agent_run._cli.ctl.main import main; main()"
    done = me.call("python", "-c", code, "allow", agent.id, f"{ADDRESS}:{second.port}")
    assert done.returncode == 1 and "has not confirmed" in done.stderr
    assert agent("tunnel", ADDRESS, second.port) == "hello"
    os.kill(agent.supervisor, signal.SIGCONT)


def test_a_grant_outlasts_the_queue_a_restart_the_switch_and_a_resume(me, serve, needs):
    needs("curl")
    servers = [serve(Web, ADDRESS) for _ in range(3)]
    queued, in_backoff, live = (f"network:{ADDRESS}:{server.port}" for server in servers)
    fetch = "".join(f"curl -s --noproxy '*' {ADDRESS}:{server.port}; " for server in servers)
    script = f"echo $({fetch}) >>got; [ $AGENT_RUN_ATTEMPT != 1 ] && exec sleep 60"
    profile = me.write(me.outside / "one.toml", "max_concurrent = 1")
    options = (*CODING, *A_HOST, "--profile", profile)
    blocker = me.detach(*options, "sleep", "60")
    run = me.detach(*options, "--restart=on-crash", "--backoff=0.5", "sh", "-c", script)

    def got(count):
        lines = me.workspace / "got"
        wait_until(lambda: lines.exists() and lines.read_text().count("\n") == count)
        return lines.read_text().splitlines()[-1].count("hello")

    succeeded(me.ctl("allow", run, queued))
    succeeded(me.ctl("kill", blocker))
    assert got(1) == 1
    succeeded(me.ctl("pause", run))  # which holds the backoff
    succeeded(me.ctl("allow", run, in_backoff))
    succeeded(me.ctl("unpause", run))
    got(2)
    succeeded(me.ctl("allow", run, live))
    succeeded(me.ctl("off"))
    succeeded(me.ctl("on", "--resume"))
    assert got(3) == 3
    succeeded(me.ctl("kill", run))
    succeeded(me.ctl("resume", run))
    assert got(4) == 3 and me.show(run)["grants"][-3:] == [queued, in_backoff, live]
    assert len(me.events("--type", "granted")) == 3


def test_an_allowed_name_may_still_lead_only_to_a_public_address(me, serve):
    server, name = serve(Web), "inner.example.com"
    hosts = me.write(me.outside / "hosts", f"127.0.0.1 localhost {name}\n")
    me.prefix = [
        "unshare",
        "-m",
        *["-r"] * bool(me.uid),
        "sh",
        "-c",
        'mount --bind "$0" /etc/hosts; exec "$@"',
        hosts,
    ]
    agent = Agent(me, *ASK)
    agent.begin("tunnel", name, server.port)
    succeeded(me.ctl("allow", agent.id, questions(me, 1)[0]["grant"]))
    assert "not a public address" in agent.result() and not server.seen
    succeeded(me.ctl("allow", agent.id, f"localhost:{server.port}"))
    assert agent("tunnel", name, server.port) == "hello"


def test_a_connection_waits_for_its_answer(account, either_backend, serve):
    corporate = lead_names_to(serve(Web), account, serve)
    agent = Agent(account, *either_backend, *ASK, "--name", "nightly")
    for way, host, port in (("tunnel", NAME, 443), ("plain", OTHER, 80), ("direct", "db.example.com", 5432)):
        agent.begin(way, host, port)
        (question,) = questions(account, 1)
        assert (question["run"], question["host"], question["port"]) == (agent.id, host, port)
        assert not any(host in path for path, _, _ in corporate.seen)
        succeeded(account.call("sh", "-c", question["allow"]))
        assert agent.result() == "hello" and questions(account) == []
    agent.begin("tunnel", "bad.example.com", 443)
    questions(account, 1)
    said = succeeded(account.ctl("status"))
    allow, refuse = f"agent-ctl allow {agent.id} network:bad.example.com", f"agent-ctl refuse {agent.id} bad."
    assert "nightly" in said and f"\n  {allow}\n  {refuse}example.com\n" in said
    assert account.ctl_json("refuse", "nightly", "https://Bad.example.com./")["was_waiting"]
    assert "403" in (denial := agent.result()) and "refused" in denial
    assert "refused" in agent("tunnel", "bad.example.com", 22)
    assert agent("direct", "bad.example.com", 80) == "closed"
    assert not any("bad" in path for path, _, _ in corporate.seen)
    assert "cannot be taken back" in refusal(account.ctl("refuse", agent.id, NAME))
    succeeded(account.ctl("allow", agent.id, "bad.example.com"))
    assert agent("direct", "bad.example.com", 80) == "hello"
    assert agent.end().count(allow) == 1


@pytest.mark.parametrize("asks_from_the_start", [True, False])
def test_a_connection_to_a_bare_address_waits_even_if_half_closed(me, either_backend, asks_from_the_start):
    me.prefix = ["unshare", "-n", *["-r"] * bool(me.uid), "python", "-c", OWN_NETWORK]
    agent = Agent(me, *either_backend, *(ASK if asks_from_the_start else A_HOST))
    if not asks_from_the_start:
        assert agent("direct", FAR_ADDRESSES[0], 5432) == "closed"
        succeeded(me.ctl("allow", agent.id, ASK[1]))
    assert agent(f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {FAR_ADDRESSES[0], 5432})") == "closed"
    answers = ("allow", "refuse") if asks_from_the_start else ("refuse", "allow")
    for address, answer in zip(FAR_ADDRESSES, answers, strict=False):
        agent.begin("half_closed", address, 5432)
        (question,) = questions(me, 1)
        assert (question["host"], question["port"]) == (address, 5432)
        succeeded(me.call("sh", "-c", question[answer]))
        assert agent.result() == (address if answer == "allow" else "closed")
    agent.end()


def test_curl_and_git_wait_and_a_refusal_outlasts_a_resume(me, serve, needs):
    needs("curl")
    allowed, refused = serve(Web, ADDRESS), serve(Web, ADDRESS)
    script = f"curl -s {ADDRESS}:{allowed.port} & git ls-remote http://{ADDRESS}:{refused.port}/r; wait"
    run = me.detach(*CODING, *ASK, "sh", "-c", script)
    questions(me, 2)
    assert "(not a public address)" in succeeded(me.ctl("status"))
    assert "another port still waits" in me.ctl_json("allow", run, ADDRESS)["notes"][0]
    succeeded(me.ctl("refuse", run, f"{ADDRESS}:{refused.port}"))
    succeeded(me.ctl("allow", run, f"{ADDRESS}:{allowed.port}"))
    succeeded(me.ctl("wait", run))
    succeeded(me.ctl("resume", run))
    succeeded(me.ctl("wait", run))
    assert (len(allowed.seen), refused.seen) == (2, [])
    assert succeeded(me.ctl("logs", run)).count("remote: agent-run: this run may not connect") == 2


def test_no_answer_is_a_denial_and_an_expected_denial_asks_nobody(me):
    profile = me.write(me.outside / "quiet.toml", f'expected_denials = ["{OTHER}"]\nask_timeout = 0.2')
    agent = Agent(me, *ASK, "--profile", profile)
    assert "nobody answered within 0.2s" in agent("tunnel", NAME, 443) and questions(me) == []
    assert "403" in (denial := agent("tunnel", OTHER, 443)) and "nobody" not in denial
    assert agent("direct", OTHER, 443) == "closed"
    assert OTHER not in agent.end()
    for host, is_asked in ((NAME, True), (OTHER, False)):
        assert ("@ask" in succeeded(me.ctl("why", host, *ASK, "--profile", profile))) == is_asked
    first = me.events("--type", "denied")[0]
    assert (first["code"], first["grant"]) == ("host", f"network:{NAME}") and "nobody" in first["reason"]


def test_questions_are_bounded_and_go_with_their_clients(me, serve):
    server = serve(Web, ADDRESS)
    agent = Agent(me, *ASK, "--grant", f"network:{ADDRESS}:{server.port}")
    agent("held.extend(send(f'h{n}.example.com', 443) for n in range(10))")
    questions(me, 10)
    assert "10 hosts await an answer" in agent("tunnel", NAME, 443)
    agent("held.extend(send('h0.example.com', 80) for n in range(118))")
    wait_until(lambda: len(list(Path(f"/proc/{proxy_of(agent)}/task").iterdir())) == 129)
    agent("held.append(send('h1.example.com', 80))")
    wait_until(lambda: any("128 connections await" in one["reason"] for one in me.events("--type", "denied")))
    assert agent("tunnel", ADDRESS, server.port) == "hello" and len(questions(me)) == 10
    agent("held.clear()")
    questions(me, 0)
    assert agent.end().count("agent-ctl allow") == 10


def proxy_of(agent):
    children = Path(f"/proc/{agent.supervisor}/task/{agent.supervisor}/children").read_text().split()
    return next(pid for pid in children if b"proxy.process" in Path(f"/proc/{pid}/cmdline").read_bytes())


def test_a_question_leaves_a_full_screen_program_alone(me, needs):
    needs("tmux")
    with opening(me) as open_window:
        window, puppet = open_window(), Puppet(me)
        window.enter(f"agent-run {' '.join(ASK)} {puppet.command}")
        puppet.draw(b"\x1b[?1049h\x1b[5;7Hmiddle")
        window.wait_for("middle")
        before, title = window.picture(), lambda: window.tmux("display", "-p", "#{pane_title}")
        usual = title()
        puppet.begin(f"import urllib.request as r\ntry: r.urlopen('http://{NAME}')\nexcept OSError: pass")
        (question,) = questions(me, 1)
        wait_until(lambda: question["allow"] in title())
        assert window.picture() == before
        succeeded(me.call("sh", "-c", question["refuse"]))
        puppet.wait()
        eventually(title, usual)


def test_a_host_allowed_during_ctrl_z_is_reached_at_once_after_fg(me, serve, needs):
    needs("tmux")
    server = serve(Web, ADDRESS)
    code = "import os, socket; print('is', 'up')\nwhile not os.path.exists('go'): os.sched_yield()\n"
    code += f"socket.create_connection(('{ADDRESS}', {server.port})); print('got', 'through')"
    with opening(me) as open_window:
        window = open_window()
        window.enter(f"agent-run {' '.join(A_HOST)} python {me.write('agent.py', code)}")
        window.wait_for("is up")
        window.tmux("send-keys", "C-z")
        window.wait_for("Stopped")
        me.write("go")
        (run,) = me.ps()
        assert (
            "fg, in its terminal" in me.ctl_json("allow", run["id"], f"{ADDRESS}:{server.port}")["notes"][0]
        )
        window.enter("fg")
        window.wait_for("got through")


def test_a_stop_does_not_wait_for_an_answer(me):
    agent = Agent(me, *ASK, "--grace", "10m", "--ask-timeout", "10m")
    agent("__import__('signal').signal(15, lambda *_: None)")
    agent.begin("(print(tunnel('a.example.com', 443), flush=True), os._exit(0))")
    questions(me, 1)
    succeeded(me.ctl("stop", agent.id))
    assert "the run was ending" in agent.result() and questions(me) == []


def test_the_lines_of_a_refusal_resume_the_run_with_the_grant(account, serve):
    server, odd = serve(Web, ADDRESS), "it's a\n$dir"
    account.write(account.outside / odd / "data", "hello")
    code = f"import glob, time; print('up', *map(open, glob.glob('{account.outside}/*/data')), flush=True); "
    _, run = account.start("python", "-c", code + "time.sleep(60)")
    host = f"network:{ADDRESS}:{server.port}"
    assert "no proxy" in refusal(account.ctl("allow", run["id"], host))
    message = refusal(account.ctl("allow", run["id"], host, f"read:{odd}", cwd=account.outside))
    assert "in the background" in message and account.show(run["id"])["grants"] == []
    paste(account, message)
    wait_until(lambda: "data" in account.ctl("logs", run["id"]).stdout)
    (event,) = account.events("--type", "granted")
    assert account.show(run["id"])["grants"] == event["grants"] == [host, f"read:{account.outside}/{odd}"]
    assert "subprocess cannot be added" in refusal(account.ctl("allow", run["id"], NAME, "subprocess"))
    succeeded(account.ctl("kill", run["id"]))
    paste(
        account,
        refusal(account.ctl("allow", run["id"], "secret:OPENAI_API_KEY")),
        env={"OPENAI_API_KEY": SECRET},
    )
    assert account.show(run["id"])["grants"] == [*event["grants"], "secret:OPENAI_API_KEY"]


def test_what_a_launch_would_refuse_is_refused_and_changes_nothing(me):
    run = me.detach(*CODING, *A_HOST, "true")
    succeeded(me.ctl("wait", run))
    (me.workspace / "link").symlink_to(me.outside)
    for grant, why in (
        ("read:missing", "No such file"),
        ("write:link", "an agent could have made"),
        (f"write:{me.home}", "home"),
        ("secret:UNHEARD_OF", "nowhere to go"),
        ("network:exa mple", "is not a host"),
    ):
        assert why in refusal(me.ctl("resume", run, "--grant", grant))
    assert "resumed" not in me.types() and me.show(run)["grants"] == [*CODING[1].split(","), A_HOST[1]]


def test_a_further_secret_goes_where_the_profile_says_unless_the_run_could_change_that(me, serve, needs):
    needs("curl")
    server, variables = serve(Web), {"EXAMPLE_API_KEY": SECRET}
    profile = me.write("own.toml", f'[secrets.EXAMPLE_API_KEY]\nupstream = "http://127.0.0.1:{server.port}"')
    call = '[ -z "$EXAMPLE_API_KEY" ] || curl -sH "X: $EXAMPLE_API_KEY" $EXAMPLE_BASE_URL'
    for isolation, status in (("landlock", 125), ("namespaces", 0)):
        run = me.detach(*CODING, "--isolation", isolation, "--profile", profile, "sh", "-c", call)
        succeeded(me.ctl("wait", run))
        done = me.ctl("resume", run, "--grant", "secret:EXAMPLE_API_KEY", env=variables)
        assert done.returncode == status and ("could have changed" in done.stderr) == bool(status)
    succeeded(me.ctl("wait", run))
    assert [headers["Authorization"] for _, headers, _ in server.seen] == [f"Bearer {SECRET}"]


def test_a_run_whose_amendments_are_deleted_keeps_its_hosts_through_a_resume(me):
    run = me.detach(*A_HOST, "sleep", "60")
    succeeded(me.ctl("allow", run, NAME))
    me.state_file("live/*.amendments").unlink()
    me.shell(refusal(me.ctl("allow", run, OTHER)).partition("gets a new one with: ")[2])
    assert me.ctl_json("allow", run, NAME, OTHER)["granted"] == [f"network:{OTHER}"]


def test_a_port_that_the_run_itself_serves_is_not_taken_from_it(me):
    agent = Agent(me, "--isolation", "namespaces", *A_HOST)
    agent("held.append(socket.create_server(('', 8123)))")
    assert "in use inside the run" in refusal(me.ctl("allow", agent.id, NAME, "localhost:8123"))
    assert me.show(agent.id)["grants"] == [A_HOST[1]]


def test_nothing_widens_a_run_past_its_token(me):
    token = me.outside / "job.token"
    token.write_text(succeeded(me.ctl("token", "mint", "--grant", "network:*.example.com,network:@ask")))
    agent = Agent(me, "--token", token, *ASK)
    assert "403" in agent("tunnel", "example.org", 443) and agent("direct", "example.org", 443) == "closed"
    for grant in ("network:example.org", "network:@public", f"network:{NAME}:22", "subprocess"):
        assert "does not allow" in refusal(me.ctl("allow", agent.id, OTHER, grant))
    agent.begin("send('app.example.com', 443).recv(1)")
    assert questions(me, 1)[0]["host"] == NAME
    succeeded(me.ctl("kill", agent.id))
    assert "example.org waits" not in agent.end()
    assert "does not allow" in refusal(me.ctl("resume", agent.id, "--grant", "network:example.org"))
    succeeded(me.ctl("token", "revoke", token))
    assert "revoked" in refusal(me.ctl("resume", agent.id, "--grant", OTHER), 123)
    assert me.events("--type", "granted") == []


def test_a_sub_agent_gets_only_what_its_parent_has_and_no_run_widens_itself(me, serve, needs):
    needs("curl")
    server = serve(Web, ADDRESS)
    host = f"network:{ADDRESS}:{server.port}"
    parent = Agent(me, *CODING, *ASK, "--grant", "delegate")
    assert parent(f"os.system('AGENT_RUN_HOME={me.state} agent-ctl allow {parent.id} {host} >&2')") != "0"
    start = "os.system('agent-run --grant subprocess,{} -- sh -c \"{}\" >&2')".format
    fetch = f"curl -fs {ADDRESS}:{server.port}"
    assert parent(start(host, fetch)) != "0"
    parent.begin(start(ASK[1], f"{fetch}; until {fetch}; do sleep 0.05; done"))
    (child,) = wait_until(lambda: [one["run"] for one in me.events("--type", "denied")])[:1]
    assert questions(me) == [] and not server.seen
    assert f"First: agent-ctl allow {parent.id} {host}" in refusal(me.ctl("allow", child, host))
    succeeded(me.ctl("allow", parent.id, host))
    assert questions(me, 1)[0]["run"] == child
    succeeded(me.ctl("allow", child, host))
    assert parent.result() == "0" and parent(start(host, fetch)) == "0"
    assert len(server.seen) == 2 and f"Answer with: agent-ctl allow {child} {host}" in parent.end()


def test_a_sandbox_is_widened_between_and_during_its_commands(me, serve):
    first, second = serve(Web, ADDRESS), serve(Web, ADDRESS)
    me.check(f"""
        import logging
        logging.getLogger("agent_run").addHandler(logging.NullHandler())
        fetch = ["python", "-c", "import sys, urllib.request as r; r.urlopen(sys.argv[1])"]
        def answer():
            until(lambda: json.loads(ctl("status", "--json"))["awaiting_hosts"])
            ctl("allow", box.run_id, "{ADDRESS}:{second.port}")
        with agent_run.Sandbox(grants=["network:@ask"]) as box:
            ctl("allow", box.run_id, "{ADDRESS}:{first.port}")
            assert box.exec([*fetch, "http://{ADDRESS}:{first.port}"]).exit_code == 0
            (operator := threading.Thread(target=answer)).start()
            assert box.exec([*fetch, "http://{ADDRESS}:{second.port}"]).exit_code == 0
            operator.join()
            with pytest.raises(subprocess.CalledProcessError) as refused:
                ctl("allow", box.run_id, "subprocess")
            assert b"its caller must start another" in refused.value.stderr
    """)
