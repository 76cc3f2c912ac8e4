"""For reaching processes from outside."""

import sys

if sys.platform == "darwin":
    from agent_run.macos.processes import ProcessId, identify, is_stopped, send_signal, wait_for_exit
    from agent_run.macos.tree import Tree
else:
    from agent_run.linux.processes import ProcessId, identify, is_stopped, send_signal, wait_for_exit
    from agent_run.linux.tree import Tree

__all__ = ["ProcessId", "Tree", "identify", "is_stopped", "send_signal", "wait_for_exit"]
