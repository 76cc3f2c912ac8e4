"""Names what editors, chats and web pages do to a settings file. Much of that cannot be seen."""

import re
import unicodedata

from agent_run._policy.grants import GRANTS
from agent_run._text import printable, shorten

_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_KINDS = "|".join(form.partition(":")[0].replace("_", "[_-]") for form in GRANTS)
# After a comma: a pattern, a path or a whole grant. A name such as "Budget, read only" has none of them.
_ANOTHER = rf"[,;] *+(\*|~/|/|({_KINDS}) *+([:,;]|$))"
# A pattern for a line, and what to say if it matches. The first match wins.
_HABITS = {
    r"\0": "It has NUL characters, as when UTF-16 is appended to UTF-8. Save the whole file as UTF-8",
    r"^\s*```": "Remove the lines of ``` that were copied with it",
    r"""^[^"']*=\s*(True|False|TRUE|FALSE)\b""": "Write true and false in lower case",
}


def in_toml(text: str, error: str) -> str:
    """The line that tomllib's error is about, and what to do about it."""
    place, lines = re.search(r"line (\d+), column (\d+)\)$", error), text.split("\n")
    line = lines[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    at_error = line[int(place[2]) - 1 :][:1] if place else ""
    return f"That line is: {printable(shorten(line.strip(' '), 80))}. {_advice(line, at_error, error)}"


def _advice(line: str, at_error: str, error: str) -> str:
    for habit in (habit for habit in _HABITS if re.search(habit, line)):
        return _HABITS[habit]
    if error.startswith(("Unescaped", "Invalid hex")):
        return "A backslash starts an escape. Write a path with /, or put the text in single quotes"
    # A curly quote that was meant to close a text is noticed only at the end of the line.
    if any(quote in (at_error or line) for quote in _CURLY_QUOTES):
        return 'It has a curly quote. Type a straight one: "'
    if not at_error.isascii() and not at_error.isalpha():
        return f"It has {_name_of(at_error)}. Delete that, or type the plain character"
    return 'A line looks like: timeout = "10m"'


def in_path(path: str) -> str | None:
    """Why this is probably not the path or pattern that was meant, and what to do."""
    for character in (path[0], path[-1]):
        if character.isspace() or not character.isprintable() or character in _CURLY_QUOTES:
            return f"starts or ends with {_name_of(character)}. Remove it"
    for character in (character for character in path if character < " "):
        return f"holds {_name_of(character)}, which a backslash may have made. Write the path with /"
    if re.search(_ANOTHER, path):
        return 'looks like several in one. Write them like ["a", "b"]'
    if path.startswith(("$HOME", "${HOME}")):
        return "starts with a variable, which is not filled in. Write ~ for the home"
    return None


def _name_of(character: str) -> str:
    name = unicodedata.name(character, "control character").lower()
    return f"the {name} U+{ord(character):04X}"
