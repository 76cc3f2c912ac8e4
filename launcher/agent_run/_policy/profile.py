"""A profile's bytes, read as the person who saved them meant."""

import json
import re
import tomllib

from msgspec import Struct

from agent_run._policy.options import PROFILE_KEYS, Settings, parse_options, unknown_key
from agent_run._policy.values import parse_text
from agent_run._text import quoted
from agent_run.errors import PolicyError

FORMAT_VERSION = 1
MAX_PROFILE_BYTES = 64 << 10
_OWN_KEYS = ("version", "description", "extends")
# tomllib takes quadratic time and memory for a key such as a.b.c, so 64 KiB could take 4 GiB.
_MAX_KEY_PARTS = 200
_DOT_AND_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_TOO_DEEP = "it nests too deeply. A profile needs only flat lists"


class Profile(Struct, frozen=True):
    settings: Settings
    extends: str | None
    description: str | None


def read_table(data: bytes) -> tuple[dict[str, object], str]:
    """The keys and values of a file in our TOML, without its version, and its text."""
    if len(data) > MAX_PROFILE_BYTES:
        raise PolicyError(f"it is over the limit of {MAX_PROFILE_BYTES >> 10} KiB. Shorten it")
    values: dict[str, object] = {}
    for written, value in _parse_toml(text := _decode(data)).items():
        key = written.lower().replace("-", "_")
        if key in values:
            raise PolicyError(f"{key} is set twice. Keep one")
        values[key] = value
    # Before the keys, so that a newer profile is not blamed for a key that this version lacks.
    version = values.pop("version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise PolicyError(f"version {quoted(version)} is not known. Write version = 1, or upgrade agent-run")
    return values, text


def parse_profile(data: bytes) -> Profile:
    values, text = read_table(data)
    if values.get("description") == "":
        del values["description"]
    for key in values:
        if key not in PROFILE_KEYS and key not in _OWN_KEYS:
            raise unknown_key(key, *_OWN_KEYS)
    extends, description = (
        parse_text(values.pop(key), key) if key in values else None for key in ("extends", "description")
    )
    settings = parse_options(values)
    for pattern in settings.get("hide", ()):
        refuse_slips(pattern, "hide", text)
    return Profile(settings, extends, description)


def refuse_slips(path: str, what: str, text: str) -> None:
    """For a path or pattern that protects something. With a slip, it would quietly match nothing.

    One that the file's text spells with a numbered escape is meant as it is.
    """
    if not (path.isascii() and path.isprintable()) or any(sign in path for sign in " ,;$"):
        from agent_run._policy.slips import in_path

        endings = (f"{path}'", f'{path}"', json.dumps(path, ensure_ascii=False)[1:])
        if (slip := in_path(path)) and any(ending in text for ending in endings):
            escape = "If it is meant, write one of its characters as an escape, like \\u0020"
            raise PolicyError(f"{what}: {quoted(path)} {slip}. {escape}")


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"line {line} is not UTF-8 text. Save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_toml(text: str) -> dict[str, object]:
    if text.count(".") >= _MAX_KEY_PARTS and re.search(f"(?:{_DOT_AND_PART}){{{_MAX_KEY_PARTS}}}", text):
        raise PolicyError(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
        repr(table)  # a message may have to quote any part of it
    except RecursionError:
        raise PolicyError(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError as error:
        from agent_run._policy.slips import in_toml

        raise PolicyError(f"it is not valid TOML: {error}. {in_toml(text, str(error))}") from None
    except ValueError:
        raise PolicyError("it has a number of thousands of digits. Shorten it") from None
    return table
