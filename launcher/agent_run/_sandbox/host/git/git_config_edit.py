"""Changes settings in the text of a git configuration, and leaves its comments and the rest as they are."""

import re
from collections.abc import Iterator

from msgspec import Struct

from agent_run._policy.git_merge import Values, by_key
from agent_run._policy.git_settings import config_text
from agent_run._sandbox.host.git import git_config


class _Line(Struct):
    text: str  # with the lines that a backslash joins to it
    section: str  # the one in force after it, such as `branch.main.`
    key: str = ""
    is_header: bool = False


def edited(text: str, changes: Values) -> str:
    """Raises ValueError unless git would read the result as the old settings with these changes."""
    lines = list(_lines(text))
    pending = {key: values for key, values in changes.items() if values}
    for line in lines:
        if line.key in changes:
            header = _header(line.section) if line.is_header else ""
            values = pending.pop(line.key, [])
            line.text = header + _entries(line.key, values) + _comment(line.text)
            line.key = line.key if values else ""
    for key, values in pending.items():
        _add(lines, key, values)
    in_use = {line.section for line in lines if line.key}
    emptied = {_section(key) for key in changes} - in_use
    for line in (line for line in lines if line.is_header and line.section in emptied):
        line.text = _comment(line.text)
    result = "".join(line.text for line in lines)
    wanted = {key: values for key, values in (by_key(git_config.parse(text)) | changes).items() if values}
    if by_key(git_config.parse(result)) != wanted:
        raise ValueError("its layout is too unusual to edit")
    return result


def _lines(text: str) -> Iterator[_Line]:
    section, text = "", text.removesuffix("\n") + "\n"
    if re.search(r"(?<!\\)(?:\\\\)*+\\\r?\n\Z", text):  # a backslash joins the last line to one more
        text += "\n"
    for line in re.findall(r"(?:[^\n\\]|\\\r?\n|\\.?)*+\n", text):
        # A name that is put after the line shows which section the line has begun, if any.
        *pairs, (probe, _) = git_config.parse(line + "\nprobe")
        is_header = probe != "probe"
        section = _section(probe) if is_header else section
        key = section + pairs[0][0].rpartition(".")[2] if pairs else ""
        yield _Line(line, section, key, is_header)


def _add(lines: list[_Line], key: str, values: list[str | None]) -> None:
    section = _section(key)
    own = [
        index for index, line in enumerate(lines) if line.section == section and (line.key or line.is_header)
    ]
    if not own:
        lines.append(_Line(_header(section), section, is_header=True))
    lines.insert(own[-1] + 1 if own else len(lines), _Line(_entries(key, values), section, key))


def _comment(line: str) -> str:
    """The comment at its end, as a line."""
    match = re.match(r'(?:[^"\\#;]|\\[\s\S]|"(?:[^"\\]|\\[\s\S])*+")*+([#;][\s\S]*)', line)
    return f"\t{match[1]}" if match else ""


def _section(key: str) -> str:
    return key.rpartition(".")[0] + "."


def _header(section: str) -> str:
    return config_text([(section + "name", None)]).partition("\n")[0] + "\n"


def _entries(key: str, values: list[str | None]) -> str:
    return config_text((key, value) for value in values).partition("\n")[2]
