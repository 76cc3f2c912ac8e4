"""Whether a run can spend where its budgets cannot see."""

from collections.abc import Mapping, Sequence

from agent_run._policy import budgets, routes
from agent_run._policy.policy import Budget, Policy

_KEY_ENDINGS = ("_API_KEY", "_APIKEY", "_API_TOKEN", "_AUTH_TOKEN")


def warning(
    policy: Policy,
    of_its_type: Sequence[Budget],
    standing: Sequence[Budget],
    environment: Mapping[str, str],
    *,
    is_sandbox: bool,
) -> str | None:
    """For a run with a way out. The proxy meters only the calls that use a `secret:`.

    `standing` are all the standing budgets that cover it, and `environment` is what it is given.
    This is no refusal, since the agent may report what it spends.
    """
    metered = [budget for budget in (*policy.budgets, *standing) if budget.key in budgets.METERED]
    if not metered or policy.followup:
        return None
    secrets = policy.targets("secret")
    if keys := [
        name for name, value in environment.items() if value and name not in secrets and _is_key(name)
    ]:
        names = ", ".join(dict.fromkeys(map(budgets.spell, metered)))
        problem = f"the budget {names} cannot meter calls made with ${keys[0]}, which the run holds itself"
        more = (
            "" if keys[0] in routes.BUILT_IN else f", and describe it under [secrets.{keys[0]}] in a profile"
        )
        return f"{problem}. In place of --env {keys[0]}, use: --grant secret:{keys[0]}{more}"
    # A wider budget also covers runs that call no model, but one with a kept home may have a login there.
    # A sandbox's model is called by its caller.
    meant = metered if policy.home else (*policy.budgets, *of_its_type)
    has_models = any(name != routes.GITHUB for name in secrets)
    blind = [b for b in meant if b in metered and not (secrets if b.key == "requests" else has_models)]
    if not blind or is_sandbox:
        return None
    problem = f"nothing meters the budget {', '.join(map(budgets.spell, blind))}"
    return f"{problem}, so it counts only what the agent reports. To meter a key, use: --grant secret:NAME"


def _is_key(name: str) -> bool:
    """Whether it looks like the key to a paid API."""
    return name != routes.GITHUB and (name in routes.BUILT_IN or name.upper().endswith(_KEY_ENDINGS))
