"""For launching."""

from agent_run.linux.site import Site, open_site

__all__ = ["Site", "open_site"]
