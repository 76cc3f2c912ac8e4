"""The rules on a run's secrets, as history has them."""

import contextlib
from typing import Any

import msgspec

from agent_run._policy.policy import RuleList
from agent_run._policy.rules import parsing
from agent_run._state.history import stored_policy
from agent_run._state.history.events import RunView
from agent_run._state.store import Store
from agent_run.errors import Error


def of_run(store: Store, view: RunView) -> tuple[RuleList, ...] | None:
    """None if history cannot say. A follow-up has the rules of the run that left it."""
    secrets = {text.removeprefix("secret:") for text in view.grants if text.startswith("secret:")}
    if not secrets:
        return ()
    with contextlib.suppress(Error, OSError):
        if text := store.history.for_reading().stored_policy(view.for_run or view.id):
            return tuple(one for one in stored_policy.decode(text).policy.rules if one.secret in secrets)
    return None


def with_rules(store: Store, view: RunView) -> dict[str, Any]:
    """As `show --json` gives it, and with `rule_rows` for a table."""
    rules, shown = of_run(store, view), msgspec.to_builtins(view)
    listed = {} if rules == () else {"rules": rules and parsing.as_json(rules)}
    return {**shown, **listed, "rule_rows": parsing.as_rows(rules or ())}
