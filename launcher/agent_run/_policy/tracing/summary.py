"""The words for a run's denied files: each one's reason, and the lines that sum them up."""

from collections import Counter
from collections.abc import Sequence

from agent_run._policy import paths
from agent_run._policy.suggested_flags import grant_flag, grant_flags
from agent_run._policy.tracing.access import FileDenial
from agent_run._text import plural, shorten

_MAX_LISTED = 10
_MAX_ROUTINE_NAMED = 3
_FOLDED_FROM = 4  # so many grants in one folder give way to one for the folder


def reason_for(denial: FileDenial) -> str:
    advice = f". Add: {grant_flag(denial.grant)}" if denial.grant else _without_a_flag(denial)
    return f"{denial.program} may not {denial.code} {denial.path}: {denial.why}{advice}"


def _without_a_flag(denial: FileDenial) -> str:
    return ". Only a grant that names it opens it" if denial.guard else ""


def summary(denials: Sequence[FileDenial], run_id: str, homes: Sequence[str]) -> list[str]:
    notable = [denial for denial in denials if not denial.is_routine]
    routine = list(dict.fromkeys(denial.path for denial in denials if denial.is_routine))
    count = len({denial.path for denial in notable})
    lines = [f"the run was denied {plural(count, 'file')}:" if count else "the trace found no file to grant"]
    for denial in _one_of_each_folder_first(notable)[:_MAX_LISTED]:
        why = "" if denial.grant else f": {denial.why}{_without_a_flag(denial)}"
        lines.append(f"  {denial.code:5} {shorten(denial.path, 300)} ({denial.program}){why}")
    if len(notable) > _MAX_LISTED:
        lines.append(
            f"  and {len(notable) - _MAX_LISTED} more. See: agent-ctl events --run {run_id} --type denied"
        )
    if routine:
        named = ", ".join(shorten(path, 100) for path in routine[:_MAX_ROUTINE_NAMED])
        more = f" and {len(routine) - _MAX_ROUTINE_NAMED} more" if routine[_MAX_ROUTINE_NAMED:] else ""
        lines.append(f"also denied, but tools usually do without: {named}{more}")
    if grants := _fewest([denial.grant for denial in notable if denial.grant], homes):
        flags = grant_flags(grants)
        if len(flags) < len(grants):
            lines.append(f"these flags cover only some. For all of them, run: agent-ctl learn {run_id}")
        lines.append(f"to allow {'it' if count == 1 else 'them'}, add: {' '.join(flags)}")
    return lines


def _one_of_each_folder_first(denials: Sequence[FileDenial]) -> list[FileDenial]:
    seen, ranks = Counter[str](), {}
    for denial in denials:
        seen[paths.parent(denial.path)] += 1
        ranks[denial] = seen[paths.parent(denial.path)]
    return sorted(denials, key=ranks.__getitem__) if len(denials) > _MAX_LISTED else list(denials)


def _fewest(grants: Sequence[str], homes: Sequence[str]) -> list[str]:
    """Only reading is folded: a folder that is writable lets much more be done than its files do."""
    pairs = [(kind, path) for kind, _, path in (grant.partition(":") for grant in dict.fromkeys(grants))]
    siblings = Counter(paths.parent(path) for kind, path in pairs if kind == "read")
    folders = {
        folder
        for folder, count in siblings.items()
        if count >= _FOLDED_FROM and folder.count("/") > 1 and not any(paths.within(h, folder) for h in homes)
    }
    pairs = [(k, paths.parent(p) if k == "read" and paths.parent(p) in folders else p) for k, p in pairs]
    wanted = dict.fromkeys(pairs)

    def is_covered(kind: str, path: str) -> bool:
        if kind not in ("read", "write"):
            return False
        # A grant of a home directory, or above, leaves its dot files out.
        trees = [above for above in paths.ancestors(path) if not any(paths.within(h, above) for h in homes)]
        is_beneath = any((wider, tree) in wanted for tree in trees for wider in (kind, "write"))
        return is_beneath or (kind == "read" and ("write", path) in wanted)

    return [f"{kind}:{path}" if path else kind for kind, path in wanted if not is_covered(kind, path)]
