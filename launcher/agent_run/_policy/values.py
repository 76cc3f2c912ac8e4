"""Reads the values of options as people write them. `what` is the option's name, for error messages."""

import re
from collections.abc import Callable, Mapping

from agent_run._policy.grants import MAX_PATH_LENGTH, Grant, parse_grants
from agent_run._text import quoted
from agent_run.errors import PolicyError

MAX_LABEL_LENGTH = 128
MAX_LIST_LENGTH = 1000
MAX_LINE_LENGTH = 64 << 10  # of a command that is to be split, which takes quadratic time
MAX_COMMAND_LENGTH = 6 << 20  # with its variables. No kernel starts a longer one
MAX_PUBLISHED = 32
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


def parse_size(value: object, what: str) -> int:
    """Bytes. As is usual for memory, G, GB and GiB all mean 1024 ** 3."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])i?)?b?", _spelling(value))
    if not match:
        raise PolicyError(f"{what}: {quoted(value)} is not a size. Write it like 512M, 2G or 1.5GiB")
    if not 0 < (count := int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))) <= MAX_MEMORY:
        raise PolicyError(
            f"{what}: {quoted(value)} is not between 1 byte and 1 EiB. Write it like 512M or 2G"
        )
    return count


def parse_memory(value: object, what: str) -> int:
    if (count := parse_size(value, what)) < MIN_MEMORY:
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


def parse_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise PolicyError(f"{what}: {quoted(value)} is not text. Put it in quotes")
    if not value.strip():
        raise PolicyError(f"{what} is empty. Give a value, or leave it out")
    if "\0" in value:
        raise PolicyError(f"{what} holds a NUL character. Remove it")
    return value


def parse_label(value: object, what: str) -> str:
    """A name, agent type or tenant: something that an operator must be able to type."""
    label = parse_text(value, what).strip()
    if not label.isprintable():
        raise PolicyError(
            f"{what}: {quoted(value)} holds a control character or is not UTF-8. Use printable text"
        )
    if len(label) > MAX_LABEL_LENGTH:
        raise PolicyError(f"{what} is over the limit of {MAX_LABEL_LENGTH} characters. Shorten it")
    return label


def parse_texts(value: object, what: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise PolicyError(f'{what}: {quoted(value)} is not a list. Write it like ["a", "b"]')
    if len(items) > MAX_LIST_LENGTH:
        raise PolicyError(f"{what} is over the limit of {MAX_LIST_LENGTH} entries. Use fewer")
    return tuple(parse_text(item, what) for item in items)


def parse_path(value: object, what: str) -> str:
    """Or a pattern for paths."""
    if len(path := parse_text(value, what)) > MAX_PATH_LENGTH:
        raise PolicyError(f"{what} is over the limit of {MAX_PATH_LENGTH} characters. Shorten it")
    return path


def parse_paths(value: object, what: str) -> tuple[str, ...]:
    return tuple(parse_path(text, what) for text in parse_texts(value, what))


def parse_words(value: object, what: str) -> tuple[str, ...]:
    """A command, as a list or as a line that is split as a shell would. It may be empty."""
    if isinstance(value, str):
        import shlex

        if len(value) > MAX_LINE_LENGTH:
            raise PolicyError(f"{what} is over the limit of {MAX_LINE_LENGTH} characters. Give it as a list")
        try:
            value = shlex.split(value)
        except ValueError as error:
            raise PolicyError(f"{what}: {quoted(value)} cannot be split ({error}). Mend its quotes") from None
    if not isinstance(value, list | tuple) or not all(isinstance(word, str) for word in value):
        raise PolicyError(f'{what}: {quoted(value)} is not a list of words. Write it like ["tool", "--flag"]')
    parse_texts([word for word in value if word.strip()], what)
    return tuple(value) if any(value) else ()


def parse_grant_list(value: object, what: str) -> tuple[Grant, ...]:
    return tuple(grant for text in parse_texts(value, what) for grant in parse_grants(text))


def parse_host_patterns(value: object, what: str) -> tuple[str, ...]:
    """Each is written as in a grant, without the `network:`."""
    from agent_run._policy.hosts import parse_rule

    return tuple(str(parse_rule(text.strip().removeprefix("network:"))) for text in parse_texts(value, what))


def parse_env(value: object, what: str) -> tuple[tuple[str, str | None], ...]:
    if isinstance(value, Mapping):
        for name, text in value.items():
            if not isinstance(text, str):
                raise PolicyError(f"{what}: the value of {quoted(name)} is not text. Put it in quotes")
        value = [f"{name}={text}" for name, text in value.items()]
    pairs = [entry.partition("=") for entry in parse_texts(value, what)]
    for name, _, _ in pairs:
        if not (name.isascii() and name.isidentifier()):
            raise PolicyError(f"{what}: {quoted(name)} is not a variable's name. Write NAME or NAME=VALUE")
        if name.startswith("AGENT_RUN_"):
            raise PolicyError(f"{what}: names that start with AGENT_RUN_ are the launcher's. Remove {name}")
    return tuple((name, text if equals else None) for name, equals, text in pairs)


def parse_ports(value: object, what: str) -> tuple[int, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > MAX_PUBLISHED:
        raise PolicyError(f"{what} is over the limit of {MAX_PUBLISHED} ports. Use fewer")
    return tuple(parse_count(item, what, low=1, high=65535) for item in items)


def one_of(*choices: str) -> Callable[[object, str], str]:
    def parse(value: object, what: str) -> str:
        word = str(value).strip().lower().replace("_", "-")
        if word not in choices:
            raise PolicyError(f"{what}: {quoted(value)} is not known. Write one of: {', '.join(choices)}")
        return word

    return parse


def parse_boolean(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise PolicyError(f"{what}: {quoted(value)} will not do. Write true or false, without quotes")
    return value


def parse_boolean_or_auto(value: object, what: str) -> bool | str:
    if not isinstance(value, bool) and value != "auto":
        raise PolicyError(f'{what}: {quoted(value)} will not do. Write true or false, or "auto" in quotes')
    return value if isinstance(value, bool) else "auto"


def parse_duration_or_zero(value: object, what: str) -> float:
    return parse_duration(value, what, allow_zero=True)


def count_from(low: int, high: int = 1_000_000) -> Callable[[object, str], int]:
    return lambda value, what: parse_count(value, what, low=low, high=high)


def parse_names_or_all(value: object, what: str) -> tuple[str, ...]:
    """`true` stands for every name, and `false` for none."""
    if isinstance(value, bool):
        return ("*",) if value else ()
    return parse_texts(value, what)
