"""Where each secret may be sent, and what that costs."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from agent_run._policy import hosts
from agent_run._policy.grants import is_variable
from agent_run._policy.policy import KeyRule, Price, Route, RuleList
from agent_run._text import quoted, shorten, suggestion
from agent_run.errors import PolicyError

_BEARER = "Authorization: Bearer {}"
_GOOGLE = "x-goog-api-key: {}"
_OPENAI_URL, _ANTHROPIC_URL = "https://api.openai.com/v1", "https://api.anthropic.com"
_GEMINI_URL = "https://generativelanguage.googleapis.com"
GITHUB = "GITHUB_TOKEN"
BUILT_IN = {
    route.name: route
    for route in (
        Route("OPENAI_API_KEY", _OPENAI_URL, _BEARER, "OPENAI_BASE_URL"),
        Route("CODEX_API_KEY", _OPENAI_URL, _BEARER, "OPENAI_BASE_URL"),
        Route("ANTHROPIC_API_KEY", _ANTHROPIC_URL, "x-api-key: {}", "ANTHROPIC_BASE_URL"),
        Route("ANTHROPIC_AUTH_TOKEN", _ANTHROPIC_URL, _BEARER, "ANTHROPIC_BASE_URL"),
        Route("CLAUDE_CODE_OAUTH_TOKEN", _ANTHROPIC_URL, _BEARER, "ANTHROPIC_BASE_URL"),
        Route("GEMINI_API_KEY", _GEMINI_URL, _GOOGLE, "GOOGLE_GEMINI_BASE_URL"),
        Route("GOOGLE_API_KEY", _GEMINI_URL, _GOOGLE, "GOOGLE_GEMINI_BASE_URL"),
        Route("OPENROUTER_API_KEY", "https://openrouter.ai/api/v1", _BEARER, "OPENROUTER_BASE_URL"),
        Route(GITHUB, "https://api.github.com", _BEARER, "GITHUB_BASE_URL", serves_git=True),
    )
}
# Profiles could describe the other names before those were built in, and such a profile keeps its meaning.
_ALWAYS_BUILT_IN = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
# The tool that each belongs to reads only the usual base URL variable, so it goes where that one leads.
_OF_ONE_TOOL = ("CODEX_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
# What other clients call a base URL variable, and what they expect at the end of its value.
_SYNONYMS = {
    "OPENAI_BASE_URL": {"OPENAI_API_BASE": ""},
    "ANTHROPIC_BASE_URL": {"ANTHROPIC_API_BASE": ""},
    "GOOGLE_GEMINI_BASE_URL": {"GEMINI_API_BASE": "/v1beta"},
    "OPENROUTER_BASE_URL": {"OPENROUTER_API_BASE": ""},
    "GITHUB_BASE_URL": {"GITHUB_API_URL": ""},
}
_ROUTE_KEYS = ("upstream", "header", "base_url_env")
MIN_GUARDED_LENGTH = 8
_NOT_FOR_A_SECRET = ("host", "content-length", "transfer-encoding", "connection", "accept-encoding")


class Url(Struct, frozen=True):
    is_tls: bool
    host: str  # normalised
    port: int
    authority: str  # as written
    path: str


class BaseUrl(Struct, frozen=True):
    """One variable that leads a client to a secret's upstream, by way of the proxy."""

    route: Route  # with that variable, and the header for calls that come through it
    prefix: str  # the first segment of the path. Secrets that share the variable share this
    suffix: str = ""


def parse_url(text: str) -> Url | None:
    match = re.fullmatch(r"(?i)(https?)://([^/?#@]+)([/?][!-~]*)?", text)
    parts = hosts.split_authority(match[2]) if match else None
    if not match or not parts or not (host := hosts.normalise(parts[0])):
        return None
    is_tls = match[1].lower() == "https"
    return Url(is_tls, host, parts[1] or (443 if is_tls else 80), match[2], match[3] or "")


def check_upstream(text: str, what: str) -> str:
    """Never quoted in an error, as it may hold a password."""
    url = parse_url(text := text.strip().rstrip("/"))
    if url is None or "?" in url.path or "#" in url.path:
        raise PolicyError(f"{what} is not a plain URL. Write it like https://api.example.com/v1")
    if not url.is_tls and not is_loopback(url.host):
        raise PolicyError(f"{what} would send the secret in the clear. Use https; http is only for loopback")
    return text


def is_loopback(host: str) -> bool:
    return host == hosts.LOCALHOST or (hosts.is_address(host) and host.startswith("127."))


