"""Decides what came of each thing that a traced run attempted, from the Plan that `agent-ctl why` reads."""

from msgspec.structs import replace

from agent_run._policy import known_paths, paths
from agent_run._policy.facts import Facts
from agent_run._policy.layout import OWN_DIRECTORY
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy
from agent_run._policy.tracing.access import ADDING, MAKING, ON_THE_FOLDER, Access, FileDenial, Host
from agent_run._policy.tracing.remedies import STAND_IN, Remedies
from agent_run._policy.tracing.routine import is_routine
from agent_run._policy.tracing.run_view import CLOSED, RunView
from agent_run._policy.tracing.usage import Usage

_MAX_INTERPRETERS = 5
_OWN_HOME = "~ is the run's own home, whatever is granted. Have it use this full path"
_NEEDS = {"probe": "see", "read": "read", "exec": "exec", "change": "change"}  # the others write


class Judgement:
    def __init__(self, policy: Policy, facts: Facts, plan: Plan, host: Host) -> None:
        self._policy, self._facts, self._plan, self._host = policy, facts, plan, host
        self._view = RunView(plan, facts, host)
        self._remedies = Remedies(policy, facts, plan, host)
        self._pins = {pin for mount in plan.mounts for pin in mount.pins}
        self.usage = Usage(policy, facts, host)

    def judge(self, access: Access) -> list[FileDenial]:
        if access.action in ("subprocess", "network"):
            self.usage.note_power(access.action)
            return []
        if access.action == "search":
            return self._search(access)
        return self._judge_path(access, _MAX_INTERPRETERS)

    def _search(self, access: Access) -> list[FileDenial]:
        denials = []
        for folder in access.detail.split(":"):
            program = replace(access, action="exec", path=paths.join(folder, access.path))
            denials += (found := self.judge(program))
            if not found and self._host.permits(program.path, "exec"):
                break
        return denials

    def _judge_path(self, access: Access, interpreters_left: int) -> list[FileDenial]:
        resolved = self._view.resolve(access, self.usage.note_link) if access.path.startswith("/") else None
        if resolved is None:
            return []
        access, path = resolved, resolved.path
        if self._is_own(access, path):
            if access.action in ON_THE_FOLDER:
                self._view.note(access, path)
            return []
        if self._view.is_private(path):
            denial = self._in_private_folder(access, path)
            if denial and denial.path != path and (path == self._plan.home or denial.why == STAND_IN):
                denial = replace(denial, why=_OWN_HOME, grant=None)
        elif not self._is_allowed(access, path):
            denial = self._denial(access, path, is_visible=self._view.sees(path))
        else:
            self._note_use(access, path)
            interpreter = self._host.interpreter(path) if access.action == "exec" else None
            if interpreter and interpreters_left:
                return self._judge_path(replace(access, path=interpreter), interpreters_left - 1)
            return []
        return [denial] if denial else []

    def _is_own(self, access: Access, path: str) -> bool:
        """What the launcher provides, and the host has no counterpart of."""
        if self._view.on_host(path) != path:
            return False
        if paths.within_any(
            path, (self._facts.scratch or OWN_DIRECTORY, "/dev/pts", "/dev/ptmx", "/dev/mqueue")
        ):
            return True
        # Without a root of its own, init answers the C library's calls for shared memory.
        return not self._view.has_own_root and paths.parent(path) == "/dev/shm" and not access.follows

    def _is_allowed(self, access: Access, path: str) -> bool:
        tree, action = self._view.tree, access.action
        kind = tree.covering(path).kind
        if action == "connect":
            return kind == "socket" or self._view.has_made(path)
        if action == "probe":
            return self._view.sees(path)
        if access.code == "read":
            return kind not in CLOSED or path in self._plan.listed
        if action in ON_THE_FOLDER:
            is_fixed = action not in MAKING and path in self._pins
            return kind == "write" and tree.covering(paths.parent(path)).kind == "write" and not is_fixed
        return kind in ("write", "device") or self._remedies.is_private_copy(path)

    def _note_use(self, access: Access, path: str) -> None:
        if access.action in ON_THE_FOLDER:
            self._view.note(access, path)
        mount = self._view.tree.covering(path)
        if access.action == "connect":
            self.usage.note_power(f"socket:{path}")
        elif access.code == "write" and access.action != "probe-write":
            self.usage.note_write(path, mount, access.action)
        elif self.usage.depends_on_a_grant(path) and (kind := self._host.kind(path)):
            self.usage.note_read(path, is_passed_through=kind == "folder" and access.action != "read")

    def _in_private_folder(self, access: Access, path: str) -> FileDenial | None:
        view, action = self._view, access.action
        wanted = view.on_host(path)
        is_moved = (action, access.detail) == ("make", "rename") and not view.is_kept(path)
        if is_moved and not view.has(path) and self._host.kind(wanted) == "folder":
            return self._denial(access, wanted, is_visible=False)  # mv would have gone into it
        if action in ADDING and view.has(paths.parent(path)):
            # It works, on the run's own copy of the folder. That is a denial if the host has such a file.
            is_lost = action == "create" and not view.is_kept(path) and not view.has(path)
            is_denied = is_lost and self._host.kind(wanted) == "file"
            view.note(access, path)
            return self._denial(access, wanted, is_visible=False) if is_denied else None
        if action == "remove":
            view.note(access, path)
        if not view.has(path):
            return self._denial(access, wanted, is_visible=False)
        is_listing = action == "read" and not view.has_made(path) and self._host.kind(wanted) == "folder"
        is_a_temp = path in known_paths.SCRATCH or (view.tree.covering(path).path == path != self._plan.home)
        if is_listing and not is_a_temp and not view.is_kept(path):
            return self._denial(access, wanted, is_visible=True)
        return None

    def _denial(self, access: Access, path: str, *, is_visible: bool) -> FileDenial | None:
        """None if it would have failed outside the sandbox too."""
        host, action = self._host, access.action
        real = (
            host.real(path)
            if access.follows
            else paths.join(host.real(paths.parent(path)), paths.basename(path))
        )
        kind = host.kind(real)
        if kind is None and action not in ADDING:
            return None
        if action == "connect" and kind != "socket":
            return None
        if action in MAKING and kind:
            if is_visible or kind != "folder":
                return None  # it fails because it exists, as it does outside
            # This is `mkdir -p` on its way down, which would have gone on.
            access = access if host.permits(real, "write") else replace(access, action="probe")
        on_folder = kind is None or action in ("remove", "replace")
        tested, need = paths.parent(real) if on_folder else real, _NEEDS.get(access.action, "write")
        if (on_folder and host.kind(tested) != "folder") or not host.permits(tested, need):
            return None
        denial = self._remedies.explain(access, path, real, on_folder=on_folder)
        if denial.grant and host.takes_root(tested, need):
            denial = replace(denial, grant=None, why="it takes root's powers, which no run has")
        return replace(denial, is_routine=is_routine(access, path, self._policy.workspace, self._facts.homes))
