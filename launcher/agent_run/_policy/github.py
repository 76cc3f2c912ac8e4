"""How git and gh in a run reach GitHub with a token that they never hold.

Neither speaks TLS for it. Git is told to use http:// for GitHub, through the proxy, and gh to send its
requests to a Unix socket. The host's name stays as it is, so gh still knows the remotes for GitHub's.
"""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy import hosts, paths, routes
from agent_run._policy.facts import Facts
from agent_run._policy.git_settings import Setting
from agent_run._policy.mount_tree import MountTree
from agent_run._policy.policy import Route

PUBLIC = "github.com"
ENTERPRISE_API = "/api/v3"
GIT_PATH = "/github.git"  # on the proxy, for a git that will not use it as one
CONFIG_VARIABLE = "GH_CONFIG_DIR"
_MODEL_HOSTS = ("models.github.ai", "models.inference.ai.azure.com", "api.githubcopilot.com")
# Archives, release files and LFS objects are there. GitHub signs those links, so the token is not needed.
_CONTENT = ("raw", "gist", "media", "objects", "release-assets", "github-cloud")
_PUBLIC_STORAGE = ("codeload.github.com", "lfs.github.com", *(f"{n}.githubusercontent.com" for n in _CONTENT))


class Site(Struct, frozen=True):
    name: str  # as remotes and gh spell it
    web: str  # the upstream of git's requests
    apis: dict[str, str]  # the upstream of gh's requests, by the host that gh asks for
    storage: tuple[str, ...] = ()  # hosts that the run may reach, without the token
    git_prefix: str = ""  # what git's URLs begin with, if that cannot be http://NAME/


def site_of(granted: Sequence[Route]) -> Site | None:
    """None also if the upstream is a part of the API, or serves models. The token is for that alone."""
    upstream = next((route.upstream or "" for route in granted if route.serves_git), "")
    url = routes.parse_url(upstream) if upstream else None
    if url is None or url.path not in ("", ENTERPRISE_API) or url.host in _MODEL_HOSTS:
        return None
    origin = upstream.removesuffix(url.path)
    if routes.is_loopback(url.host):  # a gateway, or a mock, that stands for github.com
        return Site(PUBLIC, origin, {PUBLIC: origin, f"api.{PUBLIC}": upstream, f"uploads.{PUBLIC}": origin})
    name = url.host.removeprefix("api.")
    if url.port == 443 and (name == PUBLIC or name.endswith(".ghe.com")):
        apis = {host: f"https://{host}" for host in (name, f"api.{name}", f"uploads.{name}")}
        return Site(name, f"https://{name}", apis, _PUBLIC_STORAGE if name == PUBLIC else ())
    name = hosts.authority(url.host, None)
    return Site(name, origin, {url.host: origin})


def as_on_github_com(target: str) -> str:
    """Without the prefix that an Enterprise server puts before its API, so that one rule fits every site."""
    from urllib.parse import unquote  # only the proxy needs it

    start = re.match(r"(/[^/?]*)(/[^/?]*)", target)
    # A server may decode these and ignore their case. Left on, they would hide the path from a denial.
    first, second = (unquote(segment).lower() for segment in start.groups()) if start else ("", "")
    if start and first == "/api" and second in ("/v3", "/uploads"):
        return target[start.end() :]
    return target[start.end(1) :] if start and first == "/api" and second.startswith("/graphql") else target


def storage_hosts(granted: Sequence[Route]) -> tuple[str, ...]:
    site = site_of(granted)
    return site.storage if site else ()


def add_gh_files(view: MountTree, granted: Sequence[Route], guest_socket: str) -> dict[str, str]:
    """Returns the variable that leads to them. They are not in $HOME, which another run may share."""
    if site_of(granted) is None:
        return {}
    directory = paths.join(paths.parent(guest_socket), "gh")
    view.put(directory, "scratch", "gh's settings")
    if view.covering(guest_socket).kind == "socket":  # otherwise init makes it, in the run's own root
        view.put(socket_in(directory), "socket", "the run's proxy, for gh")
    quoted = socket_in(directory).replace("'", "''")
    settings = f"version: '1'\ngit_protocol: https\nhttp_unix_socket: '{quoted}'\n"
    view.put(paths.join(directory, "config.yml"), "file", "leads gh to the run's proxy", settings)
    return {CONFIG_VARIABLE: directory}


