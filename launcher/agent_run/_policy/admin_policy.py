"""The administrator's ceiling on every launch."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from agent_run._policy import paths
from agent_run._policy.grants import WITH_PATH, Grant, parse_grants
from agent_run._policy.options import OPTIONS
from agent_run._policy.policy import Limits, Policy, Route
from agent_run._policy.profile import read_table, refuse_slips
from agent_run._policy.values import parse_texts
from agent_run._text import quoted, shorten, suggestion
from agent_run.errors import PolicyError

_LIMITS = ("timeout", "memory", "pids", "cpus")
_KEYS = ("deny_grants", "hide", "strict", *(f"max_{name}" for name in _LIMITS))
_WHOLE_KINDS = (*WITH_PATH, "secret")


class AdminPolicy(Struct, frozen=True):
    path: str
    lines: list[str]
    denied: tuple[tuple[str, Grant], ...]  # each as it was written, and what that means
    hide: tuple[str, ...]
    strict: bool
    maxima: dict[str, float]

    def refusal(self, what: str, key: str, value: str = "", *, fix: str) -> PolicyError:
        place = self._place_of(key, value)
        return PolicyError(f"{what} by {place}. {fix}, or have an administrator change that line")

    def explained(self, problem: str) -> str:
        """A host's refusal starts with the option that it cannot enforce, which this file may have set."""
        name = problem.partition(" ")[0].removeprefix("--")
        if not (name in self.maxima or (name == "strict" and self.strict)):
            return problem
        key = name if name == "strict" else f"max_{name}"
        return f"{problem}. Every launch gets --{name} from {self._place_of(key)}"

    def _place_of(self, key: str, value: str = "") -> str:
        number = _line_of(self.lines, key, value)
        return f"{self.path}, line {number}: {shorten(self.lines[number - 1].strip(), 120)}"


def _line_of(lines: list[str], key: str, value: str = "") -> int:
    """Where the key is set, or where its list has the value."""
    setting = re.compile(rf"""\s*["']?{re.escape(key).replace("_", "[_-]")}["']?\s*=""", re.I)
    start = next((index for index, line in enumerate(lines) if setting.match(line)), 0)
    is_listed = re.compile(rf"""[^#]*["']{re.escape(value)}["']""").match
    return 1 + next((index for index in range(start, len(lines)) if value and is_listed(lines[index])), start)


def parse(path: str, data: bytes, real_path: Callable[[str], str]) -> AdminPolicy:
    """`real_path` expands ~ and follows links."""
    values, text = read_table(data)
    lines, settings = text.split("\n"), {}
    for key, value in values.items():
        try:
            settings[key] = _parse_value(key, value, real_path)
            for written in _paths_in(key, value):
                refuse_slips(written, key, text)
        except PolicyError as error:
            raise PolicyError(f"line {_line_of(lines, key)}: {error}") from None
    maxima = {name: settings[f"max_{name}"] for name in _LIMITS if f"max_{name}" in settings}
    denied, hide = settings.get("deny_grants", ()), settings.get("hide", ())
    return AdminPolicy(path, lines, denied, hide, settings.get("strict", False), maxima)


def _parse_value(key: str, value: object, real_path: Callable[[str], str]) -> Any:
    if key not in _KEYS:
        raise PolicyError(f"unknown key {quoted(key)}. Did you mean {suggestion(key, _KEYS)}?")
    if key != "deny_grants":
        return OPTIONS[key.removeprefix("max_")].parse(value, key)
    return tuple((text, grant) for text in parse_texts(value, key) for grant in _denied(text, real_path))


def _paths_in(key: str, value: object) -> Iterable[str]:
    if key != "deny_grants":
        return parse_texts(value, key) if key == "hide" else ()
    grants = (grant for text in parse_texts(value, key) for grant in _denied(text, str))
    return [grant.path for grant in grants if grant.path]


