"""For root: finding other accounts' processes, and acting with their rights."""

import sys

if sys.platform == "darwin":
    from agent_run._sandbox.macos import accounts as _own
else:
    from agent_run._sandbox.linux import accounts as _own

SEES_EVERY_ACCOUNT, LOADED_TO_KILL = _own.SEES_EVERY_ACCOUNT, _own.LOADED_TO_KILL
Owner = _own.Owner
owner_outside_runs, is_in_container, become = _own.owner_outside_runs, _own.is_in_container, _own.become
name_of_descriptor, files_open_in = _own.name_of_descriptor, _own.files_open_in
is_out_of_reach = _own.is_out_of_reach
