"""The namespaces backend's part of the Plan: the run gets a root directory of its own."""

import functools

from msgspec.structs import replace

from agent_run._policy import known_paths, layout, paths, syscalls, system_files
from agent_run._policy.layout import OWN_DIRECTORY
from agent_run._policy.plan import Plan
from agent_run._policy.planner import Planner
from agent_run._policy.policy import Policy
from agent_run._policy.syscalls import ABI_WITH_SCOPES, SCHEDULING_CALLS, Rule, equals
from agent_run._policy.upkeep import plan_upkeep


def namespaces_for(policy: Policy) -> tuple[str, ...]:
    return ("user", "mount", "pid", "ipc", "uts", *(() if policy.has("network") else ("network",)))


@functools.cache
def namespace_rules(*, subprocess: bool) -> tuple[Rule, ...]:
    on_init = [Rule(name, "EPERM", (equals(0, 1),)) for name in ("prlimit64", *SCHEDULING_CALLS)]
    on_init.append(Rule("setpriority", "EPERM", (equals(1, 1),)))
    return (
        *syscalls.common_rules(subprocess=subprocess),
        *on_init,
        Rule("prlimit64", "EPERM", syscalls.SETS_THE_MARKER),
    )


class NamespacesPlanner(Planner):
    name, lacks, reopened = "namespaces", (), ("read",)

    def lay_out(self) -> Plan:
        plan = super().lay_out()
        if not self.facts.second_names:
            return plan
        from agent_run._policy.unkept_guards import with_unkept_guards

        return with_unkept_guards(plan, self.policy, self.facts)

    def cover_shared_places(self) -> None:
        view, facts = self.view, self.facts
        # uid 0 owns /proc/sys and can change modes in /proc, with no capability at all.
        view.put("/proc", "proc-read" if facts.is_root else "proc", "the run's own processes")
        for name in known_paths.ROOT_ONLY_PROC if facts.is_root else ():
            view.put(f"/proc/{name}", "hidden", "the host's kernel state")
        view.put("/dev/pts", "devpts", "the run's own terminals")
        if facts.system_files and facts.system_files.has_message_queues:
            view.put("/dev/mqueue", "mqueue", "the run's own message queues")
        for path, target in known_paths.DEVICE_LINKS.items():
            view.put(path, "link", "a harmless device", target)
        for path in known_paths.SCRATCH:
            view.put(path, "scratch", "a private temp directory")
        for index, home in enumerate(facts.homes):
            view.put(home, "empty" if index else "scratch", layout.PRIVATE_HOME)

    def add_private_directories(self) -> tuple[str, str, str]:
        layout.add_host_links(self.view, (*self.facts.links, *self.policy.links))
        home = self._private(next(iter(self.facts.homes), None), "home")
        if files := self.facts.system_files:
            self._replace_system_files(files, self.facts.kept_home or home)
            self._add_runtime_directory(f"/run/user/{files.who.uid}")
        tmp = self._private("/tmp", "tmp")
        # Clients look for a granted socket, such as PostgreSQL's, by the older name too.
        for path, target in (("/var/run", "/run"), ("/var/lock", "/run/lock"), ("/run/lock", tmp)):
            self.view.put_new(path, "link", "a usual name", target)
        return home, tmp, f"{OWN_DIRECTORY}/gitignore"

    def _replace_system_files(self, files: system_files.SystemFiles, home: str) -> None:
        texts = system_files.replacements(files, home, has_network=self.policy.has("network"))
        for path, text in texts.items():
            if self.view.covering(path).kind == "read":
                own = paths.join(OWN_DIRECTORY, path[1:])
                self.view.put(own, "file", system_files.REPLACED, text)
                self.view.put(path, "link", system_files.REPLACED, own)

    def _add_runtime_directory(self, path: str) -> None:
        """In its usual place, so that a socket that is granted there is found by the variable too."""
        if self.view.covering(path).path == "/":
            self.view.put(path, "scratch", "a private runtime directory")
            if "XDG_RUNTIME_DIR" not in dict(self.policy.env):
                self.variables["XDG_RUNTIME_DIR"] = path

    def _private(self, usual: str | None, name: str) -> str:
        if usual and self.view.covering(usual).kind == "scratch":
            return usual
        self.view.put(spare := f"{OWN_DIRECTORY}/{name}", "scratch", f"the private {name} directory")
        return spare

    def add_guest_socket(self, home: str) -> tuple[str, str]:
        self.view.put(socket := f"{OWN_DIRECTORY}/guest.sock", "guest", "the run's supervisor")
        return socket, f"{OWN_DIRECTORY}/python"

    def warnings(self) -> list[str]:
        if not self.policy.has("network") or self.facts.landlock_abi >= ABI_WITH_SCOPES:
            return super().warnings()
        return [
            "on this kernel the network grant also opens the host's abstract Unix sockets, such as X11's. "
            "Use Linux 6.12 or later with Landlock",
            *super().warnings(),
        ]

    def add_enforcement(self, plan: Plan) -> Plan:
        abi = self.facts.landlock_abi if self.facts.landlock_abi >= syscalls.FIRST_USABLE_ABI else 0
        rules = namespace_rules(subprocess=plan.subprocess)
        plan = replace(plan, upkeep=plan_upkeep(plan.mounts, self.policy, self.facts))
        return replace(plan, namespaces=namespaces_for(self.policy), landlock_abi=abi, syscalls=rules)
