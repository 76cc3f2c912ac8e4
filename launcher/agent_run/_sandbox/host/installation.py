"""Where the launcher's own code lives. A run that could change it would be running outside next time."""

import functools
import os
import sys

import msgspec

from agent_run._policy import paths
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.posix.starting import PACKAGE_DIRECTORY, QUICK_IMPORTS

_IMPORT_PATH = [paths.parent(PACKAGE_DIRECTORY), os.path.abspath(f"{msgspec.__path__[0]}/..")]
_CHECKOUT = paths.parent(paths.parent(PACKAGE_DIRECTORY))  # if it runs from one
_CHECKOUT_PARTS = ("launcher", "profiles", "scripts", "pyproject.toml", "constraints.txt")


@functools.cache
def launcher_paths() -> tuple[str, ...]:
    standard_library = paths.parent(os.__file__)
    found = [PACKAGE_DIRECTORY, standard_library, sys.executable, paths.parent(msgspec.__path__[0])]
    found += [path for path in sys.path if path.endswith(("-packages", "lib-dynload"))]
    if sys.prefix != sys.base_prefix:
        found += [f"{sys.prefix}/{part}" for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
    found.append(f"{sys.base_prefix}/lib")
    if paths.basename(program := os.path.abspath(sys.argv[0])) in ("agent-run", "agent-ctl"):
        found += [f"{paths.parent(program)}/{name}" for name in ("agent-run", "agent-ctl")]
    if paths.basename(paths.parent(PACKAGE_DIRECTORY)) == "launcher":
        found += [f"{_CHECKOUT}/{part}" for part in _CHECKOUT_PARTS]
    return tuple(path for path in dict.fromkeys(found) if os.access(path, os.F_OK))


@functools.cache
def guest_module() -> str:
    with open(f"{PACKAGE_DIRECTORY}/guest.py", encoding="utf-8") as file:
        return file.read()


def data_directory(name: str) -> str:
    """A directory that the wheel has inside the package, and a checkout at its top."""
    in_wheel = f"{PACKAGE_DIRECTORY}/{name}"
    return in_wheel if os.path.isdir(in_wheel) else f"{_CHECKOUT}/{name}"


def python_arguments(module: str, *, as_orphan: bool = False, awaits_input: bool = False) -> list[str]:
    """They run the `main` of one of our modules, from wherever this process found it and its dependencies.

    For an orphan the first process exits at once, so that nobody has to reap or wait for the second.
    One that awaits input imports nothing until its standard input is readable.
    """
    leave = "os.fork() and os._exit(0); " if as_orphan else ""
    wait = "import select; select.select([0], [], []); " if awaits_input else ""
    prepare = f"sys.path += sys.argv[1:]; {QUICK_IMPORTS}; _startup.load_msgspec()"
    load = f"gc.disable(); {prepare}; from {module} import main; gc.freeze(); gc.enable()"
    code = f"import gc, os, sys; {leave}{wait}{load}; main()"
    return ["-c", code, *_IMPORT_PATH]


def environment_root() -> list[str]:
    """The launcher's virtual environment as a whole, where a new file can redirect the interpreter."""
    return [sys.prefix] if sys.prefix != sys.base_prefix else []


@functools.cache
def import_path() -> tuple[str, ...]:
    listed = os.environ.get("PYTHONPATH") if not sys.flags.ignore_environment else None
    return tuple(trace(os.path.abspath(path))[0] for path in listed.split(":")) if listed else ()


def forget_importing_from(writable: list[str]) -> None:
    """Keep this process's later imports away from directories that its run can write."""
    if writable:
        own = [trace(path)[0] for path in launcher_paths()]
        real = {path: trace(os.path.abspath(path))[0] for path in sys.path}
        exposed = {path for path in real if paths.within_any(real[path], writable)}
        sys.path[:] = [path for path in real if path not in exposed or paths.within_any(real[path], own)]
