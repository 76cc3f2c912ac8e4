"""Each job at its usual size and at ten times that. No ratio should be much over ten."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.cost import Cost, compare, cost_of
from support.account import CODING, Account, succeeded, wait_until
from support.long_history import lengthen

BACKENDS = ("namespaces", "landlock")
_LINKS_TO_A_FILE = 50_000


def at_both_sizes(account, title, usual, measure):
    costs = []
    for size in (usual, 10 * usual):
        own = Account(account.uid, account.venv, account.directory / str(size))
        try:
            costs.append(measure(own, size))
        finally:
            own.close()
            shutil.rmtree(own.directory)
    compare(title.format(f"{usual:,} | {10 * usual:,}"), *costs)


def ctl_costs(account, *commands, **options):
    return {words: cost_of(account, "agent-ctl", *words.split(), **options) for words in commands}


def launch_cost(account, backend, *words, **options):
    return cost_of(account, "agent-run", "--isolation", backend, *words, "--", "true", **options)


def _kilobytes(path, field):
    return int(Path(path).read_text().split(f"{field}:")[1].split()[0])


def _free_memory():
    """In a container, /proc/meminfo describes the host."""
    files = map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    limits = (path.read_text().strip() for path in files if path.exists())
    available = 1024 * _kilobytes("/proc/meminfo", "MemAvailable")
    return min([available, *(int(limit) for limit in limits if limit != "max")])


def _memory_of_run(supervisor):
    children = Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split()
    return 1024 * sum(_kilobytes(f"/proc/{pid}/smaps_rollup", "Pss") for pid in (supervisor, *children))


def live_runs(account):
    """It starts no more runs than fit in memory, and says how many that was."""
    wrappers, costs, counts = [], [], []

    def start(number):
        words = ("agent-run", f"--name=run{number}", "--", "sh", "-c", "echo up; exec sleep 1200")
        wrapper = account.spawn(*words, stderr=subprocess.STDOUT)
        assert (line := wrapper.stdout.readline()) == "up\n", line
        wrapper.stdout.close()
        wrapper.stdout = None
        return wrapper

    room, count = 0.8 * _free_memory(), 100
    for _ in range(2):
        began = time.perf_counter()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            wrappers = list(pool.map(start, range(count)))
        seconds = time.perf_counter() - began
        each = sum(_memory_of_run(wrapper.pid) for wrapper in wrappers) / count
        print(f"\n{count:,} live runs started in {seconds:.0f} s. Each holds {each / 1e6:.1f} MB (PSS)")
        found = {"a launch": cost_of(account, "agent-run", "true", rounds=3)}
        found |= ctl_costs(account, "ps", "status", "metrics", rounds=3)
        found |= ctl_costs(account, "kill run7", "off")
        assert {wrapper.wait() for wrapper in wrappers[8:]} == {123}
        succeeded(account.ctl("on"))
        costs.append(found)
        counts.append(f"{count:,}")
        count = min(10 * count, int(room / (each + 1.5e6)))  # the kernel needs some too
    compare(f"Live runs: {' | '.join(counts)}", *costs)


_DASHBOARD_SEARCH = """
from agent_run._remote import looking
assert not looking.answer(looking.Query(about="search", text="nowhere"))["runs"]
"""


def many_events(account):
    def measure(own, events):
        succeeded(own.run("true"))
        runs = lengthen(own.state_file("history.db"), events)
        found = {"a launch": cost_of(own, "agent-run", "true", rounds=3)}
        found |= ctl_costs(own, "ps", "status", "metrics", "show run7", "events --run run7", rounds=3)
        found |= ctl_costs(own, "events --since 2m", "kill run7", "stop run7", "kill --all", rounds=3)
        found |= ctl_costs(own, "off", "on --resume", "events", "ps -a", "gc")
        found["the dashboard's search, in vain"] = cost_of(own, "python", "-c", _DASHBOARD_SEARCH)
        forget = ("agent-ctl", "gc", "--older-than", str(runs * 9 // 10))
        return found | {"gc of the oldest tenth": cost_of(own, *forget)}

    at_both_sizes(account, "Events in the history: {}", 100_000, measure)


def add_files(account, folders, each):
    """They are hard links, which are quick to make."""
    for number, path in enumerate(f"{folder}/file{n}" for folder in folders for n in range(each)):
        if number % each == 0:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        if number % _LINKS_TO_A_FILE == 0:
            original = account.write(account.outside / f"original{number}")
        os.link(original, path)


def many_files(account):
    def measure(own, files):
        folders = (f"{own.workspace}/a{n // 500}/b{n // 25}/c{n}" for n in range(files // 20))
        add_files(own, folders, 20)
        own.write(".env", "KEY=dummy")
        found = {"the first launch": launch_cost(own, BACKENDS[0], *CODING)}
        for backend in BACKENDS:
            found[f"{backend}, read-only"] = launch_cost(own, backend, rounds=3)
            found[f"{backend}, writable, with its end"] = launch_cost(own, backend, *CODING, rounds=3)
        if files > 500_000:
            refusal = launch_cost(own, BACKENDS[0], *CODING, "--snapshot", status=125, says="500,000")
            print(f"\n--snapshot refuses {files:,} files: {refusal}")
        return found

    at_both_sizes(account, "Files in the workspace: {}", 100_000, measure)


def crowded_secret(account):
    """Landlock has a rule for each inode, so these files are no links."""

    def measure(own, files):
        for number in range(files):
            os.mknod(f"{own.workspace}/file{number}")
        found = {"landlock, no .env": launch_cost(own, "landlock", rounds=3)}
        own.write(".env", "KEY=dummy")
        return found | {f"{name}, with a .env": launch_cost(own, name, rounds=3) for name in BACKENDS}

    at_both_sizes(account, "Read-only files in one directory: {}", 10_000, measure)


def many_grants(account):
    def measure(own, count):
        for number in range(count):
            own.write(own.outside / f"{number}/.env", "KEY=dummy")
            own.write(f"{number}/secret{number}")
        found, empty = {}, own.home / "empty"
        empty.mkdir()
        grants = {"read:": f"read:{own.outside}/{{}}", "write:": f"write:{own.outside}/{{}}"}
        for name, grant in (grants | {"hosts": "network:host{}.example"}).items():
            words = [f"--grant={grant.format(number)}" for number in range(count)]
            for backend in BACKENDS:
                found[f"{name}, {backend}"] = launch_cost(own, backend, *words, cwd=empty, rounds=3)
        words = [f"--hide=secret{number}" for number in range(count)]
        return found | {"--hide, namespaces": launch_cost(own, "namespaces", *words, rounds=3)}

    at_both_sizes(account, "Grants, each of a folder with a .env: {}", 100, measure)


_CALLER = """
import agent_run, sys
total = [0]
def count(chunk):
    total[0] += len(chunk)
