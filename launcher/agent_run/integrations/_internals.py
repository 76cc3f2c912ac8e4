"""A guard that a newer framework no longer calls would let everything through, so it refuses to start."""

from importlib import import_module, metadata
from typing import Any

from agent_run import PolicyError


def unsupported(package: str, what: str) -> PolicyError:
    return PolicyError(
        f"the guard cannot work with {package} {metadata.version(package)}: {what} has changed. "
        f"Upgrade agent-run, or install the version of {package} that its constraints.txt names"
    )


def module_with(package: str, path: str, name: str) -> Any:
    """One of a framework's private modules, which must still have this name in it."""
    try:
        getattr(module := import_module(path), name)
    except (ImportError, AttributeError):
        raise unsupported(package, f"{path}.{name}") from None
    return module


def check_overrides(package: str, ours: type, *own_methods: str) -> None:
    """Each public method of this class must override one of the framework's."""
    for name, value in vars(ours).items():
        is_override = callable(value) and not name.startswith("_") and name not in own_methods
        if is_override and not hasattr(ours.__mro__[1], name):
            raise unsupported(package, f"{ours.__mro__[1].__name__}.{name}")
