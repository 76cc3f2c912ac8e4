"""Finding and reading profiles. A bare name means a built-in one, never a file in the workspace."""

import os

from msgspec import Struct

from agent_run._policy.options import Settings, merge
from agent_run._policy.profile import MAX_PROFILE_BYTES, Profile, parse_profile
from agent_run._sandbox.host.installation import data_directory
from agent_run._text import quoted, suggestion
from agent_run.errors import LaunchError, PolicyError

MAX_EXTENDS_DEPTH = 16


class Loaded(Struct, frozen=True):
    name: str
    description: str | None
    settings: Settings  # with all that it extends
    files: tuple[str, ...]
    public_env: tuple[tuple[str, str], ...]  # what the built-in ones among them set


def builtin_names() -> list[str]:
    names = os.listdir(data_directory("profiles"))
    return sorted(name.removesuffix(".toml") for name in names if name.endswith(".toml"))


def profile_name(path: str) -> str:
    name = os.path.basename(path)
    return name[:-5] if name.lower().endswith(".toml") else name


def load_profile(reference: str, directory: str, extended_by: tuple[str, ...] = ()) -> Loaded:
    """`directory` is where a relative file name starts from."""
    path = _locate(reference, directory)
    if path in extended_by or len(extended_by) >= MAX_EXTENDS_DEPTH:
        raise PolicyError(
            f"profile {path}: extends goes in a circle, or over {MAX_EXTENDS_DEPTH} deep. Remove an extends"
        )
    profile = _read(path)
    name = profile_name(path)
    is_built_in = os.path.dirname(path) == data_directory("profiles")
    public = tuple(pair for pair in profile.settings.get("env", ()) if is_built_in and pair[1] is not None)
    if profile.extends is None:
        return Loaded(name, profile.description, profile.settings, (path,), public)
    base = load_profile(profile.extends, os.path.dirname(path), (*extended_by, path))
    settings = merge(base.settings, profile.settings)
    return Loaded(name, profile.description, settings, (*base.files, path), base.public_env + public)


def _locate(reference: str, directory: str) -> str:
    if "/" in reference or reference.lower().endswith(".toml"):
        return os.path.normpath(os.path.join(directory, os.path.expanduser(reference)))
    names = builtin_names()
    if (name := reference.strip().lower().replace("_", "-")) not in names:
        raise PolicyError(
            f"there is no built-in profile {quoted(reference)}. Did you mean {suggestion(name, names)}? "
            "For a file, give its path, like ./agent.toml"
        )
    return f"{data_directory('profiles')}/{name}.toml"


def _read(path: str) -> Profile:
    try:
        # Opened without blocking, so that a FIFO with no writer cannot hang the launch.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            os.set_blocking(file.fileno(), True)
            return parse_profile(file.read(MAX_PROFILE_BYTES + 1))
    except OSError as error:
        raise PolicyError(f"profile {path} cannot be read: {error.strerror}. Check the path") from None
    except LaunchError as error:
        raise type(error)(f"profile {path}: {error}") from None
