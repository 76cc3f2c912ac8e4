"""Common clients reach a granted host, whether or not they know of proxies.

The caller's own proxy leads names to a server on loopback. 127.0.0.2 stands for a host granted by address.
"""

import errno
import os
import shutil
import socket
import socketserver
import struct
import subprocess

import pytest

from support.account import succeeded
from support.installation import NOBODY
from support.servers import Corporate, Web, free_port, tls_for

NAME, ADDRESS = "app.example.com", "127.0.0.2"
GET = """
class Get { public static void main(String[] urls) throws Exception {
    for (var url : urls) java.net.URI.create(url).toURL().openStream().transferTo(System.out);
    try (var plain = new java.net.Socket("app.example.com", 7000)) {
        plain.getOutputStream().write("GET / HTTP/1.0\\r\\n\\r\\n".getBytes());
        System.out.print(new String(plain.getInputStream().readAllBytes()).split("\\r\\n\\r\\n")[1]);
    }
} }
"""
CONNECT = """
import errno, socket
def get(host, port):
    try:
        with socket.create_connection((host, port)) as connection:
            connection.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
            print(connection.makefile().read().rpartition("\\n")[2] or "closed")
    except socket.gaierror:
        print("unknown")
    except OSError:
        print("closed")
"""


@pytest.fixture
def account(account_of):
    """Only an ordinary user, as root would take the same paths."""
    return account_of(os.geteuid() or NOBODY)


@pytest.fixture
def names_lead_to(account, serve):
    def lead(server):
        corporate = serve(Corporate)
        corporate.tunnels_to = server.port
        account.environment["ALL_PROXY"] = f"http://127.0.0.1:{corporate.port}"
        return corporate

    return lead


class Ssh(socketserver.BaseRequestHandler):
    def handle(self):
        command = ["/usr/sbin/sshd", "-i", "-e", "-f", self.server.settings]
        if os.geteuid() == 0:  # it then insists on this directory
            command[:0] = [
                "unshare",
                "-m",
                "sh",
                "-c",
                'mount -t tmpfs - /run; mkdir /run/sshd; exec "$@"',
                "-",
            ]
        subprocess.run(command, stdin=self.request, stdout=self.request, timeout=100)


@pytest.mark.parametrize("host", [NAME, ADDRESS])
def test_ssh_and_what_is_built_on_it(account, backend, serve, names_lead_to, tmp_path, needs, host):
    needs("rsync")
    if not os.path.exists("/usr/sbin/sshd"):
        pytest.skip("sshd is not installed")
    account.shell("for key in host key; do ssh-keygen -q -t ed25519 -N '' -f $key; done")
    for name in ("host", "key.pub"):
        shutil.copy(account.workspace / name, tmp_path)
    server = serve(Ssh, ADDRESS if host == ADDRESS else "127.0.0.1")
    server.settings = tmp_path / "sshd_config"
    server.settings.write_text(
        f"HostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/key.pub\nStrictModes no\nPermitUserRC no\n"
        f"PasswordAuthentication no\nSubsystem sftp internal-sftp\nSetEnv HOME={tmp_path}\n"
    )
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "remote.git"], check=True)
    names_lead_to(server)
    port, user = server.port if host == ADDRESS else 22, subprocess.getoutput("id -un")
    account.write("known", f"server {(account.workspace / 'host.pub').read_text()}")
    options = f"IdentityFile {account.workspace}/key\nUserKnownHostsFile {account.workspace}/known\n"
    account.write("config", f"{options}HostKeyAlias server\nBatchMode yes\nUser {user}\nPort {port}\n")
    script = f"""
        ssh="ssh -F $PWD/config"; $ssh {host} echo in
        scp -qF config known {host}:{tmp_path}/copied; rsync -e "$ssh" known {host}:{tmp_path}/synced
        git init -q repository; cd repository
        git -c user.name=T -c user.email=t@example.com commit -qm one --allow-empty
        GIT_SSH_COMMAND=$ssh git push -q {host}:{tmp_path}/remote.git HEAD:refs/heads/pushed
    """
    refused = account.run_shell(script, *backend, "--grant", f"network:{NAME}")
    assert refused.returncode == 255 and not refused.stdout
    assert host == ADDRESS or f"Add: --grant network:{NAME}:22" in refused.stderr
    assert succeeded(account.run_shell(script, *backend, "--grant", f"network:{host}:{port}")) == "in\n"
    assert all((tmp_path / name).exists() for name in ("copied", "synced", "remote.git/refs/heads/pushed"))


def test_a_plain_socket_reaches_only_what_is_granted(account, backend, serve, names_lead_to):
    by_name, by_address, other = serve(Web), serve(Web, ADDRESS), serve(Web, ADDRESS)
    corporate = names_lead_to(by_name)
    code = f"""{CONNECT}
get("{NAME}", 5432), get("DB.Corp.example.com.", 6379), get("{ADDRESS}", {by_address.port})
get("{NAME}", 6379), get("{NAME}", 443), get("{ADDRESS}", {other.port}), get("denied.example.com", 5432)
"""
    grants = f"network:{NAME}:5432,network:*.corp.example.com:6379,network:{ADDRESS}:{by_address.port}"
    done = account.run_python(code, *backend, "--grant", grants)
    assert succeeded(done).split() == [*["hello"] * 3, *["closed"] * 3, "unknown"] and not other.seen
    assert [path for path, *_ in corporate.seen] == [f"{NAME}:5432", "db.corp.example.com:6379"]
    assert f"Add: --grant network:{NAME}:6379" in done.stderr
    assert (
        "network:HOST:PORT" if "landlock" in backend else f"network:{ADDRESS}:{other.port}"
    ) in done.stderr
    assert "Add: --grant network:denied.example.com\n" in done.stderr
    connected = {(event["host"], event["port"]) for event in account.events("--type", "connected")}
    assert connected == {(NAME, 5432), ("db.corp.example.com", 6379), (ADDRESS, by_address.port)}


