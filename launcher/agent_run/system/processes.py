"""For reaching processes from outside."""

from agent_run.linux.processes import ProcessId, identify, is_stopped, send_signal, wait_for_exit
from agent_run.linux.tree import Tree

__all__ = ["ProcessId", "Tree", "identify", "is_stopped", "send_signal", "wait_for_exit"]
