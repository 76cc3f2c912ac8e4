"""What the proxy adds, beside a direct connection over loopback from the same client."""

import socketserver

from benchmarks.measure import interleave, report, verdict
from support.account import succeeded
from support.servers import Models, serving

ELSEWHERE = "127.0.0.2"
CONNECT = """
import http.client, os, socket, statistics, sys, time, urllib.parse
port, how = int(sys.argv[1]), sys.argv[2]
address, path, headers = ("127.0.0.2", port), "/v1/chat/completions", {}
if how.startswith("secret"):
    base = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"])
    address, path = (base.hostname, base.port), base.path + "/chat/completions"
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
elif how != "direct":
    proxy = urllib.parse.urlsplit(os.environ["https_proxy"])
    address, path = (proxy.hostname, proxy.port), f"http://127.0.0.2:{port}{path}" if how == "plain" else path
client = http.client.HTTPConnection(*address)
if how == "tunnel":
    client.set_tunnel("127.0.0.2", port)
client.connect()
"""
REQUESTS = """
body = b'{"model":"gpt-4o","messages":[{"role":"user","content":"hi"}]}'
def one():
    start = time.perf_counter()
    client.request("POST", path, body, headers)
    assert b"usage" in client.getresponse().read()
    return time.perf_counter() - start
print(statistics.median(one() for _ in range(500)))
"""
DOWNLOAD = """
buffer, start = bytearray(1 << 20), time.perf_counter()
client.sock.send(b"!")
assert sum(iter(lambda: client.sock.recv_into(buffer), 0)) == 1 << 30
print(time.perf_counter() - start)
"""


class Gibibyte(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.recv(1)
        block = bytes(1 << 20)
        for _ in range(1024):
            self.request.sendall(block)


def _measurements(account, server, code, ways):
    variables = {"OPENAI_API_KEY": "dummy-value", "OPENAI_BASE_URL": f"http://{ELSEWHERE}:{server.port}/v1"}
    launcher = ("agent-run", "--grant", f"secret:OPENAI_API_KEY,network:{ELSEWHERE}:{server.port}")

    def measure(how):
        budget = ("--budget", "usd=100") * how.endswith("usd")
        words = (
            *launcher * (how != "direct"),
            *budget,
            "python",
            "-c",
            CONNECT + code,
            str(server.port),
            how,
        )
        return lambda: float(succeeded(account.call(*words, env=variables)))

    return {how: measure(how) for how in ("direct", *ways)}


def proxy(account):
    with serving(Models, ELSEWHERE) as server:
        ways = ("tunnel", "plain", "secret", "secret, with a budget in usd")
        samples = interleave(_measurements(account, server, REQUESTS, ways), 9)
    report("A request on a kept-alive connection", samples, {})
    for how, values in list(samples.items())[1:]:
        added = sorted(value - base for value, base in zip(values, samples["direct"], strict=True))[4] * 1e3
        print(f"  {how} adds {added:.2f} ms{verdict(added, 1)}")
    with serving(Gibibyte, ELSEWHERE) as server:
        samples = interleave(_measurements(account, server, DOWNLOAD, ("tunnel",)), 9)
    report("1 GiB through a tunnel; 0.6 of the throughput is 1.67 times as long", samples, {"tunnel": 1.67})


BENCHMARKS = (proxy,)
