"""The parent of one lane. It times the trials, adopts every orphan, and looks for leftovers at the end."""

import contextlib
import importlib
import json
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from soak import proc
from soak.growth import Growth
from soak.leftovers import Enclosure
from support.installation import as_account

_START = "import sys; sys.path.append(sys.argv[1]); from soak.lane import main; main(*sys.argv[2:])"
_START_SECONDS = 120
_SAMPLES = 40


@dataclass
class Job:
    name: str
    configuration: str
    uid: int
    seed: int
    numbers: Sequence[int]  # a range, or one number many times
    per_trial: int
    venv: Path
    base: Path  # it holds a copy of the trials' code, in `code`


class Monitor:
    def __init__(self, job: Job, report: Callable[[dict], None]) -> None:
        self._job, self._report = job, report
        self._module = importlib.import_module(f"soak.{job.name}")
        self._is_interrupted = False

    def run(self) -> None:
        """A failed trial ends its lane, and a new lane takes the rest."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_interrupted", True))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        numbers = self._job.numbers
        while numbers and not self._is_interrupted:
            numbers = numbers[self._run_lane(numbers) :]

    def _run_lane(self, numbers: Sequence[int]) -> int:
        """Returns how many trials it tried."""
        job = self._job
        prepare = getattr(self._module, "prepare", lambda directory, uid: contextlib.nullcontext())
        with Enclosure(job.base, job.uid) as enclosure, prepare(enclosure.directory, job.uid):
            code, directory = job.base / "code", enclosure.directory
            arguments = [code, job.name, job.configuration, str(job.seed), directory]
            with tempfile.TemporaryFile("a+", errors="replace") as self._log, enclosure.watching():
                self._lane = subprocess.Popen(
                    [job.venv / "bin/python", "-I", "-c", _START, *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    bufsize=0,
                    cwd="/",
                    env={"LANG": "C.UTF-8"},
                    **as_account(job.uid),
                )
                with self._lane.stdin, self._lane.stdout:
                    tried, growth = self._run_trials(numbers)
                if growth:
                    found = growth.leaks() + enclosure.leftovers()
                    self._report(
                        {"leftovers": found, "numbers": numbers[: tried or 1], "growth": growth.of_workers()}
                    )
        return tried

    def _run_trials(self, numbers: Sequence[int]) -> tuple[int, Growth | None]:
        """There is no growth to judge after a failure."""
        if "failure" in (answer := self._answer(_START_SECONDS)):
            raise RuntimeError(f"a lane could not start: {answer['failure']}")
        growth, interval = Growth(), len(numbers) // _SAMPLES + 1
        for tried, number in enumerate(numbers):
            if self._is_interrupted:
                return tried, growth
            self._log.truncate(0)
            with contextlib.suppress(BrokenPipeError):
                self._lane.stdin.write(b"%d\n" % number)
            answer = self._answer(getattr(self._module, "TIME_LIMIT", 60))
            self._report(answer | {"number": number})
            if "failure" in answer:
                return tried + 1, None
            if tried % min(interval, 50) == 0:
                growth.sample()
        return len(numbers), growth

    def _answer(self, seconds: float) -> dict:
        if not select.select([self._lane.stdout], [], [], seconds)[0]:
            self._lane.send_signal(signal.SIGABRT)
            select.select([self._lane.stdout], [], [], 5)
            answer = {"failure": f"it took over {seconds} seconds"}
        elif line := self._read_line():
            answer = json.loads(line)
        else:
            answer = {"failure": "the lane died"}
        if "failure" in answer:
            processes = [process.describe() for process in proc.descendants(os.getpid())[:40]]
            heading = f"The lane's processes, at a load of {os.getloadavg()[0]:.0f}:"
            self._log.seek(0)
            parts = [answer["failure"], self._log.read()[-4000:], heading, *processes]
            answer["failure"] = "\n".join(filter(None, map(str.strip, parts)))
        return answer

    def _read_line(self) -> bytes:
        line = b""
        while not line.endswith(b"\n"):
            if not (piece := os.read(self._lane.stdout.fileno(), 65536)):
                return b""
            line += piece
        return line
