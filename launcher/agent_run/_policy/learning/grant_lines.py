"""Decides, for all that some runs needed or held, whether it is granted, withheld or unused."""

import itertools
from collections.abc import Iterator, Sequence

from agent_run._policy import paths
from agent_run._policy.grants import Grant
from agent_run._policy.learning.evidence import NETWORK, WORKSPACE_RW, Evidence
from agent_run._policy.learning.host_grants import NO_HOST, REFUSED, host_warning, rule_of, without_covered
from agent_run._policy.learning.model import Host, Line, Need, PastRun
from agent_run._policy.learning.path_grants import PathGrants
from agent_run._policy.learning.path_risks import PROTECTED, PathRisks

_ORDER = ("workspace_rw", "subprocess", "delegate", "secret", "network", "ask", "host")


class GrantLines:
    def __init__(self, runs: Sequence[PastRun], host: Host) -> None:
        evidence, policies = [Evidence(run) for run in runs], [run.policy for run in runs]
        self._host, self._risks = host, PathRisks(host, policies)
        self._held = dict.fromkeys(grant for one in evidence for grant in one.held)
        answers = [answer for one in evidence for answer in one.answers]
        self._answers = list(itertools.dropwhile(lambda answer: answer[1], answers))  # from the first refusal
        self._paths = PathGrants(host, self._risks, policies, self._held)
        self._others: dict[Grant, Line] = {}
        self.notes = [note for one in evidence for note in one.notes]
        needs = dict.fromkeys((need, one.policy.workspace) for one in evidence for need in one.needs)
        for need, workspace in needs:
            self._add(need, workspace)
        links = {link for one in evidence for link in one.links}
        for link in links:
            self._paths.add_link(link)
        ways_out = (
            line for line in self._others.values() if line.grant.kind in ("host", "network", "secret")
        )
        if any(one.may_want_hosts() for one in evidence) and all(line.warning for line in ways_out):
            why = "reaches nothing, but starts the proxy, so that the next round can learn the job's hosts"
            self._others[NO_HOST] = Line(NO_HOST, why)
        others = sorted(self._uncovered(), key=lambda line: (_ORDER.index(line.grant.kind), str(line.grant)))
        lines = [*others, *self._paths.lines(writes_workspace=WORKSPACE_RW in self._others)]
        self.notes += self._paths.notes
        self.granted = [line for line in lines if not line.warning]
        self.withheld = [line for line in lines if line.warning]
        self.refused = [line.grant.target or "" for line in lines if line.warning == REFUSED]
        needed = [*(need.grant for need, _ in needs), *(Grant("read", link) for link in links)]
        self.unused = list(self._left_out(needed, lines))

    def _add(self, need: Need, workspace: str) -> None:
        grant = need.grant
        if grant.path:
            self._paths.add(need)
        elif need.is_routine:
            return
        elif grant == WORKSPACE_RW and need.path and self._is_guarded(need.path):
            self._paths.add(Need(Grant("write", need.path), need.why))
        elif grant == WORKSPACE_RW and (refusal := self._risks.refusal(Grant("write", workspace))):
            self.notes.append(f"workspace_rw is left out ({need.why}), as {refusal}")
        elif grant not in self._others:
            self._others[grant] = Line(grant, need.why, self._warning(grant))

    def _warning(self, grant: Grant) -> str | None:
        if grant == NETWORK and grant not in self._held:
            return "this opens every host"
        if grant.kind != "host":
            return None
        return host_warning(grant, self._answers, was_granted=grant in self._held)

    def _is_guarded(self, path: str) -> bool:
        """Whether to write it takes more than workspace_rw, or should."""
        place = self._host.look(path)
        guard = self._risks.guard("write", place.real)
        return guard == PROTECTED or (guard is not None and place.kind != "missing")

    def _uncovered(self) -> list[Line]:
        named = [grant for grant, line in self._others.items() if grant.kind == "host" and not line.warning]
        covered = set(named) - set(without_covered(named))
        return [line for grant, line in self._others.items() if grant not in covered]

    def _left_out(self, needed: Sequence[Grant], lines: Sequence[Line]) -> Iterator[Line]:
        """What the runs held, and the profile does not name."""
        grants = [line.grant for line in lines]
        named = {*grants, *(Grant(one.kind, self._host.look(one.path).real) for one in grants if one.path)}
        touched = {
            Grant(one.kind, tree)
            for one in needed
            if one.path
            for tree in (one.path, *paths.ancestors(one.path))
        }
        reached = [rule_of(one) for one in set(needed) if one.kind == "host"]
        for grant in (grant for grant in self._held if grant not in named and grant != NO_HOST):
            if grant.kind == "host":
                is_used = any(map(rule_of(grant).covers, reached))
            else:
                is_used = grant in touched or (grant.kind == "ask" and bool(reached))
            why = "replaced by the lines above" if is_used else "unused"
            if not is_used and grant.kind == "write" and Grant("read", grant.path) in touched:
                why = "unused for writing"
            if not grant.path:
                yield Line(grant, why)
            elif not self._risks.refusal(grant):
                yield Line(grant, why, self._risks.danger(grant.kind, grant.path))
