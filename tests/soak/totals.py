"""Adding up what the lanes report, and printing it."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from soak.monitor import Job


@dataclass
class Totals:
    """For one kind of trial."""

    wanted: int
    count: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    configurations: Counter = field(default_factory=Counter)
    moments: Counter = field(default_factory=Counter)
    failures: list[dict] = field(default_factory=list)
    leftovers: list[dict] = field(default_factory=list)
    worker_growth_kib: list[int] = field(default_factory=list)

    def add(self, job: Job, message: dict) -> None:
        if "number" in message:
            self.count += job.per_trial
            self.configurations[job.configuration] += job.per_trial
            self.moments.update(message.get("moments", ()))
        if "failure" in message:
            numbers = [message["number"]] if "number" in message else job.numbers
            self.failures.append(_announce(job, numbers, message["failure"]))
        if message.get("leftovers"):
            self.leftovers.append(_announce(job, message["numbers"], "\n".join(message["leftovers"])))
        self.worker_growth_kib += message.get("growth", ())

    def headline(self) -> str:
        problems = f"{len(self.failures)} failed, {len(self.leftovers)} lanes with leftovers"
        return f"{self.count:,} of {self.wanted:,} in {self.seconds:.0f} s, {problems}"

    def details(self) -> list[str]:
        lines = [f"{count:>9,}  under {name}" for name, count in sorted(self.configurations.items())]
        lines += [f"{count:>9,}  {moment}" for moment, count in sorted(self.moments.items())]
        if self.count:
            lines.append(f"{1000 * self.cpu_seconds / self.count:>9.1f}  ms of processor time for each")
        if growth := self.worker_growth_kib:
            lines.append(f"{max(growth):>9,}  KiB is the most that any of {len(growth)} workers grew")
        return lines + [f"Replay: {one['replay']}" for one in self.failures + self.leftovers]


def _announce(job: Job, numbers: Sequence[int], what: str) -> dict:
    only = f"{numbers[0]}"
    if len(numbers) > 1:
        step = numbers[1] - numbers[0]
        only += f":{numbers[-1] + 1}:{step}" if step else f" --count {len(numbers) * job.per_trial}"
    replay = f"scripts/soak --seed {job.seed} --configuration {job.configuration} --only {only} {job.name}"
    print(f"FAILED {job.name} under {job.configuration}: {what}\nReplay: {replay}", file=sys.stderr)
    return {"configuration": job.configuration, "what": what, "replay": replay}
