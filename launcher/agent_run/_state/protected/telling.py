"""Says what was set aside and put back."""

from collections.abc import Iterable

from agent_run._policy import paths
from agent_run._policy.lifecycle.model import Log
from agent_run._state.protected.repairs import Repairs
from agent_run._state.protected.shelf import Shelf, Step
from agent_run._text import storable

_MAX_NAMED = 50


def logs_for(repairs: Repairs, *, will_be_repeated: bool) -> list[Log]:
    logs = list({log.reason: log for log in repairs.logs}.values())[:_MAX_NAMED]  # the README has the rest
    if steps := repairs.shelf.steps:
        logs.append(_set_aside(repairs.shelf, steps))
    if failures := repairs.failures:
        named = _listed(f"{path} ({error.strerror})" for path, error in failures.items())
        fix = "Free some space, and run agent-ctl gc" if will_be_repeated else "Review before use"
        reason = f"protected paths changed during the run, and could not be put back. {fix}: {named}"
        logs.append(Log("protected-path-changed", "replaced", storable(reason), {"paths": _first(failures)}))
    return logs


def _set_aside(shelf: Shelf, steps: list[Step]) -> Log:
    undone = [step.path for step in steps if step.kind != "orphaned"]
    orphaned = [step.root for step in steps if step.kind == "orphaned"]
    kept = [step.kept_as for step in steps if step.kept_as]
    elsewhere = [path for path in kept if not paths.within(path, shelf.directory)]
    sentences = []
    if undone:
        sentences.append(f"changes to paths that the host may execute were taken back: {_listed(undone)}")
    if orphaned:
        sentences.append(f"a repository was deleted, and with it {_listed(orphaned)}")
    text = "; ".join(sentences)
    if kept:
        text += ". Nothing was deleted, as an edit may be your own" if undone else ". A copy is kept"
        if shelf.write_readme():
            text += f". To get it back, see {shelf.directory}/README"
        elif len(elsewhere) < len(kept):
            text += f". It is in {shelf.directory}"
    if elsewhere:
        text += f". These were renamed where they lay: {_listed(elsewhere)}"
    fields = {"paths": _first(step.root for step in steps), "kept_in": storable(shelf.directory)}
    return Log("protected-path-changed", "set-aside", storable(text), fields | {"kept": _first(kept)})


def _first(found: Iterable[str]) -> list[str]:
    return [storable(path) for path in sorted(set(found))[:_MAX_NAMED]]


def _listed(found: Iterable[str]) -> str:
    unique = set(found)
    return ", ".join(_first(unique)) + (f" and {len(unique) - _MAX_NAMED} more" * (len(unique) > _MAX_NAMED))
