"""Decides, for all that some runs needed or held, whether it is granted, withheld or unused."""

from collections.abc import Iterator, Sequence

from agent_run._policy import hosts, paths
from agent_run._policy.grants import Grant
from agent_run._policy.learning.evidence import NETWORK, WORKSPACE_RW, Evidence
from agent_run._policy.learning.host_risks import host_warning
from agent_run._policy.learning.model import Host, Line, Need, PastRun
from agent_run._policy.learning.path_grants import PathGrants
from agent_run._policy.learning.path_risks import PathRisks

_ORDER = ("workspace_rw", "subprocess", "delegate", "secret", "network", "ask", "host")


class GrantLines:
    def __init__(self, runs: Sequence[PastRun], host: Host) -> None:
        evidence, policies = [Evidence(run) for run in runs], [run.policy for run in runs]
        self._host, self._risks = host, PathRisks(host, policies)
        self._held = dict.fromkeys(grant for one in evidence for grant in one.held)
        self._refused = {grant for one in evidence for grant in one.refused}
        self._paths = PathGrants(host, self._risks, policies, self._held)
        self._others: dict[Grant, Line] = {}
        self.notes = [note for one in evidence for note in one.notes]
        needs = dict.fromkeys((need, one.policy.workspace) for one in evidence for need in one.needs)
        for need, workspace in needs:
            self._add(need, workspace)
        others = sorted(self._uncovered(), key=lambda line: (_ORDER.index(line.grant.kind), str(line.grant)))
        lines = [*others, *self._paths.lines(writes_workspace=WORKSPACE_RW in self._others)]
        self.notes += self._paths.notes
        self.granted = [line for line in lines if not line.warning]
        self.withheld = [line for line in lines if line.warning]
        self.unused = list(self._left_out([need.grant for need, _ in needs], lines))

    def _add(self, need: Need, workspace: str) -> None:
        grant = need.grant
        file = self._host.look(need.path).real if need.path else None
        if grant.path:
            self._paths.add(need)
        elif need.is_routine:
            return
        elif grant == WORKSPACE_RW and file and self._risks.guard("write", file):
            self._paths.add(Need(Grant("write", file), need.why))  # which workspace_rw would not open
        elif grant == WORKSPACE_RW and (refusal := self._risks.refusal(Grant("write", workspace))):
            self.notes.append(f"workspace_rw is left out ({need.why}), as {refusal}")
        elif grant not in self._others:
            self._others[grant] = Line(grant, need.why, self._warning(grant))

    def _warning(self, grant: Grant) -> str | None:
        if grant == NETWORK and grant not in self._held:
            return "this opens every host. To learn which are needed, trace it with --grant network:@ask"
        if grant.kind != "host":
            return None
        if any(_covers(grant, other) or _covers(other, grant) for other in self._refused):
            return "a person refused this host"
        return host_warning(grant.target or "", was_granted=grant in self._held)

    def _uncovered(self) -> list[Line]:
        """Without the hosts that another line allows already."""
        granted = [line.grant for line in self._others.values() if not line.warning]
        # Only a pattern, or a host without its port, can cover another.
        wide = [grant for grant in granted if grant.kind == "host" and not _rule(grant).port]
        return [
            line
            for grant, line in self._others.items()
            if line.warning or not any(other != grant and _covers(other, grant) for other in wide)
        ]

    def _left_out(self, needed: Sequence[Grant], lines: Sequence[Line]) -> Iterator[Line]:
        """What the runs held, and the profile does not name."""
        named = {
            Grant(line.grant.kind, self._host.look(line.grant.path).real) for line in lines if line.grant.path
        }
        named |= {line.grant for line in lines}
        for grant in (grant for grant in self._held if grant not in named):
            if grant.path:
                is_used = any(paths.within(one.path or "", grant.path) for one in needed if one.path)
                is_read_only = grant.kind == "write" and not any(
                    one.kind == "write" and paths.within(one.path or "", grant.path) for one in needed
                )
            else:
                is_used = any(
                    _covers(grant, one) or (grant.kind, one.kind) == ("ask", "host") for one in needed
                )
                is_read_only = False
            if not is_used:
                why = "unused"
            else:
                why = "unused for writing" if is_read_only else "replaced by the lines above"
            warning = grant.path and self._risks.danger(grant.kind, grant.path)
            if not (grant.path and self._risks.refusal(grant)):
                yield Line(grant, why, warning or None)


def _rule(grant: Grant) -> hosts.Rule:
    return hosts.parse_rule(grant.target or "")


def _covers(grant: Grant, other: Grant) -> bool:
    return grant.kind == other.kind == "host" and _rule(grant).covers(_rule(other))
