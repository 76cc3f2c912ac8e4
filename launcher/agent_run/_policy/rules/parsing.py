"""Rules as a profile writes them, and as people are shown them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from agent_run._policy.policy import KeyRule, RuleList
from agent_run._text import quoted, suggestion
from agent_run.errors import PolicyError

MAX_RULES = 1000  # in one list
MAX_PATTERN_LENGTH = 256
ACTIONS = ("allow", "ask", "deny")
SUBJECTS = ("model", "graphql", "push")  # the keys that look into a request's body
_KEYS = ("method", "path", *SUBJECTS, "action", "effect")
_METHODS = (
    "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", "PROPFIND", "PROPPATCH", "MKCOL",
    "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH", "PURGE",
)  # fmt: skip
_SEGMENT = r"/(?!\.\.?(/|$)|:)(\*\*|((?!\*\*)[^/\\?#%;{}<>\[\]|^])+)"
# What each kind of pattern must look like, and how to say so. One that can never match would hide a mistake.
_SHAPES = {
    "path": (
        rf"/|({_SEGMENT})+/?",
        '"/repos/*/*/pulls" or "/files/**", with * for an id, and no host, query, %-escape or regular '
        "expression. ** is a whole segment",
    ),
    "model": (r"[^\s,|?{}^$\\]+", '"example-small-*", or ["one", "other"] for several'),
    "graphql": (r"\*|(query|mutation|subscription|\*)\.[A-Za-z0-9_*]+", '"query.*" or "mutation.addComment"'),
    "push": (
        r"\*|(create|update|delete|\*):(\*|refs/)[^\s:?\[\\^~]*",
        '"delete:*" or "update:refs/heads/main"',
    ),
    "effect": (r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", '"open-pull-request"'),
}


def parse_rules(value: object, what: str) -> tuple[KeyRule, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(table, Mapping) for table in value):
        raise PolicyError(f"{what} must be a list of tables. Start each rule with [[{what}]]")
    if not value:
        raise PolicyError(f'{what} is empty. Leave it out, or write a rule with action = "deny"')
    if len(value) > MAX_RULES:
        raise PolicyError(f"{what} is over the limit of {MAX_RULES} rules. Join some with * or a list")
    return tuple(_parse_rule(table, f"{what}, rule {number}") for number, table in enumerate(value, 1))


def _parse_rule(table: Mapping[Any, object], what: str) -> KeyRule:
    for key in (key for key in table if key not in _KEYS):
        raise PolicyError(f"{what}: unknown key {quoted(key)}. Did you mean {suggestion(str(key), _KEYS)}?")
    action = table.get("action")
    if not isinstance(action, str) or (action := action.strip().lower()) not in ACTIONS:
        problem = f"{quoted(table['action'])} is no action" if "action" in table else "it has no action"
        raise PolicyError(f'{what}: {problem}. Write action = "allow", "deny" or "ask"')
    lists = {key: _texts(table[key], f"{what}: {key}") for key in table if key != "action"}
    methods = tuple(_method(text, what) for text in lists.pop("method", ()))
    for key, texts in lists.items():
        shape, example = _SHAPES[key]
        for text in (text for text in texts if not (text.isprintable() and re.fullmatch(shape, text))):
            raise PolicyError(f"{what}: {key} = {quoted(text)} will not do. Write it like {example}")
    if "model" in lists:  # Gemini lists its models so, and a request's are compared without it
        lists["model"] = tuple(text.removeprefix("models/") or "*" for text in lists["model"])
    effect, *others = lists.pop("effect", (None,))
    if others or (effect and action == "deny"):
        raise PolicyError(f"{what}: effect is one name, for a request that is allowed or asked about")
    if len(subjects := [key for key in SUBJECTS if key in lists]) > 1:
        raise PolicyError(f"{what}: no request has both {subjects[0]} and {subjects[1]}. Write two rules")
    if "graphql" in lists and "path" not in lists:
        raise PolicyError(f'{what}: graphql needs the path that takes it. Add: path = "/graphql"')
    return KeyRule(action=action, effect=effect, method=methods, **lists)


def _texts(value: object, what: str) -> tuple[str, ...]:
    items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, str) for item in items):
        raise PolicyError(f"{what} takes text in quotes, or a list of that. To match any, leave it out")
    if any(len(item) > MAX_PATTERN_LENGTH for item in items):
        raise PolicyError(f"{what} is over the limit of {MAX_PATTERN_LENGTH} characters. Shorten it with *")
    return tuple(item.strip() for item in items)


def _method(text: str, what: str) -> str:
    if text.upper() not in _METHODS:
        raise PolicyError(
            f"{what}: {quoted(text)} is no method. Did you mean {suggestion(text.upper(), _METHODS)}? "
            'Write several like ["GET", "HEAD"], and leave it out for any'
        )
    return text.upper()


def as_table(rule: KeyRule) -> dict[str, Any]:
    """As a profile has it."""
    table: dict[str, Any] = msgspec.to_builtins(rule)
    values = ((key, table[key]) for key in _KEYS if key in table)
    return {key: v if isinstance(v, str) else v[0] if len(v) == 1 else list(v) for key, v in values}


def spell(rule: KeyRule) -> str:
    """Such as: allow POST /repos/*/*/pulls, as open-pull-request."""
    conditions = [",".join(texts) for texts in (rule.method, rule.path) if texts]
    conditions += [f"{key} {','.join(texts)}" for key in SUBJECTS if (texts := getattr(rule, key))]
    return f"{rule.action} {' '.join(conditions) or 'anything'}" + (f", as {rule.effect}" * bool(rule.effect))


def owner(rules: RuleList) -> str:
    """Whose rules these are, for a message."""
    return rules.secret if rules.origin == "launch" else f"{rules.secret} in the {rules.origin}"


def as_json(lists: Sequence[RuleList]) -> list[dict[str, Any]]:
    return [
        {"secret": one.secret, "origin": one.origin, "rules": [*map(as_table, one.rules)]}
        | ({"upstream": one.upstream} if one.upstream else {})
        for one in lists
    ]


def as_rows(lists: Sequence[RuleList]) -> list[tuple[str, str]]:
    rows = []
    for one in lists:
        where = f", for {one.upstream}" if one.upstream else ""
        rows.append(("rules", f"on {owner(one)}{where}; the first match wins, and no match is a denial"))
        rows += [("", f"{number}. {spell(rule)}") for number, rule in enumerate(one.rules, 1)]
    return rows
