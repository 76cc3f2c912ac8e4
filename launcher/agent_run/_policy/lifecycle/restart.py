"""When a crashed run is tried again."""

HEALTHY_SECONDS = 60.0
MAX_DELAY_SECONDS = 300.0
JITTER = 0.2


def failures_after_crash(failures: int, seconds_run: float) -> int:
    return 1 if seconds_run >= HEALTHY_SECONDS else failures + 1


def delay(backoff: float, failures: int, jitter: float) -> float:
    """Doubles with each failure. `jitter`, from 0 to 1, keeps runs that crashed together apart."""
    doubled = min(backoff * 2.0 ** min(failures - 1, 64), max(backoff, MAX_DELAY_SECONDS))
    return doubled * (1 + JITTER * (2 * jitter - 1))
