"""The optional parts of an installation."""

from agent_run.errors import Error


def require_extra(extra: str, *modules: str) -> None:
    import importlib.util

    if not all(map(importlib.util.find_spec, modules)):
        raise Error(f'this needs the {extra} extra. In a clone of agent-run, run: pip install ".[{extra}]"')
