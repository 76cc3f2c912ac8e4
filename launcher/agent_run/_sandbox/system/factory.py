"""For launching."""

import sys

if sys.platform == "darwin":
    from agent_run._sandbox.macos.factory import Site, open_site
else:
    from agent_run._sandbox.linux.factory import Site, open_site

__all__ = ["Site", "open_site"]
