"""What a run's own loopback costs under the landlock backend, beside a network namespace."""

from benchmarks.measure import interleave, report
from support.account import succeeded

START = """
import socket, threading, time
server = socket.create_server(("127.0.0.1", 0))
address, start = server.getsockname(), time.perf_counter()
"""
CONNECTIONS = """
for _ in range(1000):
    with socket.create_connection(address), server.accept()[0]:
        pass
"""
ROUND_TRIPS = """
client, accepted = socket.create_connection(address), server.accept()[0]
for _ in range(20000):
    client.send(b"x")
    accepted.send(accepted.recv(1))
    client.recv(1)
"""
TRANSFER = """
client, accepted = socket.create_connection(address), server.accept()[0]
block, buffer = bytes(1 << 20), bytearray(1 << 20)
threading.Thread(target=lambda: [*map(client.sendall, [block] * 256), client.close()]).start()
assert sum(iter(lambda: accepted.recv_into(buffer), 0)) == 256 << 20
"""


def loopback(account):
    def measure(work, isolation):
        code = START + work + "print(time.perf_counter() - start)"
        return lambda: float(succeeded(account.run_python(code, "--isolation", isolation)))

    works = {"1,000 connections": CONNECTIONS, "20,000 round trips": ROUND_TRIPS, "256 MiB": TRANSFER}
    for title, work in works.items():
        ways = {isolation: measure(work, isolation) for isolation in ("namespaces", "landlock")}
        report(f"{title} on the run's loopback", interleave(ways, 5), {})


BENCHMARKS = (loopback,)
