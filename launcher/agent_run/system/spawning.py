"""Apart from the rest, as it is imported first and must be quick."""

from agent_run.linux.spawning import Spawner

__all__ = ["Spawner"]
