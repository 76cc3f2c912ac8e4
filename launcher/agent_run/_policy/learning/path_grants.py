"""Turns the paths that runs needed into few grants, each of which a launch accepts."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from agent_run._policy import paths
from agent_run._policy.grants import Grant
from agent_run._policy.learning.model import Host, Line, Need, Place
from agent_run._policy.learning.path_risks import CREDENTIALS, PathRisks
from agent_run._policy.policy import Policy

# A folder stands for what lies in it once this many of its own entries are needed, or of paths at any depth.
MANY_ENTRIES, MANY_PATHS = 5, 20
# It may then hold this many times as much, or any amount once a job has needed a whole crowd of paths.
MAX_GIVEN_PER_NEEDED, CROWD = 20, 50
_ROUTINE = "tools look here by habit, and seldom need it"


class PathGrants:
    def __init__(
        self, host: Host, risks: PathRisks, policies: Sequence[Policy], held: Collection[Grant]
    ) -> None:
        self._host, self._risks, self._policies, self._held = host, risks, policies, held
        self._granted: dict[Grant, str] = {}
        self._withheld: dict[Grant, Line] = {}
        self._routine: dict[Grant, Line] = {}
        self._spellings: set[str] = set()  # the granted paths, with any links that runs reached them by
        self.notes: list[str] = []

    def add(self, need: Need) -> None:
        typed = need.grant.path or ""
        place = self._host.look(typed)
        kind = {"socket": "socket", "device": "write"}.get(place.kind, need.grant.kind)
        grant = Grant(kind, place.real)
        file = self._host.look(need.path) if need.path else place
        if need.is_routine:
            if kind == "read" and place.kind == "file" and not self._risks.refusal(grant):
                self._routine[grant] = Line(grant, need.why, self._warning(grant) or need.warning or _ROUTINE)
        elif need.warning:
            self._withhold(grant, need.why, need.warning)
        elif place.kind == "missing":
            self._add_missing(grant, need)
        elif kind == "socket" and place.kind != "socket":
            self.notes.append(f"{typed} is no longer a socket, so it is left out")
        elif file != place and not self._is_held(grant) and self._is_dangerous(kind, file):
            self._decide(Grant(kind, file.real), need.why)
        elif self._decide(grant, need.why):
            self._spellings.add(typed if place.links else self._as_launched(typed))

    def _is_dangerous(self, kind: str, file: Place) -> bool:
        """A job may make a key of its own."""
        danger = self._risks.danger(kind, file.real)
        return danger is not None and (danger, file.kind) != (CREDENTIALS, "missing")

    def _add_missing(self, grant: Grant, need: Need) -> None:
        """A grant must name something that exists."""
        path = grant.path or ""
        missing = [step for step in (path, *paths.ancestors(path)) if self._host.look(step).kind == "missing"]
        folder = Grant(grant.kind, paths.parent(missing[-1]))
        if self._risks.danger(grant.kind, path):
            self._decide(grant, need.why)
        elif "\\x" in paths.basename(missing[-1]):  # so history spells a byte that is not UTF-8
            self._decide(folder, f"a profile cannot name {paths.relative(path, folder.path or '')} in it")
        elif grant.kind != "write":
            self.notes.append(f"{path} no longer exists, so it is left out")
        elif self._objection(folder) or self._host.look(folder.path or "").kind != "folder":
            self._withhold(Grant("write", missing[-1]), need.why, "it does not exist")
        else:
            self._decide(folder, f"to make {paths.relative(path, folder.path or '')} in it")

    def _is_held(self, grant: Grant) -> bool:
        return grant in self._held or Grant("write", grant.path) in self._held

    def _warning(self, grant: Grant) -> str | None:
        danger = self._risks.danger(grant.kind, grant.path or "")
        return danger or (None if self._is_held(grant) else self._risks.doubt(grant.kind, grant.path or ""))

    def _objection(self, grant: Grant) -> str | None:
        return self._risks.refusal(grant) or self._warning(grant)

    def _decide(self, grant: Grant, why: str) -> bool:
        """Returns whether it is granted."""
        if grant not in self._granted and grant not in self._withheld:
            if warning := self._objection(grant):
                self._withhold(grant, why, warning)
            else:
                self._granted[grant] = why
        return grant in self._granted

    def _withhold(self, grant: Grant, why: str, warning: str) -> None:
        if refusal := self._risks.refusal(grant):
            self.notes.append(f"{grant} is left out ({why}), as {refusal}")
        else:
            fix = ". Create it first" if self._host.look(grant.path or "").kind == "missing" else ""
            self._withheld.setdefault(grant, Line(grant, why, warning + fix))

    def lines(self, *, writes_workspace: bool) -> list[Line]:
        workspaces = {policy.workspace for policy in self._policies}
        given = workspaces if len(workspaces) == 1 else set()
        writes = self._folded("write", given if writes_workspace else set())
        reads = self._folded("read", {*given, *writes})
        lines = [Line(Grant("write", path), why) for path, why in sorted(writes.items())]
        lines += [Line(Grant("read", path), why) for path, why in sorted(reads.items())]
        lines += [Line(grant, why) for grant, why in self._granted.items() if grant.kind == "socket"]
        settled = {*self._granted, *self._withheld}
        routine = [line for grant, line in self._routine.items() if grant not in settled]
        return [*self._through_links(lines, given), *self._withheld.values(), *routine]

    def _folded(self, kind: str, given: set[str]) -> dict[str, str]:
        """The paths to grant, with the reason for each. What lies in a `given` tree needs no grant."""
        needed = {grant.path or "": why for grant, why in self._granted.items() if grant.kind == kind}
        chosen = {path: needed[path] for path in _outermost(_outside(needed, given))}
        beneath = defaultdict[str, list[str]](list)
        for path in chosen:
            for folder in paths.ancestors(path):
                beneath[folder].append(path)
        folded = set[str]()
        for folder in sorted(beneath, key=len, reverse=True):
            inside = beneath[folder]
            entries = {paths.relative(path, folder).partition("/")[0] for path in inside}
            is_spread = len(entries) > 1 and len(_outside(inside, folded)) >= MANY_PATHS
            is_many = len(entries) >= MANY_ENTRIES or is_spread
            if is_many and self._may_fold(Grant(kind, folder), inside, folded):
                folded.add(folder)
                example = paths.relative(min(inside), folder)
                chosen[folder] = f"needed to {kind} {len(inside)} paths in it, such as {example}"
        return {path: chosen[path] for path in _outermost(chosen)}

    def _may_fold(self, grant: Grant, needed: list[str], folded: set[str]) -> bool:
        folder = grant.path or ""
        if self._risks.is_wide(folder) or self._objection(grant):
            return False
        if len(needed) >= CROWD:
            return True
        contents = self._host.contents(folder)
        if contents is None or self._risks.doubt(grant.kind, folder):
            return False
        return len(_outside(contents, folded.union(needed))) <= len(needed) * MAX_GIVEN_PER_NEEDED

    def _as_launched(self, real: str) -> str:
        """The path by way of the links that a run's grant was given through."""
        for link in (link for policy in self._policies for link in reversed(policy.links)):
            if paths.within(real, target := self._host.look(link.path).real):
                real = link.path + real[len(target) :]
        return real

    def _through_links(self, lines: list[Line], given: set[str]) -> list[Line]:
        """A run finds a link outside its trees only if a grant leads through it.

        A link that a run could have made is never named: it could be pointed elsewhere later.
        """
        by_path = {line.grant.path or "": line for line in lines}
        plantable = {path for policy in self._policies for path in (policy.workspace, *policy.writable)}
        plantable |= {grant.path or "" for grant in (*self._held, *self._granted) if grant.kind == "write"}
        plantable |= {path for path, line in by_path.items() if line.grant.kind == "write"}
        spelt: dict[Grant, Line] = {}
        replaced = set()
        for typed in sorted(self._spellings):
            place = self._host.look(typed)
            tree = next(
                (path for path in (place.real, *paths.ancestors(place.real)) if path in by_path), None
            )
            if tree is None or not _outside(place.links, {*by_path, *given}):
                continue
            if any(paths.within_any(link, plantable) for link in place.links):
                self.notes.append(
                    f"{typed} leads through a link that a run could have made. Use {place.real}"
                )
                continue
            while paths.within(self._host.look(paths.parent(typed)).real, tree) and typed != "/":
                typed = paths.parent(typed)
            grant = Grant(by_path[tree].grant.kind, typed)
            real = self._host.look(typed).real
            if not self._risks.refusal(grant):
                spelt[grant] = Line(grant, f"{by_path[tree].why}. It leads to {real}")
                replaced.add(real)
        return [*(line for line in lines if line.grant.path not in replaced), *spelt.values()]


def _outside(candidates: Iterable[str], trees: set[str]) -> list[str]:
    return [path for path in candidates if path not in trees and trees.isdisjoint(paths.ancestors(path))]


def _outermost(candidates: Iterable[str]) -> list[str]:
    found = set(candidates)
    return [path for path in sorted(found) if found.isdisjoint(paths.ancestors(path))]
