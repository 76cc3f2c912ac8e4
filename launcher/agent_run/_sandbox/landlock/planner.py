"""The landlock backend's part of the Plan. Landlock can allow a tree, but cannot deny beneath it.

A read-only tree with something hidden in it is allowed entry by entry. A writable one cannot be, since new
files must work there too.
"""

from msgspec.structs import replace

from agent_run._policy import layout, paths
from agent_run._policy.environment import home_for_java_tools
from agent_run._policy.facts import SCRATCHES, STATE, Guarded
from agent_run._policy.mount_tree import Mount
from agent_run._policy.plan import CLOSED_TMP, Plan
from agent_run._policy.planner import Planner
from agent_run._policy.secret_names import is_env_file
from agent_run._policy.syscalls import ABI_WITH_IOCTL_DEV
from agent_run._sandbox.landlock import syscalls
from agent_run.errors import Unenforceable

_OTHERWISE = "or allow user namespaces (see: agent-ctl doctor)"
_HOW_TO_MOVE = {STATE: "Set AGENT_RUN_HOME elsewhere, make", SCRATCHES: "Make"}
# Short, as they count toward the length of a socket's path.
_STAND_INS = {"/tmp": "t", "/var/tmp": "vt", "/dev/shm": "shm"}
_BLANK = "what a hidden env file reads as"


