"""Makes the installed launcher take this kernel for one with the Landlock ABI in $OLDER_LANDLOCK_ABI.

The kernel then enforces only the rights of that ABI, which leaves the same gaps for seccomp to close.
"""

import os

from agent_run._sandbox.landlock import syscalls
from agent_run._sandbox.linux import landlock_rules

_real_abi = landlock_rules.abi
landlock_rules.abi = lambda: min(_real_abi(), int(os.environ.get("OLDER_LANDLOCK_ABI", 99)))

# With $OLDER_LANDLOCK_UNBROKERED, the gaps for signals and sockets stay open, so that the doctor can fail.
_real_to_broker = syscalls.to_broker
syscalls.to_broker = lambda *abi, **more: tuple(
    kind
    for kind in _real_to_broker(*abi, **more)
    if kind not in ("signals", "sockets") or "OLDER_LANDLOCK_UNBROKERED" not in os.environ
)
