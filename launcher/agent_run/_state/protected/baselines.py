"""Keeps each attempt's baseline in the state directory, where no run reaches, until it is put back."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from agent_run._policy.baseline import FORMAT, Baseline
from agent_run._sandbox.host.files import entries
from agent_run._state import slots
from agent_run._state.store import Store

_SUFFIX = ".baseline"


def new_path(store: Store, run_id: str) -> str:
    return f"{store.baselines}/{run_id}-{os.urandom(3).hex()}{_SUFFIX}"


def name_of(path: str) -> str:
    return os.path.basename(path).removesuffix(_SUFFIX)


def run_of(path: str) -> str:
    return name_of(path).rpartition("-")[0]


def pending(store: Store) -> list[str]:
    return sorted(entry.path for entry in entries(store.baselines) if entry.name.endswith(_SUFFIX))


@contextlib.contextmanager
def turn(store: Store, seconds: float) -> Iterator[None]:
    """Attempts take turns to record and to put back. The wait is bounded, as the holder may be stopped."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(store.lock("protected paths", seconds))
        yield


def save(store: Store, path: str, baseline: Baseline) -> None:
    os.makedirs(store.baselines, 0o700, exist_ok=True)
    plain = msgspec.to_builtins(baseline, builtin_types=(bytes,))
    slots.create(path, msgspec.msgpack.encode(_with_text(plain, _to_stored)))


def load(path: str) -> Baseline:
    """Raises OSError or ValueError."""
    with open(path, "rb") as file:
        content = file.read()
    try:
        baseline = msgspec.convert(_with_text(msgspec.msgpack.decode(content), _from_stored), Baseline)
    except (ValueError, TypeError, msgspec.DecodeError, RecursionError):
        raise ValueError("it is damaged") from None
    if baseline.format != FORMAT:
        raise ValueError("another release of agent-run wrote it")
    return baseline


def load_all(store: Store) -> list[Baseline]:
    found = []
    for path in pending(store):
        with contextlib.suppress(OSError, ValueError):
            found.append(load(path))
    return found


def _to_stored(text: str) -> str:
    """A file's name need not be UTF-8, so each of its bytes becomes a character."""
    return os.fsencode(text).decode("latin-1")


def _from_stored(text: str) -> str:
    return os.fsdecode(text.encode("latin-1"))


def _with_text(value: Any, convert: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return convert(value)
    if isinstance(value, dict):
        return {_with_text(key, convert): _with_text(inner, convert) for key, inner in value.items()}
    return [_with_text(inner, convert) for inner in value] if isinstance(value, list | tuple) else value
