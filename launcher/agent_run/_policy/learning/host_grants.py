"""Which hosts a learnt profile names, and which an agent must not get only by asking for them."""

import ipaddress
from collections.abc import Collection, Sequence

from agent_run._policy import hosts
from agent_run._policy.grants import Grant
from agent_run._policy.routes import is_loopback

REFUSED = "a person refused this host"
# Any host grant gives a run the proxy, which names the hosts that it refuses. RFC 6761 reserves `invalid`.
NO_HOST = Grant("host", target="no-host.invalid")
_METADATA_NETWORKS = tuple(map(ipaddress.ip_network, (
    "169.254.0.0/16", "fe80::/10", "fd00:ec2::/32", "100.100.100.200/32", "168.63.129.16/32",
)))  # fmt: skip
_METADATA_NAMES = ("metadata", "metadata.google.internal", "metadata.goog", "instance-data")
# Services that often trust whoever reaches them from this machine.
_LOCAL_SERVICES = {
    port: service
    for service, ports in {
        "ssh": (22,),
        "a mail server": (25,),
        "a web server or an admin page": (80, 443, 631, 2019, 9090),
        "a container engine": (2375, 2376, 2377),
        "Kubernetes": (2379, 2380, 6443, 8001, 10250, 10255),
        "a database": (1433, 3306, 5432, 5984, 6379, 9200, 11211, 27017),
        "a proxy": (1080, 3128),
        "a message broker": (4222, 5672, 15672),
        "a store of secrets or settings": (8200, 8500),
        "a remote desktop": (3389, 5900, 6000),
        "a debugger or a notebook": (5005, 5678, 8888, 9222, 9229),
    }.items()
    for port in ports
}


def rule_of(grant: Grant) -> hosts.Rule:
    return hosts.parse_rule(grant.target or "")


def is_pattern(rule: hosts.Rule) -> bool:
    return rule.pattern.startswith(("*", "@"))


def without_covered(granted: Collection[Grant]) -> list[Grant]:
    """Those host grants that no other of them allows already."""
    rules = {rule_of(grant): grant for grant in granted}
    patterns = list(filter(is_pattern, rules))

    def is_covered(rule: hosts.Rule) -> bool:
        wider = (hosts.Rule(rule.pattern), *patterns)
        return any(other in rules and other != rule and other.covers(rule) for other in wider)

    return [grant for rule, grant in rules.items() if not is_covered(rule)]


def is_refused(rule: hosts.Rule, answers: Sequence[tuple[hosts.Rule, bool]]) -> bool:
    """The last word about it stands. A refusal that names no port is of every port."""
    for answered, is_allowed in reversed(answers):
        if is_allowed:
            if answered == rule or (answered.covers(rule) and not is_pattern(answered)):
                return False
        elif hosts.Rule(answered.pattern, answered.port or rule.port).covers(rule) or rule.covers(answered):
            return True
    return False


def host_warning(
    grant: Grant, answers: Sequence[tuple[hosts.Rule, bool]], *, was_granted: bool
) -> str | None:
    """`answers` are what people allowed or refused, in order. `was_granted` is about this very grant."""
    rule = rule_of(grant)
    if is_refused(rule, answers):
        return REFUSED
    address = ipaddress.ip_address(rule.pattern) if hosts.is_address(rule.pattern) else None
    if rule.pattern in _METADATA_NAMES or (address and any(address in one for one in _METADATA_NETWORKS)):
        return "a cloud hands out this machine's credentials at such an address"
    if was_granted:
        return None
    if is_loopback(rule.pattern):
        service = _LOCAL_SERVICES.get(rule.port or 80)
        return service and f"this port of your own machine usually belongs to {service}"
    if address and not hosts.is_public(rule.pattern):
        return "this is a private address, where services may trust whoever reaches them"
    return None
