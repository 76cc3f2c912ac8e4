"""The options of agent-run, as a table.

click builds the real parser and the help from it. Importing click would be a third of a launch, though, so
a command line with nothing unusual in it is read by `quick_parse`.
"""

from __future__ import annotations


class Option:
    def __init__(
        self, flag: str, metavar: str | None, help: str, *, key: str = "", many: bool = False
    ) -> None:
        """With no metavar, it takes no value."""
        self.flag, self.metavar, self.help, self.many = flag, metavar, help, many
        self.key = key or flag[2:].replace("-", "_")


REACH = (
    Option("--grant", "GRANT", "Allow something; may be repeated. Listed below.", key="grants", many=True),
    Option("--profile", "NAME|FILE", "Start from a built-in profile, or from a TOML file."),
    Option("--workspace", "DIR", "The directory that the run works on. Default: the current one."),
    Option("--hide", "GLOB", "Make matching paths unreadable; may be repeated.", many=True),
    Option("--isolation", "BACKEND", "auto, namespaces, landlock or seatbelt. Default: auto."),
    Option("--token", "FILE", "Take the grants from a token, and never have more. Or set AGENT_RUN_TOKEN."),
)
OPTIONS = (
    *REACH,
    Option("--env", "NAME[=VALUE]", "Pass on or set a variable; may be repeated.", many=True),
    Option("--publish", "PORT", "Show a server inside on the host's loopback; may be repeated.", many=True),
    Option("--name", "NAME", "A name for the run, unique among live runs."),
    Option("--agent", "TYPE", "Its agent type. Default: the profile's name, else the command's."),
    Option("--tenant", "TENANT", "Whose run it is."),
    Option("--timeout", "DURATION", "Stop it after this long, like 90 or 10m. Pauses do not count."),
    Option("--memory", "SIZE", "Limit its memory, swap included, like 512M or 2G."),
    Option("--pids", "N", "Limit its processes and threads."),
    Option("--cpus", "N", "Limit its processor time, in cores, like 1.5."),
    Option("--budget", "KEY=N", "End it past this, like tokens=500k or usd=2; may be repeated.", many=True),
    Option("--lease", "DURATION", "End it if it sends no heartbeat for this long."),
    Option("--health-cmd", "COMMAND", "End it if this shell line, run inside, fails three times in a row."),
    Option("--health-interval", "DURATION", "The time between health checks. Default: 5s."),
    Option("--on-stop", "COMMAND", "Run this outside the sandbox once the run has ended, however it did."),
    Option("--grace", "DURATION", "The time between SIGTERM and the kill. Default: 5s."),
    Option("--restart", "no|on-crash", "Start it again after a crash; never after a stop. Default: no."),
    Option("--max-restarts", "N", "Give up after this many in a row. Default: 5."),
    Option("--backoff", "DURATION", "The first wait before a restart; it then doubles. Default: 1s."),
    Option("--detach", None, "Run in the background, and print the run's id."),
    Option("--strict", None, "Refuse to start if any protection is missing."),
    Option("--dry-run", None, "Print the compiled plan, and start nothing."),
    Option("--platform", "linux|macos", "With --dry-run: the platform to plan for."),
    Option("--json", None, "With --dry-run: print JSON."),
)
_BY_FLAG = {option.flag: option for option in OPTIONS}

Values = dict[str, "str | bool | tuple[str, ...]"]


def quick_parse(words: list[str]) -> tuple[Values, list[str]] | None:
    """The options that were given, and the command. None leaves the line to click."""
    values: Values = {}
    rest = list(words)
    while rest and rest[0].startswith("-"):
        flag, equals, value = rest.pop(0).partition("=")
        if flag == "--" and not equals:
            break
        option = _BY_FLAG.get(flag)
        if option is None or (option.metavar is None and equals):
            return None
        if option.metavar is None:
            values[option.key] = True
            continue
        if not equals:
            if not rest or rest[0].startswith("-"):
                return None
            value = rest.pop(0)
        earlier = values.get(option.key, ())
        values[option.key] = (*earlier, value) if option.many and isinstance(earlier, tuple) else value
    return (values, rest) if rest else None


def spell(key: str) -> str:
    return next(option.flag for option in OPTIONS if option.key == key)
