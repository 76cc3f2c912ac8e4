"""For launching."""

import sys

if sys.platform == "darwin":
    from agent_run.macos.site import Site, open_site
else:
    from agent_run.linux.site import Site, open_site

__all__ = ["Site", "open_site"]
