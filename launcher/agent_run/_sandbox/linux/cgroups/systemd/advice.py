"""What to tell someone on a systemd host who gets no cgroup, or one that may not last. No I/O."""

from typing import Literal

from msgspec import Struct

from agent_run._sandbox.linux.cgroups.hierarchy import Obstacle

_BOOT_WITH_V2 = "with systemd.unified_cgroup_hierarchy=1"
_FIXES_THAT_NO_SCOPE_REPLACES = {
    "read-only": "Set ProtectControlGroups=no in the unit, or mount /sys/fs/cgroup read-write",
    "absent": f"Boot {_BOOT_WITH_V2}",
    "v1": f"Run as root, or boot {_BOOT_WITH_V2}",
}


class NoScope(Struct, frozen=True):
    kind: Literal["no-manager", "not-delegated", "bound", "failed"]  # bound: the caller's unit forbids it
    cause: str


class Caller(Struct, frozen=True):
    user: str
    is_root: bool
    is_lingering: bool
    units: tuple[str, ...]  # its cgroup, as systemd names it, from the root down
    is_on_wsl: bool = False


def units_in(membership: str) -> tuple[str, ...]:
    """`membership` is the text of /proc/PID/cgroup."""
    rows = {name: path for _, name, path in (line.split(":", 2) for line in membership.splitlines())}
    return tuple(filter(None, rows.get("name=systemd", rows.get("", "")).split("/")))


def would_a_scope_help(obstacle: Obstacle) -> bool:
    return obstacle.kind not in _FIXES_THAT_NO_SCOPE_REPLACES


def explain(obstacle: Obstacle, no_scope: NoScope | None, caller: Caller) -> str:
    """`no_scope` is None if none was asked for."""
    if no_scope is None:
        return f"{obstacle.cause}. {_FIXES_THAT_NO_SCOPE_REPLACES[obstacle.kind]}"
    return f"{obstacle.cause}, and {no_scope.cause}. {_fix(no_scope, caller)}"


def _fix(no_scope: NoScope, caller: Caller) -> str:
    service = _own_service(caller.units)
    delegate = f"Set Delegate=yes in {service or 'a service'}, with agent-run as its only process"
    if no_scope.kind == "bound":
        return delegate
    if no_scope.kind == "no-manager" and not caller.is_root:
        command = f"sudo loginctl enable-linger {caller.user}"
        if caller.is_on_wsl:  # the manager may be running, with its socket under a later mount
            command = f"sudo systemctl restart user@$(id -u {caller.user})"
        elif caller.is_lingering:
            command = f"sudo systemctl start user@$(id -u {caller.user})"
        return f"{delegate}, or run: {command}" if service else f"Run: {command}"
    if no_scope.kind == "not-delegated" and caller.is_root:
        return "Boot with that controller enabled, or have this container given it"
    if no_scope.kind == "not-delegated":
        return (
            "Put Delegate=cpu memory pids under [Service] in "
            "/etc/systemd/system/user@.service.d/delegate.conf, and reboot"
        )
    return f"See: journalctl{'' if caller.is_root else ' --user'} -e"


def _own_service(units: tuple[str, ...]) -> str | None:
    """Not one that starts other people's jobs, which must never be delegated to them."""
    unit = units[-1] if units else ""
    is_common = unit.startswith(("cron", "anacron", "atd.", "ssh", "user@"))
    return unit if unit.endswith(".service") and not is_common else None


def logout_notes(caller: Caller, *, is_detached: bool, is_in_scope: bool) -> tuple[str, ...]:
    """An account's manager stops with its last session, and logind may be set to kill a session too."""
    is_under_manager = any(unit.startswith("user@") for unit in caller.units)
    if is_under_manager or any(unit.startswith("session-") for unit in caller.units):
        is_news = is_detached
    else:  # cron or a service, which nobody expects a logout to touch
        is_news = is_in_scope
    if caller.is_lingering or caller.is_root or not is_news:
        return ()
    user = caller.user
    return (f"this run can end when {user} logs out. To keep it, run: sudo loginctl enable-linger {user}",)
