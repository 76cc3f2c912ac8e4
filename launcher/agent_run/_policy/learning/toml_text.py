"""Writes TOML in which an agent's text stays text. Every line that comes out is printable."""

import re
import textwrap
from typing import Any

from agent_run._policy import slips
from agent_run._policy.learning.model import Setting
from agent_run._text import printable, shorten

_WIDTH = 110
_MAX_COMMENT = 400
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}


def string(text: str) -> str:
    return '"' + "".join(_ESCAPES.get(c) or (c if c.isprintable() else _code_point(c)) for c in text) + '"'


def _code_point(character: str) -> str:
    number = ord(character)
    return f"\\u{number:04X}" if number <= 0xFFFF else f"\\U{number:08X}"


def comment(text: str) -> str:
    """One line. It is never wrapped, or an agent's words could start a line, and pass for a setting."""
    return f"# {shorten(printable(text), _MAX_COMMENT)}"


def paragraph(own_words: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(own_words, _WIDTH - 2)]


def list_item(text: str, why: str, *, is_on: bool) -> str:
    return f"    {'' if is_on else '# '}{string(text)},  {comment(why)}"


def setting_lines(setting: Setting) -> list[str]:
    key, value, why = setting.key, setting.value, comment(setting.why)
    if isinstance(value, dict) and key == "secrets" and any("rules" in table for table in value.values()):
        return [line for name, table in value.items() for line in _secret_lines(name, table, why)]
    if isinstance(value, dict):
        return ["", f"[{key}]  {why}", *_assignments(value)]
    write = _patterns if key == "hide" else _value
    line = f"{key} = {write(value)}"
    if isinstance(value, list | tuple) and len(line) > _WIDTH:
        return [f"{key} = [  {why}", *(f"    {write(item)}," for item in value), "]"]
    return [f"{'' if setting.is_on else '# '}{line}  {why}"]


def _patterns(value: Any) -> str:
    """An escape shows that a pattern which looks like a slip is meant."""
    if not isinstance(value, str):
        return f"[{', '.join(map(_patterns, value))}]"
    return f'"{_code_point(value[0])}{string(value[1:])[1:]}' if slips.in_path(value) else string(value)


def _secret_lines(name: str, table: dict[str, Any], why: str) -> list[str]:
    head = f"secrets.{_key(name)}"
    lines = ["", f"[{head}]  {why}", *_assignments({k: item for k, item in table.items() if k != "rules"})]
    for rule in table.get("rules", ()):
        lines += ["", f"[[{head}.rules]]", *_assignments(rule)]
    return lines


def _assignments(table: dict[str, Any]) -> list[str]:
    return [f"{_key(name)} = {_value(item)}" for name, item in table.items()]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else string(name)


def _value(value: object) -> str:
    if isinstance(value, str):
        return string(value)
    if isinstance(value, dict):
        return "{ " + ", ".join(_assignments(value)) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    return str(value).lower()
