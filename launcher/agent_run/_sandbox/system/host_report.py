"""What a bug report needs to know of this host. It holds no name of a host or an account, and never fails."""

import functools
import os
import platform
import resource
import sys
import sysconfig
from collections.abc import Callable

from agent_run.errors import describe

if sys.platform == "darwin":
    from agent_run._sandbox.macos import host_report as _own
else:
    from agent_run._sandbox.linux import host_report as _own

DENIALS_COMMAND = _own.DENIALS_COMMAND


def host_report(directories: dict[str, Callable[[], str]]) -> dict[str, object]:
    """`directories` finds each of those whose file systems are wanted."""
    readers: dict[str, Callable[[], object]] = {
        "python": _python,
        "kernel": _kernel,
        "is_root": lambda: os.geteuid() == 0,
        "open_files": lambda: dict(zip(("soft", "hard"), _file_limits(), strict=True)),
        **_own.READERS,
    }
    file_systems = {
        name: _or_error(functools.partial(_file_system, find)) for name, find in directories.items()
    }
    return {name: _or_error(read) for name, read in readers.items()} | {"file_systems": file_systems}


def _or_error(read: Callable[[], object]) -> object:
    try:
        return read()
    except Exception as error:  # the report is wanted most on the hosts that nobody foresaw
        return {"error": describe(error)}


def _python() -> dict[str, object]:
    return {
        "version": sys.version,
        "implementation": platform.python_implementation(),
        "bits": sys.maxsize.bit_length() + 1,
        "built_for": sysconfig.get_config_var("HOST_GNU_TYPE"),
        "is_framework": bool(sysconfig.get_config_var("PYTHONFRAMEWORK")),
        "is_in_a_venv": sys.prefix != sys.base_prefix,
        "executable": sys.executable,
        "real_executable": os.path.realpath(sys.executable),
    }


def _kernel() -> dict[str, str]:
    name = os.uname()
    return {"name": name.sysname, "release": name.release, "version": name.version, "machine": name.machine}


def _file_limits() -> list[int | None]:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    return [None if limit == resource.RLIM_INFINITY else limit for limit in limits]


def _file_system(find: Callable[[], str]) -> dict[str, object]:
    path = os.path.realpath(find())
    while not os.path.exists(path):  # a state directory that no run has made yet
        path = os.path.dirname(path)
    status = os.statvfs(path)
    return _own.file_system(path) | {
        "is_read_only": bool(status.f_flag & os.ST_RDONLY),
        "free_bytes": status.f_bavail * status.f_frsize,
    }
