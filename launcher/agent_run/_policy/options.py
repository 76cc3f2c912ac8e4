"""Every option of a launch, declared once.

The flag, the profile key, the Python keyword and the help all come from `Options`. To add an option, add a
row here and a field of the same name to `Policy`.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from importlib import import_module
from os import PathLike
from typing import Annotated, Any, Literal, Self, TypedDict

from agent_run._policy import paths
from agent_run._policy import values as v
from agent_run._policy.policy import PROJECT, THROWAWAY, Home, Limits, Policy, Templates
from agent_run._policy.values import MAX_LABEL_LENGTH
from agent_run._text import printable, quoted, suggestion
from agent_run.errors import PolicyError

BACKENDS = {"namespaces": "linux", "landlock": "linux", "seatbelt": "macos"}  # strongest first
RESTART_CHOICES = ("no", "on-crash")

# The groups of --help, most used first.
POWERS, LIMITS, RUNNING = "What it may do", "Limits", "Running it"
STOPPING, UNDOING, CHECKING = "Stopping and restarting", "Undoing it", "Checking the sandbox"
GROUPS = (POWERS, LIMITS, RUNNING, STOPPING, UNDOING, CHECKING)

Path = str | PathLike[str]
Duration = float | str | timedelta
# One layer of parsed options: a profile, a token's defaults, or the flags. It lacks what was not said.
Settings = dict[str, Any]


class Option:
    def __init__(
        self,
        parse: Callable[[object, str], Any],
        group: str | None = None,
        metavar: str | None = None,
        help: str = "",
        *,
        default: object = None,
        adds_up: bool = False,
        flag: str = "",
    ) -> None:
        """With no group it has no flag, and with no metavar its flag takes no value.

        Values that add up are joined across profiles and flags. For any other option, the last one wins.
        """
        self.parse, self.group, self.metavar, self.help = parse, group, metavar, help
        self.name, self.flag, self.adds_up = "", flag, adds_up
        self.default = () if adds_up else default

    def named(self, name: str) -> Self:
        self.name, self.flag = name, self.flag or "--" + name.replace("_", "-")
        return self


def _from(module: str, parser: str) -> Callable[[object, str], Any]:
    """A parser whose module is loaded only if its option is used."""
    return lambda value, what: getattr(import_module(f"agent_run._policy.{module}"), parser)(value, what)


_backend, _budgets = v.one_of("auto", *BACKENDS), _from("budgets", "parse_budgets")
_secrets, _prices = _from("routes", "parse_routes"), _from("routes", "parse_prices")
_home = _from("homes", "parse_home")
_credentials, _home_files = _from("startup", "parse_credentials"), _from("startup", "parse_home_files")


class Options(TypedDict, total=False):
    """The options of `agent-run`. None is the same as leaving one out."""

    grants: Annotated[
        Sequence[str] | None,
        Option(v.parse_grant_list, POWERS, "GRANT", "Allow one of the grants.", adds_up=True, flag="--grant"),
    ]
    profile: Annotated[
        Path | None,
        Option(v.parse_text, POWERS, "NAME|FILE", "Start from a built-in profile, or a TOML file."),
    ]
    workspace: Annotated[
        Path | None,
        Option(v.parse_path, POWERS, "DIR", "The directory to work on. Default: the current one."),
    ]
    home: Annotated[
        str | None,
        Option(_home, POWERS, "project|NAME", "Keep its $HOME between runs.", default=THROWAWAY),
    ]
    env: Annotated[
        Mapping[str, str] | Sequence[str] | None,
        Option(v.parse_env, POWERS, "NAME[=VALUE]", "Pass on or set a variable.", adds_up=True),
    ]
    hide: Annotated[
        Sequence[str] | None, Option(v.parse_paths, POWERS, "GLOB", "Make matches unreadable.", adds_up=True)
    ]
    private_tmp: Annotated[
        bool | None,
        Option(v.parse_boolean, POWERS, None, "Give it a /tmp under landlock too. Slower.", default=False),
    ]
    publish: Annotated[
        Sequence[int] | int | None,
        Option(v.parse_ports, POWERS, "PORT", "Show a server inside on the host's loopback.", adds_up=True),
    ]
    token: Annotated[
        Path | None,
        Option(v.parse_text, POWERS, "FILE", "Take the grants from a token. Or set AGENT_RUN_TOKEN."),
    ]

    timeout: Annotated[
        Duration | None,
        Option(v.parse_duration, LIMITS, "DURATION", "Stop it after this long, like 90 or 10m."),
    ]
    memory: Annotated[
        int | str | None, Option(v.parse_memory, LIMITS, "SIZE", "Limit its memory, like 512M or 2G.")
    ]
    pids: Annotated[int | None, Option(v.count_from(1, 1 << 22), LIMITS, "N", "Limit processes and threads.")]
    cpus: Annotated[float | None, Option(v.parse_cpus, LIMITS, "N", "Limit processor time, in cores.")]
    budget: Annotated[
        Mapping[str, float | str] | Sequence[str] | None,
        Option(_budgets, LIMITS, "KEY=N", "End it past this, like tokens=500k or usd=2.", adds_up=True),
    ]
    lease: Annotated[
        Duration | None,
        Option(v.parse_duration, LIMITS, "DURATION", "End it after this long with no heartbeat."),
    ]
    ask_timeout: Annotated[
        Duration | None,
        Option(v.parse_duration, LIMITS, "DURATION", "How long network:@ask waits for you.", default=60.0),
    ]
    health_cmd: Annotated[
        str | None,
        Option(v.parse_text, LIMITS, "COMMAND", "End it if this shell line fails 3 times in a row."),
    ]
    health_interval: Annotated[
        Duration | None, Option(v.parse_duration, LIMITS, "DURATION", "The time between checks.", default=5.0)
    ]

    detach: Annotated[
        bool | None,
        Option(v.parse_boolean, RUNNING, None, "Run in the background; print its id.", default=False),
    ]
    tty: Annotated[
        bool | None,
        Option(v.parse_boolean, RUNNING, None, "With --detach: give it a terminal to join.", default=False),
    ]
    log: Annotated[
        bool | None,
        Option(v.parse_boolean, RUNNING, None, "Keep a copy of its output, as --detach does.", default=False),
    ]
    entrypoint: Annotated[
        Sequence[str] | None,
        Option(v.parse_words, RUNNING, "CMD", "Words that go before COMMAND. '' clears them.", default=()),
    ]
    name: Annotated[str | None, Option(v.parse_label, RUNNING, "NAME", "A name, unique among live runs.")]
    agent: Annotated[
        str | None,
        Option(v.parse_label, RUNNING, "TYPE", "Its type. Default: the profile's or command's name."),
    ]
    tenant: Annotated[str | None, Option(v.parse_label, RUNNING, "TENANT", "Whose run it is.")]

    grace: Annotated[
        Duration | None,
        Option(v.parse_duration_or_zero, STOPPING, "DURATION", "From SIGTERM to the kill.", default=5.0),
    ]
    on_stop: Annotated[
        str | None,
        Option(v.parse_text, STOPPING, "COMMAND", "Run this outside the sandbox once it has ended."),
    ]
    restart: Annotated[
        str | None,
        Option(v.one_of(*RESTART_CHOICES), STOPPING, "no|on-crash", "When to restart it.", default="no"),
    ]
    max_restarts: Annotated[
        int | None, Option(v.count_from(0), STOPPING, "N", "Give up after this many in a row.", default=5)
    ]
    backoff: Annotated[
        Duration | None,
        Option(v.parse_duration_or_zero, STOPPING, "DURATION", "The wait before a restart.", default=1.0),
    ]

    snapshot: Annotated[
        bool | Literal["auto"] | None,
        Option(v.parse_boolean_or_auto, UNDOING, None, "Record its files, for diff and undo.", default=False),
    ]
    snapshot_skip: Annotated[
        Sequence[str] | None, Option(v.parse_paths, UNDOING, "GLOB", "Leave matches out.", adds_up=True)
    ]
    snapshot_max: Annotated[
        int | str | None, Option(v.parse_size, UNDOING, "SIZE", "Refuse a larger tree than this.")
    ]

    isolation: Annotated[
        str | None, Option(_backend, CHECKING, "BACKEND", f"One of {', '.join(BACKENDS)}.", default="auto")
    ]
    strict: Annotated[
        bool | None,
        Option(v.parse_boolean, CHECKING, None, "Refuse if a protection is missing.", default=False),
    ]
    trace: Annotated[
        bool | None,
        Option(v.parse_boolean, CHECKING, None, "Log each file that it is denied.", default=False),
    ]

    secrets: Annotated[Mapping[str, Mapping[str, Any]] | None, Option(_secrets, adds_up=True)]
    prices: Annotated[Mapping[str, Mapping[str, float]] | None, Option(_prices, adds_up=True)]
    credentials: Annotated[Sequence[Mapping[str, Any]] | None, Option(_credentials, adds_up=True)]
    home_files: Annotated[Mapping[str, str] | None, Option(_home_files, adds_up=True)]
    expected_denials: Annotated[Sequence[str] | None, Option(v.parse_host_patterns, adds_up=True)]
    max_concurrent: Annotated[int | None, Option(v.count_from(1))]
    allow_irreversible: Annotated[bool | Sequence[str] | None, Option(v.parse_names_or_all, default=())]
    breaker_failures: Annotated[int | None, Option(v.count_from(1), default=5)]
    breaker_cooldown: Annotated[Duration | None, Option(v.parse_duration, default=60.0)]


OPTIONS: dict[str, Option] = {n: row.__metadata__[0].named(n) for n, row in Options.__annotations__.items()}
DEFAULTS: Settings = {name: option.default for name, option in OPTIONS.items()}
PROFILE_KEYS = tuple(name for name in OPTIONS if name not in ("profile", "token"))


def parse_options(values: Mapping[str, object], *, as_flags: bool = False) -> Settings:
    """Check one layer of options. With `as_flags`, errors name the flag and not the key."""
    for key in (key for key in values if key not in OPTIONS):
        raise unknown_key(key)
    names = {key: OPTIONS[key].flag if as_flags else key for key in values}
    return {key: OPTIONS[key].parse(raw, names[key]) for key, raw in values.items()}


def merge(earlier: Settings, later: Settings) -> Settings:
    joined = {key: earlier[key] + later[key] for key in later if key in earlier and OPTIONS[key].adds_up}
    return earlier | later | joined


def unknown_key(key: str, *also_known: str) -> PolicyError:
    nearest = suggestion(key, [*PROFILE_KEYS, *also_known])
    return PolicyError(f"unknown key {quoted(key)}. Did you mean {nearest}?")


def build_policy(
    settings: Settings, command: tuple[str, ...], *, cwd: str, profile_name: str | None = None
) -> Policy:
    """Fill in the defaults. The paths in `settings` are already resolved, and its credentials chosen."""
    values = DEFAULTS | settings
    entrypoint, credentials = values["entrypoint"], values["credentials"]
    arguments = [word for one in credentials for word in one.arguments] if entrypoint else []
    positions = tuple(range(len(entrypoint), len(entrypoint) + len(arguments)))
    variables = tuple(pair for one in credentials for pair in one.env)
    command = (*entrypoint, *arguments, *command)
    if not command or not command[0]:
        raise PolicyError("there is no command to run. Write: agent-run [OPTIONS] -- COMMAND...")
    if sum(map(len, (*command, *(text for _, text in values["env"] if text)))) > v.MAX_COMMAND_LENGTH:
        raise PolicyError(
            f"the command and its variables are over the limit of {v.MAX_COMMAND_LENGTH >> 20} MiB. "
            "Pass long text as input, or in a file"
        )
    if any("\0" in word for word in command):
        raise PolicyError("the command holds a NUL character. Remove it")
    workspace = values["workspace"] or cwd
    default_agent = printable(profile_name or paths.basename(command[0]) or command[0]).strip()
    agent = values["agent"] or default_agent[:MAX_LABEL_LENGTH]
    # An option goes into the field of its name as it is, unless it is listed here.
    derived = {
        "workspace": workspace,
        "cwd": cwd if paths.within(cwd, workspace) else workspace,
        "agent": agent,
        "home": _kept_home(values["home"], values["tenant"], workspace, agent),
        "home_files": tuple(dict(values["home_files"]).items()),
        "templates": Templates(positions, variables) if positions or variables else None,
        "limits": Limits(values["memory"], values["pids"], values["cpus"]),
        "restart": values["restart"] == "on-crash",
        "budgets": tuple({budget.key: budget for budget in values["budget"]}.values()),
        **{name: tuple(dict.fromkeys(values[name])) for name in ("grants", "hide", "publish")},
        # Only the host can resolve these two.
        "on_stop": (),
        "token": None,
    }
    plain = {name: values[name] for name in Policy.__struct_fields__ if name in values}
    return Policy(command=command, profile_files=(), links=(), **plain | derived)


def _kept_home(name: str, tenant: str | None, workspace: str, agent: str) -> Home | None:
    if name == THROWAWAY:
        return None
    return Home(name, tenant, workspace, agent) if name == PROJECT else Home(name, tenant)