class LandlockPlanner(Planner):
    name, can_serve_tmp = "landlock", True
    lacks: tuple[str, ...] = ("protected-paths", "workspace-secrets", "private-tmp", "hidden-processes")

    def cover_shared_places(self) -> None:
        self.view.put("/proc", "proc-read", "the host's processes, without their memory or environment")
        super().cover_shared_places()
        for path in () if self.policy.private_tmp else _STAND_INS:
            self.view.put(path, "empty", CLOSED_TMP)

    def protect(self) -> list[str]:
        """Nothing can be kept read-only here, so refuse the launches that depend on that."""
        view, policy = self.view, self.policy
        for guarded in self.facts.hidden:
            if view.shows(guarded.path):
                raise Unenforceable(
                    f"--hide matches {guarded.path}, and the landlock backend cannot hide it inside the "
                    f"allowed {view.covering(guarded.path).path}. Move it out, {_OTHERWISE}"
                )
        for link in (link for guarded in self.facts.state for link in guarded.links):
            if view.covering(link.path).kind == "write":
                raise Unenforceable(
                    f"the launcher's state is reached through the link {link.path}, which this run could "
                    f"replace under the landlock backend. Set AGENT_RUN_HOME to its real path, {_OTHERWISE}"
                )
        for path in policy.profile_files if policy.on_stop or policy.routes else ():
            if paths.within_any(path, policy.writable):
                raise Unenforceable(
                    f"this run could change {path}, and so where its secrets go or what --on-stop runs next "
                    "time, as the landlock backend lacks protected-paths. Move the profile elsewhere"
                )
        return []

    def can_hide(self, guarded: Guarded) -> bool:
        """False for a secondary protection. Anything else that would stay open refuses the launch."""
        tree = self.view.covering(guarded.path)
        if tree.kind != "write":
            return True
        if guarded.is_secondary:
            return self.policy.private_tmp and _is_loaded(guarded)  # against accidents only, so still lacking
        raise Unenforceable(
            f"{guarded.path} is {guarded.why}, and the landlock backend cannot hide it inside the writable "
            f"{tree.path}. {_HOW_TO_MOVE.get(guarded.why, 'Move it out, make')} less writable, {_OTHERWISE}"
        )

    def add_private_directories(self) -> tuple[str, str, str]:
        self.view.put(f"{self.facts.scratch}/shm", "scratch", "private semaphores and shared memory")
        self.view.put(runtime := f"{self.facts.scratch}/run", "scratch", "a private runtime directory")
        home, tmp, ignore_file = super().add_private_directories()
        places = {"XDG_RUNTIME_DIR": runtime} | home_for_java_tools(self.facts.kept_home or home)
        self.variables |= {name: places[name] for name in places if name not in dict(self.policy.env)}
        if self.policy.private_tmp:
            self._serve_shared_places()
        return home, tmp, ignore_file

    def _serve_shared_places(self) -> None:
        """Landlock keeps the host's closed, and init leads their names elsewhere. A grant of one wins."""
        served = [path for path in _STAND_INS if self.view.covering(path).kind == "empty"]
        for path in served:
            self.view.put(own := f"{self.facts.scratch}/{_STAND_INS[path]}", "scratch", f"the private {path}")
            self.view.put(path, "empty", "a private temp directory", source=own)
        links = (*self.facts.links, *self.policy.links)
        layout.add_host_links(self.view, (link for link in links if paths.within_any(link.path, served)))
        if "/tmp" in served:
            self.lacks = tuple(name for name in self.lacks if name != "private-tmp")

    def _mask_env_files(self, plan: Plan) -> Plan:
        """Git's settings already have these as hidden files, so it will not commit one as empty."""
        loaded: dict[str, set[str]] = {}  # and the links to each that the run could replace
        for secret in filter(_is_loaded, self.facts.secrets):
            links = (link.path for link in secret.links if self.view.covering(link.path).kind == "write")
            loaded.setdefault(secret.path, set()).update(links)
        folder = f"{self.facts.scratch}/blank"
        mounts = []
        for mount in plan.mounts:
            if mount.path in loaded and mount.kind == "empty":
                is_open = self.view.covering(paths.parent(mount.path)).kind == "write"
                mount = replace(mount, kind="masked" if is_open else "empty", source=f"{folder}/file")
                mount = replace(mount, pins=tuple(sorted(loaded[mount.path])))
            mounts.append(mount)
        if mounts != list(plan.mounts):
            mounts += [Mount(folder, "read", _BLANK), Mount(f"{folder}/file", "file", _BLANK)]
        return replace(plan, mounts=tuple(mounts))

    def warnings(self) -> list[str]:
        routes = (path for code in self.facts.launcher for path in layout.route(code))
        exposed = next((path for path in routes if paths.within_any(path, self.policy.writable)), None)
        found = []
        if exposed:
            found.append(
                f"this run can change the launcher's own code in {exposed}, as the landlock backend lacks "
                "protected-paths. Install agent-run outside the workspace, for example with pipx"
            )
        if self.facts.kept_home and self.facts.landlock_abi < ABI_WITH_IOCTL_DEV:
            found.append(
                "on this kernel a run can hard-link a file that it may write into its kept home, and later "
                f"runs with that home can then change the file. Use Linux 6.10 or later, {_OTHERWISE}"
            )
        return [*found, *super().warnings()]

    def add_enforcement(self, plan: Plan) -> Plan:
        plan = self._mask_env_files(plan) if self.policy.private_tmp else plan
        abi, listed = self.facts.landlock_abi, self._listed_by_init(plan)
        shared = self.is_sandbox or bool(self.policy.health_cmd)
        proxied = plan.proxy and not plan.network
        brokered = syscalls.to_broker(
            abi, is_sandbox=shared, has_listed=bool(listed), has_network=plan.network, is_proxied=proxied
        )
        brokered += ("paths",) if self.policy.private_tmp else ()
        rules = syscalls.rules(self.facts.machine, brokered, subprocess=plan.subprocess)
        return replace(plan, landlock_abi=abi, syscalls=rules, brokered=brokered, listed=listed)

    def _listed_by_init(self, plan: Plan) -> tuple[str, ...]:
        """Readable directories that get no rule, because the right to list one extends to all beneath it."""
        public = {secret.path for secret in self.facts.secrets if secret.is_name_public}
        closed = [mount.path for mount in plan.mounts if mount.kind == "empty" and mount.path not in public]
        above = {path for end in closed for path in paths.ancestors(end) if self.view.shows(path)}
        return tuple(sorted({*above, *self.facts.entries}))


def _is_loaded(secret: Guarded) -> bool:
    """Whether it is an env file that git does not track, and so may look empty."""
    is_named_so = any(is_env_file(paths.basename(path)) for path in layout.route(secret))
    return secret.is_secondary and secret.as_empty and is_named_so
