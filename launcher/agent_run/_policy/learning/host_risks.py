"""Hosts that an agent must not get only by asking for them."""

import ipaddress

from agent_run._policy import hosts
from agent_run._policy.routes import is_loopback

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


def host_warning(pattern: str, *, was_granted: bool) -> str | None:
    """`was_granted` means that a person gave a run this very grant."""
    rule = hosts.parse_rule(pattern)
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
