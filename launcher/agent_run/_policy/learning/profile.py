"""Puts the learnt profile together, within the size that a launch accepts."""

from collections.abc import Sequence

from agent_run._policy import paths
from agent_run._policy.learning import toml_text
from agent_run._policy.learning.grant_lines import GrantLines
from agent_run._policy.learning.model import Host, Learnt, Line, PastRun, Setting
from agent_run._policy.learning.settings import carried
from agent_run._policy.profile import FORMAT_VERSION, MAX_PROFILE_BYTES
from agent_run._policy.values import MAX_LIST_LENGTH
from agent_run._text import plural, storable
from agent_run.errors import PolicyError

MAX_NOTES, MAX_COMMENTED_OUT = 20, 50
_ROOM_FOR_NOTES = 8 << 10
_ROOM_FOR_EDITS = 2 << 10
_INTRODUCTION = (
    "Learnt by agent-ctl from {runs}. The agent chose these paths and hosts, so read each line before you "
    "use it. A grant that is commented out is not given: to give it, remove the # at the start of its line."
)


def learn(runs: Sequence[PastRun], host: Host, cwd: str) -> Learnt:
    """`runs` has the newest last. `cwd` is where the person is, who will probably launch from there too."""
    found = GrantLines(runs, host)
    secrets = [line.grant.target or "" for line in found.granted if line.grant.kind == "secret"]
    settings, notes = carried(runs, secrets, found.refused)
    workspace, workspace_notes = _workspace(runs)
    if workspace:
        is_elsewhere = cwd != workspace
        why = "where the runs worked" if is_elsewhere else "without this, it is the current directory"
        settings.insert(0, Setting("workspace", workspace, why, is_on=is_elsewhere))
    settings.sort(key=lambda setting: isinstance(setting.value, dict))  # TOML has its tables last
    tail = [line for setting in settings for line in toml_text.setting_lines(setting)]

    grants = _GrantList(workspace, MAX_PROFILE_BYTES - _ROOM_FOR_NOTES - _ROOM_FOR_EDITS - _size(tail))
    granted = grants.add(found.granted, None, MAX_LIST_LENGTH - 2 * MAX_COMMENTED_OUT)
    withheld = grants.add(found.withheld, "Asked for, but not safe to give unseen", MAX_COMMENTED_OUT)
    unused = grants.add(found.unused, "Granted to the runs, but not needed", MAX_COMMENTED_OUT)
    if any(setting.key == "on_stop" for setting in settings) or secrets:
        notes.append(
            "Keep this file where no run can write, as it says where secrets go or what the host runs"
        )
    notes = _bounded([*grants.notes, *workspace_notes, *notes, *found.notes])

    ids = [run.id for run in runs]
    named = f"run {ids[0]}" if len(ids) == 1 else f"{len(ids)} runs, the newest of them {ids[-1]}"
    lines = toml_text.paragraph(_INTRODUCTION.format(runs=named))
    lines += ["#", *map(_note_line, notes)] if notes else []
    lines += ["", f"version = {FORMAT_VERSION}", "", "grants = [", *grants.lines, "]", "", *tail]
    if _size(lines) > MAX_PROFILE_BYTES:
        raise PolicyError(
            f"the runs' other options alone take nearly the {MAX_PROFILE_BYTES >> 10} KiB that a profile may "
            "hold. Learn from fewer runs, or shorten their home_files and hide"
        )
    return Learnt(ids, "\n".join(lines) + "\n", granted, withheld, unused, notes)


def _workspace(runs: Sequence[PastRun]) -> tuple[str | None, list[str]]:
    """The one that the runs share."""
    workspace, *others = dict.fromkeys(run.policy.workspace for run in reversed(runs))
    if others:
        listed = ", ".join([workspace, *others])
        return None, [
            f"The runs had different workspaces, so this profile works on the current one: {listed}"
        ]
    if storable(workspace) != workspace:
        return None, ["The workspace's name is not UTF-8. Launch from there, or give --workspace"]
    return workspace, []


class _GrantList:
    """The lines between the brackets of `grants`, as many as there is room for."""

    def __init__(self, workspace: str | None, room: int) -> None:
        self._workspace, self._room = workspace, room
        self.lines: list[str] = []
        self.notes: list[str] = []

    def add(self, lines: Sequence[Line], heading: str | None, limit: int) -> list[dict[str, str]]:
        """Lines under a heading are commented out. Returns those that fitted, as JSON gives them."""
        fitted: list[dict[str, str]] = []
        # The grants must leave room for the warnings.
        reserve = 0 if heading else self._room // 8
        for line in lines[:limit]:
            grant = self._as_written(line)
            why = f"WARNING: {line.warning} ({line.why})" if line.warning else line.why
            written = [toml_text.list_item(grant, why, is_on=not heading)]
            if heading and not fitted:
                written[:0] = [*([""] if self.lines else []), f"    # {heading}:"]
            if _size(written) <= self._room - reserve:
                self._room -= _size(written)
                self.lines += written
                fitted.append(
                    {"grant": grant, "why": line.why} | ({"warning": line.warning} if line.warning else {})
                )
        if more := len(lines) - len(fitted):
            what = plural(more, "commented-out line" if heading else "grant")
            self.notes.append(
                f"There was no room for {what} more. To see them all: agent-ctl events --run RUN"
            )
        return fitted

    def _as_written(self, line: Line) -> str:
        """A path in the workspace moves with it, to another checkout for example."""
        path, workspace = line.grant.path, self._workspace
        if path and workspace and paths.within(path, workspace):
            return f"{line.grant.kind}:./{paths.relative(path, workspace)}"
        return str(line.grant)


def _bounded(notes: Sequence[str]) -> list[str]:
    distinct, kept = list(dict.fromkeys(map(storable, notes))), list[str]()
    room = _ROOM_FOR_NOTES - 1024  # less the introduction
    for note in distinct[:MAX_NOTES]:
        if (room := room - _size([_note_line(note)])) > 0:
            kept.append(note)
    more = len(distinct) - len(kept)
    return [*kept, f"There was no room for {plural(more, 'note')} more"] if more else kept


def _note_line(note: str) -> str:
    return toml_text.comment(f"Note: {note}")


def _size(lines: Sequence[str]) -> int:
    return sum(len(line.encode()) + 1 for line in lines)