@pytest.mark.parametrize("address", ["192.0.2.7", "2001:db8::7"])
def test_any_granted_address_will_do(account, backend, serve, names_lead_to, address):
    corporate = names_lead_to(serve(Web))
    where = f"[{address}]:5432" if ":" in address else f"{address}:5432"
    done = account.run_python(f"{CONNECT}get({address!r}, 5432)", *backend, "--grant", f"network:{where}")
    assert succeeded(done) == "hello\n" and [path for path, *_ in corporate.seen] == [where]


@pytest.mark.parametrize("host", [NAME, "192.0.2.7", "2001:db8::7"])
def test_a_server_in_the_run_may_have_a_granted_port_and_is_never_taken_for_that_host(
    account, serve, names_lead_to, host
):
    names_lead_to(serve(Web))
    code = f"""{CONNECT}
for address, family in (("0.0.0.0", socket.AF_INET), ("::", socket.AF_INET6), ("0.0.0.0", socket.AF_INET)):
    with socket.create_server((address, 8080), family=family) as own:
        get("{host}", 8080)
        with socket.create_connection(("localhost" if address != "::" else "::1", 8080)):
            own.accept()
"""
    where = f"[{host}]" if ":" in host else host
    done = account.run_python(code, "--grant", f"network:{where}:8080")
    assert succeeded(done).split() == ["hello"] * 3 and not done.stderr


def test_where_the_kernel_will_not_redirect_the_proxy_listens_on_the_port_itself():
    from agent_run._sandbox.system import redirects

    class Netlink(socket.socket):
        def sendto(self, data, _):
            return self.send(data)

    port = free_port()
    one, kernel = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours = Netlink(fileno=one.detach())
    kernel.send(bytes(16) + struct.pack("i", -errno.EOPNOTSUPP))
    with ours, kernel, redirects.listen(socket.socket, ours, "127.0.0.1", port) as listener:
        assert listener.getsockname()[1] == port and b"nat" in kernel.recv(4096)


def test_under_landlock_a_stranger_cannot_pass_for_the_run(me, serve):
    server = serve(Web, ADDRESS)
    options = ("--isolation", "landlock", "--grant", f"network:{ADDRESS}:{server.port}")
    wrapper = me.spawn("agent-run", *options, "sh", "-c", "echo $https_proxy; exec sleep 100")
    password, _, address = wrapper.stdout.readline().strip().removeprefix("http://agent:").partition("@")
    for shown, seen in (("0" * len(password), 0), (password, 1)):
        with socket.create_connection(("127.0.0.1", int(address.partition(":")[2]))) as client:
            client.sendall(f"\0{shown} {ADDRESS}:{server.port}\nGET / HTTP/1.0\r\n\r\n".encode())
            client.shutdown(socket.SHUT_WR)
            subprocess.run(["cat"], stdin=client, capture_output=True, timeout=60)
        assert len(server.seen) == seen


def test_a_jvm_uses_the_proxy_and_keeps_the_callers_options(account, backend, serve, names_lead_to, needs):
    needs("javac")
    corporate = names_lead_to(serve(Web))
    account.write("Get.java", GET)
    own = "--env=JAVA_TOOL_OPTIONS=-XX:TieredStopAtLevel=1"
    grants = ("--grant", f"network:{NAME},network:{NAME}:7000")
    done = account.run_shell(f"java Get.java http://{NAME}/a", *backend, *grants, own)
    assert succeeded(done) == "hellohello" and "TieredStopAtLevel" in done.stderr
    assert [path for path, *_ in corporate.seen] == [f"http://{NAME}:80/a", f"{NAME}:7000"]


# Each fails on what the server answers, and only after it has asked.
CLIENTS = {
    "wget": f"wget -q --ca-certificate $SSL_CERT_FILE https://{NAME}/x",
    "node": f"NODE_EXTRA_CA_CERTS=$SSL_CERT_FILE node -e 'fetch(\"https://{NAME}/x\")'",
    "mvn": "mvn -q -s settings.xml -Dmaven.wagon.http.ssl.insecure=true com.example:x:1:x",
    "psql": f"psql -h {NAME} -p 443 -c ''",
}
SETTINGS = f"""
<settings><mirrors><mirror>
    <id>m</id><mirrorOf>*</mirrorOf><url>https://{NAME}/</url>
</mirror></mirrors></settings>
"""


@pytest.mark.thorough
@pytest.mark.parametrize("client", CLIENTS)
def test_other_clients_connect(me, backend, serve, needs, client):
    needs(client)
    tls, authority = tls_for(me.workspace, NAME)
    corporate = serve(Corporate)
    corporate.tunnels_to = serve(Web, tls=tls).port
    me.write("settings.xml", SETTINGS.strip())
    me.environment |= {"ALL_PROXY": f"http://127.0.0.1:{corporate.port}", "SSL_CERT_FILE": str(authority)}
    done = me.run_shell(CLIENTS[client], *backend, "--grant", f"network:{NAME}")
    assert {path for path, *_ in corporate.seen} == {f"{NAME}:443"}, (done.stdout, done.stderr)
