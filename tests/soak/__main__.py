"""scripts/soak: shares the trials out among lanes, and adds up what they report."""

import argparse
import importlib
import json
import math
import multiprocessing
import os
import platform
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path

from soak import NAMES
from soak.configurations import CONFIGURATIONS, choose_uid
from soak.leftovers import remove_tree
from soak.monitor import Job, Monitor
from soak.totals import Totals
from support.installation import install

_PROGRESS_SECONDS = 15
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_interrupted_by: list[int] = []


def main() -> int:
    options = _parse()
    for number in _INTERRUPTS:
        signal.signal(number, lambda number, _: _interrupted_by.append(number))
    os.umask(0o022)
    base = Path(os.path.realpath(tempfile.mkdtemp(prefix="agent-run-soak-")))
    results, uids, not_run = dict[str, Totals](), dict[str, int](), dict[str, str]()
    try:
        venv = _install(base)
        for configuration in options.configuration:
            found = choose_uid(configuration, venv, base)
            (uids if isinstance(found, int) else not_run)[configuration] = found
        for name in options.names:
            if uids and not _interrupted_by:
                results[name] = _soak(name, options, uids, venv, base)
    except Exception:
        if not _interrupted_by:  # Ctrl-C also ends the programs that install the wheel
            raise
    finally:
        remove_tree(base)
    _print(options, results, not_run)
    if any(totals.failures or totals.leftovers for totals in results.values()):
        return 1
    return 128 + _interrupted_by[0] if _interrupted_by else 0 if uids else 2


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/soak", description="Put the promises to the test, many times.")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)}. The default is all")
    add("--count", type=_positive, metavar="N", help="the total for each NAME, over all configurations")
    add("--seed", type=int, default=random.randrange(10**9), metavar="S", help="the default is a new one")
    add("--json", action="store_true", help="print the totals as JSON")
    add("--configuration", action="append", choices=CONFIGURATIONS, help="only this one. It can be repeated")
    add("--only", type=_numbers, metavar="NUMBER", help="replay one trial, or START:STOP:STEP in one lane")
    add("--lanes", type=_positive, metavar="N", help="how many trials run at once in each configuration")
    add("--max-failures", type=_positive, default=20, metavar="N", help="give up on a NAME after this many")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the soak needs Linux")
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"there is no trial {unknown[0]}. Choose from: {' '.join(NAMES)}")
    if options.count and options.only and len(options.only) > 1:
        parser.error("--count repeats one trial. Give --only a single number, or leave out --count")
    options.names = list(dict.fromkeys(options.names or NAMES))
    options.configuration = list(dict.fromkeys(options.configuration or CONFIGURATIONS))
    return options


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _numbers(text: str) -> range:
    parts = text.split(":")
    if len(parts) in (1, 3) and all(part.isdecimal() for part in parts):
        start, stop, step = map(int, parts) if parts[1:] else (int(text), int(text) + 1, 1)
        if step and start < stop:
            return range(start, stop, step)
    raise argparse.ArgumentTypeError(f"{text} is neither a trial's number nor START:STOP:STEP")


def _install(base: Path) -> Path:
    """The trials' code is copied too, since an ordinary user may not be able to read the checkout."""
    base.chmod(0o755)
    for package in ("soak", "support"):
        source = Path(__file__).parents[1] / package
        shutil.copytree(source, base / "code" / package, ignore=shutil.ignore_patterns("__pycache__"))
    return install(base)


def _soak(name: str, options: argparse.Namespace, uids: dict[str, int], venv: Path, base: Path) -> Totals:
    module = importlib.import_module(f"soak.{name}")
    per_trial = getattr(module, "PER_TRIAL", 1)
    if options.only and options.count:
        repeated = [options.only[0]] * math.ceil(options.count / per_trial / len(uids) / (options.lanes or 1))
        shares = [(configuration, repeated) for configuration in [*uids] * (options.lanes or 1)]
    elif options.only:
        shares = [(configuration, options.only) for configuration in uids]
    else:
        # More lanes than cores, since a trial spends much of its time waiting.
        lanes = [*uids] * (options.lanes or math.ceil(2 * len(os.sched_getaffinity(0)) / len(uids)))
        trials = math.ceil((options.count or module.COUNT) / per_trial)
        shares = [(one, range(index, trials, len(lanes))) for index, one in enumerate(lanes)]
    jobs = [
        Job(name, one, uids[one], options.seed, numbers, per_trial, venv, base)
        for one, numbers in shares
        if numbers
    ]
    totals = Totals(per_trial * sum(len(job.numbers) for job in jobs))
    _collect(name, jobs, totals, options.max_failures)
    return totals


def _collect(name: str, jobs: list[Job], totals: Totals, most_failures: int) -> None:
    started, cpu_before = time.monotonic(), _cpu_seconds_of_children()
    running, next_progress = dict[Connection, tuple[Job, multiprocessing.Process]](), _PROGRESS_SECONDS
    try:
        for job in jobs:
            ours, theirs = multiprocessing.Pipe(duplex=False)
            arguments = (job, theirs, [ours, *running])
            process = multiprocessing.get_context("fork").Process(target=_monitor, args=arguments)
            signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)  # until the monitor has its own handler
            process.start()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)
            theirs.close()
            running[ours] = job, process
        while running:
            for connection in wait(running, timeout=0.2):
                job, process = running[connection]
                try:
                    totals.add(job, connection.recv())
                except EOFError:
                    process.join()
                    del running[connection]
                    if process.exitcode:
                        totals.add(job, {"failure": f"a monitor ended with status {process.exitcode}"})
            totals.seconds = round(time.monotonic() - started, 1)
            if _interrupted_by or len(totals.failures) >= most_failures:
                for _, process in running.values():
                    process.terminate()
            if totals.seconds >= next_progress:
                print(f"{name}: {totals.headline()}", file=sys.stderr)
                next_progress += _PROGRESS_SECONDS
    finally:
        for connection, (_, process) in running.items():
            connection.close()  # its next report fails, and it cleans up
            process.join()
    totals.cpu_seconds = round(_cpu_seconds_of_children() - cpu_before, 1)


def _monitor(job: Job, connection: Connection, not_ours: list[Connection]) -> None:
    os.setsid()  # Ctrl-C is for the frame, which lets the trials under way finish
    for other in not_ours:
        other.close()
    try:
        Monitor(job, connection.send).run()
    except BrokenPipeError:
        pass
    except Exception:
        connection.send({"failure": traceback.format_exc()})


def _cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _print(options: argparse.Namespace, results: dict[str, Totals], not_run: dict[str, str]) -> None:
    host = f"Linux {platform.release()}, {len(os.sched_getaffinity(0))} cores, uid {os.geteuid()}"
    if options.json:
        trials = {name: vars(totals) for name, totals in results.items()}
        whole = {"version": 1, "seed": options.seed, "host": host, "interrupted": bool(_interrupted_by)}
        print(json.dumps(whole | {"not_run": not_run, "trials": trials}, indent=2))
        return
    print(f"{host}, seed {options.seed}{', interrupted' * bool(_interrupted_by)}")
    for configuration, reason in not_run.items():
        print(f"Not run under {configuration}: {reason}")
    for name, totals in results.items():
        print(f"\n{name}: {totals.headline()}", *totals.details(), sep="\n")


sys.exit(main())
