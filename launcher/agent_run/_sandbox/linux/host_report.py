"""Linux's part of a bug report."""

import ctypes
import os
import platform
import resource
from collections.abc import Callable

from agent_run._policy import paths
from agent_run._sandbox.linux import fixes, landlock_rules, machine, marker
from agent_run._sandbox.linux.cgroups import hierarchy
from agent_run._sandbox.linux.mount_table import read_mount_table

DENIALS_COMMAND = "sudo journalctl --since -10min --grep 'apparmor=\"DENIED\"|avc: +denied|type=1326'"

# The others can name accounts, servers and paths.
_OPTIONS_SHOWN = ("cache", "trans", "version", "vers", "default_permissions", "xino", "index", "metacopy")
_STATUS_ROWS = ("Seccomp", "Seccomp_filters", "NoNewPrivs", "CapEff")
_ENGINE_SIGNS = {"/.dockerenv": "docker", "/run/.containerenv": "podman"}


def _text(path: str) -> str | None:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip("\0\n ")
    except OSError:
        return None


def _c_library() -> str | None:
    if "ld-musl-" in (maps := _text("/proc/self/maps") or "") or "-musl/" in maps:
        return "musl"
    return os.confstr("CS_GNU_LIBC_VERSION")


def _libseccomp() -> str:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_version.restype = ctypes.POINTER(ctypes.c_uint * 3)
    return ".".join(map(str, library.seccomp_version().contents))


def _emulation() -> dict[str, object]:
    found = machine.read()
    return {
        "kernel_machine": found.kernel or None,
        "is_rosetta": "VirtualApple" in (_text("/proc/cpuinfo") or ""),
        "is_gvisor": found.is_gvisor,
        "seccomp_error": os.strerror(found.seccomp_error) if found.seccomp_error else None,
    }


def _container() -> dict[str, object]:
    clues, release = fixes.read_clues(), os.uname().release.lower()
    engine = next((name for path, name in _ENGINE_SIGNS.items() if os.path.exists(path)), None)
    return {
        "is_container": clues.is_container,
        "engine": engine or _text("/run/systemd/container"),
        "is_docker_desktop": "linuxkit" in release,
        "is_wsl": "microsoft" in release,
        "is_in_a_run": clues.is_in_a_run,
        "is_in_a_user_namespace": (_text("/proc/self/uid_map") or "").split()[2:3] != ["4294967295"],
    }


def _security() -> dict[str, object]:
    rows = (line.partition(":\t") for line in (_text("/proc/self/status") or "").splitlines())
    sysctls = {name: value or None for name, value in fixes.read_clues().sysctls.items()}
    return {
        "landlock_abi": landlock_rules.abi(),
        "modules": _text("/sys/kernel/security/lsm"),
        "apparmor_enabled": _text("/sys/module/apparmor/parameters/enabled"),
        "label": _text("/proc/self/attr/current"),
        "sysctls": sysctls | {"kernel.yama.ptrace_scope": _text("/proc/sys/kernel/yama/ptrace_scope")},
        "status": {name: value for name, _, value in rows if name in _STATUS_ROWS},
        "has_unlimited_file_locks": marker.is_available(),
        "max_processes": resource.getrlimit(resource.RLIMIT_NPROC)[0],
    }


def _cgroups() -> dict[str, object]:
    table = read_mount_table()
    own = hierarchy.locate(table, hierarchy.membership_of("self"))
    kinds = {mount.filesystem for mount in table}
    layouts = {(True, True): "hybrid", (True, False): "v1", (False, True): "v2", (False, False): "none"}
    return {
        "layout": layouts["cgroup" in kinds, "cgroup2" in kinds],
        "own": own.base,
        "can_create": hierarchy.problem(own) is None,
        "v2_controllers": hierarchy.offered_controllers(own.unified) if own.unified else [],
        "v1_controllers": sorted(own.legacy),
        "has_systemd": os.path.isdir("/run/systemd/system"),
        "has_user_manager": os.path.exists(f"/run/user/{os.geteuid()}/systemd/private"),
    }


def file_system(path: str) -> dict[str, object]:
    holders = [mount for mount in read_mount_table() if paths.within(path, mount.point)]
    holder = max(reversed(holders), key=lambda mount: len(mount.point))
    options = [option for option in holder.options if option.partition("=")[0] in _OPTIONS_SHOWN]
    return {"type": holder.filesystem, "options": options}


READERS: dict[str, Callable[[], object]] = {
    "os": lambda: platform.freedesktop_os_release().get("PRETTY_NAME"),
    "libc": _c_library,
    "libseccomp": _libseccomp,
    "emulation": _emulation,
    "container": _container,
    "security": _security,
    "cgroups": _cgroups,
}
