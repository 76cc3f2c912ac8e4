"""A scope that systemd delegates to us. Only the spawner moves there, and it clones each init from there.

The supervisor stays with its caller, so whatever stops the caller's unit still ends the run.
"""

import contextlib
import itertools
import os
import pwd
from collections.abc import Collection, Mapping, Sequence

from agent_run._policy import paths
from agent_run._policy.policy import Policy
from agent_run._sandbox.linux.cgroups import hierarchy, subtree_control
from agent_run._sandbox.linux.cgroups.hierarchy import Hierarchy, Obstacle
from agent_run._sandbox.linux.cgroups.systemd import advice, ceilings
from agent_run._sandbox.linux.cgroups.systemd.advice import Caller, NoScope
from agent_run._sandbox.linux.cgroups.systemd.dbus import Variant
from agent_run._sandbox.linux.cgroups.systemd.manager import Manager, socket_path
from agent_run._sandbox.linux.mount_table import HostMount
from agent_run._sandbox.posix import portable
from agent_run.errors import Unenforceable, describe


def ask(
    policy: Policy,
    own: Hierarchy,
    obstacle: Obstacle | None,
    spawner: int,
    table: Sequence[HostMount],
    *,
    can_lend: bool,
) -> tuple[str | None, str | None, tuple[str, ...]]:
    """A scope's directory, a problem, and notes. With neither of the first two, `own` will do."""
    has_moved = holding(spawner, table) is not None
    if can_lend and not has_moved and _was_received(str(own.unified)):
        obstacle = None
    outcome: str | NoScope | None = None
    if advice.would_a_scope_help(obstacle) if obstacle else has_moved:
        outcome = obtain(own, hierarchy.unified_needs(own, policy.limits), spawner, table)

    caller = _caller()
    notes = advice.logout_notes(caller, is_detached=policy.detach, is_in_scope=isinstance(outcome, str))
    if isinstance(outcome, str):
        return outcome, None, notes
    problem = advice.explain(obstacle, outcome, caller) if obstacle else None
    if problem and outcome and outcome.kind == "failed":  # unlike the others, not how this host always is
        notes += (f"this run has no cgroup, as {problem}",)
    return None, problem, notes


def _was_received(directory: str) -> bool:
    """In a unit that is not delegated, systemd may take controllers back, and stops it at a memory kill."""
    if not directory.endswith((".service", ".scope")):
        return True
    for mark in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return portable.getxattr(directory, mark) == b"1"
    return os.stat(directory).st_uid == os.geteuid() != os.stat(f"{directory}/..").st_uid


def _caller() -> Caller:
    uid = os.geteuid()
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = str(uid)
    is_lingering = os.path.exists(f"/var/lib/systemd/linger/{user}")
    units = advice.units_in(hierarchy.membership_of("self"))
    return Caller(user, uid == 0, is_lingering, units, "microsoft" in os.uname().release.lower())


_INFINITY = 2**64 - 1
_LEAF = "spawner"


def obtain(
    own: Hierarchy, needed: Collection[str], spawner: int, table: Sequence[HostMount]
) -> str | NoScope:
    """The scope's directory, with the `needed` controllers enabled. A warm spawner keeps the one it has."""
    scope = holding(spawner, table)
    if scope and not _lost_in(scope, own) and set(needed) <= set(hierarchy.enabled_controllers(scope)):
        return scope
    try:
        outcome = _move(own, needed, spawner, table)
    except OSError as error:
        outcome = NoScope("failed", f"systemd gave no scope ({describe(error)})")
    # The spawner cannot go back, so even a run with no cgroup would be outside the caller's limits.
    if (scope := holding(spawner, table)) and (lost := _lost_in(scope, own)):
        raise Unenforceable(
            f"the run would escape the {lost[0]} of its caller, which systemd did not set on {scope}. "
            "Start agent-run as the only process of a service with Delegate=yes"
        )
    return outcome


def _move(own: Hierarchy, needed: Collection[str], spawner: int, table: Sequence[HostMount]) -> str | NoScope:
    try:
        manager = Manager(socket_path())
    except (FileNotFoundError, ConnectionRefusedError):
        return NoScope("no-manager", "this account has no systemd manager running")
    except PermissionError:
        return NoScope("bound", f"{socket_path()} is closed to this process")
    with contextlib.closing(manager):
        managers = hierarchy.locate(table, hierarchy.membership_of(manager.pid))
        root, _, last = (managers.unified or "").rpartition("/")
        if last != "init.scope":
            return NoScope("failed", f"what listens at {socket_path()} is no systemd manager")
        parent = slice_for(str(own.unified), root, "app.slice" if os.geteuid() else "system.slice")
        left = ceilings.left_behind(str(own.unified), parent)
        if limit := ceilings.immovable(own, Hierarchy(parent, managers.legacy)):
            return NoScope("bound", f"a scope would escape {limit}")
        if setting := ceilings.first_filter_on(ceilings.units_to_ask_about(left)):
            return NoScope("bound", f"a scope would escape its unit's {setting}=")
        carried, offered = ceilings.tightest(left), hierarchy.offered_controllers(root)
        for controller in (*needed, *(name.partition(".")[0] for name in carried)):
            if controller not in offered:
                return NoScope("not-delegated", f"this account's systemd lacks the {controller} controller")
        name = f"{hierarchy.scope_prefix(spawner)}{os.urandom(4).hex()}.scope"
        manager.start_scope(name, properties(spawner, paths.basename(parent), carried))
    scope = holding(spawner, table)
    if scope is None or paths.basename(scope) != name:
        return NoScope("failed", f"systemd could not start {name}")
    subtree_control.enable_controllers(scope, f"{scope}/{_LEAF}")
    if lacking := set(needed) - set(hierarchy.enabled_controllers(scope)):
        return NoScope("not-delegated", f"systemd did not give {name} the {min(lacking)} controller")
    return scope


def slice_for(own: str, root: str, default: str) -> str:
    """The caller's own, if the manager at `root` has it, so that its limits are shared, not copied."""
    steps = paths.relative(own, root).split("/") if paths.within(own, root) else []
    slices = list(itertools.takewhile(lambda step: step.endswith(".slice"), steps))
    return "/".join([root, *(slices or [default])])


def properties(spawner: int, slice_directory: str, carried: Mapping[str, int]) -> dict[str, Variant]:
    """No OOMPolicy: before systemd 253 a scope refuses it, and since then Delegate implies `continue`."""
    return {
        "Description": ("s", "Runs of agent-run"),
        "PIDs": ("au", [spawner]),
        "Slice": ("s", slice_directory.removeprefix("_")),  # systemd's escape for names such as cpu.slice
        "Delegate": ("b", True),
        "CollectMode": ("s", "inactive-or-failed"),
        "TasksMax": ("t", _INFINITY),  # or the manager's default would undercut --pids
    } | {ceilings.PROPERTIES[name]: ("t", value) for name, value in carried.items()}


def holding(spawner: int, table: Sequence[HostMount]) -> str | None:
    directory = hierarchy.locate(table, hierarchy.membership_of(spawner)).unified or ""
    scope = directory.removesuffix(f"/{_LEAF}")
    return scope if paths.basename(scope).startswith(hierarchy.scope_prefix(spawner)) else None


def _lost_in(scope: str, own: Hierarchy) -> list[str]:
    wanted = ceilings.tightest(ceilings.left_behind(str(own.unified), scope))
    return ceilings.lost(wanted, ceilings.tightest([scope]))
