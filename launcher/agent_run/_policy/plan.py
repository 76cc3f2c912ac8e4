"""The Plan: what the kernel will be told. The launch, `--dry-run` and `why` all read the same one."""

from __future__ import annotations

from msgspec import Struct

from agent_run._policy import paths, protections
from agent_run._policy.facts import Facts, Kernel
from agent_run._policy.layout import lay_out
from agent_run._policy.mount_tree import Mount
from agent_run._policy.policy import Limits, Policy
from agent_run._policy.syscalls import Rule, namespace_rules
from agent_run._sandbox.landlock import syscalls
from agent_run._sandbox.landlock.layout import listed_by_proxy
from agent_run._text import quoted
from agent_run.errors import PolicyError, Unenforceable

NO_CGROUPS_ON_MACOS = "macOS has none. Leave the option out, or use a Linux machine"


class Plan(Struct, frozen=True, kw_only=True):
    isolation: str
    network: bool  # the host's
    subprocess: bool
    mounts: tuple[Mount, ...]  # real ones only with namespaces; the other backends make rules of them
    cwd: str
    home: str
    tmp: str
    cgroup: bool
    limits: Limits
    missing: tuple[str, ...]  # secondary protections
    warnings: tuple[str, ...]
    namespaces: tuple[str, ...] = ()
    landlock_abi: int = 0  # 0: not used
    syscalls: tuple[Rule, ...] = ()
    brokered: tuple[str, ...] = ()  # the kinds of call that init checks, or makes for the run
    listed: tuple[str, ...] = ()  # the directories that init opens for it
    proxy: bool = False  # without `network`, it is the only way out
    hosts: tuple[str, ...] = ()
    forwarded: tuple[int, ...] = ()
    published: tuple[int, ...] = ()
    guest_socket: str = ""
    guest_modules: str = ""  # for PYTHONPATH


def namespaces_for(policy: Policy) -> tuple[str, ...]:
    return ("user", "mount", "pid", "ipc", "uts", *(() if policy.has("network") else ("network",)))


def check_cgroup(policy: Policy, problem: str | None) -> None:
    if problem and (limits := policy.limits.requested()):
        raise Unenforceable(f"--{limits[0]} needs a cgroup, but {problem}")


def check_strict(policy: Policy, isolation: str, cgroup_problem: str | None) -> None:
    lacking = protections.missing(isolation, has_cgroup=cgroup_problem is None)
    if policy.strict and lacking == ("cgroup",):
        raise Unenforceable(f"--strict needs a cgroup, but {cgroup_problem}")
    if policy.strict and lacking:
        raise Unenforceable(f"--strict refuses this launch: {protections.notice(isolation, lacking)}")


def assumed_kernel(policy: Policy, platform: str) -> Kernel:
    """For planning from afar: any Mac, or a Linux host with all that it could have."""
    backends = {"linux": ("namespaces", "landlock"), "macos": ("seatbelt",)}.get(platform)
    if backends is None:
        raise PolicyError(f"--platform: {quoted(platform)} is not known. Write one of: linux, macos")
    if policy.isolation not in ("auto", *backends):
        raise Unenforceable(f"there is no {policy.isolation} backend on {platform}. Use: --isolation auto")
    if platform == "macos":
        return Kernel(isolation="seatbelt", cgroup_problem=NO_CGROUPS_ON_MACOS)
    isolation = backends[0] if policy.isolation == "auto" else policy.isolation
    return Kernel(isolation=isolation, landlock_abi=syscalls.ABI_WITH_SOCKET_PATHS)


