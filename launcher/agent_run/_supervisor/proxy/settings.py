"""Working out a proxy's Config from a run's policy and its caller's environment."""

import os
from collections.abc import Mapping

from msgspec.structs import replace

from agent_run._policy import direct, github, hosts, routes
from agent_run._policy.policy import Policy
from agent_run._state.live.spending import Quota
from agent_run._supervisor.proxy import config
from agent_run._supervisor.proxy.config import Config, Corporate, Secret
from agent_run._supervisor.run_state import RunState
from agent_run.errors import Unenforceable


def _corporate_for(policy: Policy, caller: Mapping[str, str]) -> tuple[dict[str, Corporate], str | None]:
    """The caller's own proxies, or what is wrong with them, if no host that is granted so far needs them."""
    upstreams = (routes.parse_url(route.upstream or "") for route in policy.routes)
    named = [hosts.parse_rule(text).pattern for text in policy.targets("host")]
    named += [url.host for url in upstreams if url]
    are_needed = policy.has("ask") or not all(map(routes.is_loopback, named))
    try:
        return config.corporate_proxies(caller) if are_needed or not policy.has("network") else {}, None
    except Unenforceable as error:
        if are_needed:
            raise
        return {}, str(error)


def config_of_run(run: RunState, port: int, *, has_own_loopback: bool) -> Config:
    policy, caller, ancestors = run.policy, run.launch.request.environment, run.identity.ancestors
    corporate, corporate_problem = _corporate_for(policy, caller)
    return replace(
        config_for(policy, caller, port, corporate, run.quotas, has_own_loopback=has_own_loopback),
        corporate_problem=corporate_problem,
        refused=run.launch.relaunch.refused,
        live_directory=os.path.abspath(run.store.runs.directory),
        run_id=run.identity.id,
        parent_id=ancestors[0] if ancestors else None,
    )


def config_for(
    policy: Policy,
    caller: Mapping[str, str],
    port: int,
    corporate: dict[str, Corporate],
    quotas: tuple[Quota, ...],
    *,
    has_own_loopback: bool,
) -> Config:
    no_proxy, has_network = config.variable(caller, "no_proxy"), policy.has("network")
    site = github.site_of(policy.routes)
    # Git uses no proxy for a host in $no_proxy, which a run needs if it has the caller's own proxy.
    if site and corporate and has_network and config.bypasses(no_proxy, site.name, 80):
        site = replace(site, git_prefix=f"http://127.0.0.1:{port}{github.GIT_PATH}/")
    return Config(
        hosts=tuple(policy.targets("host")),
        port=port,
        password=None if has_own_loopback else os.urandom(16).hex(),
        secrets=_secrets(policy, caller),
        key_rules=policy.rules_in_force,
        prices=policy.prices,
        expected_denials=policy.expected_denials,
        quotas=quotas,
        corporate=corporate,
        expires=policy.token.expires if policy.token else None,
        no_proxy=no_proxy,
        trusts_names=all(g.target != hosts.PUBLIC for ceiling in policy.ceilings for g in ceiling.grants),
        trust=(
            caller.get("SSL_CERT_FILE") or caller.get("REQUESTS_CA_BUNDLE") or None,
            caller.get("SSL_CERT_DIR") or None,
        ),
        github=site,
        resolver=direct.Resolver((), (), "") if has_network else _resolver(),
        has_own_loopback=has_own_loopback,
        has_network=has_network,
        published=policy.publish,
        asks=policy.has("ask") and not policy.followup,  # a follow-up cannot be widened
        ask_timeout=policy.ask_timeout,
        tokens_grants=tuple(map(str, policy.ceilings[-1].grants)) if policy.ceilings else None,
    )


def _secrets(policy: Policy, caller: Mapping[str, str]) -> tuple[Secret, ...]:
    stand_ins = {route.name: f"agent-run-placeholder-{os.urandom(16).hex()}" for route in policy.routes}
    found = []
    for url in routes.base_urls(policy.routes, [name for name, _ in policy.env]):
        name = url.route.name
        found.append(Secret(url.route, caller[name].strip(), stand_ins[name], url.prefix, url.suffix))
    return tuple(found)


def _resolver() -> direct.Resolver:
    try:
        with open("/etc/resolv.conf", errors="replace") as file:
            settings = file.read()
    except OSError:
        settings = ""
    return direct.parse_resolver(settings, os.uname().nodename)
