"""A model of Seatbelt, for the part of SBPL that our profiles use. It refuses all else.

sandbox-exec rejects a whole profile for one unknown name. So add a name here only after seeing it in a
profile that runs on every macOS that we support.
"""

import re
from dataclasses import dataclass


class Rejected(Exception):
    """The profile has a form that the model does not know."""


class Ambiguous(Exception):
    """The answer depends on how Seatbelt ranks rules, on which accounts differ."""


class Symbol(str):
    pass


class Pattern(str):
    pass


_PATH = {"literal", "subpath", "path-ancestors", "regex", "extension"}
_TARGET = {"target"}
_SYSCTL = {"sysctl-name", "sysctl-name-prefix"}
_IPC = {"ipc-posix-name", "ipc-posix-name-prefix"}
_PREFERENCES = ("user-preference-read", "user-preference-write", "managed-preference-read")
_WRITES = ("data", "create", "unlink", "mode", "owner", "times", "xattr")

# What the kernel asks about, and the filters that apply to each.
OPERATIONS = {
    **dict.fromkeys(("file-read-data", "file-read-metadata", "file-read-xattr"), _PATH),
    **{f"file-write-{what}": _PATH for what in _WRITES},
    **dict.fromkeys(("file-link", "file-clone", "file-map-executable", "file-test-existence"), _PATH),
    "file-ioctl": {*_PATH, "ioctl-command"},
    "process-exec": _PATH,
    **dict.fromkeys(("signal", "system-sched", "process-info-pidinfo", "process-info-listpids"), _TARGET),
    "mach-lookup": {"global-name", "local-name", "xpc-service-name-prefix"},
    **dict.fromkeys(("sysctl-read", "sysctl-write"), _SYSCTL),
    **dict.fromkeys(("ipc-posix-sem", "ipc-posix-shm-read-data", "ipc-posix-shm-write-create"), _IPC),
    "network-outbound": {"remote", "literal", "control-name"},
    **dict.fromkeys(("network-bind", "network-inbound"), ("local",)),
    "system-socket": {"socket-domain", "socket-protocol"},
    "system-fcntl": {"fcntl-command"},
    **dict.fromkeys(("process-fork", "pseudo-tty", "job-creation", "lsopen", "appleevent-send"), ()),
    "nvram-get": (),
    **dict.fromkeys(_PREFERENCES, ("preference-domain",)),
}
_FAMILIES = {
    name: [operation for operation in OPERATIONS if operation.startswith(name.rstrip("*"))]
    for name in (
        "file-read*",
        "file-write*",
        "process-info*",
        "nvram*",
        "ipc-posix-shm",
        "ipc-posix-shm-read*",
    )
}
# In version 1, (deny default) leaves these allowed.
_BEYOND_THE_DEFAULT = {
    "file-link", "file-clone", "file-map-executable", "file-test-existence", "system-fcntl",
    *_FAMILIES["process-info*"], *_FAMILIES["nvram*"],
}  # fmt: skip


def _within(path, tree):
    return (path + "/").startswith(tree.rstrip("/") + "/")


# Filter: the fact that it looks at, and how.
_BY_STRING = {
    "literal": ("path", str.__eq__),
    "path-literal": ("path", str.__eq__),
    "subpath": ("path", _within),
    "path-ancestors": ("path", lambda path, leaf: path != leaf and _within(leaf, path)),
    "extension": ("extension", str.__eq__),
    "global-name": ("name", str.__eq__),
    "local-name": ("local_name", str.__eq__),
    "preference-domain": ("domain", str.__eq__),
    "xpc-service-name-prefix": ("xpc", str.startswith),
    "control-name": ("control", str.__eq__),
    **dict.fromkeys(("sysctl-name", "ipc-posix-name"), ("name", str.__eq__)),
    **dict.fromkeys(("sysctl-name-prefix", "ipc-posix-name-prefix"), ("name", str.startswith)),
}
_BY_SYMBOL = {
    "target": ("target", ("self", "same-sandbox")),
    "socket-domain": ("domain", ("AF_UNIX", "AF_ROUTE", "AF_SYSTEM")),
    "local": ("protocol", ("tcp", "udp")),
    "remote": ("protocol", ("tcp", "udp")),
}
_BY_NUMBER = {"ioctl-command": "command", "fcntl-command": "command", "socket-protocol": "number"}
_TOKEN = re.compile(
    r'\s+|;.*|(?P<bracket>[()])|(?P<quoted>#?"[^"\\\n]*")|(?P<word>[\w*-]+)(?=[\s()])|(?P<bad>.)'
)


