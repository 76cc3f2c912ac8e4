"""Who is calling."""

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


def account_name() -> str:
    try:
        return shorten(printable(pwd.getpwuid(os.geteuid()).pw_name), 40)
    except KeyError:
        return f"uid {os.geteuid()}"


def actor() -> str:
    """Who to log. Anyone can set SUDO_USER, so it is only quoted, after the account that the kernel names."""
    name, claimed = account_name(), os.environ.get("SUDO_USER")
    return f"{name} (SUDO_USER={shorten(printable(claimed), 32)})" if claimed and claimed != name else name