def _denied(text: str, real_path: Callable[[str], str]) -> list[Grant]:
    """A kind with no argument stands for all of that kind."""
    if (kind := text.strip().lower()) in _WHOLE_KINDS:
        return [Grant(kind)]
    grants = parse_grants(text)
    for grant in (grant for grant in grants if grant.path and not grant.path.startswith(("/", "~"))):
        raise PolicyError(f"the path in {grant} is relative. Start it with / or ~")
    return [replace(grant, path=grant.path and real_path(grant.path)) for grant in grants]


def applied(ceiling: AdminPolicy, policy: Policy, *, is_subagent: bool = False) -> Policy:
    """A limit that the launch leaves out is the highest allowed. A sub-agent is within its parent's."""
    check_grants(ceiling, policy.workspace, (*policy.grants, Grant("read", policy.workspace)))
    _check_upstreams(ceiling, policy.routes)
    limits: dict[str, Any] = {"timeout": policy.timeout, **asdict(policy.limits)}
    for name, most in ceiling.maxima.items():
        if limits[name] is not None and limits[name] > most:
            raise ceiling.refusal(f"this --{name} is more than is allowed", f"max_{name}", fix="Lower it")
        if limits[name] is None and not is_subagent:
            limits[name] = most
    hide, timeout = tuple(dict.fromkeys([*policy.hide, *ceiling.hide])), limits.pop("timeout")
    return replace(
        policy, hide=hide, strict=policy.strict or ceiling.strict, timeout=timeout, limits=Limits(**limits)
    )


def check_grants(ceiling: AdminPolicy, workspace: str, grants: Iterable[Grant]) -> None:
    for grant in grants:
        for text, denied in ceiling.denied:
            if _includes(grant, denied, workspace):
                is_workspace = grant == Grant("read", workspace)
                what = f"the workspace {workspace}" if is_workspace else f"the grant {grant}"
                fix = "Choose another" if is_workspace else "Leave it out"
                raise ceiling.refusal(f"{what} is denied", "deny_grants", text, fix=fix)


def _check_upstreams(ceiling: AdminPolicy, granted: Iterable[Route]) -> None:
    """A secret's grant opens the way to its upstream."""
    barred = [(text, denied) for text, denied in ceiling.denied if denied.kind == "host"]
    for route in granted if barred else ():
        for host, (text, denied) in itertools.product(_hosts_of(route), barred):
            if _hosts_overlap(Grant("host", target=host), denied):
                what = f"the grant secret:{route.name} reaches {host}, which is denied"
                raise ceiling.refusal(what, "deny_grants", text, fix="Leave it out")


def _hosts_of(route: Route) -> list[str]:
    from agent_run._policy import github, hosts, routes

    upstreams = [route.upstream or ""]
    if site := github.site_of([route]):
        upstreams += [site.web, *site.apis.values(), *(f"https://{host}" for host in site.storage)]
    return [hosts.authority(url.host, url.port) for url in map(routes.parse_url, upstreams) if url]


def _includes(grant: Grant, denied: Grant, workspace: str) -> bool:
    """Whether the grant gives any of what is denied."""
    if denied.path is None and denied.target is None:
        return grant.kind == denied.kind and grant != Grant("read", workspace)
    if denied.kind == "host":
        return grant.kind == "network" or (grant.kind == "host" and _hosts_overlap(grant, denied))
    if denied.path is None:
        return grant == denied
    kind, path = ("write", workspace) if grant.kind == "workspace_rw" else (grant.kind, grant.path)
    is_of_kind = kind == denied.kind or (kind, denied.kind) == ("write", "read")
    return bool(is_of_kind and path and (paths.within(path, denied.path) or paths.within(denied.path, path)))


def _hosts_overlap(grant: Grant, denied: Grant) -> bool:
    """A denied host with no port is denied on every port."""
    from agent_run._policy.hosts import PUBLIC, Rule, parse_rule

    given, barred = parse_rule(grant.target or ""), parse_rule(denied.target or "")
    if barred.pattern == PUBLIC:
        return given.pattern == PUBLIC
    barred = Rule(barred.pattern, barred.port or given.port)
    at_its_port = Rule(given.pattern, barred.port)
    has_port = Rule(given.pattern, given.port).covers(at_its_port)
    return has_port and (at_its_port.covers(barred) or barred.covers(at_its_port))
