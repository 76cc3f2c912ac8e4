"""What keeps a backend from this host, and what to type."""

import os
import re
import shlex
import sys

from msgspec import Struct

_SYSCTLS = {
    "user.max_user_namespaces": "15000",
    "user.max_net_namespaces": "15000",
    "kernel.unprivileged_userns_clone": "1",
}
_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_DOCKER_FLAGS = " ".join(
    f"--security-opt {name}=unconfined" for name in ("seccomp", "apparmor", "systempaths")
)


class HostClues(Struct, frozen=True, kw_only=True):
    sysctls: dict[str, str] = {}
    is_filtered: bool = False  # by a seccomp filter of someone else's
    is_container: bool = False
    is_in_a_run: bool = False
    release: str = ""  # the kernel's
    program: str = ""  # what AppArmor would know the launcher by


def _read_kernel_file(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def read_clues() -> HostClues:
    command = os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), "agent-run")
    python = os.path.realpath(sys.executable)
    return HostClues(
        sysctls={
            name: _read_kernel_file("/proc/sys/" + name.replace(".", "/")).strip()
            for name in (*_SYSCTLS, _APPARMOR)
        },
        is_filtered="\nSeccomp:\t2" in _read_kernel_file("/proc/self/status"),
        is_container=any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))
        or bool(_read_kernel_file("/run/systemd/container") or os.environ.get("KUBERNETES_SERVICE_HOST")),
        is_in_a_run="AGENT_RUN_ID" in os.environ,
        release=os.uname().release,
        program=command if os.path.isabs(sys.argv[0]) and os.path.isfile(command) else python,
    )


def for_namespaces(clues: HostClues) -> str:
    if clues.is_in_a_run:
        return "Runs cannot be nested. Start from outside this one"
    fixes = [
        f"The sysctl {name} is 0. To allow them, now and after a reboot:\n"
        f"  echo {name}={wanted} | sudo tee -a /etc/sysctl.d/60-agent-run.conf && sudo sysctl --system"
        for name, wanted in _SYSCTLS.items()
        if clues.sysctls.get(name) == "0"
    ]
    if clues.is_container or clues.is_filtered:
        fixes.append(
            "A container or a seccomp filter is around this process. These flags allow them in Docker, and "
            f"weaken the container's own wall:\n  docker run {_DOCKER_FLAGS} ...\n"
            "In a systemd unit, remove RestrictNamespaces= and SystemCallFilter="
        )
    if clues.sysctls.get(_APPARMOR) == "1":
        fixes.append(_apparmor_rule(clues.program))
    return "\n".join(fixes) or (
        "Use Linux 5.12 or later, built with CONFIG_USER_NS, outside any chroot, and look in the audit log "
        "for a denial by SELinux or AppArmor"
    )


def _apparmor_rule(program: str) -> str:
    literal = re.sub(r'[\\"*?\[\]{}^@]', r"\\\g<0>", program)
    rule = f'abi <abi/4.0>, profile agent-run "{literal}" flags=(unconfined) {{ userns, }}'
    return (
        "AppArmor restricts them, as on Ubuntu 24.04. This rule lifts that for one program, and so for "
        "whoever can change it:\n"
        f"  echo {shlex.quote(rule)} | sudo tee /etc/apparmor.d/agent-run\n"
        "  sudo apparmor_parser -r /etc/apparmor.d/agent-run\n"
        "For a Python caller or agent-ctl, name that program instead. To lift it for all:\n"
        f"  sudo sysctl -w {_APPARMOR}=0"
    )


def _is_too_old_for_landlock(release: str) -> bool:
    version = re.match(r"(\d+)\.(\d+)", release)
    return version is not None and (int(version[1]), int(version[2])) < (5, 19)


def why_no_landlock(abi: int, clues: HostClues) -> str:
    if not abi and not _is_too_old_for_landlock(clues.release):
        return "Landlock is turned off, filtered out, or not in this kernel"
    whose = "the container's host" if clues.is_container else "this host"
    return f"Landlock needs Linux 5.19 or later, while {whose} has {clues.release}"


def for_landlock(clues: HostClues) -> str:
    if _is_too_old_for_landlock(clues.release):
        where = " on the container's host: no image brings its own kernel" if clues.is_container else ""
        return (
            f"Use Linux 5.19 or later{where}. On Ubuntu 22.04, run this and reboot:\n"
            "  sudo apt install linux-generic-hwe-22.04\n"
            "On WSL, run: wsl --update"
        )
    in_container = " Docker 23 and later let it through." if clues.is_container or clues.is_filtered else ""
    return (
        "Use Linux 5.19 or later. If /sys/kernel/security/lsm does not name landlock, add it to the kernel's "
        f"lsm= parameter.{in_container}"
    )
