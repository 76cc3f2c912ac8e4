"""The syntax of git's configuration. git itself never runs outside a sandbox, as its input may be an agent's.

Where releases of git differ, this follows the newest. The tests compare it with the real program.
"""

import re

# The quantifiers are possessive, so that no text takes more than linear time.
_ITEM = re.compile(
    r"""(?: [ \t\r\n]++ | [#;][^\n]*+ )*+
    (?: \[ (?!\]) (?P<section> [A-Za-z0-9.-]*+ )
        (?: [ \t\r]++ " (?P<subsection> (?:[^"\\\n]++|\\.)*+ ) " )? \]
      | (?P<name> [A-Za-z][A-Za-z0-9-]*+ ) [ \t]*+
        (?: \n | = (?P<value> (?: [^"\\\n#;]++ | \\[\ntbn"\\] | " (?:[^"\\\n]++|\\[\ntbn"\\])*+ " )*+ )
                   (?: [#;][^\n]*+ )? \n )
      | (?P<malformed> (?:[^\\\n]++|\\[\s\S])++ )
      | \Z )""",
    re.VERBOSE,
)
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\b": "\b", "\\\n": "", '\\"': '"', "\\\\": "\\"}
_SPACES = " \t\r"
# Each key repeats its header, so a small file could otherwise fill the memory.
_MAX_KEY_BYTES, _BYTES_PER_PAIR = 32 << 20, 100


class Malformed(ValueError):
    """git would refuse this configuration."""

    def __init__(self, line: int) -> None:
        super().__init__(f"line {line} is not valid git configuration, or there is too much before it")
        self.line = line


def parse(text: str) -> list[tuple[str, str | None]]:
    """(key, value) in file order, as `git config --list` has them. A key with no `=` has the value None."""
    pairs, bad_line = parse_what_is_valid(text)
    if bad_line:
        raise Malformed(bad_line)
    return pairs


def parse_what_is_valid(text: str) -> tuple[list[tuple[str, str | None]], int]:
    """Passes over malformed lines. Also returns the number of the first, or 0."""
    # The last line may end in a backslash, which takes the first of these newlines.
    text = text.removeprefix("\ufeff").replace("\r\n", "\n") + "\n\n"
    pairs: list[tuple[str, str | None]] = []
    prefix, bad_line, room = "", 0, _MAX_KEY_BYTES
    for item in _ITEM.finditer(text):
        section, subsection, name, value, malformed = item.groups()
        room -= len(prefix) + _BYTES_PER_PAIR
        if room < 0:
            return pairs, bad_line or text.count("\n", 0, item.end()) + 1
        if name:
            key = _until_nul(prefix + name.lower())
            pairs.append((key, None if value is None else _until_nul(_unquote(value))))
        elif subsection is not None:
            subsection = re.sub(r"\\(.)", r"\1", subsection) if "\\" in subsection else subsection
            prefix = f"{section.lower()}.{subsection}."
        elif section:
            prefix = f"{section.lower()}."
        elif malformed and not bad_line:
            bad_line = text.count("\n", 0, item.end()) + 1
    return pairs, bad_line


def _until_nul(text: str) -> str:
    return text.partition("\0")[0]


def _unquote(text: str) -> str:
    text = text.strip(_SPACES)
    if '"' not in text and "\\" not in text:
        return text
    parts: list[str] = []
    in_quotes = False
    for piece in re.findall(r'\\[\s\S]|"|[^"\\]+', text):
        if piece == '"':
            in_quotes, piece = not in_quotes, ""
        elif piece in _ESCAPES:
            piece = _ESCAPES[piece]
        elif not parts and not in_quotes:
            piece = piece.lstrip(_SPACES)
        if piece:
            parts.append(piece)
    return "".join(parts)


def canonical_key(key: str) -> str:
    """Only the subsection, between the first dot and the last, keeps its case."""
    section, _, rest = key.partition(".")
    subsection, dot, name = rest.rpartition(".")
    return f"{section.lower()}.{subsection}{dot}{name.lower()}"


def parse_parameters(text: str) -> list[tuple[str, str | None]]:
    """The settings in $GIT_CONFIG_PARAMETERS, through which `git -c` reaches the programs that git starts."""
    word = r"'[^']*+'(?:\\['!]'[^']*+')*+"
    pairs: list[tuple[str, str | None]] = []
    for match in re.finditer(rf"({word})(=({word})?)?", text):
        key, value = _dequote(match[1]), _dequote(match[3]) if match[3] else None
        if not match[2] and "=" in key:
            key, _, value = key.partition("=")
        pairs.append((canonical_key(key), value))
    return pairs


def _dequote(word: str) -> str:
    return re.sub(r"'\\(['!])'", r"\1", word[1:-1])
