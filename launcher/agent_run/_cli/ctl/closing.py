"""What an agent-ctl command keeps open until it is over.

It stands alone because the doctor must report even if the platform's code cannot be loaded.
"""

import contextlib

opened = contextlib.ExitStack()
