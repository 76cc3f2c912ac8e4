"""Answers "may the run reach this, and if not, what would let it?" from a Plan."""

import shlex

from msgspec import Struct
from msgspec.structs import replace

from agent_run._policy import git_layout, hosts, paths, routes, widening
from agent_run._policy.facts import Facts, Guarded
from agent_run._policy.mount_tree import Mount, MountTree, as_served
from agent_run._policy.plan import Plan
from agent_run._policy.policy import Policy


class Answer(Struct, frozen=True):
    access: str
    allowed: bool
    reason: str
    fix: str | None = None


def explain_host(target: str, plan: Plan, policy: Policy) -> list[Answer]:
    """`target` is a URL, or a host with or without a port."""
    if plan.network:
        return [Answer("connect", True, "the run shares the host's network, unfiltered")]
    url = routes.parse_url(target if "://" in target else f"https://{target}")
    if url is None:
        return [Answer("connect", False, "the proxy takes no such host or scheme", "--grant network")]
    if rule := hosts.matching(map(hosts.parse_rule, plan.hosts), url.host, url.port):
        is_name = not hosts.is_address(url.host) and url.host != hosts.LOCALHOST
        condition = ", if its address is public" if is_name else ""
        return [Answer("connect", True, f"granted by network:{rule}{condition}")]
    has_loopback = "private-loopback" not in plan.missing
    has = "only a loopback of its own" if has_loopback else "no network, and no loopback"
    fix = "--grant " + shlex.quote(hosts.grant_for(url.host, url.port))
    ceiling = list(map(str, policy.ceilings[-1].grants)) if policy.ceilings else None
    asks = policy.has("ask") and url.host != hosts.LOCALHOST  # clients do not take that to the proxy
    if asks and widening.may_ask(url.host, url.port, policy.expected_denials, ceiling):
        return [Answer("connect", False, "unless you allow it: network:@ask has the connection wait", fix)]
    return [Answer("connect", False, "no grant names it" if plan.proxy else f"the run has {has}", fix)]


def explain_path(path: str, plan: Plan, policy: Policy, facts: Facts, *, is_socket: bool) -> list[Answer]:
    mount = MountTree(as_served(plan.mounts)).covering(path)
    accesses = ["connect"] if is_socket else ["read", "write"]
    if guarded := _guard(path, (*facts.state, *facts.hidden)):
        return [Answer(access, False, guarded.why) for access in accesses]
    if is_socket:
        if mount.kind == "socket":
            return [Answer("connect", True, "granted")]
        return [Answer("connect", False, "a socket of the host's", _grant("socket", path))]
    if git_layout.is_stand_in(mount):
        mount = replace(mount, kind="read")
    if mount.why in (git_layout.CONFIG_COPY, git_layout.CONFIG_WITHOUT_CREDENTIALS):
        return [Answer("read", True, mount.why), Answer("write", False, mount.why, _grant("write", path))]
    if mount.kind in ("proc", "proc-read", "devpts") or (mount.kind == "link" and path.startswith("/dev/")):
        return [Answer("read", True, mount.why), Answer("write", mount.kind != "proc-read", mount.why)]
    return [_reading(path, mount, facts), _writing(path, mount, policy, facts)]


def _guard(path: str, guards: tuple[Guarded, ...]) -> Guarded | None:
    return next((guarded for guarded in guards if paths.within(path, guarded.path)), None)


def _grant(kind: str, path: str) -> str | None:
    refused = ("/proc", "/sys") if kind == "write" else ("/proc",)
    return None if paths.within_any(path, refused) else "--grant " + shlex.quote(f"{kind}:{path}")


def _reading(path: str, mount: Mount, facts: Facts) -> Answer:
    if mount.kind in ("read", "write", "device"):
        return Answer("read", True, mount.why)
    secret = _guard(path, facts.secrets)
    return Answer("read", False, secret.why if secret else _absence(mount), _grant("read", path))


def _writing(path: str, mount: Mount, policy: Policy, facts: Facts) -> Answer:
    if mount.kind in ("write", "device"):
        return Answer("write", True, mount.why)
    if code := _guard(path, facts.launcher):
        return Answer("write", False, code.why)
    if any(paths.within(home, path) for home in facts.homes):
        return Answer("write", False, "the home directory and those above it are never writable")
    if guarded := _guard(path, (*facts.protected, *facts.secrets)):
        return Answer("write", False, guarded.why, _grant("write", path))
    if mount.kind != "read":
        return Answer("write", False, _absence(mount), _grant("write", path))
    if paths.within(path, policy.workspace) and policy.workspace not in facts.entries:
        return Answer("write", False, "the workspace is read-only", "--grant workspace_rw")
    return Answer("write", False, f"{mount.why}: read-only", _grant("write", path))


def _absence(mount: Mount) -> str:
    if mount.kind in ("scratch", "file"):
        return f"the run has a throwaway {mount.path} of its own, not the host's"
    return mount.why
