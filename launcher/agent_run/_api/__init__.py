"""The side of the Python API that runs in the caller.

It imports all that it will need before the first launch. A caller's sys.path often holds the workspace, where
a later import could find a module that the agent wrote.
"""

import agent_run._state.history.database  # noqa: F401  (the journal would import it on first use)
