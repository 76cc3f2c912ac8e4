"""Finding a backend. Each is loaded only when it is asked for."""

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib import import_module

from agent_run._policy.options import BACKENDS
from agent_run._policy.plan import check_protections
from agent_run._policy.policy import Policy
from agent_run._sandbox.backend import Backend, SandboxFactory
from agent_run._sandbox.system.processes import Tree
from agent_run._sandbox.system.spawning import Spawner
from agent_run._text import quoted
from agent_run.errors import SEE_DOCTOR, PolicyError, Unenforceable

THIS_PLATFORM = "macos" if sys.platform == "darwin" else "linux"
_TITLES = {"linux": "Linux", "macos": "macOS"}


def named(name: str) -> Backend:
    backend: Backend = import_module(f"agent_run._sandbox.{name}.backend").BACKEND
    return backend


def candidates(wanted: str, platform: str = THIS_PLATFORM) -> list[str]:
    """The names that `--isolation` leaves on that platform, strongest first."""
    if platform not in _TITLES:
        raise PolicyError(f"--platform: {quoted(platform)} is not known. Write one of: {', '.join(_TITLES)}")
    if names := [name for name, own in BACKENDS.items() if own == platform and wanted in ("auto", name)]:
        return names
    where = _TITLES[BACKENDS[wanted]]
    raise Unenforceable(f"the {wanted} backend exists only on {where}. Use: --isolation auto")


def choose(wanted: str, spawner: Spawner) -> Backend:
    """The strongest that works here."""
    problems: list[str] = []
    for backend in map(named, candidates(wanted)):
        if not problems and (cause_and_fix := backend.host_problem()):
            raise Unenforceable(". ".join(cause_and_fix))
        if (problem := backend.problem(spawner)) is None:
            return backend
        problems.append(problem)
    if "AGENT_RUN_ID" in os.environ:
        raise Unenforceable("runs cannot be nested. Start this one from outside")
    raise Unenforceable(", and ".join(problems) + SEE_DOCTOR)


@contextlib.contextmanager
def opened(
    policy: Policy, spawner: Spawner, parent: Tree | None = None
) -> Iterator[tuple[Backend, SandboxFactory]]:
    """Refuses what this host cannot enforce. A sub-agent is placed beneath its parent."""
    backend = choose(policy.isolation, spawner)
    with backend.open(policy, spawner, parent) as factory:
        check_protections(policy, backend.planner.name, backend.planner.lacks, factory.cgroup_problem)
        yield backend, factory
