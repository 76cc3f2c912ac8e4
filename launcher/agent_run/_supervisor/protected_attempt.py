"""Records the protected paths before an attempt and puts them back after it, where they can be written."""

from agent_run._policy import paths
from agent_run._policy.baseline import SearchScope, inheriting
from agent_run._policy.lifecycle.model import Log
from agent_run._sandbox.host.files import trace
from agent_run._sandbox.host.git.git_executed import variables_read
from agent_run._sandbox.host.survey import trees_to_search
from agent_run._state.protected import baselines, recording
from agent_run._state.protected.putting_back import PutBack, finish_left_over, load_repairs
from agent_run._supervisor.preparation import Prepared
from agent_run._supervisor.run_state import Launch

_TURN_SECONDS = 2.0


class ProtectedPaths:
    def __init__(self, launch: Launch, *, is_before_search: bool = True) -> None:
        self._store = launch.store
        self._path = baselines.new_path(self._store, launch.identity.id)
        self._job = PutBack(self._store, self._path)
        if is_before_search:  # later, it would change what the Plan was made for
            finish_left_over(self._store)
        self._seen_before = baselines.load_all(self._store)  # they may end while we search
        self.is_launcher_exposed = False

    def record(self, prepared: Prepared) -> None:
        facts, around = prepared.facts, prepared.around
        trees = [mount.path for mount in prepared.plan.mounts if mount.kind == "write"]
        search = SearchScope(*trees_to_search(prepared.policy, around), variables_read(around.caller))
        try:
            with baselines.turn(self._store, _TURN_SECONDS):
                own = recording.record(
                    facts.executed, facts.git.directories, trees, prepared.policy.writable, search
                )
                others = [*self._seen_before, *baselines.load_all(self._store)]
                baselines.save(
                    self._store, self._path, inheriting(own, others, prepared.policy.profile_files)
                )
        except OSError as error:
            raise self._store.unwritable(error) from None
        self._seen_before = []
        self.is_launcher_exposed = any(paths.within_any(code.path, trees) for code in facts.launcher)
        if self.is_launcher_exposed:  # so load it while it is as it was
            load_repairs()

    def put_back(self) -> list[Log]:
        return self._job.carry_out()

    def other_changes(self, prepared: Prepared) -> dict[str, str]:
        """Those that are only reported."""
        changes, baseline = prepared.changed_protected_paths(self._job.search), self._job.baseline
        if baseline is None:
            return changes
        unwatched = [p for p, item in baseline.items.items() if item.kind == "unwatched"]
        in_doubt = {baseline.root_of(path) for path in unwatched if path not in baseline.granted}
        dealt_with = {*baseline.items, *(f"{one}/modules" for one in baseline.git_directories)} - in_doubt
        return {path: change for path, change in changes.items() if trace(path)[0] not in dealt_with}

    def forget(self) -> None:
        self._job.forget()
