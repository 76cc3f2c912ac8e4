"""scripts/fuzz: runs the targets for as long as you like, and keeps an input for each kind of failure."""

import argparse
import contextlib
import itertools
import os
import random
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path

_MAX_MEMORY = 4 << 30
_KEPT_IN = Path(__file__).parents[3] / ".fuzz"


class Campaign:
    """One target's inputs, counted."""

    def __init__(self, target, folder):
        self.target, self.folder = target, folder
        self.inputs = self.accepted = self.stretched = 0
        self.failures = set()

    def feed(self, data):
        self.inputs += 1
        with self._keeping(lambda: data):
            self.accepted += self.target.accepts(data, self.folder)

    def stretch(self, of_size):
        from unit.fuzz import growth

        self.stretched += 1
        with self._keeping(lambda: of_size(64_000)):
            growth.check(self.target, of_size, self.folder)

    @contextlib.contextmanager
    def _keeping(self, get_input):
        from unit.fuzz.target import Hang

        try:
            yield
        except (Exception, Hang) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = next((frame for frame in frames[::-1] if "/agent_run/" in frame.filename), frames[-1])
            kind = f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
            if kind not in self.failures:
                self.failures.add(kind)
                _KEPT_IN.mkdir(exist_ok=True)
                (path := _KEPT_IN / f"{self.target.name}-{kind}").write_bytes(get_input())
                print(f"FAILED {path}: {str(error)[:200]!r}", flush=True)

    def report(self):
        counts = f"{self.inputs:>9} inputs {self.accepted:>9} accepted {self.stretched:>6} stretched"
        print(f"{self.target.name:20} {counts} {len(self.failures):>3} failures", flush=True)
        return bool(self.failures)


def _blindly(campaign, seed, seconds):
    from unit.fuzz.mutation import mutated, stretched

    source, end = random.Random(seed), time.monotonic() + seconds / 2
    while time.monotonic() < end:
        campaign.feed(mutated(campaign.target, source))
    source, end = random.Random(seed), end + seconds / 2
    while time.monotonic() < end:
        campaign.stretch(stretched(campaign.target, source))
    return campaign.report()


def _guided(campaign, seed, seconds):
    """libFuzzer keeps each input that reaches new code, and changes it further. It never returns."""
    import dataclasses

    import atheris

    from unit.fuzz.mutation import mutated

    target, end = campaign.target, time.monotonic() + seconds

    def feed(data):
        campaign.feed(data)
        if time.monotonic() > end:
            os._exit(campaign.report())

    def mutate(data, most, seed):
        source = random.Random(seed)
        if source.random() < 0.3 or not data:
            return atheris.Mutate(data, most)
        # Decoders in C show no coverage, so what libFuzzer keeps drifts away from what is valid.
        start = source.choice((target, dataclasses.replace(target, samples=[data])))
        return mutated(start, source)[:most]

    (corpus := campaign.folder / "corpus").mkdir()
    for number, sample in enumerate(target.samples):
        (corpus / str(number)).write_bytes(sample)
    options = [f"-seed={seed}", "-max_len=16000", "-verbosity=0", f"-artifact_prefix={_KEPT_IN}-"]
    atheris.Setup(["fuzz", str(corpus), *options], feed, custom_mutator=mutate)
    atheris.Fuzz()


def _load(is_guided):
    if is_guided:
        try:
            import atheris
        except ImportError:
            sys.exit("fuzz: --guided needs atheris. Run: .venv-dev/bin/python -m pip install atheris")
    else:  # libFuzzer has a limit of its own
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    with atheris.instrument_imports(include=["agent_run"]) if is_guided else contextlib.nullcontext():
        from unit.fuzz.targets import TARGETS
    return TARGETS


def main():
    parser = argparse.ArgumentParser("scripts/fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help="default: all")
    parser.add_argument("--seconds", type=float, default=10, help="for each target")
    parser.add_argument("--seed", type=int, default=random.randrange(1, 1 << 31))
    parser.add_argument("--guided", action="store_true", help="follow coverage, with atheris")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one input, and show the traceback")
    options = parser.parse_args()
    targets = _load(options.guided)
    for name in itertools.filterfalse(targets.get, options.targets):
        parser.error(f"there is no target {name}. Choose from: {' '.join(targets)}")
    if options.replay and len(options.targets) != 1:
        parser.error("--replay needs the name of one target")
    print(f"seed {options.seed}", flush=True)
    has_failed = False
    for name in options.targets or targets:
        with tempfile.TemporaryDirectory(prefix="agent-run-fuzz-") as folder:
            campaign = Campaign(targets[name], Path(folder))
            if options.replay:
                is_accepted = campaign.target.accepts(options.replay.read_bytes(), campaign.folder)
                print("accepted" if is_accepted else "refused")
            elif child := os.fork():  # so a crash in C ends only one target
                if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) not in (0, 1):
                    print(f"FAILED {name}: its process ended with {status}", flush=True)
                has_failed |= status != 0
            else:
                os._exit((_guided if options.guided else _blindly)(campaign, options.seed, options.seconds))
    return has_failed


sys.exit(main())