def parse(text):
    stack = [[]]
    for token in _TOKEN.finditer(text):
        kind, word = token.lastgroup, token[0]
        if kind == "bad" or (word == ")" and len(stack) == 1):
            raise Rejected(f"cannot read {text[token.start() :][:30]!r}")
        if word == "(":
            stack.append([])
        elif word == ")":
            finished = stack.pop()
            stack[-1].append(finished)
        elif kind == "quoted":
            stack[-1].append(Pattern(word[2:-1]) if word[0] == "#" else word[1:-1])
        elif kind == "word":
            stack[-1].append(int(word) if word.isdigit() else Symbol(word))
    if len(stack) != 1:
        raise Rejected("a bracket is left open")
    return stack[0]


@dataclass(frozen=True)
class _Rule:
    allows: bool
    is_by_name: bool  # not through a family
    filters: list


class Sandbox:
    def __init__(self, text, parameters):
        self._parameters, self._unused = parameters, set(parameters)
        self._rules = {operation: [] for operation in OPERATIONS}
        forms = parse(text)
        if forms[:2] != [["version", 1], ["deny", "default"]]:
            raise Rejected("a profile starts with (version 1) (deny default)")
        for form in forms[2:]:
            self._add_rule(form)
        if self._unused:
            raise Rejected(f"no rule uses {sorted(self._unused)}")

    def allows(self, operation, **facts):
        matching = [
            rule
            for rule in reversed(self._rules[operation])
            if not rule.filters or any(matches(facts) for matches in rule.filters)
        ]
        if not matching:
            return operation in _BEYOND_THE_DEFAULT
        most_specific = max(matching, key=lambda rule: (rule.is_by_name, bool(rule.filters)))
        if most_specific.allows != matching[0].allows:
            raise Ambiguous(f"{operation} {facts}")
        return most_specific.allows

    def _add_rule(self, form):
        match form:
            case [Symbol("allow" | "deny" as action), Symbol(), *_]:
                names = [part for part in form[1:] if isinstance(part, Symbol)]
            case _:
                raise Rejected(f"not a rule: {form}")
        for name in names:
            if name not in OPERATIONS and name not in _FAMILIES:
                raise Rejected(f"unknown operation {name}")
            operations = _FAMILIES.get(name, [name])
            filters = [self._filter(part, OPERATIONS[operations[0]]) for part in form[1 + len(names) :]]
            for operation in operations:
                self._rules[operation].append(_Rule(action == "allow", operation == name, filters))

    def _filter(self, form, applicable):
        match form:
            case [Symbol("require-all" | "require-any" as kind), _, *_]:
                parts = [self._filter(part, applicable) for part in form[1:]]
                return lambda facts: (all if kind == "require-all" else any)(part(facts) for part in parts)
            case [Symbol(name), *_] if name not in applicable:
                raise Rejected(f"{name} is no filter of this operation")
            case [Symbol("local" | "remote"), Symbol("unix-socket"), path]:
                at_path = self._filter(path, {"path-literal", "subpath"})
                return lambda facts: facts.get("protocol") == "unix" and at_path(facts)
            case [Symbol("remote"), Symbol("ip"), str(address)] if re.fullmatch(r"localhost:\d+", address):
                return lambda facts: facts.get("address") == address
            case [Symbol("regex"), Pattern(pattern)]:
                return lambda facts: re.search(pattern, facts["path"]) is not None
            case [Symbol(name), Symbol(value)] if name in _BY_SYMBOL and value in _BY_SYMBOL[name][1]:
                return lambda facts: facts.get(_BY_SYMBOL[name][0]) == value
            case [Symbol(name), int(), *_] if name in _BY_NUMBER and all(type(n) is int for n in form[1:]):
                return lambda facts: facts.get(_BY_NUMBER[name]) in form[1:]
            case [Symbol(name), argument] if name in _BY_STRING:
                (fact, compare), value = _BY_STRING[name], self._string(argument)
                # Seatbelt compares with real paths, so any other spelling would silently never match.
                if fact == "path" and value != "/" and not re.fullmatch(r"(/(?!\.\.?(/|\Z))[^/\0]+)+", value):
                    raise Rejected(f"{value!r} is not a normal, absolute path")
                return lambda facts: fact in facts and compare(facts[fact], value)
        raise Rejected(f"not a filter: {form}")

    def _string(self, form):
        match form:
            case [Symbol("param"), name] if type(name) is str and name in self._parameters:
                self._unused.discard(name)
                return self._parameters[name]
            case str() if type(form) is str:
                return form
        raise Rejected(f"not a string, nor a parameter that is given: {form}")