def socket_in(directory: str) -> str:
    return paths.join(directory, "proxy.sock")


def gh_variables(site: Site, stand_in: str) -> dict[str, str]:
    variables = {"GH_TOKEN": stand_in, "GH_NO_UPDATE_NOTIFIER": "1", "GH_TELEMETRY": "false"}
    if site.name != PUBLIC:
        variables |= {"GH_HOST": site.name, "GH_ENTERPRISE_TOKEN": stand_in}
    return variables


def git_base(site: Site) -> str:
    return site.git_prefix or f"http://{site.name}/"


def _spellings(site: Site) -> list[str]:
    """How the URL of one of its repositories may begin."""
    name = site.name
    found = [
        *(
            f"https://{name}/",
            f"https://{name}:443/",
            f"https://git@{name}/",
            f"git://{name}/",
            f"{site.web}/",
        ),
        *(f"git@{name}:/", f"git@{name}:", f"ssh://{name}/"),
        *(f"ssh://git@{name}/", f"ssh://git@{name}:22/", f"git+ssh://git@{name}/"),
    ]
    return found + ([f"https://www.{name}/", f"ssh://git@ssh.{name}:443/"] if name == PUBLIC else [])


def _other_spellings(site: Site, urls: Sequence[str]) -> list[str]:
    """How these URLs begin, with a user's name or capitals, say. A longer name could be a token."""
    user, name = r"[\w.-]{1,19}@", re.escape(site.name)
    start = re.compile(rf"(?i)(https|ssh)://({user})?{name}/|{user}{name}:/?")
    found = dict.fromkeys(match[0] for match in map(start.match, urls) if match)
    return [spelling for spelling in found if spelling not in _spellings(site)]


def with_rewrites_adapted(facts: Facts, granted: Sequence[Route]) -> Facts:
    """Git rewrites a URL only once, so the caller's own rewrites to GitHub must lead where ours do."""
    if (site := site_of(granted)) is None:
        return facts
    base, spellings = git_base(site), _spellings(site)
    # Of two rewrites that match equally, git takes the one whose base it saw first. This makes that ours.
    adapted = [Setting(f"url.{base}.insteadof", base)]
    for spelling in _other_spellings(site, facts.callers_git.remote_urls):
        adapted.append(Setting(f"url.{base}.insteadof", spelling))
    for setting in facts.callers_git.settings:
        start = next((one for one in spellings if setting.subsection.startswith(one)), None)
        if setting.section != "url" or start is None:
            adapted.append(setting)
        elif setting.value not in spellings or setting.subsection != start:
            adapted.append(replace(setting, key=setting.key.replace(start, base, 1)))
    return replace(facts, callers_git=replace(facts.callers_git, settings=tuple(adapted)))


def git_settings(site: Site, stand_in: str, proxy_url: str) -> list[tuple[str, str]]:
    base, logins = git_base(site), (stand_in, f"x-access-token:{stand_in}", f"oauth2:{stand_in}")
    spellings = [*_spellings(site), *(f"https://{login}@{site.name}/" for login in logins)]
    return [
        *((f"url.{base}.insteadOf", spelling) for spelling in dict.fromkeys(spellings)),
        (f"http.{base}.proxy", proxy_url),
        (f"http.{base}.extraHeader", f"Authorization: Bearer {stand_in}"),
        ("lfs.transfer.enableHrefRewrite", "true"),  # for a site that keeps LFS objects on its own host
    ]


def git_variables(settings: Sequence[tuple[str, str]], environment: Mapping[str, str]) -> dict[str, str]:
    """These settings, after those that the environment already holds."""
    count = environment.get("GIT_CONFIG_COUNT", "").strip() or "0"
    if not (count.isascii() and count.isdigit() and len(count) < 10):
        return {}  # git refuses to start with that, and says why
    variables = {"GIT_CONFIG_COUNT": str(int(count) + len(settings))}
    for number, (key, value) in enumerate(settings, int(count)):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables
