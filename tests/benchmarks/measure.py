"""Timing things side by side, so that a busy machine slows them alike."""

import statistics
import time


def timed(action):
    def measure():
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return measure


def interleave(measurements, rounds):
    """Seconds for each measurement, by name. The first round only warms up."""
    samples = {name: [] for name in measurements}
    for _ in range(rounds + 1):
        for name, measure in measurements.items():
            samples[name].append(measure())
    return {name: values[1:] for name, values in samples.items()}


def report(title, samples, targets):
    """The first is the baseline. `targets` gives the highest ratio to it that is acceptable, by name."""
    print(f"\n{title}")
    baseline = statistics.median(next(iter(samples.values())))
    for name, values in samples.items():
        median, p99 = statistics.median(values), sorted(values)[int(0.99 * len(values))]
        print(
            f"  {name:46} median {median * 1e3:8.2f} ms  p99 {p99 * 1e3:8.2f} ms  {median / baseline:5.2f}x",
            end="",
        )
        print(verdict(median / baseline, targets[name]) if name in targets else "")


def verdict(value, target):
    return f"  target {target:g}: {'met' if value <= target else 'MISSED'}"
