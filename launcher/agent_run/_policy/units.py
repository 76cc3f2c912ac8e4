"""Durations, sizes and counts, as people write them."""

from __future__ import annotations

import re

from agent_run._text import quoted
from agent_run.errors import PolicyError

MAX_SECONDS = 10 * 365 * 86400
MIN_MEMORY = 4 << 20
MAX_MEMORY = 1 << 60

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SECONDS_IN = {
    name: seconds
    for names, seconds in (
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    )
    for name in names.split()
}


def _spelling(value: object) -> str:
    """Empty, and so invalid, for anything but a short string or a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return ""
    text = str(value).strip().lower()
    return text if len(text) <= 64 else ""


def parse_duration(value: object, what: str, *, allow_zero: bool = False) -> float:
    """Seconds. A bare number is seconds too."""
    text = _spelling(value)
    if re.fullmatch(_NUMBER, text):
        text += "s"
    term = rf"{_NUMBER}\s*([a-z]+)\s*"
    terms = re.findall(term, text)
    if not terms or re.sub(term, "", text) or any(unit not in _SECONDS_IN for _, unit in terms):
        raise PolicyError(f"{what}: {quoted(value)} is not a duration. Write it like 90, 45s, 10m or 1h30m")
    seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in terms)
    if seconds == 0 and not allow_zero:
        raise PolicyError(f"{what} cannot be zero. Give a duration such as 10s, or leave it out")
    if seconds > MAX_SECONDS:
        raise PolicyError(f"{what}: {quoted(value)} is over the limit of ten years. Give a shorter duration")
    return seconds


def parse_memory(value: object, what: str) -> int:
    """Bytes. As is usual for memory, G, GB and GiB all mean 1024 ** 3."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])i?)?b?", _spelling(value))
    if not match:
        raise PolicyError(f"{what}: {quoted(value)} is not a size. Write it like 512M, 2G or 1.5GiB")
    count = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if not MIN_MEMORY <= count <= MAX_MEMORY:
        raise PolicyError(f"{what}: {quoted(value)} is not between 4 MiB and 1 EiB. Write it like 512M or 2G")
    return count


def parse_count(value: object, what: str, *, low: int, high: int) -> int:
    match = re.fullmatch(r"([0-9]{1,20})(?:\.0)?", _spelling(value))
    if not match or not low <= int(match[1]) <= high:
        raise PolicyError(f"{what}: {quoted(value)} will not do. Give a whole number from {low} to {high}")
    return int(match[1])


def parse_cpus(value: object, what: str) -> float:
    text = _spelling(value)
    if not re.fullmatch(_NUMBER, text) or not 0.01 <= float(text) <= 8192:
        raise PolicyError(f"{what}: {quoted(value)} will not do. Give a number from 0.01 to 8192, like 1.5")
    return float(text)
