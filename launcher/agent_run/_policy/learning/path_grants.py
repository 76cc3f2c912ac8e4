"""Turns the paths that runs needed into few grants, each of which a launch accepts."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from agent_run._policy import paths
from agent_run._policy.grants import Grant
from agent_run._policy.learning.links import Links
from agent_run._policy.learning.model import Host, Line, Need, Place
from agent_run._policy.learning.path_risks import CREDENTIALS, PathRisks
from agent_run._policy.learning.trees import nearest, outermost, outside
from agent_run._policy.policy import Policy

# A folder stands for what lies in it once this many of its own entries are needed, or of paths at any depth.
MANY_ENTRIES, MANY_PATHS = 5, 20
# It may then hold this many times as much, or any amount once a job has needed a whole crowd of paths.
MAX_GIVEN_PER_NEEDED, CROWD = 20, 50
_ROUTINE = "tools look here by habit, and seldom need it"
_NOT_UTF8 = "a profile cannot hold a name that is not UTF-8, so this opens its whole folder"
_SPELT_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")  # so history spells a byte that is not UTF-8


class PathGrants:
    def __init__(
        self, host: Host, risks: PathRisks, policies: Sequence[Policy], held: Collection[Grant]
    ) -> None:
        self._host, self._risks, self._policies, self._held = host, risks, policies, held
        self._granted: dict[Grant, str] = {}
        self._withheld: dict[Grant, Line] = {}
        self._routine: dict[Grant, Line] = {}
        self._links = Links(host, risks, policies)
        self.notes: list[str] = []

    def add(self, need: Need) -> None:
        typed = need.grant.path or ""
        place = self._host.look(typed)
        kind = {"socket": "socket", "device": "write"}.get(place.kind, need.grant.kind)
        grant = Grant(kind, place.real)
        file = self._host.look(need.path) if need.path else place
        if need.is_real and typed in place.links:
            self._add_link_itself(need)
            return
        if need.is_routine:
            if kind == "read" and place.kind == "file" and not self._risks.refusal(grant):
                self._routine[grant] = Line(grant, need.why, self._warning(grant) or need.warning or _ROUTINE)
                self._links.add_path(typed)
            return
        self._links.add_path(typed)
        if need.warning:
            self._withhold(grant, need.why, need.warning)
        elif place.kind == "missing":
            self._add_missing(grant, need)
        elif kind == "socket" and place.kind != "socket":
            self.notes.append(f"{typed} is no longer a socket, so it is left out")
        elif file != place and not self._is_held(grant) and self._is_dangerous(kind, file):
            self._decide(Grant(kind, file.real), need.why)
        else:
            self._decide(grant, need.why)

    def add_link(self, link: str) -> None:
        self._links.add_link(link)

    def _add_link_itself(self, need: Need) -> None:
        """The run looked at a link or changed it, as `ls -l` does. That is no use of its target."""
        link = need.grant.path or ""
        if need.grant.kind == "write":
            self.add(Need(Grant("write", paths.parent(link)), need.why))
        else:
            self._links.add_link(link)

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
        elif self._host.look(_with_bytes(missing[-1])).kind != "missing":
            self._add_unnameable(folder, path)
        elif grant.kind != "write":
            self.notes.append(f"{path} no longer exists, so it is left out")
        elif self._objection(folder) or self._host.look(folder.path or "").kind != "folder":
            self._withhold(Grant("write", missing[-1]), need.why, "it does not exist")
        else:
            self._decide(folder, f"to make {paths.relative(path, folder.path or '')} in it")

    def _add_unnameable(self, folder: Grant, path: str) -> None:
        why = f"needed to {folder.kind} {paths.relative(path, folder.path or '')} in it"
        trees = {grant.path or "" for grant in self._held if grant.kind in (folder.kind, "write")}
        if nearest(folder.path or "", trees):
            self._decide(folder, why)
        else:
            self._withhold(folder, why, self._warning(folder) or _NOT_UTF8)

    def _is_held(self, grant: Grant) -> bool:
        return grant in self._held or Grant("write", grant.path) in self._held

    def _warning(self, grant: Grant) -> str | None:
        danger = self._risks.danger(grant.kind, grant.path or "")
        return danger or (None if self._is_held(grant) else self._risks.doubt(grant.kind, grant.path or ""))

    def _objection(self, grant: Grant) -> str | None:
        return self._risks.refusal(grant) or self._warning(grant)

    def _decide(self, grant: Grant, why: str) -> None:
        is_settled = grant in self._withheld and self._withheld[grant].warning != _NOT_UTF8
        if grant not in self._granted and not is_settled:
            if warning := self._objection(grant):
                self._withhold(grant, why, warning)
            else:
                self._granted[grant] = why

    def _withhold(self, grant: Grant, why: str, warning: str) -> None:
        if refusal := self._risks.refusal(grant):
            self.notes.append(f"{grant} is left out ({why}), as {refusal}")
        else:
            fix = ". Create it first" if self._host.look(grant.path or "").kind == "missing" else ""
            self._withheld.setdefault(grant, Line(grant, why, warning + fix))

    def lines(self, *, writes_workspace: bool) -> list[Line]:
        workspaces = {policy.workspace for policy in self._policies}
        given = workspaces if len(workspaces) == 1 else set()
        writes = self._folded("write", self._needed("write"), given if writes_workspace else set())
        reads = self._reads({*given, *writes})
        lines = [self._line(Grant("write", path), why) for path, why in sorted(writes.items())]
        lines += [self._line(Grant("read", path), why) for path, why in sorted(reads.items())]
        lines += [Line(grant, why) for grant, why in self._granted.items() if grant.kind == "socket"]
        settled = {*self._granted, *self._withheld}
        routine = [line for grant, line in self._routine.items() if grant not in settled]
        granted = {line.grant for line in lines}
        withheld = [line for grant, line in self._withheld.items() if grant not in granted]
        writable = {path for policy in self._policies for path in (policy.workspace, *policy.writable)}
        writable |= {grant.path or "" for grant in (*self._held, *granted) if grant.kind == "write"}
        spelt = self._links.spell([*lines, *withheld, *routine], given, writable)
        self.notes += self._links.notes
        return spelt

    def _line(self, grant: Grant, why: str) -> Line:
        """A folder that a person gave is kept whatever it holds, but they may not know."""
        held = self._is_held(grant) and self._risks.worst_inside(grant.kind, grant.path or "")
        return Line(grant, f"{why}. Take care: {held}" if held else why)

    def _needed(self, kind: str) -> dict[str, str]:
        return {grant.path or "": why for grant, why in self._granted.items() if grant.kind == kind}

    def _reads(self, given: set[str]) -> dict[str, str]:
        """No tree that holds a home shows its dot files, so those are worked out apart."""
        needed, starts = self._needed("read"), tuple(paths.join(home, ".") for home in self._host.facts.homes)
        dotted = {path: needed.pop(path) for path in list(needed) if path.startswith(starts)}
        given_dotted = {tree for tree in given if tree.startswith(starts)}
        return self._folded("read", needed, given) | self._folded("read", dotted, given_dotted)

    def _folded(self, kind: str, needed: dict[str, str], given: set[str]) -> dict[str, str]:
        """The paths to grant, with the reason for each. What lies in a `given` tree needs no grant."""
        chosen = {path: needed[path] for path in outermost(outside(needed, given))}
        beneath = defaultdict[str, list[str]](list)
        for path in chosen:
            for folder in paths.ancestors(path):
                beneath[folder].append(path)
        folded = set[str]()
        for folder in sorted(beneath, key=len, reverse=True):
            inside = beneath[folder]
            entries = {paths.relative(path, folder).partition("/")[0] for path in inside}
            is_spread = len(entries) > 1 and len(outside(inside, folded)) >= MANY_PATHS
            is_many = len(entries) >= MANY_ENTRIES or is_spread
            if is_many and self._may_fold(Grant(kind, folder), inside, folded):
                folded.add(folder)
                example = paths.relative(min(inside), folder)
                chosen[folder] = f"needed to {kind} {len(inside)} paths in it, such as {example}"
        return {path: chosen[path] for path in outermost(chosen)}

    def _may_fold(self, grant: Grant, needed: list[str], folded: set[str]) -> bool:
        folder = grant.path or ""
        if self._risks.is_wide(folder) or self._objection(grant):
            return False
        contents = self._host.contents(folder)
        # That a run had the folder is no reason to take in a credential that it never touched.
        if contents is None or self._risks.doubt(grant.kind, folder):
            return False
        if len(needed) >= CROWD:
            return True
        return len(outside(contents, folded.union(needed))) <= len(needed) * MAX_GIVEN_PER_NEEDED


def _with_bytes(path: str) -> str:
    return _SPELT_BYTE.sub(lambda spelt: chr(0xDC00 + int(spelt[1], 16)), path)
