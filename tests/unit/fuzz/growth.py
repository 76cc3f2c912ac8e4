"""Finds inputs whose cost grows faster than their size. It measures, so scripts/test does not run it."""

import resource
import sys
import time

_SIZES = (4_000, 16_000, 64_000)
_NOTICEABLE_SECONDS = 0.004
_SLOW_SECONDS = 0.15
_MOST_GROWTH = 9  # for four times the size. It is 4 if the cost is linear, and 16 if it is quadratic
_MOST_BYTES_PER_BYTE = 1000


class Swells(Exception):
    pass


def check(target, of_size, folder):
    """Raises Swells."""
    small, middle, large = map(of_size, _SIZES)
    _seconds(target, small, folder)  # it may import or compile something
    if _seconds(target, middle, folder) < _NOTICEABLE_SECONDS:
        return
    earlier_peak, seconds = _peak_bytes(), _seconds(target, large, folder)
    if (more_bytes := _peak_bytes() - earlier_peak) > _MOST_BYTES_PER_BYTE * len(large):
        raise Swells(f"{len(large)} bytes took {more_bytes >> 20} MiB")
    if seconds > _SLOW_SECONDS:
        less, more = (min(_seconds(target, data, folder) for _ in range(2)) for data in (middle, large))
        if more > max(_MOST_GROWTH * less, _SLOW_SECONDS):
            raise Swells(f"{len(middle)} bytes took {less:.3f} s, and {len(large)} took {more:.3f} s")


def _seconds(target, data, folder):
    start = time.process_time()
    target.accepts(data, folder)
    return time.process_time() - start


def _peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
