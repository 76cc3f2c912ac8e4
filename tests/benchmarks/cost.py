"""The time and the peak memory of one command, at two sizes of its job."""

import os
import statistics
from typing import NamedTuple

# A process starts with its parent's peak of memory, so a small one stands between.
_WATCHER = """
import os, resource, sys, time
report, cap, words = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
os.set_inheritable(report, False)
if cap:
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
start = time.perf_counter()
_, status, used = os.wait4(os.posix_spawnp(words[0], words, os.environ), 0)
figures = time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6
os.write(report, " ".join(map(str, figures)).encode())
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    megabytes: float  # the peak of its largest process

    def __str__(self):
        return f"{self.seconds:6.2f} s {self.processor_seconds:6.2f} s cpu {self.megabytes:5.0f} MB"


def cost_of(account, *words, status=0, says="", rounds=1, memory_cap=0, **options):
    """The median. The command must exit with `status`, and print `says` on standard error."""
    costs = []
    for _ in range(rounds):
        with open(os.memfd_create("report"), "r+") as report, open(os.devnull, "w") as nothing:
            watcher = (account.python, "-ISc", _WATCHER, str(report.fileno()), str(memory_cap))
            process = account.spawn(*watcher, *words, pass_fds=[report.fileno()], stdout=nothing, **options)
            said = process.stderr.read()
            assert process.wait() == status and says in said, (process.returncode, said[-999:])
            report.seek(0)
            costs.append(map(float, report.read().split()))
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def compare(title, small, large):
    """Each has the Costs at one size, by name."""
    print(f"\n{title}")
    for name, one in small.items():
        time, _, memory = (after / before for before, after in zip(one, large[name], strict=True))
        print(f"  {name:40} {one} | {large[name]} | time {time:5.2f}x  memory {memory:5.2f}x", flush=True)
