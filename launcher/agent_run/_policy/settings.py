"""One layer of settings: a profile, or the flags. Both are checked here, by the same rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct, structs

from agent_run._policy import units
from agent_run._policy.grants import Grant, parse_grants
from agent_run._policy.terms import Budget, Price, Route
from agent_run._text import quoted, suggestion
from agent_run.errors import PolicyError

MAX_LABEL_LENGTH = 128
MAX_LIST_LENGTH = 1000
MAX_PUBLISHED = MAX_BUDGETS = 32
RESTART_CHOICES = ("no", "on-crash")
ISOLATION_CHOICES = ("auto", "namespaces", "landlock", "seatbelt")


class Settings(Struct, frozen=True):
    """None stands for "not said in this layer"."""

    grants: tuple[Grant, ...] = ()
    hide: tuple[str, ...] = ()
    env: tuple[tuple[str, str | None], ...] = ()
    workspace: str | None = None
    name: str | None = None
    agent: str | None = None
    tenant: str | None = None
    timeout: float | None = None
    memory: int | None = None
    pids: int | None = None
    cpus: float | None = None
    grace: float | None = None
    restart: str | None = None
    max_restarts: int | None = None
    backoff: float | None = None
    detach: bool | None = None
    isolation: str | None = None
    strict: bool | None = None
    publish: tuple[int, ...] = ()
    budget: tuple[Budget, ...] = ()
    on_stop: str | None = None
    secrets: tuple[Route, ...] = ()
    prices: tuple[Price, ...] = ()
    lease: float | None = None
    health_cmd: str | None = None
    health_interval: float | None = None
    max_concurrent: int | None = None
    allow_irreversible: tuple[str, ...] = ()
    breaker_failures: int | None = None
    breaker_cooldown: float | None = None


def merge(earlier: Settings, later: Settings) -> Settings:
    """Lists add up; for the rest the last word wins."""
    said = {
        key: getattr(earlier, key) + value if isinstance(value, tuple) else value
        for key, value in structs.asdict(later).items()
        if value is not None
    }
    return structs.replace(earlier, **said)


def parse_settings(values: Mapping[str, object], spell: Callable[[str], str] = str) -> Settings:
    """`spell` gives a key's name as the user knows it, for error messages."""
    for key in values:
        if key not in _PARSERS:
            raise unknown_key(key)
    return Settings(**{key: _PARSERS[key](value, spell(key)) for key, value in values.items()})


def unknown_key(key: str, *also_known: str) -> PolicyError:
    return PolicyError(f"unknown key {quoted(key)}. Did you mean {suggestion(key, [*KEYS, *also_known])}?")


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


def _texts(value: object, what: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise PolicyError(f'{what}: {quoted(value)} is not a list. Write it like ["a", "b"]')
    if len(items) > MAX_LIST_LENGTH:
        raise PolicyError(f"{what} is over the limit of {MAX_LIST_LENGTH} entries. Use fewer")
    return tuple(parse_text(item, what) for item in items)


def _grants(value: object, what: str) -> tuple[Grant, ...]:
    return tuple(grant for text in _texts(value, what) for grant in parse_grants(text))


def _env(value: object, what: str) -> tuple[tuple[str, str | None], ...]:
    if isinstance(value, Mapping):
        for name, text in value.items():
            if not isinstance(text, str):
                raise PolicyError(f"{what}: the value of {quoted(name)} is not text. Put it in quotes")
        value = [f"{name}={text}" for name, text in value.items()]
    pairs = [entry.partition("=") for entry in _texts(value, what)]
    for name, _, _ in pairs:
        if not (name.isascii() and name.isidentifier()):
            raise PolicyError(f"{what}: {quoted(name)} is not a variable's name. Write NAME or NAME=VALUE")
        if name.startswith("AGENT_RUN_"):
            raise PolicyError(f"{what}: names that start with AGENT_RUN_ are the launcher's. Remove {name}")
    return tuple((name, text if equals else None) for name, equals, text in pairs)


def _ports(value: object, what: str) -> tuple[int, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > MAX_PUBLISHED:
        raise PolicyError(f"{what} is over the limit of {MAX_PUBLISHED} ports. Use fewer")
    return tuple(units.parse_count(item, what, low=1, high=65535) for item in items)


def _budgets(value: object, what: str) -> tuple[Budget, ...]:
    from agent_run._policy.budgets import parse_budget

    if isinstance(value, Mapping):
        value = [
            f"{key}={amount:.9f}" if type(amount) is float else f"{key}={amount}"
            for key, amount in value.items()
        ]
    if len(texts := _texts(value, what)) > MAX_BUDGETS:
        raise PolicyError(f"{what} is over the limit of {MAX_BUDGETS} entries. Use fewer")
    return tuple(parse_budget(text, what) for text in texts)


def _secrets(value: object, what: str) -> tuple[Route, ...]:
    from agent_run._policy.routes import parse_routes

    return parse_routes(value, what)


def _prices(value: object, what: str) -> tuple[Price, ...]:
    from agent_run._policy.routes import parse_prices

    return parse_prices(value, what)


def _one_of(*choices: str) -> Callable[[object, str], str]:
    def parse(value: object, what: str) -> str:
        word = str(value).strip().lower().replace("_", "-")
        if word not in choices:
            raise PolicyError(f"{what}: {quoted(value)} is not known. Write one of: {', '.join(choices)}")
        return word

    return parse


def _boolean(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise PolicyError(f"{what}: {quoted(value)} will not do. Write true or false, without quotes")
    return value


_PARSERS: dict[str, Callable[[object, str], Any]] = {
    "grants": _grants,
    "hide": _texts,
    "env": _env,
    "workspace": parse_text,
    "name": parse_label,
    "agent": parse_label,
    "tenant": parse_label,
    "timeout": units.parse_duration,
    "memory": units.parse_memory,
    "pids": lambda value, what: units.parse_count(value, what, low=1, high=1 << 22),
    "cpus": units.parse_cpus,
    "grace": lambda value, what: units.parse_duration(value, what, allow_zero=True),
    "restart": _one_of(*RESTART_CHOICES),
    "max_restarts": lambda value, what: units.parse_count(value, what, low=0, high=1_000_000),
    "backoff": lambda value, what: units.parse_duration(value, what, allow_zero=True),
    "detach": _boolean,
    "isolation": _one_of(*ISOLATION_CHOICES),
    "strict": _boolean,
    "publish": _ports,
    "budget": _budgets,
    "on_stop": parse_text,
    "secrets": _secrets,
    "prices": _prices,
    "lease": units.parse_duration,
    "health_cmd": parse_text,
    "health_interval": units.parse_duration,
    "max_concurrent": lambda value, what: units.parse_count(value, what, low=1, high=1_000_000),
    "allow_irreversible": lambda value, what: (
        ("*",) * value if isinstance(value, bool) else _texts(value, what)
    ),
    "breaker_failures": lambda value, what: units.parse_count(value, what, low=1, high=1_000_000),
    "breaker_cooldown": units.parse_duration,
}
KEYS = tuple(_PARSERS)
