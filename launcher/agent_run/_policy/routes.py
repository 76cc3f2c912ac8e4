"""Where each secret may be sent, and what that costs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from agent_run._policy import hosts
from agent_run._policy.grants import is_variable
from agent_run._policy.policy import Price, Route
from agent_run._text import quoted, suggestion
from agent_run.errors import PolicyError

_BEARER = "Authorization: Bearer {}"
BUILT_IN = (
    Route("OPENAI_API_KEY", "https://api.openai.com/v1", _BEARER, "OPENAI_BASE_URL"),
    Route("ANTHROPIC_API_KEY", "https://api.anthropic.com", "x-api-key: {}", "ANTHROPIC_BASE_URL"),
)
MIN_GUARDED_LENGTH = 8
_NOT_FOR_A_SECRET = ("host", "content-length", "transfer-encoding", "connection", "accept-encoding")


class Url(Struct, frozen=True):
    is_tls: bool
    host: str  # normalised
    port: int
    authority: str  # as written
    path: str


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
    for name, table in _tables(value, what, Route.__struct_fields__[1:], "secrets.EXAMPLE_API_KEY").items():
        if not all(isinstance(item, str) for item in table.values()):
            raise PolicyError(f"{what}: the values for {quoted(name)} must be text. Put them in quotes")
        route = Route(name, **table)
        for variable in (name, route.base_url_env):
            if variable is not None and not is_variable(variable):
                raise PolicyError(f"{what}: {quoted(variable)} is not a variable's name, like MY_KEY")
        if route.header is not None and (
            not re.fullmatch(r"[A-Za-z0-9_-]+:[ -z|~]*\{\}[ -z|~]*", route.header)
            or route.header.partition(":")[0].lower() in _NOT_FOR_A_SECRET
        ):
            raise PolicyError(f'{what}.{name}.header will not do. Write it like "{_BEARER}"')
        if route.upstream is not None:
            route = structs.replace(route, upstream=check_upstream(route.upstream, f"{what}.{name}.upstream"))
        routes.append(route)
    return tuple(routes)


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


def route_for(name: str, said: Sequence[Route], caller: Mapping[str, str]) -> Route:
    """A key that the caller uses with another base URL must not be sent to the built-in one."""
    base_url_env = re.sub("(_API)?_(KEY|TOKEN)$", "", name) + "_BASE_URL"
    fields: dict[str, Any] = {"header": _BEARER, "base_url_env": base_url_env}
    for route in (route for route in (*BUILT_IN, *said) if route.name == name):
        fields |= {key: value for key, value in structs.asdict(route).items() if value is not None}
        if route in BUILT_IN and route not in said and (own := caller.get(fields["base_url_env"])):
            is_overridden = any(later.name == name and later.upstream for later in said)
            fields["upstream"] = None if is_overridden else check_upstream(own, f"${fields['base_url_env']}")
    if not fields.get("upstream"):
        raise PolicyError(
            f'secret:{name} has nowhere to go. In a profile, add [secrets.{name}] with upstream = "https://..."'
        )
    return Route(**fields)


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
