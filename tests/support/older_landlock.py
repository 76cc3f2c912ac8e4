"""Makes the installed launcher take this kernel for one with the Landlock ABI in $OLDER_LANDLOCK_ABI.

The kernel then enforces only the rights of that ABI, which leaves the same gaps for seccomp to close.
"""

import os

from agent_run.linux import landlock

_real_abi = landlock.abi
landlock.abi = lambda: min(_real_abi(), int(os.environ.get("OLDER_LANDLOCK_ABI", 99)))
