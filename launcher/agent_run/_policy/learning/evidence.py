"""Reads from a run's events what it used, what it was denied, and what cannot be told."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from agent_run._policy import hosts, paths
from agent_run._policy.expected_denials import is_expected
from agent_run._policy.grants import Grant, parse_grants
from agent_run._policy.learning.host_grants import NO_HOST, is_refused, rule_of
from agent_run._policy.learning.model import Need, PastRun
from agent_run._policy.learning.path_risks import CREDENTIALS, PROTECTED
from agent_run._text import shorten
from agent_run.errors import PolicyError

EVENT_TYPES = ("launched", "denied", "connected", "granted", "used", "discarded")
WORKSPACE_RW, NETWORK = Grant("workspace_rw"), Grant("network")
_NAME_THE_HOSTS = "To learn its hosts, run it with network:@public or network:@ask in place of network"
_NEXT_ROUND = "Run it with --trace under this profile, and learn again"
_USES = {
    "workspace_rw": "wrote in the workspace",
    "subprocess": "started processes",
    "network": f"used the network, unfiltered. {_NAME_THE_HOSTS}",
    "socket": "connected to it",
}
_DENIALS = {"host": "was kept from connecting to it", "refused": "with agent-ctl refuse"}
_ACTS = {"read": "reading", "write": "writing"}
_GUARDS = {"secret": CREDENTIALS, "protected": PROTECTED}

Event = Mapping[str, Any]


class Evidence:
    def __init__(self, run: PastRun) -> None:
        self.run, self.policy = run, run.policy
        self.needs: list[Need] = []
        self.notes: list[str] = []
        self.links: list[str] = []
        self.answers = list(self._answers())
        added = (text for event in self._events("granted") for text in event["grants"])
        self.held = list(dict.fromkeys([*run.policy.grants, *_grants(added)]))
        self._held_hosts = [rule_of(grant) for grant in self.held if grant.kind == "host"]
        self._has_all_hosts = run.outcome not in (None, "lost")
        for event in self._events("connected"):
            self._connected(event)
        for event in self._events("used"):
            self._used(event)
        for event in self._events("denied"):
            (self._denied_file if event["code"] in ("read", "write") else self._denied)(event)
        for event in self._events("discarded"):
            self._discarded(event)
        if run.delegated:
            self._need(Grant("delegate"), "started a sub-agent")
        for grant in _grants(text for grants in run.delegated for text in grants):
            self._need(grant, "gave it to a sub-agent")
        self._keep_what_cannot_be_judged()

    def may_want_hosts(self) -> bool:
        """Whether it failed, and had asked for the network where no proxy could say for which host."""
        has_asked = NO_HOST in self.held or any(
            event["code"] == "network" for event in self._events("denied")
        )
        return has_asked and self.run.outcome != "exited"

    def _events(self, kind: str) -> list[Event]:
        return [event for event in self.run.events if event["type"] == kind]

    def _need(self, grant: Grant, why: str) -> None:
        self.needs.append(Need(grant, why))

    def _answers(self) -> Iterator[tuple[hosts.Rule, bool]]:
        """The hosts that a person allowed or refused, in order."""
        yield from ((rule_of(grant), True) for grant in self.policy.grants if grant.kind == "host")
        for event in self.run.events:
            is_allowed = event["type"] == "granted"
            if is_allowed or (event["type"], event.get("code")) == ("denied", "refused"):
                grants = _grants(event["grants"] if is_allowed else [event["grant"]])
                yield from ((rule_of(grant), is_allowed) for grant in grants if grant.kind == "host")

    def _connected(self, event: Event) -> None:
        host, port = event["host"], event["port"]
        if not host:  # the proxy had stopped telling hosts apart
            self._has_all_hosts = False
        for grant in _grants([event["grant"]]):
            if grant.kind == "secret":
                self._need(grant, f"called {host} with it")
            elif grant.kind == "host":
                # Without its port, the grant would cover both 80 and 443.
                has_port = rule_of(grant).port is not None
                text = f"network:{hosts.authority(host, port)}" if has_port else hosts.grant_for(host, port)
                for exact in _grants([text]):
                    self._need(exact, "connected to it")
                self._keep_addresses_behind(host, port)
            else:
                self._need(grant, _USES["network"])

    def _keep_addresses_behind(self, host: str, port: int) -> None:
        """A name that leads to a private address works only if that is granted too, and no event says so."""
        if hosts.is_address(host) or host == hosts.LOCALHOST:
            return
        for grant in (grant for grant in self.held if grant.kind == "host"):
            rule = rule_of(grant)
            is_private = hosts.is_address(rule.pattern) and not hosts.is_public(rule.pattern)
            if (is_private or rule.pattern == hosts.LOCALHOST) and rule.covers(
                hosts.Rule(rule.pattern, port)
            ):
                self._need(grant, f"kept: {host} may lead to it")

    def _used(self, event: Event) -> None:
        for grant in _grants(event["grants"]):
            if grant.kind in _USES:
                self._need(grant, _USES[grant.kind])
        for path in filter(paths.is_normal, event["read"]):
            self.needs.append(
                Need(Grant("read", self._repository_for(path) or path), "read it", is_real=True)
            )
        for path in filter(paths.is_normal, event["written"]):
            self.needs.append(Need(Grant("write", path), "wrote there", is_real=True))
        self.links += filter(paths.is_normal, event.get("links", ()))
        seen = [*event["read"], *event["written"]]
        for grant in _grants(event["grants"]):
            tree = grant.path if grant.kind in ("read", "write") else None
            if tree and not any(paths.within(path, tree) for path in seen):
                self._need(grant, "used it")

    def _repository_for(self, path: str) -> str | None:
        """Git works in a part of a repository only if a grant names the top of it."""
        top, is_in_git, _ = f"{path}/".partition("/.git/")
        is_around = is_in_git and paths.within(self.policy.workspace, top)
        return top if is_around and Grant("read", top) in self.held else None

    def _denied(self, event: Event) -> None:
        code, grants = event["code"], _grants([event.get("grant")])
        host, port = event.get("host"), event.get("port")
        if code == "host" and is_expected(self.policy.expected_denials, host, port):
            return
        if code == "host" and host and port:
            # A denial names no grant for a refused host, and only the address for a name that is granted.
            is_granted = bool(grants and hosts.matching(self._held_hosts, host, port))
            if is_granted or is_refused(hosts.Rule(host, port), self.answers):
                grants += _grants([hosts.grant_for(host, port)])
        # A trace names the address of a direct connection in an event of its own.
        if not grants and code != "network" and not (code == "direct" and self.policy.trace):
            self._note_denial(event)
        for grant in grants:
            who = event.get("program") or "the run"
            self._need(grant, _DENIALS.get(code, f"{who} was denied it"))

    def _denied_file(self, event: Event) -> None:
        code, path, guard = event["code"], event["path"], event.get("guard")
        grants = _grants([f"{code}:{path}" if guard else event["grant"]])
        if not grants and not event.get("routine"):
            self._note_denial(event)
        for grant in (self._exact(grant, path) for grant in grants):
            what = "it" if path == grant.path else path
            why = f"{event.get('program') or 'the run'} was kept from {_ACTS[code]} {what}"
            file = path if paths.is_normal(path) else None
            self.needs.append(Need(grant, why, file, guard and _GUARDS[guard], bool(event.get("routine"))))

    def _exact(self, grant: Grant, path: str) -> Grant:
        """For a name that cannot be pasted, a denial suggests a folder above it. A profile can be exact."""
        if not grant.path or not paths.is_normal(path) or (path.isprintable() and "\\x" not in path):
            return grant
        exact = Grant(grant.kind, path)
        is_on_folder = grant.kind == "write" and exact in self.held  # since the file was not enough
        return Grant("write", paths.parent(path)) if is_on_folder else exact

    def _note_denial(self, event: Event) -> None:
        self.notes.append(f"No grant can be learnt from this denial: {shorten(event['reason'], 300)}")

    def _discarded(self, event: Event) -> None:
        grants = _grants(event["grants"])
        for grant in grants:
            self._need(grant, "what it wrote there was thrown away")
        trees = [grant.path for grant in grants if grant.path]
        if lost := next((path for path in event["paths"] if not paths.within_any(path, trees)), None):
            self.notes.append(f'To keep what it writes in its home, set home = "project". It lost {lost}')

    def _keep_what_cannot_be_judged(self) -> None:
        run, gap = self.run, self._gap_in_the_trace()
        if gap:
            self.notes.append(f"Run {run.id} {gap[0]}, so what it was granted is kept. {gap[1]}")
        if run.outcome not in (None, "exited"):
            self.notes.append(
                f"Run {run.id} did not end well ({run.outcome}), so it may need more. {_NEXT_ROUND}"
            )
        for grant in self.held:
            if grant.kind == "secret":
                # No denial would bring a secret back, and a tool's settings may refer to it.
                if run.outcome != "exited" or self.policy.templates or not self._has_all_hosts:
                    self._need(grant, "kept: the job may need it")
            elif grant.kind in ("host", "delegate"):
                if not self._has_all_hosts:
                    self._need(grant, "kept: not all its use is on record")
            elif gap and grant.kind != "ask":  # the hosts that it led to stand for it
                self._need(grant, f"kept: the run {gap[0]}")

    def _gap_in_the_trace(self) -> tuple[str, str] | None:
        """Why not all that the run used is known, and the fix."""
        traces = self._events("used")
        if self.run.outcome is None:
            return "is still live", "Learn again when it has ended"
        if not traces and not self.policy.trace:
            return "was not traced", _NEXT_ROUND
        if len(traces) < max(1, len(self._events("launched"))) or not all(t["complete"] for t in traces):
            return "has an incomplete trace", _NEXT_ROUND
        return None


def _grants(texts: Iterable[str | None]) -> list[Grant]:
    """Each text must be exactly one grant, with a whole path."""
    found = []
    for text in filter(None, texts):
        with contextlib.suppress(PolicyError, ValueError):
            (grant,) = parse_grants(text)
            if grant.path is None or paths.is_normal(grant.path):
                found.append(grant)
    return found
