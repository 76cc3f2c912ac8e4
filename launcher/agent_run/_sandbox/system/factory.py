"""What makes each attempt's sandbox on this platform."""

import sys

if sys.platform == "darwin":
    from agent_run._sandbox.macos.factory import SandboxFactory
else:
    from agent_run._sandbox.linux.factory import SandboxFactory

__all__ = ["SandboxFactory"]
