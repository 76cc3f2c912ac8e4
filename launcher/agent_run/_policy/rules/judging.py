"""What a secret's rules say of a request.

One request can do several things: name two models, hold two mutations, push two refs. Each is judged by
itself, under each list of rules, and the strictest answer stands.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from agent_run._policy.policy import KeyRule, RuleList
from agent_run._policy.rules import bodies, graphql, models, parsing, patterns, pushes
from agent_run._policy.rules.reading import Request, Unclear

MAX_THINGS = 1000  # in one request
_READERS = {"model": models.named_by, "graphql": graphql.fields_in, "push": pushes.changes_in}


class Match(Struct, frozen=True):
    rules: RuleList
    number: int  # from 1. It is 0 where no rule matched
    things: tuple[str, ...]  # what was found in the request, such as "model example-small"

    @property
    def rule(self) -> KeyRule:
        return self.rules.rules[self.number - 1] if self.number else KeyRule("deny")

    @property
    def title(self) -> str:
        return f"rule {self.number} on {parsing.owner(self.rules)}"


class Verdict(Struct, frozen=True):
    denied: Match | None = None
    asking: tuple[Match, ...] = ()
    effects: tuple[Match, ...] = ()  # those that allow it, and want it in the ledger

    def entries(self) -> list[Match]:
        """One for each effect's name. A person is asked once, and before anything is recorded as started."""
        found = {match.rule.effect: match for match in self.asking[:1]}
        for match in (match for match in (*self.asking, *self.effects) if match.rule.effect):
            found.setdefault(match.rule.effect, match)
        return list(found.values())


class _Candidate(Struct, frozen=True):
    """A rule whose method and path fit, at least under some server's way of reading them."""

    number: int
    is_exact: bool
    subject: str | None
    patterns: tuple[str, ...]


def judge(lists: Sequence[RuleList], request: Request) -> Verdict:
    """Raises Unclear. Reads only as much of the body as these rules need."""
    bodies.refuse_override_in_body(request)
    things, matches = _Things(request), []
    for rules in lists:
        candidates = list(_candidates(rules.rules, request.method, request.path))
        if pushes.is_probe(request) and any(_is_for_pushes(rules.rules[c.number - 1]) for c in candidates):
            # It changes nothing, like the request that git made just before.
            candidates = list(_candidates(rules.rules, "GET", request.path.rpartition("/")[0] + "/info/refs"))
        for number, found in _matching(candidates, {}, things):
            match = Match(rules, number, tuple(f"{key} {name}" for key, name in found.items() if name))
            if match.rule.action == "deny":
                return Verdict(denied=match)
            if match.rule.action == "ask" or match.rule.effect:
                things.refuse_repeats(found.get("graphql", ""))
            matches.append(match)
    asking = (match for match in matches if match.rule.action == "ask")
    effects = (match for match in matches if match.rule.action == "allow" and match.rule.effect)
    verdict = Verdict(None, tuple(asking), tuple(effects))
    if verdict.asking:  # this also refuses a compressed body, which nobody could read
        bodies.refuse_repeated_keys(request)
    return verdict


def _is_for_pushes(rule: KeyRule) -> bool:
    """Only such a rule shows that git is at the other end. To any other server, a probe is a POST."""
    return rule.action != "deny" and (bool(rule.push) or any(pushes.SERVICE in path for path in rule.path))


def prepare(lists: Sequence[RuleList]) -> None:
    """Compile the patterns ahead, so that the first request does not wait for that."""
    for rule in (rule for one in lists for rule in one.rules):
        patterns.for_paths(rule.path, True)
        patterns.for_names(rule.model or rule.graphql or rule.push, True)


def _candidates(rules: Sequence[KeyRule], method: str, path: str) -> Iterator[_Candidate]:
    for number, rule in enumerate(rules, 1):
        is_exact = not rule.method or method in rule.method
        if not (is_exact or (method == "HEAD" and "GET" in rule.method)):
            continue
        if rule.path:
            if not patterns.for_paths(rule.path, True).fullmatch(path):
                continue
            is_exact = is_exact and bool(patterns.for_paths(rule.path, False).fullmatch(path))
        subject = "model" if rule.model else "graphql" if rule.graphql else "push" if rule.push else None
        yield _Candidate(number, is_exact, subject, rule.model or rule.graphql or rule.push)


class _Things(dict[str, list[str]]):
    """What a request holds of each subject, read when a rule first asks."""

    def __init__(self, request: Request) -> None:
        self._request, self._combinations = request, 1
        self._counts: dict[str, Counter[str]] = {}

    def refuse_repeats(self, field: str) -> None:
        """With aliases or a batch, one approval or one entry in the ledger would cover many mutations."""
        if field.startswith("mutation.") and self._counts["graphql"][field] > 1:
            raise Unclear("it repeats a mutation that is asked about or recorded. Send one at a time")

    def __missing__(self, subject: str) -> list[str]:
        self._counts[subject] = Counter(_READERS[subject](self._request))
        found = self[subject] = list(self._counts[subject]) or [""]
        self._combinations *= len(found)
        if self._combinations > MAX_THINGS:
            raise Unclear(f"it names more than {MAX_THINGS} models, fields or refs. Send fewer at once", 413)
        return found


def _matching(
    candidates: Sequence[_Candidate], found: dict[str, str], things: _Things
) -> Iterator[tuple[int, dict[str, str]]]:
    """The first rule that matches, and before it those that would but for spelling. They count as well."""
    for at, one in enumerate(candidates):
        is_exact = one.is_exact
        if one.subject:
            if one.subject not in found:
                for name in things[one.subject]:
                    yield from _matching(candidates[at:], found | {one.subject: name}, things)
                return
            name = found[one.subject]
            if not (name and patterns.for_names(one.patterns, True).fullmatch(name)):
                continue
            is_exact = is_exact and bool(patterns.for_names(one.patterns, False).fullmatch(name))
        yield one.number, found
        if is_exact:
            return
    yield 0, found
