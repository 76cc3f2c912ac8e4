"""What keeps a launch from having a cgroup, and what to type. Nothing here does I/O."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Kind = Literal[
    "absent",  # no cgroup file system that will do
    "v1",  # this account cannot use what cgroup v1 holds
    "unwritable",
    "not-given",  # a controller is not offered
    "shared",  # it is offered, but the cgroup holds processes
    "no-manager",  # from here on, why systemd gave no scope
    "not-delegated",
    "bound",  # the caller has a limit that cannot be carried over
    "manager-failed",
]
SCOPE_HELPS_WITH = ("unwritable", "not-given", "shared")
_BOOT_WITH_V2 = "boot with systemd.unified_cgroup_hierarchy=1"


class Obstacle(Struct, frozen=True):
    kind: Kind
    cause: str  # a clause that can follow "but"
    limit: str | None = None  # the one that it rules out, if a cgroup can be had nonetheless


class Situation(Struct, frozen=True):
    user: str
    is_root: bool
    has_systemd: bool
    is_read_only: bool  # the cgroup mount
    is_container: bool
    is_lingering: bool
    units: tuple[str, ...]  # the caller's cgroup, as systemd names it, from the root down


def units_in(membership: str) -> tuple[str, ...]:
    """`membership` is the text of /proc/PID/cgroup."""
    rows = {name: path for _, name, path in (line.split(":", 2) for line in membership.splitlines())}
    return tuple(filter(None, rows.get("name=systemd", rows.get("", "")).split("/")))


def explain(own: Obstacle, scope: Obstacle | None, situation: Situation) -> str:
    """`own` is what is wrong with the caller's cgroup, and `scope` why systemd gave no other."""
    cause = f"{own.cause}, and {scope.cause}" if scope else own.cause
    return f"{cause}. {_fix(own, scope, situation)}"


def _fix(own: Obstacle, scope: Obstacle | None, situation: Situation) -> str:
    if not situation.has_systemd and (situation.is_container or situation.is_read_only):
        return (
            "Limit the container instead, with Docker's --memory, --pids-limit and --cpus, "
            "or give it a writable cgroup"
        )
    if situation.is_read_only:
        return "Set ProtectControlGroups=no in the unit, or mount /sys/fs/cgroup read-write"
    if own.kind == "absent":
        return "Mount cgroup2 at /sys/fs/cgroup, or " + (
            _BOOT_WITH_V2 if situation.has_systemd else "use a host that has it"
        )
    if own.kind == "v1":
        return "Run as root, or " + (_BOOT_WITH_V2 if situation.has_systemd else "use a host with cgroup v2")
    if scope is None:
        return "Start agent-run alone in a cgroup that this account owns, with the controllers that it needs"
    return _fix_with_systemd(scope.kind, situation)


def _fix_with_systemd(kind: Kind, situation: Situation) -> str:
    service = _own_service(situation.units)
    delegate = f"Delegate=yes in {service or 'a service'}, with agent-run as its only process"
    if kind == "bound":
        return f"Set {delegate}"
    if kind == "no-manager" and not situation.is_root:
        command = f"sudo loginctl enable-linger {situation.user}"
        if situation.is_lingering:
            command = f"sudo systemctl start user@$(id -u {situation.user})"
        return f"Set {delegate}, or run: {command}" if service else f"Run: {command}"
    if kind == "not-delegated" and situation.is_root:
        return "Boot with that controller enabled, or have this container given it"
    if kind == "not-delegated":
        return (
            "Put Delegate=cpu memory pids under [Service] in "
            "/etc/systemd/system/user@.service.d/delegate.conf, and reboot"
        )
    return f"See: journalctl{'' if situation.is_root else ' --user'} -e"


def _own_service(units: tuple[str, ...]) -> str | None:
    """Not one that starts other people's jobs, which must never be delegated to them."""
    unit = units[-1] if units else ""
    is_common = unit.startswith(("cron", "anacron", "atd.", "ssh", "user@"))
    return unit if unit.endswith(".service") and not is_common else None


def logout_notes(situation: Situation, *, is_detached: bool, is_in_scope: bool) -> tuple[str, ...]:
    """A user's manager stops with their last session, and a supervisor in a session keeps that open."""
    units = situation.units
    if any(unit.startswith("user@") for unit in units):
        is_news = is_detached and not situation.is_root
    else:  # cron or a service, which nobody expects a logout to touch
        is_news = is_in_scope and not situation.is_root and not any(u.startswith("session-") for u in units)
    if situation.is_lingering or not is_news:
        return ()
    user = situation.user
    return (f"this run will end when {user} logs out. To keep it, run: sudo loginctl enable-linger {user}",)
