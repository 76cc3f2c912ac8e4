"""Reads the usual spellings of `off` and `status`, since importing click would double their time."""

# By command and flag: the parameter, and whether the flag takes a value. A test compares these with click's.
_SHARED = {"--all-accounts": ("all_accounts", False), "--json": ("as_json", False)}
_SCOPE = {"--agent": ("agent", True), "--tenant": ("tenant", True)}
FLAGS = {
    "off": {**_SHARED, **_SCOPE, "--reason": ("reason", True), "--drain": ("drain", False)},
    "status": {**_SHARED, "--check": ("check", False)},
}


def quick_parse(words: list[str]) -> dict[str, str | bool] | None:
    """The options of the command that the first word names. None leaves the line to click."""
    if not words or words[0] not in FLAGS:
        return None
    options: dict[str, str | bool] = {}
    rest = iter(words[1:])
    for word in rest:
        flag, equals, value = word.partition("=")
        name, takes_value = FLAGS[words[0]].get(flag, ("", False))
        if takes_value and not equals:
            value = next(rest, "-")
        if not name or (equals and not takes_value) or value.startswith("-"):
            return None
        options[name] = value if takes_value else True
    return options
