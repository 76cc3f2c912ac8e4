"""A token's rules. Each list is tied to an upstream, or a launch could move every path out of its reach."""

from collections.abc import Mapping, Sequence

from agent_run._policy import routes
from agent_run._policy.grants import is_variable
from agent_run._policy.policy import Route, RuleList
from agent_run._policy.rules.parsing import parse_rules
from agent_run._text import quoted
from agent_run.errors import PolicyError


def narrowed(
    held: Sequence[RuleList], rules: Mapping[str, object], upstreams: Mapping[str, str]
) -> tuple[RuleList, ...]:
    """The lists of the caveats so far, and those of one more."""
    found = list(held)
    for name in {**rules, **upstreams}:
        if not is_variable(name):
            raise PolicyError(f"the token has rules on {quoted(name)}, which is no secret. Mint a new one")
        earlier = upstream = _tied_to(held, name)
        if name in upstreams:
            upstream = routes.check_upstream(upstreams[name], f"the token's upstream for {name}")
        if earlier not in (None, upstream):
            raise PolicyError(f"the token's rules on {name} are for {earlier}. Leave the other upstream out")
        own = parse_rules(rules.get(name, ()), f"the token's rules on {name}")
        found.append(RuleList(name, "token", own, upstream))
    return tuple(dict.fromkeys(found))


def upstream_for(
    name: str, said: Sequence[Route], held: Sequence[RuleList], caller: Mapping[str, str]
) -> str:
    """That of a new list: the profile's, or else the token's, or else where a launch here would send it."""
    is_said = any(route.upstream for route in said if route.name == name)
    earlier = None if is_said else _tied_to(held, name)
    return earlier or routes.route_for(name, said, caller).upstream or ""


def _tied_to(held: Sequence[RuleList], name: str) -> str | None:
    return next((one.upstream for one in held if one.secret == name and one.upstream), None)
