"""What a token's caveats mean. Each is a JSON object, and can only narrow what came before it."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from agent_run._policy import budgets, narrowing, paths
from agent_run._policy.grants import Grant, parse_grants
from agent_run._policy.options import Settings
from agent_run._policy.policy import THROWAWAY, Budget, Ceiling, Policy, Price, RuleList
from agent_run._policy.values import parse_label
from agent_run._text import quoted
from agent_run.errors import PolicyError

LIMITS = ("timeout", "memory", "pids", "cpus")
_Amount = Annotated[float, Meta(gt=0, lt=2.0**61)]
_Count = Annotated[int, Meta(gt=0, lt=2**61)]


class Caveat(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What it leaves out stays as it was."""

    nonce: str | None = None  # so that two like attenuations can be revoked apart
    grants: tuple[str, ...] | None = None
    workspace: str | None = None
    tenant: str | None = None
    publish: tuple[int, ...] | None = None
    expires: Annotated[float, Meta(ge=0, lt=1e11)] | None = None  # seconds since 1970
    timeout: _Amount | None = None
    memory: _Count | None = None
    pids: _Count | None = None
    cpus: _Amount | None = None
    budget: tuple[str, ...] = ()
    prices: tuple[Price, ...] = ()  # only in the first
    home: str | None = None
    rules: dict[str, Any] = {}  # by secret, each list as a profile has it
    upstreams: dict[str, str] = {}  # by secret: the only one that its rules are for


class Terms(Struct, frozen=True):
    """All of a token's caveats, taken together."""

    ceilings: tuple[Ceiling, ...]  # each within the one before
    expires: float
    tenant: str | None = None
    publish: tuple[int, ...] = ()
    limits: dict[str, float] = {}
    budgets: tuple[Budget, ...] = ()
    prices: tuple[Price, ...] = ()
    home: str = THROWAWAY  # the only kept one that it allows
    rules: tuple[RuleList, ...] = ()  # those of every caveat, as a request must pass them all


def read_caveats(texts: Sequence[bytes]) -> Terms:
    terms = None
    for text in texts:
        try:
            caveat = msgspec.json.decode(text, type=Caveat)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise PolicyError(
                f"the token has a caveat that this version does not know: {quoted(text)}. Upgrade agent-run"
            ) from None
        terms = narrowed(terms, caveat)
    if terms is None:
        raise PolicyError("the token has no caveat. Mint a new one")
    return terms


def prices_for(terms: Terms, policy: Policy) -> tuple[Price, ...]:
    """Whoever holds a token with a budget in usd must not be able to say what things cost."""
    is_fixed = terms.prices or any(budget.key == "usd" for budget in terms.budgets)
    return terms.prices if is_fixed else policy.prices


def narrowed(terms: Terms | None, caveat: Caveat) -> Terms:
    if terms is None:
        if caveat.workspace is None or caveat.expires is None:
            raise PolicyError("the token has no workspace or no expiry. Mint a new one")
        terms = Terms((), caveat.expires, publish=caveat.publish or (), prices=caveat.prices)
    elif caveat.prices:
        raise PolicyError("a token's prices are set when it is minted. Leave them out")
    last = terms.ceilings[-1] if terms.ceilings else Ceiling("", ())
    grants = last.grants if caveat.grants is None else _grants(caveat.grants)
    ceiling = Ceiling(last.workspace if caveat.workspace is None else caveat.workspace, grants)
    for path in (ceiling.workspace, *(grant.path for grant in grants if grant.path)):
        if not paths.is_normal(path):
            raise PolicyError(f"a token takes only real, absolute paths, and {quoted(path)} is not one")
    tenant = terms.tenant if caveat.tenant is None else parse_label(caveat.tenant, "the token's tenant")
    publish = terms.publish if caveat.publish is None else caveat.publish
    limits = {name: value for name in LIMITS if (value := getattr(caveat, name)) is not None}
    own = tuple(budgets.parse_budget(text, "the token's budget") for text in caveat.budget)
    if terms.ceilings:
        _refuse_more(terms, ceiling, tenant, publish, limits, own)
        _refuse_home(terms, caveat.home or THROWAWAY, tenant)
    # The same name under another tenant is another home.
    home = caveat.home or (terms.home if tenant == terms.tenant else THROWAWAY)
    return Terms(
        tuple(dict.fromkeys([*terms.ceilings, ceiling])),
        terms.expires if caveat.expires is None else min(terms.expires, caveat.expires),
        tenant,
        publish,
        terms.limits | limits,
        tuple({budget.key: budget for budget in (*terms.budgets, *own)}.values()),
        terms.prices,
        home,
        _with_rules(terms.rules, caveat),
    )


def _with_rules(held: tuple[RuleList, ...], caveat: Caveat) -> tuple[RuleList, ...]:
    if not (caveat.rules or caveat.upstreams):
        return held
    from agent_run._policy import token_rules

    return token_rules.narrowed(held, caveat.rules, caveat.upstreams)


def _grants(texts: Sequence[str]) -> tuple[Grant, ...]:
    return tuple(grant for text in texts for grant in parse_grants(text))


def _refuse_more(
    terms: Terms,
    wanted: Ceiling,
    tenant: str | None,
    publish: Sequence[int],
    limits: dict[str, float],
    own: Sequence[Budget],
) -> None:
    held = {budget.key: budget for budget in terms.budgets}
    more = [
        *(narrowing.excess(ceiling, wanted.workspace, wanted.grants) for ceiling in terms.ceilings),
        f"the tenant {tenant}" if terms.tenant not in (None, tenant) else None,
        *(f"--publish {port}" for port in publish if port not in terms.publish),
        *(f"a higher --{name}" for name, value in limits.items() if value > terms.limits.get(name, value)),
        *(f"--budget {budgets.spell(b)}" for b in own if _is_looser(b, held.get(b.key, b))),
    ]
    if what := next(filter(None, more), None):
        raise PolicyError(f"the token does not allow {what}. See what it does: agent-ctl token inspect FILE")


def _refuse_home(terms: Terms, name: str, tenant: str | None) -> None:
    if name != THROWAWAY and (name, tenant) != (terms.home, terms.tenant):
        whose = f" of the tenant {tenant}" if name == terms.home else ""
        raise PolicyError(
            f"the token does not allow the home {quoted(name)}{whose}. Use --home throwaway, or mint a token "
            "with that --home"
        )


def _is_looser(wanted: Budget, held: Budget) -> bool:
    return wanted.limit > held.limit or (wanted.window or float("inf")) < (held.window or float("inf"))


def defaults(terms: Terms, asked: Settings) -> Settings:
    """What a launch gets where it asks for nothing."""
    last = terms.ceilings[-1]
    grants = () if asked.get("grants") else last.grants
    base = {"workspace": last.workspace, "tenant": terms.tenant, "budget": terms.budgets, "grants": grants}
    return base | {"home": terms.home} | terms.limits


def check_launch(terms: Terms, policy: Policy) -> None:
    limits = {"timeout": policy.timeout, **msgspec.structs.asdict(policy.limits)}
    asked = {name: value for name, value in limits.items() if value is not None}
    wanted = Ceiling(policy.workspace, policy.grants)
    _refuse_more(terms, wanted, policy.tenant, policy.publish, asked, policy.budgets)
    _refuse_home(terms, policy.home.name if policy.home else THROWAWAY, policy.tenant)
