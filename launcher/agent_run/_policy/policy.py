"""The Policy: everything that a launch asked for, with paths resolved. Frozen at launch."""

from __future__ import annotations

from msgspec import Struct, field

from agent_run._policy import paths
from agent_run._policy.grants import Grant
from agent_run._policy.settings import MAX_LABEL_LENGTH, Settings
from agent_run._policy.terms import Budget, Ceiling, HeldToken, Price, Route
from agent_run._text import printable
from agent_run.errors import PolicyError


class Limits(Struct, frozen=True):
    memory: int | None = None
    pids: int | None = None
    cpus: float | None = None

    def or_else(self, outer: Limits) -> Limits:
        return Limits(self.memory or outer.memory, self.pids or outer.pids, self.cpus or outer.cpus)

    def requested(self) -> list[str]:
        return [name for name in self.__struct_fields__ if getattr(self, name) is not None]


class Link(Struct, frozen=True):
    """A symbolic link on the host."""

    path: str
    target: str


class Policy(Struct, frozen=True):
    command: tuple[str, ...]
    workspace: str
    cwd: str
    grants: tuple[Grant, ...]
    hide: tuple[str, ...]
    env: tuple[tuple[str, str | None], ...]
    name: str | None
    agent: str
    tenant: str | None
    limits: Limits
    timeout: float | None
    grace: float
    restart: bool
    max_restarts: int
    backoff: float
    detach: bool
    isolation: str  # as asked for, so perhaps auto
    strict: bool
    profile_files: tuple[str, ...]
    links: tuple[Link, ...]  # on the way to the workspace and the granted paths, as they were typed
    publish: tuple[int, ...] = ()
    budgets: tuple[Budget, ...] = ()
    on_stop: tuple[str, ...] = ()
    routes: tuple[Route, ...] = ()  # one for each secret that is granted
    prices: tuple[Price, ...] = ()
    token: HeldToken | None = None
    token_file: str | None = None
    ceilings: tuple[Ceiling, ...] = ()  # its token's, and its ancestors'
    lease: float | None = None
    health_cmd: str | None = None
    health_interval: float = 5.0
    max_concurrent: int | None = None
    allow_irreversible: tuple[str, ...] = ()  # effects' names, or *
    breaker_failures: int = 5
    breaker_cooldown: float = 60.0
    # A command that the agent left to be run for it. It is executed instead, and gets to see nothing more.
    followup: tuple[str, ...] = field(default=(), name="errand")
    outer_agents: tuple[str, ...] = ()  # of a sub-agent, its ancestors' types

    @property
    def agents(self) -> tuple[str, ...]:
        return (self.agent, *self.outer_agents)

    def has(self, kind: str) -> bool:
        return any(grant.kind == kind for grant in self.grants)

    def granted(self, *kinds: str) -> list[str]:
        return [grant.path for grant in self.grants if grant.kind in kinds and grant.path]

    def targets(self, kind: str) -> list[str]:
        return [grant.target for grant in self.grants if grant.kind == kind and grant.target]

    @property
    def has_proxy(self) -> bool:
        return self.has("secret") or (not self.has("network") and (self.has("host") or bool(self.publish)))

    @property
    def forwarded(self) -> list[int]:
        """The ports of the host's loopback that appear on the run's."""
        local = [target for target in self.targets("host") if target.startswith("localhost:")]
        return [] if self.has("network") else [int(target.partition(":")[2]) for target in local]

    @property
    def writable(self) -> list[str]:
        return [*([self.workspace] if self.has("workspace_rw") else []), *self.granted("write")]

    @property
    def readable(self) -> list[str]:
        return [self.workspace, *self.granted("read", "write")]


def build_policy(
    settings: Settings,
    command: tuple[str, ...],
    *,
    cwd: str,
    profile_name: str | None = None,
    profile_files: tuple[str, ...] = (),
    links: tuple[Link, ...] = (),
) -> Policy:
    """Fill in the defaults. The paths in `settings` are already resolved."""
    if not command or not command[0]:
        raise PolicyError("there is no command to run. Write: agent-run [OPTIONS] -- COMMAND...")
    if any("\0" in word for word in command):
        raise PolicyError("the command holds a NUL character. Remove it")
    workspace = settings.workspace or cwd
    default_agent = printable(profile_name or paths.basename(command[0]) or command[0]).strip()
    return Policy(
        command=command,
        workspace=workspace,
        cwd=cwd if paths.within(cwd, workspace) else workspace,
        grants=tuple(dict.fromkeys(settings.grants)),
        hide=tuple(dict.fromkeys(settings.hide)),
        env=settings.env,
        name=settings.name,
        agent=settings.agent or default_agent[:MAX_LABEL_LENGTH],
        tenant=settings.tenant,
        limits=Limits(settings.memory, settings.pids, settings.cpus),
        timeout=settings.timeout,
        grace=5.0 if settings.grace is None else settings.grace,
        restart=settings.restart == "on-crash",
        max_restarts=5 if settings.max_restarts is None else settings.max_restarts,
        backoff=1.0 if settings.backoff is None else settings.backoff,
        detach=bool(settings.detach),
        isolation=settings.isolation or "auto",
        strict=bool(settings.strict),
        profile_files=profile_files,
        links=links,
        publish=tuple(dict.fromkeys(settings.publish)),
        budgets=tuple({budget.key: budget for budget in settings.budget}.values()),
        prices=settings.prices,
        lease=settings.lease,
        health_cmd=settings.health_cmd,
        health_interval=settings.health_interval or 5.0,
        max_concurrent=settings.max_concurrent,
        allow_irreversible=settings.allow_irreversible,
        breaker_failures=settings.breaker_failures or 5,
        breaker_cooldown=settings.breaker_cooldown or 60.0,
    )
