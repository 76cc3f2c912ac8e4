"""Who is calling."""

from __future__ import annotations

import os
import pwd
from collections.abc import Mapping

from agent_run._text import printable, shorten


def account_home() -> str | None:
    """From the account database: cron, ssh and sudo disagree about $HOME."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_dir
    except KeyError:
        return None


def homes(environment: Mapping[str, str]) -> list[str]:
    named = (environment.get("HOME"), account_home())
    return list(dict.fromkeys(home for home in named if home and home.startswith("/")))


def actor() -> str:
    try:
        name = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        name = f"uid {os.geteuid()}"
    sudo_user = os.environ.get("SUDO_USER")
    return shorten(printable(f"{sudo_user} as {name}" if sudo_user and sudo_user != name else name), 80)
