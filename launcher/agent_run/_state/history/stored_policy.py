"""A Policy as history keeps it, for a resume and for follow-ups. It holds none of the caller's values."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy.policy import Policy
from agent_run.errors import Error, PolicyError

# A release that knows no rules would drop them from a resume or a follow-up. Version 2 makes it refuse.
_FORMAT_VERSION, _WITHOUT_RULES = 2, 1


class StoredPolicy(Struct, frozen=True):
    version: int
    policy: Policy
    is_resumable: bool
    ancestors: tuple[str, ...] = ()
    fingerprints: dict[str, str] = {}  # of its credentials, by the variable's name


def encode(policy: Policy, caller: Mapping[str, str], **fields: Any) -> str:
    names = dict.fromkeys(name for name, value in policy.env if value is not None or name in caller)
    without_values = replace(policy, env=tuple((name, None) for name in names))
    stored = StoredPolicy(_FORMAT_VERSION if policy.rules else _WITHOUT_RULES, without_values, **fields)
    try:
        return msgspec.json.encode(stored).decode()
    except UnicodeEncodeError:  # a path or a word that is not UTF-8
        import json

        return json.dumps(msgspec.to_builtins(stored))


def decode(text: str) -> StoredPolicy:
    import json

    try:
        if (stored := json.loads(text))["version"] > _FORMAT_VERSION:
            raise Error("this run was launched by a newer agent-run. Upgrade this one")
        return msgspec.convert(stored, StoredPolicy)
    except (ValueError, TypeError, KeyError, msgspec.ValidationError, RecursionError):
        raise Error("the policy that was kept for this run is damaged. Launch it anew") from None


def missing_values(policy: Policy, values: Mapping[str, str]) -> list[str]:
    """The names of the variables that the run needs, and that have no value here."""
    needed = dict.fromkeys([*(name for name, _ in policy.env), *policy.targets("secret")])
    return [name for name in needed if name not in values and name not in dict(policy.public_env)]


def with_values(policy: Policy, values: Mapping[str, str], given: Mapping[str, str] | None = None) -> Policy:
    """`given` holds the values of the launch itself, where they are still known."""
    values = {**dict(policy.public_env), **values, **(given := given or {})}
    if policy.outer_agents:  # an agent chose these names, so no operator's value may stand in
        policy = replace(policy, env=tuple(entry for entry in policy.env if entry[0] in given))
    if missing := missing_values(policy, values):
        raise PolicyError(f"the run had {', '.join(missing)}, and values are never stored. Set them here too")
    return replace(policy, env=tuple((name, values[name]) for name, _ in policy.env))
