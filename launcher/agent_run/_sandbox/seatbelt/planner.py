"""The seatbelt backend's part of the Plan. `sbpl` then renders it as a profile."""

from msgspec.structs import replace

from agent_run._policy import layout, paths
from agent_run._policy.facts import GUARDS
from agent_run._policy.plan import Plan
from agent_run._policy.planner import Planner
from agent_run._sandbox.seatbelt import variables
from agent_run._sandbox.seatbelt.macos_paths import DATA_VOLUME, MACOS
from agent_run.errors import PolicyError, Unenforceable


class SeatbeltPlanner(Planner):
    name, lacks, known = "seatbelt", ("private-tmp", "hidden-processes", "private-loopback"), MACOS

    def compile(self) -> Plan:
        if self.policy.trace:
            raise Unenforceable(
                "--trace needs Linux, as macOS does not show a launcher the calls of a run. Leave it out, "
                "and ask about a path with: agent-ctl why PATH"
            )
        return super().compile()

    def cover_shared_places(self) -> None:
        self.view.put(DATA_VOLUME, "empty", "a second path to the host's files")
        super().cover_shared_places()

    def protect(self) -> list[str]:
        # Each command starts as a program of the launcher's, which is already confined.
        for code in sorted(self.facts.launcher, key=lambda code: code.path):
            if not self.view.shows(code.path):
                self.view.put(code.path, "read", code.why)
        return super().protect()

    def add_private_directories(self) -> tuple[str, str, str]:
        directories = super().add_private_directories()
        for code in self.facts.launcher:
            if not self.view.shows(code.path):
                why = self.view.covering(code.path).why
                raise PolicyError(
                    f"on macOS a run must read the launcher's code in {code.path}, which is closed "
                    f"({why}). Install agent-run elsewhere, or use a narrower --hide"
                )
        to_launcher = (link for code in self.facts.launcher for link in code.links)
        layout.add_host_links(self.view, (*self.facts.links, *self.policy.links, *to_launcher))
        return directories

    def add_enforcement(self, plan: Plan) -> Plan:
        given = dict(self.policy.env)
        wanted = variables.for_plan(plan, self.facts.certificates)
        defaults = {name: value for name, value in wanted.items() if name not in given}
        plan = replace(plan, variables=defaults | plan.variables)
        if listed := self._listed_for_bun(plan.cwd):
            places = ", ".join(listed)
            cost = f"Bun lists each directory above its own, so this run can see the names in {places}"
            return replace(plan, listed=listed, warnings=(*plan.warnings, cost))
        return plan

    def _listed_for_bun(self, cwd: str) -> tuple[str, ...]:
        """To Seatbelt, opening a directory and listing it are one operation."""
        if not self.facts.uses_bun:
            return ()
        guarded = [guard.path for kind in GUARDS for guard in getattr(self.facts, kind)]
        closed = (path for path in paths.ancestors(cwd) if path != "/" and not self.view.shows(path))
        return tuple(sorted(path for path in closed if not paths.within_any(path, guarded)))
