"""Which requests from git and gh get GitHub's token, and where those go. Pure."""

from collections.abc import Sequence

import h11
from msgspec.structs import replace

from agent_run._policy import github, hosts, routes
from agent_run._policy.github import Site
from agent_run._supervisor.proxy.config import Secret, basic
from agent_run._supervisor.proxy.credentials import carries
from agent_run._supervisor.proxy.http import Headers, Refusal, header


def token_among(secrets: Sequence[Secret]) -> Secret:
    return next(secret for secret in secrets if secret.route.name == routes.GITHUB)


def is_from_git(site: Site, request: h11.Request, url: routes.Url, secrets: Sequence[Secret]) -> bool:
    is_to_site = (hosts.authority(url.host, None), url.port, url.is_tls) == (site.name, 80, False)
    return is_to_site and carries(request, token_among(secrets))


def for_git(site: Site, token: Secret) -> Secret:
    """Git's server takes the token only as a password."""
    login = basic(f"x-access-token:{token.value}".encode()).decode()
    return replace(token, route=replace(token.route, upstream=site.web, header=f"Authorization: {login}"))


def for_gh(site: Site, token: Secret, host: str, target: str) -> Secret | None:
    """None for a host that is not the site's own."""
    if (upstream := site.apis.get(host)) is None:
        return None
    if target.partition("?")[0] == "/graphql":
        upstream = upstream.replace(github.ENTERPRISE_API, "/api")
    return replace(token, route=replace(token.route, upstream=upstream))


def with_own_login(headers: Headers, request: h11.Request) -> Headers:
    """The link to an LFS object comes with a login for that object alone, which goes instead of the token."""
    for name, login in request.headers:
        if name == b"authorization" and login.startswith(b"RemoteAuth "):
            return [(key, login if key == b"Authorization" else value) for key, value in headers]
    return headers


def reply_for_git(site: Site, response: h11.Response, headers: Headers) -> Headers:
    """Git must not ask for a password, nor follow a renamed repository to https://."""
    if response.status_code == 401 and b"git-lfs" not in header(response, b"content-type"):
        raise Refusal(403, f"{site.name} does not accept ${routes.GITHUB}. Renew it outside the run")
    return [
        (name, _for_git(site, value) if name.lower() == b"location" else value) for name, value in headers
    ]


def _for_git(site: Site, location: bytes) -> bytes:
    for own in (f"{site.web}/".encode(), f"https://{site.name}/".encode()):
        if location.startswith(own):
            return github.git_base(site).encode() + location.removeprefix(own)
    return location
