"""For launching."""

import sys

if sys.platform == "darwin":
    from agent_run._sandbox.macos.factory import SandboxFactory, open_factory
else:
    from agent_run._sandbox.linux.factory import SandboxFactory, open_factory

__all__ = ["SandboxFactory", "open_factory"]
