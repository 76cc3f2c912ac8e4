"""Starting inits. Each is a fresh Python, so unlike on Linux no process has to stand by for that."""

import resource
import signal

from agent_run._sandbox.posix.starting import bare_arguments, raise_file_limit, start_python
from agent_run._sandbox.posix.wire import BROADCASTS


class Spawner:
    holds_spare = False

    def __init__(self, *, is_shared: bool = False) -> None:
        """A shared one serves run after run."""
        self.is_shared = is_shared
        self.file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)  # the caller's, for its commands

    def spawn(self, channel: int) -> int:
        """The pid of a child that waits on `channel` for its specification."""
        # This process now supervises, and 256 descriptors are fewer than a run may make it hold.
        raise_file_limit()
        # Until it is ready a stop ends it, as it should. Word of a pause has to wait.
        blocked = [BROADCASTS[signal.SIGSTOP], BROADCASTS[signal.SIGCONT]]
        arguments = bare_arguments("agent_run._sandbox.macos.init")
        return start_python(arguments, channel, blocked=blocked, as_new=True)

    def drop_spare(self) -> None:
        """It makes none."""

    def continue_stopped(self) -> None:
        """No process stands by that someone could have stopped."""

    def close(self) -> None:
        """It holds nothing."""