result = agent_run.run(sys.argv[3:], on_output=count if sys.argv[1] == "on_output" else None)
assert result.exit_code == 0 and total[0] == (int(sys.argv[2]) << 30 if sys.argv[1] == "on_output" else 0)
"""


def much_output(account):
    def detached(own, command):
        """Its supervisor is nobody's child, so it is measured while it lives."""
        began = time.perf_counter()
        run = own.detach(*CODING, "--", "sh", "-c", f"{' '.join(command)}; touch written; exec sleep 600")
        pid = own.show(run)["supervisor_pid"]
        wait_until((own.workspace / "written").exists, 600)
        seconds, peak = time.perf_counter() - began, _kilobytes(f"/proc/{pid}/status", "VmHWM")
        ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
        succeeded(own.ctl("kill", run))
        return run, Cost(seconds, ticks / os.sysconf("SC_CLK_TCK"), peak * 1024 / 1e6)

    def measure(own, gibibytes):
        command = ("dd", "if=/dev/zero", "bs=1M", f"count={1024 * gibibytes}", "status=none")
        piped = ("bash", "-o", "pipefail", "-c", 'agent-run "$@" | cat', "-")
        found = {"foreground": cost_of(own, *piped, *command)}
        found["--log"] = cost_of(own, *piped, "--log", *command)
        run, found["--detach"] = detached(own, command)
        found["logs"] = cost_of(own, "agent-ctl", "logs", run)
        for how in ("on_output", "no on_output"):
            found[f"agent_run.run, {how}"] = cost_of(
                own, "python", "-c", _CALLER, how, str(gibibytes), *command
            )
        return found

    at_both_sizes(account, "GiB of output: {}", 1, measure)


def refusals(account):
    """Input far past each stated limit, with 512 MiB of address space."""
    with open(huge := account.outside / "huge.toml", "wb") as file:
        file.truncate(20 << 30)
    os.link(huge, account.workspace / "huge")
    account.write("solid", b"x" * (200 << 20))  # a hole in a file takes no room in a snapshot
    crowded = account.home / "crowded"
    crowded.mkdir()
    original = account.write(account.outside / "original")
    for number in range(int(Path("/proc/sys/fs/mount-max").read_text()) + 1):
        original = account.write(f"{original}+") if number % _LINKS_TO_A_FILE == 0 else original
        os.link(original, crowded / f".env.{number}")

    def launch(*words):
        return ("agent-run", *words, "true")

    def repeated(word):
        return launch(*(word.format(number) for number in range(50_000)))

    def call(code):
        caught = f"try: agent_run.{code}\nexcept Exception as error: print(error, file=sys.stderr)"
        return ("python", "-c", f"import agent_run, sys\n{caught}\nsys.exit(125)")

    cases = {
        "a profile of 20 GiB": (launch("--profile", huge), "64 KiB"),
        "a token of 20 GiB": (launch("--token", huge), "token"),
        "50,000 grants": (repeated("--grant=read:{}"), "limit of 1000"),
        "50,000 published ports": (repeated("--publish={}"), "limit of 32"),
        "a name of 100 kB": (launch("--name", "n" * 100_000), "limit of 128"),
        "a pattern of 100 kB": (launch("--hide", "*" * 100_000), "limit of 4096"),
        "a snapshot 50 times too large": (
            launch(*CODING, "--snapshot", "--snapshot-max=4M"),
            "its limit is 4",
        ),
        "more secrets than mounts": (launch("--isolation=namespaces", "--workspace", crowded), "mount-max"),
        "learning from 50,000 runs": (("agent-ctl", "learn", *map(str, range(50_000))), "to 100 runs"),
        "API: a million grants": (call("run(['true'], grants=['subprocess'] * 10**6)"), "limit of 1000"),
        "API: a command of 60 MB": (call("run(['true', 'a' * 60_000_000])"), "limit of 6 MiB"),
        "API: reading 20 GiB": (call("Sandbox().read_file('huge')"), "over the limit"),
    }
    print("\nRefusals")
    for name, (words, reason) in cases.items():
        print(f"  {name:40} {cost_of(account, *words, status=125, says=reason, memory_cap=512 << 20)}")


BENCHMARKS = (refusals, live_runs, many_events, many_files, crowded_secret, many_grants, much_output)
