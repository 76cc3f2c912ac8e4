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
    baseline = next(iter(samples.values()))
    for name, values in samples.items():
        median, p99 = statistics.median(values), sorted(values)[int(0.99 * len(values))]
        # Taken round by round, which cancels a machine's drift.
        ratio = statistics.median(value / base for value, base in zip(values, baseline, strict=True))
        figures = f"median {median * 1e3:8.2f} ms  p99 {p99 * 1e3:8.2f} ms  {ratio:5.2f}x"
        print(f"  {name:46} {figures}{verdict(ratio, targets[name]) if name in targets else ''}")


def verdict(value, target):
    return f"  target {target:g}: {'met' if value <= target else 'MISSED'}"
