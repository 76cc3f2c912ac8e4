"""Importing a module adds its targets."""

from unit.fuzz.target import TARGETS
from unit.fuzz.targets import channels, git, proxy, settings, state, terminal

__all__ = ["TARGETS", "channels", "git", "proxy", "settings", "state", "terminal"]
