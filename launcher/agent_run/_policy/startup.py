"""The parts of a profile that set a tool up: its credentials, and the files of a new home.

Their text may hold `${NAME}`, which is filled in when an attempt starts.
"""

import bisect
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy import values as v
from agent_run._policy.grants import Grant, is_variable
from agent_run._policy.options import Settings, merge
from agent_run._policy.policy import Templates
from agent_run._text import quoted, shorten, suggestion
from agent_run.errors import PolicyError

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(:quoted)?\}")
_IN_HOME_FILES = ("HOME", "PWD")  # a kept file outlasts every other value
_CREDENTIAL_KEYS = ("secret", "grants", "env", "arguments")


class Credential(Struct, frozen=True):
    """One way for a tool to sign in. With no secret, it is what applies when no other does."""

    secret: str | None
    grants: tuple[Grant, ...]
    env: tuple[tuple[str, str], ...]
    arguments: tuple[str, ...]


def fill(template: str, variables: Mapping[str, str]) -> str:
    """`${NAME:quoted}` is a string in both JSON and TOML. `$${NAME}` stays `${NAME}`."""

    def value_of(match: re.Match[str]) -> str:
        is_escaped, name, is_quoted = match.groups()
        if is_escaped:
            return match[0][1:]
        value = variables.get(name, "")
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f") if is_quoted else value

    return _VARIABLE.sub(value_of, template)


def fill_launch(
    templates: Templates, command: Sequence[str], environment: Mapping[str, str]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """The command and its environment. A variable that comes out empty is removed."""
    words = [fill(word, environment) if n in templates.words else word for n, word in enumerate(command)]
    filled = {name: fill(template, environment) for name, template in templates.env}
    merged = {**environment, **filled}
    return tuple(words), {name: value for name, value in merged.items() if value or name not in filled}


def parse_home_files(value: object, what: str) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping) or not all(isinstance(text, str) for text in value.values()):
        raise PolicyError(f'{what} must give text for each file. Write it like ".config/tool.json" = "{{}}"')
    files = tuple((str(name).removeprefix("~/"), text) for name, text in value.items())
    names = sorted(name for name, _ in files)
    for name, text in files:
        if not name or "\0" in name or not paths.is_normal(f"/{name}"):
            raise PolicyError(f"{what}: {quoted(name)} is not a path inside the home, like .config/tool.json")
        if name == ".gitconfig":
            raise PolicyError(f"{what}: agent-run writes .gitconfig itself. Name it .config/git/config")
        at = bisect.bisect_left(names, f"{name}/")
        for inner in (other for other in names[at : at + 1] if other.startswith(f"{name}/")):
            raise PolicyError(f"{what}: {name} is a file, so it cannot hold {inner}. Leave one of them out")
        for is_escaped, variable, _ in _VARIABLE.findall(text):
            if not is_escaped and variable not in _IN_HOME_FILES:
                raise PolicyError(
                    f"{what}: {name} holds ${{{variable}}}, and only HOME and PWD are filled in. "
                    f"For that very text, write $${{{variable}}}"
                )
    return files


def parse_credentials(value: object, what: str) -> tuple[Credential, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(table, Mapping) for table in value):
        raise PolicyError(f"{what} must be a list of tables. Start each with [[{what}]]")
    return tuple(_parse_credential(table, what) for table in value)


def _parse_credential(table: Mapping[str, object], what: str) -> Credential:
    for key in (key for key in table if key not in _CREDENTIAL_KEYS):
        nearest = suggestion(key, _CREDENTIAL_KEYS)
        raise PolicyError(f"{what}: unknown key {quoted(key)}. Did you mean {nearest}?")
    secret = v.parse_text(table["secret"], f"{what}.secret") if "secret" in table else None
    if secret is not None and not is_variable(secret):
        raise PolicyError(f"{what}.secret: {quoted(secret)} is not a variable's name, like MY_KEY")
    env = v.parse_env(table.get("env", ()), f"{what}.env")
    for name in (shorten(name, 80) for name, template in env if template is None):
        raise PolicyError(f"{what}.env: {name} has no value. Write {name}=VALUE, or move it to the top env")
    own = [f"secret:{secret}"] if secret else []
    grants = v.parse_grant_list(own, what) + v.parse_grant_list(table.get("grants", ()), f"{what}.grants")
    arguments = v.parse_texts(table.get("arguments", ()), f"{what}.arguments")
    return Credential(secret, grants, tuple((name, text or "") for name, text in env), arguments)


def with_chosen(
    base: Settings, flags: Settings, available: Collection[str], base_url_env: Callable[[str], object]
) -> tuple[Settings, Settings]:
    """A profile's settings and the flags, with only the credentials that apply, and with their grants.

    Each applies whose secret is available. Only one can have a base-URL variable, and that is the first.
    """
    latest = {credential.secret: credential for credential in merge(base, flags)["credentials"]}
    by_variable: dict[object, Credential] = {}
    for name, credential in latest.items():
        if name is not None and name in available:
            by_variable.setdefault(base_url_env(name), credential)
    chosen = list(by_variable.values()) or ([latest[None]] if None in latest else [])
    if "entrypoint" in flags and "credentials" not in flags:  # the arguments were for another program
        chosen = [replace(credential, arguments=()) for credential in chosen]
    base = merge(base, {"grants": tuple(grant for credential in chosen for grant in credential.grants)})
    return base | {"credentials": tuple(chosen)}, flags | {"credentials": ()}
