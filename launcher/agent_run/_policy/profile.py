"""A profile's bytes, read as the person who saved them meant."""

import codecs
import tomllib

from msgspec import Struct

from agent_run._policy.options import PROFILE_KEYS, Settings, parse_options, unknown_key
from agent_run._policy.values import parse_text
from agent_run._text import quoted
from agent_run.errors import PolicyError

FORMAT_VERSION = 1
MAX_PROFILE_BYTES = 64 << 10
_OWN_KEYS = ("version", "description", "extends")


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
        key = written.replace("-", "_")
        if key in values:
            raise PolicyError(f"{key} is set twice. Keep one")
        values[key] = value
    # Before the keys, so that a newer profile is not blamed for a key that this version lacks.
    version = values.pop("version", FORMAT_VERSION)
    if str(version) != str(FORMAT_VERSION):
        raise PolicyError(f"version {quoted(version)} is not known. Write version = 1, or upgrade agent-run")
    return values, text


def parse_profile(data: bytes) -> Profile:
    values = read_table(data)[0]
    if values.get("description") == "":
        del values["description"]
    for key in values:
        if key not in PROFILE_KEYS and key not in _OWN_KEYS:
            raise unknown_key(key, *_OWN_KEYS)
    extends, description = (
        parse_text(values.pop(key), key) if key in values else None for key in ("extends", "description")
    )
    return Profile(parse_options(values), extends, description)


def _decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"line {line} is not UTF-8 text. Save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_toml(text: str) -> dict[str, object]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise PolicyError("it nests too deeply. A profile needs only flat lists") from None
    except ValueError as error:
        raise PolicyError(f'it is not valid TOML: {error}. A line looks like: timeout = "10m"') from None
