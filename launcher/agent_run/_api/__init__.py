"""The side of the Python API that runs in the caller.

It imports all that it will need before the first launch. A caller's sys.path often holds the workspace, where
a later import could find a module that the agent wrote.
"""

# ruff: noqa: F401  (the Operator would import these on first use)
import agent_run._control.followups
import agent_run._control.resuming
import agent_run._state.actions.on_stop
