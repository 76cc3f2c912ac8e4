"""What 100 rules add to a call with a secret."""

from benchmarks.measure import interleave, report, verdict
from support.account import succeeded
from support.servers import Models, serving

CLIENT = """
import http.client, json, os, statistics, time, urllib.parse
base = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"])
client = http.client.HTTPConnection(base.netloc)
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
body = json.dumps({"messages": [{"role": "user", "content": "word " * 200}] * 10, "model": "small"}).encode()
def one():
    start = time.perf_counter()
    client.request("POST", base.path + "/chat/completions", body, headers)
    assert b"usage" in client.getresponse().read()
    return time.perf_counter() - start
print(statistics.median(one() for _ in range(500)))
"""


def rules(account):
    """Only the last rule matches. Half of the others fail on the path, and half on the model."""
    misses = [f'path = "/other-{n}/**"' if n % 2 else f'model = "large-{n}*"' for n in range(99)]
    tables = [*(f'{one}\naction = "deny"' for one in misses), 'model = "small*"\naction = "allow"']
    text = "".join(f"[[secrets.OPENAI_API_KEY.rules]]\n{table}\n" for table in tables)
    launcher = ("agent-run", "--grant", "secret:OPENAI_API_KEY")
    ruled = (*launcher, "--profile", account.write(account.outside / "rules.toml", text))
    with serving(Models) as server:
        variables = {"OPENAI_API_KEY": "dummy-value", "OPENAI_BASE_URL": f"http://127.0.0.1:{server.port}/v1"}

        def measure(*words):
            return lambda: float(succeeded(account.call(*words, "python", "-c", CLIENT, env=variables)))

        ways = {"direct": measure(), "no rules": measure(*launcher), "100 rules": measure(*ruled)}
        samples = interleave(ways, 9)
    report("A chat request of 10 kB on a kept-alive connection", samples, {})
    for base in ("no rules", "direct"):
        added = sorted(a - b for a, b in zip(samples["100 rules"], samples[base], strict=True))[4] * 1e3
        print(f"  100 rules add {added:.2f} ms to {base}{verdict(added, 1)}")


BENCHMARKS = (rules,)
