"""Apart from the rest, as it is imported first and must be quick."""

import sys

if sys.platform == "darwin":
    from agent_run._sandbox.macos.spawning import Spawner
else:
    from agent_run._sandbox.linux.spawning import Spawner

__all__ = ["Spawner"]
