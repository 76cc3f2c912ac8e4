"""The Policy: everything that a launch asked for, with paths resolved. Frozen at launch."""

from __future__ import annotations

import functools

from msgspec import Struct, field

from agent_run._policy.grants import Grant

THROWAWAY, PROJECT = "throwaway", "project"  # the values of --home that are not names


class Budget(Struct, frozen=True):
    key: str
    limit: float
    window: float | None = None  # seconds


class KeyRule(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One rule on a secret. Each tuple holds patterns, and an empty one matches any request."""

    action: str  # allow, deny or ask
    method: tuple[str, ...] = ()
    path: tuple[str, ...] = ()
    model: tuple[str, ...] = ()
    graphql: tuple[str, ...] = ()
    push: tuple[str, ...] = ()
    effect: str | None = None


class RuleList(Struct, frozen=True):
    """A request must pass every list on its secret, so a further list can only narrow."""

    secret: str
    origin: str  # launch, token or sub-agent
    rules: tuple[KeyRule, ...]
    upstream: str | None = None  # of a token's list: the only one that its paths were written for


class Route(Struct, frozen=True):
    """Where a secret goes. None stands for "not said in this layer"."""

    name: str
    upstream: str | None = None
    header: str | None = None
    base_url_env: str | None = None
    serves_git: bool = False  # GitHub's token may also go to the site that its upstream belongs to
    rules: tuple[KeyRule, ...] = ()  # only as a profile says them. Those in force are the Policy's


class Price(Struct, frozen=True):
    """In US dollars for a million tokens."""

    model: str
    input: float
    output: float
    cache_read: float
    cache_write: float


class Ceiling(Struct, frozen=True):
    """The most that a token, or a parent, lets a run reach."""

    workspace: str
    grants: tuple[Grant, ...]


class HeldToken(Struct, frozen=True):
    """Enough to know that a token has been revoked or has expired, and nothing to present it with."""

    lineage: tuple[str, ...]  # its ancestors' ids, and then its own
    expires: float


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


class Home(Struct, frozen=True):
    """A kept home. Only that of a project depends on a workspace and an agent type."""

    name: str
    tenant: str | None
    workspace: str | None = None
    agent: str | None = None


class Templates(Struct, frozen=True):
    """What each attempt fills in from its own environment, which holds new stand-ins and a new port."""

    words: tuple[int, ...]  # positions in the command
    env: tuple[tuple[str, str], ...]


class Policy(Struct, frozen=True, dict=True):
    """History stores this. A new field needs a default, and no field may change its stored name."""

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
    tty: bool = False
    expected_denials: tuple[str, ...] = ()  # patterns of hosts
    entrypoint: tuple[str, ...] = ()  # the command starts with these words, which nobody had to type
    home: Home | None = None
    home_files: tuple[tuple[str, str], ...] = ()
    templates: Templates | None = None
    public_env: tuple[tuple[str, str], ...] = ()  # set by a built-in profile, so history may keep the values
    trace: bool = False
    snapshot: bool | str = False  # or auto: a tree past the limit gives a warning, and no snapshot
    snapshot_skip: tuple[str, ...] = ()
    snapshot_max: int | None = None
    ask_timeout: float = 60.0
    private_tmp: bool = False
    rules: tuple[RuleList, ...] = ()  # also on secrets that are not granted, since a resume may add those
    log: bool = False

    @property
    def agents(self) -> tuple[str, ...]:
        return (self.agent, *self.outer_agents)

    # These are asked for each guard and each repository, and there can be 1,000 grants.
    @functools.cached_property
    def _kinds(self) -> frozenset[str]:
        return frozenset(grant.kind for grant in self.grants)

    @functools.cached_property
    def _paths_by_kinds(self) -> dict[tuple[str, ...], list[str]]:
        return {}

    def has(self, kind: str) -> bool:
        return kind in self._kinds

    def granted(self, *kinds: str) -> list[str]:
        if kinds not in (known := self._paths_by_kinds):
            known[kinds] = [grant.path for grant in self.grants if grant.kind in kinds and grant.path]
        return known[kinds].copy()

    def targets(self, kind: str) -> list[str]:
        return [grant.target for grant in self.grants if grant.kind == kind and grant.target]

    @property
    def rules_in_force(self) -> tuple[RuleList, ...]:
        return tuple(one for one in self.rules if one.secret in self.targets("secret"))

    @property
    def has_proxy(self) -> bool:
        is_filtered = self.has("host") or self.has("ask") or bool(self.publish)
        return self.has("secret") or (is_filtered and not self.has("network"))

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
