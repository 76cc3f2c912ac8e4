"""Gives one attempt its copies of git's configuration, and takes them back."""

import os
from collections.abc import Callable, Sequence

from agent_run._policy import git_layout
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.mount_tree import Mount
from agent_run._sandbox.posix import scratch
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.run_state import Launch
from agent_run.errors import LaunchError, Unenforceable


class GitCopies:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._root: str | None = None

    def provide(self, mounts: Sequence[Mount], publish: Callable[..., None]) -> Sequence[Mount]:
        """Returns the mounts to build. The run's record names the directory, in case we die."""
        if not any(mount.path in git_layout.COPIES for mount in mounts):
            return mounts
        from agent_run._sandbox.host.git import git_copies

        try:
            self._root = scratch.choose(self._launch.request.environment)
        except Unenforceable:  # a host with no usable temp directory
            self._root = f"{self._launch.store.cache}/git-{os.urandom(6).hex()}"
        publish(scratch=self._root)
        return git_copies.create(self._root, mounts)

    def fill(self, prepared: Prepared) -> None:
        if self._root:
            from agent_run._sandbox.host.git import git_copies

            try:
                git_copies.fill(self._root, prepared.plan.mounts, prepared.policy, prepared.facts)
            except OSError as error:
                raise LaunchError(
                    f"git's configuration could not be copied to {self._root} ({error.strerror}). "
                    "Mend that, and launch again"
                ) from None

    def finish(self) -> list[Log]:
        """For once the run is gone. Returns what was not kept."""
        if not self._root:
            return []
        from agent_run._sandbox.host.git import git_copies

        reports = git_copies.merge_back(self._root)
        scratch.remove(self._root)
        return reports
