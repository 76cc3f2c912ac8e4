"""Reading the administrator's policy. A launch on a machine that has none pays one system call."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from agent_run._sandbox.host.files import real_path
from agent_run.errors import PolicyError

if TYPE_CHECKING:
    from agent_run._policy.admin_policy import AdminPolicy

DIRECTORY = "/etc/agent-run"
PATH = f"{DIRECTORY}/policy.toml"


def read() -> AdminPolicy | None:
    """One that is there but cannot be read or understood raises PolicyError."""
    try:
        os.lstat(PATH)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        pass  # opening it says why
    from msgspec.structs import replace

    from agent_run._policy import admin_policy
    from agent_run._policy.profile import MAX_PROFILE_BYTES

    try:
        with open(os.open(PATH, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(MAX_PROFILE_BYTES + 1) or b""
        ceiling = admin_policy.parse(PATH, data, lambda path: real_path(path, "/"))
    except OSError as error:
        problem = f"it cannot be read: {error.strerror}. Every account must be able to read it"
    except PolicyError as error:
        problem = str(error)
    else:
        return replace(ceiling, hide=tuple(map(os.path.expanduser, ceiling.hide)))
    raise PolicyError(f"no launch is allowed until an administrator mends {PATH}: {problem}")
