"""Compiles a Policy and the facts about a host into a Plan."""

from msgspec.structs import replace

from agent_run._policy import git_files, git_layout, layout, paths
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.known_paths import LINUX
from agent_run._policy.mount_tree import Mount, MountTree
from agent_run._policy.plan import Plan, check_protections, missing_protections
from agent_run._policy.policy import Policy
from agent_run.errors import PolicyError, Unenforceable


class Planner:
    """A run sees nothing, then what is allowed, less what is guarded.

    Each backend has a subclass. The steps here suit one that shares the host's file system.
    """

    name: str
    lacks: tuple[str, ...]  # secondary protections
    can_serve_tmp = False  # whether --private-tmp has an effect
    known = LINUX
    reopened: tuple[str, ...] = ("read", "empty")  # a closed directory cannot stay so inside a writable one

    def __init__(self, policy: Policy, facts: Facts, *, is_sandbox: bool = False) -> None:
        self.policy, self.facts, self.is_sandbox = policy, facts, is_sandbox
        self.view = MountTree([Mount("/", "empty", "not granted")])
        self.variables: dict[str, str] = {}

    def compile(self) -> Plan:
        plan = self.lay_out()
        self._check(plan.warnings)
        notes = (*self.facts.notes, *git_files.notes(self.view, self.policy, self.facts))
        return self.add_enforcement(replace(plan, warnings=(*plan.warnings, *notes)))

    def lay_out(self) -> Plan:
        """The Plan as far as every backend has it."""
        policy, facts, view = self.policy, self.facts, self.view
        layout.refuse_dangerous_grants(policy, facts)
        self._add_allowed()
        git_files.show_what_git_needs(view, facts)
        fixed = self.protect()
        hidden = layout.hide(view, policy, facts, self.can_hide)
        if paths.within_any(policy.cwd, [guarded.path for guarded in facts.hidden]):
            raise PolicyError(f"--hide covers the working directory {policy.cwd}. Use a narrower pattern")
        fixed += [path for guarded in (*hidden, *facts.state) for path in layout.route(guarded)]
        cwd = policy.cwd if view.shows(policy.cwd) else policy.workspace
        home, tmp, ignore_file = self.add_private_directories()
        # A secret that the backend cannot hide should at least stay out of commits.
        exposed = [g for g in facts.secrets if g.is_secondary and view.shows(g.path)]
        named = set(policy.readable)
        ignored = hidden + [g for g in exposed if g.path not in named]
        layout.furnish_home(view, home, facts)
        self.variables |= git_files.variables(facts)
        own_settings = git_layout.settings(view, facts)
        if policy.routes:
            from agent_run._policy import github

            facts = github.with_rewrites_adapted(facts, policy.routes)
        git_files.add_settings(view, home, ignore_file, policy.workspace, facts, ignored, own_settings)
        guest_socket, guest_modules = self.add_guest_socket(home)
        # With no __init__.py beside the module, a whole installation of agent-run goes before it.
        view.put_new(f"{guest_modules}/agent_run/guest.py", "file", layout.GUEST_MODULE, facts.guest_module)
        hosts = tuple(policy.targets("host"))
        if policy.routes:
            self.variables |= github.add_gh_files(view, policy.routes, guest_socket)
            hosts += github.storage_hosts(policy.routes)
        in_kept_home: tuple[Mount, ...] = ()
        if facts.kept_home or policy.home_files:
            home, in_kept_home = self._set_up_home(home, guest_modules, cwd)
        self._make_git_work(fixed)
        network = policy.has("network")
        return Plan(
            isolation=self.name,
            network=network,
            subprocess=policy.has("subprocess"),
            mounts=view.finish(() if "protected-paths" in self.lacks else fixed),
            cwd=cwd,
            home=home,
            tmp=tmp,
            cgroup=facts.cgroup_problem is None,
            limits=policy.limits,
            missing=missing_protections(self.lacks, facts.cgroup_problem),
            warnings=tuple(self.warnings()),
            proxy=policy.has_proxy,
            hosts=() if network else hosts,
            forwarded=tuple(policy.forwarded),
            published=() if network else policy.publish,
            guest_socket=guest_socket,
            guest_modules=guest_modules,
            variables=self.variables,
            in_kept_home=in_kept_home,
        )

    def _make_git_work(self, fixed: list[str]) -> None:
        can_protect = "protected-paths" not in self.lacks
        if can_protect:
            git_layout.keep_worktree_records(self.view, self.facts)
        if can_protect and not self.facts.scratch:
            git_layout.add_private_copies(self.view, self.policy, self.facts)
        guarded = self.view if can_protect else git_layout.as_if_protected(self.view, self.policy, self.facts)
        git_layout.add_wrapper(self.view, guarded, self.facts, fixed if can_protect else ())

    def _set_up_home(self, throwaway: str, own_directory: str, cwd: str) -> tuple[str, tuple[Mount, ...]]:
        """Returns the run's $HOME, and what to add to it if it is a kept one."""
        from agent_run._policy import homes

        home = self.facts.kept_home or throwaway
        files = homes.first_files(self.policy, home, cwd)
        if not self.facts.kept_home:
            for file in files:
                self.view.put_new(paths.join(home, file.path), "file", file.why, file.content)
            return home, ()
        links = homes.links_to_allowed(self.view, self.facts)
        self.view.put(home, "write", "the kept home")
        self.variables |= git_files.include_in_kept_home(self.view, throwaway, own_directory)
        return home, (*links, *files)

    def _add_allowed(self) -> None:
        for path in self.facts.system:
            self.view.put(path, "read", "the system")
        for path in self.known.devices:
            self.view.put(path, "device", "a harmless device")
        self.cover_shared_places()
        layout.add_grants(self.view, self.policy, self.facts, self.reopened)
        git_layout.add_outer_repository(self.view, self.policy, self.facts)
        for path in self.facts.toolchains:
            if not self.view.shows(path):
                self.view.put(path, "read", "a toolchain")

    def _check(self, warnings: tuple[str, ...]) -> None:
        policy = self.policy
        check_protections(policy, self.name, self.lacks, self.facts.cgroup_problem)
        if policy.strict and warnings:
            raise Unenforceable(f"--strict refuses this launch: {warnings[0]}")
        if policy.publish and "private-loopback" in self.lacks and not policy.has("network"):
            raise Unenforceable(
                f"--publish needs a private loopback, which the {self.name} backend lacks. With --grant "
                "network, a server in the run is on the host's loopback"
            )
        for port in set(policy.publish) & set(policy.forwarded):
            raise PolicyError(f"port {port} cannot be both published and the host's. Remove one of the two")

    def cover_shared_places(self) -> None:
        """Keep the run out of the host's temp directories and homes."""
        for path in self.known.scratch:
            self.view.put(path, "empty", "shared with the host; the run has $TMPDIR")
        for home in self.facts.homes:
            self.view.put(home, "empty", "the home directory; the run has a $HOME of its own")

    def protect(self) -> list[str]:
        """Make what the host executes read-only. Returns the paths that must stay where they are."""
        return layout.protect(self.view, self.policy, self.facts)

    def can_hide(self, guarded: Guarded) -> bool:
        return True

    def add_private_directories(self) -> tuple[str, str, str]:
        """Returns the run's home, its temp directory, and the place for git's ignore file."""
        home, tmp = layout.add_scratch(self.view, self.facts)
        return home, tmp, f"{home}/.agent-run-gitignore"

    def add_guest_socket(self, home: str) -> tuple[str, str]:
        """Returns its path, and the directory for the module that talks to it."""
        self.view.put(socket := f"{self.facts.scratch}/guest.sock", "socket", "the run's supervisor")
        return socket, f"{home}/.agent-run-python"

    def warnings(self) -> list[str]:
        exposed = (path for path in self.facts.import_path if paths.within_any(path, self.policy.writable))
        return [
            *self.facts.warnings,
            *(
                f"PYTHONPATH makes agent-run itself load code from {path}, which this run can write. "
                "Unset it, and give it to the command alone with --env PYTHONPATH=..."
                for path in exposed
            ),
        ]

    def add_enforcement(self, plan: Plan) -> Plan:
        """Fill in the backend's own fields of the Plan."""
        return plan
