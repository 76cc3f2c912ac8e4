"""The Plan: what the kernel will be told. The launch, `--dry-run` and `why` all read the same one."""

from __future__ import annotations

from msgspec import Struct

from agent_run._policy.mount_tree import Mount
from agent_run._policy.policy import Limits
from agent_run._policy.syscalls import Rule


class Plan(Struct, frozen=True, kw_only=True):
    isolation: str
    network: bool  # the host's
    subprocess: bool
    mounts: tuple[Mount, ...]  # real ones only with namespaces; the other backends make rules of them
    cwd: str
    home: str
    tmp: str
    cgroup: bool
    limits: Limits
    missing: tuple[str, ...]  # secondary protections
    warnings: tuple[str, ...]
    namespaces: tuple[str, ...] = ()
    landlock_abi: int = 0  # 0: not used
    syscalls: tuple[Rule, ...] = ()
    brokered: tuple[str, ...] = ()  # the kinds of call that init checks, or makes for the run
    listed: tuple[str, ...] = ()  # the directories that init opens for it
    proxy: bool = False  # without `network`, it is the only way out
    hosts: tuple[str, ...] = ()
    forwarded: tuple[int, ...] = ()
    published: tuple[int, ...] = ()
    guest_socket: str = ""
    guest_modules: str = ""  # for PYTHONPATH
