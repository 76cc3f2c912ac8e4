"""Spells a profile's paths by way of the symbolic links that the runs reached them through.

A run finds a link outside its trees only if a grant leads through it.
"""

from collections.abc import Collection, Iterator, Sequence

from agent_run._policy import paths
from agent_run._policy.grants import Grant
from agent_run._policy.learning.model import Host, Line
from agent_run._policy.learning.path_risks import PathRisks
from agent_run._policy.learning.trees import nearest, outside
from agent_run._policy.policy import Policy


class Links:
    def __init__(self, host: Host, risks: PathRisks, policies: Sequence[Policy]) -> None:
        self._host, self._risks, self._policies = host, risks, policies
        self._system = {*host.known.system_trees, *host.facts.system, *host.facts.toolchains}
        self._spellings: set[str] = set()
        self._followed: set[str] = set()
        self.notes: list[str] = []

    def add_path(self, typed: str) -> None:
        """A run asked for this path, or was given it."""
        spelling = typed if self._host.look(typed).links else self._as_launched(typed)
        if self._host.look(spelling).links:
            self._spellings.add(spelling)

    def add_link(self, link: str) -> None:
        """A run followed this link. The trace does not say to which of its paths."""
        if link in self._host.look(link).links:
            self._followed.add(link)

    def spell(self, lines: Sequence[Line], given: set[str], writable: Collection[str]) -> list[Line]:
        """Every run sees the `given` trees. The runs could write in, or will in, the `writable` ones.

        A link that a run could have made is never named: it could be pointed elsewhere later.
        """
        granted = {line.grant.path or "": line for line in lines if not line.warning}
        withheld = {line.grant.path or "": line for line in lines if line.warning}
        always = {*given, *self._system}
        visible = {*granted, *always}
        spellings: dict[Line, set[str]] = {line: set() for line in lines}
        for typed in sorted({*self._spellings, *self._by_followed_links({*granted, *given}, visible)}):
            place = self._host.look(typed)
            owners = [withheld[place.real]] if place.real in withheld else []
            if tree := nearest(place.real, granted):
                owners.append(granted[tree])
            elif nearest(place.real, always):
                owners.append(Line(Grant("read", place.real), "used this link"))
            if not owners or not outside(place.links, visible):
                continue
            if any(paths.within_any(link, writable) for link in place.links):
                self.notes.append(
                    f"{typed} leads through a link that a run could have made. Use {place.real}"
                )
                continue
            for line in owners:
                if self._may_name(line, shortest := self._shortest(typed, line.grant.path or "")):
                    spellings.setdefault(line, set()).add(shortest)
        return [spelt for line, found in spellings.items() for spelt in self._lines(line, found)]

    def _shortest(self, typed: str, tree: str) -> str:
        """Up to the tree that it leads into, or to its last link."""
        links = self._host.look(typed).links
        for step in paths.ancestors(typed):
            place = self._host.look(step)
            if place.links != links or not paths.within(place.real, tree):
                break
            typed = step
        return typed

    def _may_name(self, line: Line, typed: str) -> bool:
        """To name a path opens it, even if the tree around it would have kept it hidden or protected."""
        place, kind = self._host.look(typed), line.grant.kind
        if self._risks.refusal(Grant(kind, typed)) or self._risks.refusal(Grant(kind, place.real)):
            return False
        if line.warning:
            return True
        is_plain = place.kind in ("file", "folder") or (place.real == line.grant.path and kind != "read")
        return is_plain and not self._risks.danger(kind, place.real)

    def _lines(self, line: Line, spellings: set[str]) -> Iterator[Line]:
        """The line, in as few of its spellings as show all their links."""
        shown, reached = set[str](), set[str]()
        for typed in sorted(spellings, key=lambda typed: (-len(self._host.look(typed).links), typed)):
            place = self._host.look(typed)
            if not shown.issuperset(place.links):
                shown.update(place.links)
                reached.add(place.real)
                yield Line(
                    Grant(line.grant.kind, typed), f"{line.why}. It leads to {place.real}", line.warning
                )
        if line.grant.path not in reached:
            yield line

    def _by_followed_links(self, trees: set[str], visible: set[str]) -> set[str]:
        """The ways to these trees that lead through a followed link."""
        targets = {link: self._host.look(link).real for link in outside(self._followed, visible)}
        found = {link for link, target in targets.items() if nearest(target, visible)}
        pending = {link: target for link, target in targets.items() if link not in found}
        # One link may lead to the folder of the next, so each spelling may have a further one.
        reached = {*trees, *found}
        while reached and pending:
            spelt = {
                link: {link + path[len(target) :] for path in reached if paths.within(path, target)}
                for link, target in pending.items()
            }
            pending = {link: target for link, target in pending.items() if not spelt[link]}
            reached = set().union(*spelt.values())
            found |= reached
        return found

    def _as_launched(self, real: str) -> str:
        """The path by way of the links that a run's grant was given through."""
        for link in (link for policy in self._policies for link in reversed(policy.links)):
            if paths.within(real, target := self._host.look(link.path).real):
                real = link.path + real[len(target) :]
        return real