def _tables(value: object, what: str, keys: Sequence[str], example: str) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(value, Mapping) or not all(isinstance(table, Mapping) for table in value.values()):
        raise PolicyError(f"{what} must hold tables. Write it like [{example}]")
    tables = {
        name: {key.replace("-", "_"): item for key, item in table.items()} for name, table in value.items()
    }
    for name, table in tables.items():
        for key in (key for key in table if key not in keys):
            raise PolicyError(
                f"{what}: unknown key {quoted(key)} for {quoted(name)}. Did you mean {suggestion(key, keys)}?"
            )
    return tables


def parse_routes(value: object, what: str) -> tuple[Route, ...]:
    routes = []
    for name, table in _tables(value, what, (*_ROUTE_KEYS, "rules"), "secrets.EXAMPLE_API_KEY").items():
        texts = {key: item for key, item in table.items() if key != "rules"}
        if not all(isinstance(item, str) for item in texts.values()):
            raise PolicyError(f"{what}: the values for {quoted(name)} must be text. Put them in quotes")
        route = Route(name, **texts)
        for variable in (name, route.base_url_env):
            if variable is not None and not is_variable(variable):
                raise PolicyError(f"{what}: {quoted(variable)} is not a variable's name, like MY_KEY")
        place = f"{what}.{shorten(name, 80)}"
        if route.header is not None and (
            not re.fullmatch(r"[A-Za-z0-9_-]+:[ -z|~]*\{\}[ -z|~]*", route.header)
            or route.header.partition(":")[0].lower() in _NOT_FOR_A_SECRET
        ):
            raise PolicyError(f'{place}.header will not do. Write it like "{_BEARER}"')
        if route.upstream is not None:
            route = structs.replace(route, upstream=check_upstream(route.upstream, f"{place}.upstream"))
        if "rules" in table:
            from agent_run._policy.rules.parsing import parse_rules

            route = structs.replace(route, rules=parse_rules(table["rules"], f"{place}.rules"))
        routes.append(route)
    return tuple(routes)


def rules_in(said: Sequence[Route], origin: str, granted: Collection[str] = ()) -> tuple[RuleList, ...]:
    """One list for each secret that has rules. A later profile's go first, so that they can overrule."""
    known = {*BUILT_IN, *granted, *(route.name for route in said if route.upstream)}
    joined: dict[str, tuple[KeyRule, ...]] = {}
    for route in (route for route in said if route.rules):
        if route.name not in known:  # a slip in the name would leave the real secret without its rules
            raise PolicyError(
                f"there are rules for {route.name}, which is no known secret. Did you mean "
                f"{suggestion(route.name, known)}? If not, give [secrets.{route.name}] an upstream"
            )
        joined[route.name] = route.rules + joined.get(route.name, ())
    return tuple(RuleList(name, origin, rules) for name, rules in joined.items())


def check_rules(granted: Sequence[Route], lists: Sequence[RuleList]) -> None:
    """Paths are beneath an upstream. Under any other, a rule that denies would quietly match nothing."""
    upstreams = {route.name: route.upstream or "" for route in granted}
    for one in (one for one in lists if one.secret in upstreams):
        if one.upstream not in (None, upstream := upstreams[one.secret]):
            raise PolicyError(
                f"the token's rules on {one.secret} are for {one.upstream}, and this launch would send it to "
                f'{upstream}. In a profile, add [secrets.{one.secret}] with upstream = "{one.upstream}"'
            )
        base = url.path if (url := parse_url(upstream)) else ""
        for path in (path for rule in one.rules for path in rule.path):
            if base and f"{path}/".startswith(f"{base}/"):
                raise PolicyError(
                    f"a rule on {one.secret} has the path {quoted(path)}, but paths are beneath its "
                    f"upstream, {upstream}. Write {quoted(path.removeprefix(base) or '/')}"
                )


def parse_prices(value: object, what: str) -> tuple[Price, ...]:
    prices = []
    for model, table in _tables(value, what, Price.__struct_fields__[1:], 'prices."gpt-4o"').items():
        is_sound = all(type(number) in (int, float) and 0 <= number < 1e9 for number in table.values())
        if not is_sound or not {"input", "output"} <= table.keys():
            raise PolicyError(
                f"{what}: {quoted(model)} needs input and output, in dollars for a million tokens. "
                "Write them like input = 2.5"
            )
        cached = dict.fromkeys(("cache_read", "cache_write"), table["input"])
        prices.append(Price(model, **cached | dict(table)))
    return tuple(prices)


