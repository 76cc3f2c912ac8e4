"""The grant vocabulary."""

from msgspec import Struct

from agent_run._text import printable, quoted, shorten, suggestion
from agent_run.errors import PolicyError

# How each grant is written, and what it allows. The help and the shell's completion come from this.
GRANTS = {
    "workspace_rw": "write in the workspace",
    "subprocess": "start child processes",
    "network": "use the host's network, unfiltered",
    "network:HOST": "reach HOST[:PORT], *.DOMAIN, @public or localhost:PORT, through the run's proxy",
    "network:@ask": "have a connection to any other host wait for agent-ctl allow or refuse",
    "secret:NAME": "use the credential in $NAME, without seeing it",
    "delegate": "start sub-agents with the same grants or fewer",
    "read:PATH": "read one more file or tree",
    "write:PATH": "write one more file or tree",
    "socket:PATH": "connect to one Unix socket of the host's",
}
PLAIN = tuple(form for form in GRANTS if ":" not in form)
ASK = "network:@ask"
MAX_PATH_LENGTH = 4096  # Linux's own. Following a path, or compiling a pattern, takes quadratic time
WITH_PATH = tuple(form.removesuffix(":PATH") for form in GRANTS if form.endswith(":PATH"))


class Grant(Struct, frozen=True):
    kind: str  # `host` for network:HOST and `ask` for network:@ask, so that neither is taken for `network`
    path: str | None = None
    target: str | None = None  # a host's pattern, or a secret's name

    def __str__(self) -> str:
        if self.kind == "ask":
            return ASK
        name, argument = "network" if self.kind == "host" else self.kind, self.path or self.target
        return name if argument is None else f"{name}:{argument}"


def parse_grants(text: str) -> list[Grant]:
    """One `--grant` value. Commas separate grants until one takes a path, which may hold commas."""
    grants, pieces = list[Grant](), text.split(",")
    for index, piece in enumerate(pieces):
        name, colon, argument = piece.partition(":")
        if colon and _kind(name) in WITH_PATH:
            return [*grants, _grant(name, ",".join([argument, *pieces[index + 1 :]]))]
        grants.append(_grant(name, argument if colon else None))
    return grants


def _kind(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _grant(name: str, argument: str | None) -> Grant:
    kind = _kind(name)
    if not kind:
        raise PolicyError(f"a grant is empty. Name one of: {', '.join(GRANTS)}")
    if kind in WITH_PATH:
        if not argument or not argument.strip():
            raise PolicyError(f"the grant {kind} needs a path. Write: {kind}:PATH")
        if len(argument) > MAX_PATH_LENGTH:
            raise PolicyError(f"the grant {kind} has a path of over {MAX_PATH_LENGTH} characters. Shorten it")
        return Grant(kind, argument.lstrip())
    if kind == "secret":
        variable = (argument or "").strip()
        if not is_variable(variable):  # not quoted, as it may be the value
            raise PolicyError("the grant secret needs a variable's name. Write it like secret:OPENAI_API_KEY")
        return Grant(kind, target=variable)
    if kind not in PLAIN:
        nearest = f"network:{shorten(kind, 80)}" if "." in kind else suggestion(kind, GRANTS)
        as_host = " For a host, write network:HOST" * (argument is None and "." not in kind)
        raise PolicyError(f"unknown grant {quoted(name)}. Did you mean {printable(nearest)}?{as_host}")
    if argument is None:
        return Grant(kind)
    if kind != "network":
        raise PolicyError(f"the grant {kind} takes no argument. Write: {kind}")
    if f"network:{argument.strip().lower()}" == ASK:
        return Grant("ask")
    from agent_run._policy.hosts import parse_rule

    return Grant("host", target=str(parse_rule(argument)))


def is_variable(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not name.startswith("AGENT_RUN_")
