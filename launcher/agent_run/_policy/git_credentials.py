"""Keeps the credentials in a repository's configuration from a run that has no use for them.

Git must still work where the run was given the network, so a credential stays if the run may reach its host.
One for GitHub does not if the run has secret:GITHUB_TOKEN, as the proxy then signs git in.
"""

import re
from collections.abc import Iterable

from agent_run._policy.policy import Policy

# Text with none of these holds no credential that we would recognise, and need not be parsed.
_SIGNS = ("extraheader", "token", "pass", "secret", "apikey")
_URL_WITH_LOGIN = r"(?i)\b(https?|ftps?|socks\w{0,2}|imaps?)://([^/\s]{0,2048})@([^/\s@]{0,300})"
_SECRET_NAME = r"extraheader|(.*token|.*password|.*secret|.*apikey|smtppass|pass)"
_MAX_USER_NAME = 19  # a longer one is taken for a token


def may_hold_credentials(text: str) -> bool:
    lower = text.lower()
    has_login = any("@" in rest.partition("/")[0].partition("\n")[0] for rest in lower.split("://")[1:])
    return has_login or any(sign in lower for sign in _SIGNS)


def without_credentials(
    pairs: Iterable[tuple[str, str | None]], policy: Policy
) -> list[tuple[str, str | None]]:
    if policy.has("network") and not policy.routes:
        return list(pairs)

    def strip(match: re.Match[str]) -> str:
        scheme, login, host = match.groups()
        is_secret = ":" in login or len(login) > _MAX_USER_NAME
        address = f"{scheme}://{host}"
        return address if is_secret and not _is_needed_for(policy, address) else match[0]

    return [
        (re.sub(_URL_WITH_LOGIN, strip, key), value and re.sub(_URL_WITH_LOGIN, strip, value))
        for key, value in pairs
        if not _is_unusable_secret(key, value or "", policy)
    ]


def _is_unusable_secret(key: str, value: str, policy: Policy) -> bool:
    section, _, rest = key.partition(".")
    url, _, name = rest.rpartition(".")
    is_in_helper = (section, name) == ("credential", "helper") and "password=" in value
    if not is_in_helper and not re.fullmatch(_SECRET_NAME, name):
        return False
    if section in ("http", "credential"):
        return not (_is_needed_for(policy, url) if url else policy.has("host") or policy.has("network"))
    return not policy.has("network")


def _is_needed_for(policy: Policy, address: str) -> bool:
    if not policy.has("host") and not policy.has("network"):
        return False
    from agent_run._policy import github, hosts, routes

    url, site = routes.parse_url(address), github.site_of(policy.routes)
    if url and site and url.host in site.apis:
        return False
    if policy.has("network"):
        return True
    return bool(url and hosts.matching(map(hosts.parse_rule, policy.targets("host")), url.host, url.port))