def compile_plan(policy: Policy, facts: Facts, *, is_sandbox: bool = False) -> Plan:
    layout = lay_out(policy, facts)
    warnings = _warnings(policy, facts)
    check_cgroup(policy, facts.cgroup_problem)
    check_strict(policy, facts.isolation, facts.cgroup_problem)
    if policy.strict and warnings:
        raise Unenforceable(f"--strict refuses this launch: {warnings[0]}")
    network, subprocess = policy.has("network"), policy.has("subprocess")
    _check_published(policy, facts.isolation)
    _check_profile_is_safe(policy, facts.isolation)
    is_proxied = policy.has_proxy and not network
    abi = facts.landlock_abi if facts.landlock_abi >= syscalls.FIRST_USABLE_ABI else 0
    rules, brokered, listed = tuple[Rule, ...](), tuple[str, ...](), tuple[str, ...]()
    if facts.isolation == "namespaces":
        rules = namespace_rules(subprocess=subprocess)
    elif facts.isolation == "landlock":
        listed = listed_by_proxy(layout.mounts, facts)
        brokered = syscalls.to_broker(
            abi,
            is_sandbox=is_sandbox or bool(policy.health_cmd),
            has_listed=bool(listed),
            is_proxied=is_proxied,
        )
        rules = syscalls.rules(facts.machine, brokered, subprocess=subprocess, network=network)
    return Plan(
        isolation=facts.isolation,
        network=network,
        subprocess=subprocess,
        mounts=layout.mounts,
        cwd=layout.cwd,
        home=layout.home,
        tmp=layout.tmp,
        cgroup=facts.cgroup_problem is None,
        limits=policy.limits,
        missing=protections.missing(facts.isolation, has_cgroup=facts.cgroup_problem is None),
        warnings=warnings,
        namespaces=namespaces_for(policy) if facts.isolation == "namespaces" else (),
        landlock_abi=abi,
        syscalls=rules,
        brokered=brokered,
        listed=listed,
        proxy=policy.has_proxy,
        hosts=() if network else tuple(policy.targets("host")),
        forwarded=tuple(policy.forwarded),
        published=() if network else policy.publish,
        guest_socket=layout.guest_socket,
        guest_modules=layout.guest_modules,
    )


def _check_profile_is_safe(policy: Policy, isolation: str) -> None:
    for path in policy.profile_files if isolation == "landlock" and (policy.on_stop or policy.routes) else ():
        if paths.within_any(path, policy.writable):
            raise Unenforceable(
                f"this run could change {path}, and so where its secrets go or what --on-stop runs "
                "next time, "
                "as the landlock backend lacks protected-paths. Move the profile out of the workspace"
            )


def _check_published(policy: Policy, isolation: str) -> None:
    if policy.publish and isolation != "namespaces" and not policy.has("network"):
        raise Unenforceable(
            f"--publish needs a private loopback, which the {isolation} backend lacks. With --grant network, "
            "a server in the run is on the host's loopback"
        )
    for port in set(policy.publish) & set(policy.forwarded):
        raise PolicyError(f"port {port} cannot be both published and the host's. Remove one of the two")


def _warnings(policy: Policy, facts: Facts) -> tuple[str, ...]:
    found = list(facts.warnings)
    is_unscoped = facts.isolation == "namespaces" and facts.landlock_abi < syscalls.ABI_WITH_SCOPES
    if policy.has("network") and is_unscoped:
        found.append(
            "on this kernel the network grant also opens the host's abstract Unix sockets, such as X11's. "
            "Use Linux 6.12 or later with Landlock"
        )
    routes = (path for code in facts.launcher for path in (code.path, *(link.path for link in code.links)))
    exposed = [path for path in routes if paths.within_any(path, policy.writable)]
    if facts.isolation == "landlock" and exposed:
        found.append(
            f"this run can change the launcher's own code in {exposed[0]}, as the landlock backend lacks "
            "protected-paths. Install agent-run outside the workspace, for example with pipx"
        )
    for directory in facts.import_path:
        if paths.within_any(directory, policy.writable):
            found.append(
                f"PYTHONPATH makes agent-run itself load code from {directory}, which this run can write. "
                "Unset it, and give it to the command alone with --env PYTHONPATH=..."
            )
    return tuple(found)