def route_for(
    name: str, said: Sequence[Route], caller: Mapping[str, str], credentials: Collection[str | None] = ()
) -> Route:
    """`said` is what profiles say of secrets, the last word last. `credentials` are a tool's own secrets."""
    fields: dict[str, Any] = {}
    for route in (route for route in said if route.name == name):
        fields |= {key: value for key in _ROUTE_KEYS if (value := getattr(route, key)) is not None}
    if "upstream" in fields:
        fields["serves_git"] = name == GITHUB and _is_other_site(fields["upstream"])
        defaults = BUILT_IN[name] if name in _ALWAYS_BUILT_IN else _plain_route(name)
    elif name in BUILT_IN:
        variables = _upstream_variables(BUILT_IN[name], is_credential=name in credentials)
        defaults = _as_the_caller_uses(BUILT_IN[name], variables, caller)
    else:
        raise PolicyError(
            f'secret:{name} has nowhere to go. In a profile, add [secrets.{name}] with upstream = "https://..."'
        )
    return structs.replace(defaults, **fields)


def _is_other_site(upstream: str) -> bool:
    """A profile that names a host of github.com itself means only that one, as for any other secret."""
    url = parse_url(upstream)
    return url is not None and not f".{url.host}".endswith(".github.com")


def _plain_route(name: str) -> Route:
    return Route(name, None, _BEARER, re.sub("(_API)?_(KEY|TOKEN)$", "", name) + "_BASE_URL")


def _variables_of(built_in: Route) -> dict[str, str]:
    usual = built_in.base_url_env or ""
    return {usual: "", **_SYNONYMS[usual]}


def _upstream_variables(built_in: Route, *, is_credential: bool) -> dict[str, str]:
    """Those of the caller's variables that can name another upstream for this secret."""
    is_released_grant = built_in.name in _ALWAYS_BUILT_IN and not is_credential
    if is_released_grant or built_in.name in _OF_ONE_TOOL:
        return {built_in.base_url_env or "": ""}
    return _variables_of(built_in)


def _as_the_caller_uses(built_in: Route, variables: Mapping[str, str], caller: Mapping[str, str]) -> Route:
    """A key that the caller uses with another base URL must not be sent to the built-in one."""
    for variable, suffix in variables.items():
        if not caller.get(variable):
            continue
        upstream = check_upstream(caller[variable], f"${variable}")
        if upstream.endswith(suffix):
            return structs.replace(built_in, upstream=upstream.removesuffix(suffix))
        return structs.replace(built_in, upstream=upstream, base_url_env=variable)
    return built_in


def base_urls(granted: Sequence[Route], passed: Collection[str]) -> list[BaseUrl]:
    """Each route's own variable, then the others that its clients read. `passed` is what --env names."""
    found: list[BaseUrl] = []

    def add(route: Route, prefix: str, suffix: str = "") -> None:
        sharing = (url.prefix for url in found if url.route.base_url_env == route.base_url_env)
        found.append(BaseUrl(route, next(sharing, prefix), suffix))

    for route in granted:
        add(route, route.name)
    # A key that is passed as it is must still reach its provider directly.
    direct = set(passed) - {route.name for route in granted}
    taken = direct.union(*(_variables_of(BUILT_IN[name]) for name in direct & BUILT_IN.keys()))
    for route in granted:
        for other, suffix in _other_variables(route):
            if other.base_url_env not in taken:
                add(other, other.base_url_env or "", suffix)
    return found


def _other_variables(route: Route) -> Iterator[tuple[Route, str]]:
    built_in, plain = BUILT_IN.get(route.name), _plain_route(route.name)
    if built_in is None or route.base_url_env not in (built_in.base_url_env, plain.base_url_env):
        return
    # A profile that gave only an upstream has the plain header. The provider's clients need the provider's.
    is_plain = route.base_url_env != built_in.base_url_env and route.header == plain.header
    header = built_in.header if is_plain else route.header
    for variable, suffix in _variables_of(built_in).items():
        if variable != route.base_url_env:
            yield structs.replace(route, header=header, base_url_env=variable), suffix


def check_value(name: str, value: str | None, shown: Sequence[str]) -> None:
    """`shown` is all that the run, or the log, gets to see."""
    if not value or not value.strip():
        raise PolicyError(f"secret:{name} takes its value from ${name}, which is not set. Export it")
    if not re.fullmatch(r"[ -~]+", value.strip()):
        raise PolicyError(f"${name} holds a character that no header can. Set it again")
    # A very short value, as local servers take, would turn up anywhere.
    if len(value.strip()) >= MIN_GUARDED_LENGTH and any(value.strip() in text for text in shown):
        raise PolicyError(
            f"the value of ${name} is also in the command or in another variable, where the run would see "
            f"it. Remove it there: inside, ${name} holds a stand-in that works"
        )
