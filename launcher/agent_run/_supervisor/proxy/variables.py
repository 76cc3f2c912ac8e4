"""The environment variables that lead a run's programs to its proxy. Pure."""

from collections.abc import Mapping

from agent_run._policy import github, routes
from agent_run._policy.plan import Plan
from agent_run._supervisor.proxy.config import USER, Config, bypasses

_LOOPBACK_NAMES = "localhost,127.0.0.1,::1"


def for_run(config: Config, plan: Plan, environment: Mapping[str, str]) -> dict[str, str]:
    """`environment` is what the run has so far. A variable that holds a list is added to."""
    address = f"127.0.0.1:{config.port}"
    url = f"http://{USER}:{config.password}@{address}" if config.password else f"http://{address}"
    variables = {secret.route.name: secret.placeholder for secret in config.secrets}
    for secret in config.secrets:
        variables[secret.route.base_url_env or ""] = f"http://{address}/{secret.prefix}{secret.suffix}"
    if site := config.github:
        stand_in = variables[routes.GITHUB]
        settings = github.git_settings(site, stand_in, url)
        variables = github.gh_variables(site, stand_in) | variables
        variables |= github.git_variables(settings, environment)
    if plan.network:
        proxies = {"no_proxy": ",".join(filter(None, (_callers_no_proxy(config), _LOOPBACK_NAMES)))}
    else:
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": _LOOPBACK_NAMES}
        variables["NODE_USE_ENV_PROXY"] = "1"
    if (config.hosts or config.asks) and not plan.network:
        variables["JAVA_TOOL_OPTIONS"] = _before(_java_options(config.port), environment, "JAVA_TOOL_OPTIONS")
    if "proxy" in plan.brokered:  # the run has no UDP, so the C library is to ask for names over TCP
        variables["RES_OPTIONS"] = _before("use-vc", environment, "RES_OPTIONS")
    return variables | proxies | {name.upper(): value for name, value in proxies.items()}


def _callers_no_proxy(config: Config) -> str:
    """Where the caller has no proxy, all that it could do is keep git from the run's."""
    site = config.github
    is_in_the_way = site and not site.git_prefix and bypasses(config.no_proxy, site.name, 80)
    return "" if is_in_the_way else config.no_proxy


def _java_options(port: int) -> str:
    return " ".join(f"-D{kind}.proxyHost=127.0.0.1 -D{kind}.proxyPort={port}" for kind in ("http", "https"))


def _before(words: str, environment: Mapping[str, str], name: str) -> str:
    """The caller's own come last, and so have the last word."""
    return f"{words} {environment.get(name, '')}".rstrip()
