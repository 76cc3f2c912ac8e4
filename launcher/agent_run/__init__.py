"""Run AI agents with exactly the powers they were granted, and always be able to stop them."""

__version__ = "0.1.0"

# Imported on first use: the command line and the spawner load this module too, and must start fast.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent_run import switch
    from agent_run._api.background import AsyncBackgroundCommand, BackgroundCommand
    from agent_run._api.runs import AsyncRun, Run, arun, astart, run, start
    from agent_run._api.sandbox import AsyncSandbox, Sandbox
    from agent_run._api.snapshots import Snapshot
    from agent_run._policy.options import Options
    from agent_run._supervisor.client.capture import Chunk, Result
    from agent_run.errors import (
        BudgetSpent,
        Error,
        LaunchError,
        PolicyError,
        Revoked,
        SandboxClosed,
        SwitchedOff,
        Unenforceable,
    )
else:
    _PUBLIC_MODULES = ("errors", "_supervisor.client.capture", "_policy.options", "_api.runs", "_api.sandbox")

    def __getattr__(name: str) -> object:
        if name in __all__:
            from importlib import import_module

            if name == "switch":
                return import_module("agent_run.switch")
            for module in _PUBLIC_MODULES:
                if value := getattr(import_module(f"agent_run.{module}"), name, None):
                    globals()[name] = value
                    return value
        raise AttributeError(f"module 'agent_run' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AsyncBackgroundCommand", "AsyncRun", "AsyncSandbox", "BackgroundCommand", "BudgetSpent", "Chunk",
    "Error", "LaunchError", "Options", "PolicyError", "Result", "Revoked", "Run", "Sandbox",
    "SandboxClosed", "Snapshot", "SwitchedOff", "Unenforceable", "arun", "astart", "run", "start", "switch",
]  # fmt: skip
