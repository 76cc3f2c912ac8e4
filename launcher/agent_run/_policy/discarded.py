"""The report of what a run wrote into a folder that is thrown away, with the way to keep it."""

from collections.abc import Mapping, Sequence

from agent_run._policy import known_paths, paths
from agent_run._policy.facts import Facts
from agent_run._policy.layout import OWN_DIRECTORY
from agent_run._policy.lifecycle.model import Log
from agent_run._policy.plan import Plan
from agent_run._policy.suggested_flags import grant_flags
from agent_run._text import shorten, storable

_MAX_NAMED, _MAX_FLAGS, _MAX_LOGGED = 5, 3, 50
_NOT_TO_OFFER = (*known_paths.HOME_SECRETS, *known_paths.HOME_PROTECTED, *known_paths.HOME_TOOLCHAINS)


def discarded_log(found: Mapping[str, Sequence[str]], plan: Plan, facts: Facts, *, is_complete: bool) -> Log:
    """`found` has the files beneath each topmost thing that the run made. Folders end with a slash."""
    home = facts.homes[0] if facts.homes else plan.home

    def on_host(path: str) -> str:
        return home + path[len(plan.home) :] if paths.within(path, plan.home) else path

    def as_typed(path: str) -> str:
        return f"~/{paths.relative(path, home)}" if paths.within(path, home) else path

    # A tool's dot files go after what a person is likelier to miss.
    groups = {on_host(top): sorted(map(on_host, files)) for top, files in found.items()}
    tops = sorted(groups, key=lambda top: (as_typed(top).startswith("~/."), top))
    lost = [path for top in tops for path in groups[top]]
    places = [
        top
        for top in tops
        if _can_be_offered(top, groups[top], home) and not paths.within(top, OWN_DIRECTORY)
    ]
    grants = [f"write:{place}" for place in places[:_MAX_LOGGED]]
    ways = []
    if flags := grant_flags([f"write:{as_typed(place)}" for place in places[:_MAX_FLAGS]]):
        ways.append(f"{' '.join(flags)} (what it names must exist first)")
    if not facts.kept_home and any(as_typed(path).startswith("~/.") for path in lost):
        ways.append("--home project (for the home's dot files)" if ways else "--home project")
    named = ", ".join(shorten(as_typed(path), 120) for path in lost[:_MAX_NAMED])
    more = " and more" if len(lost) > _MAX_NAMED or not is_complete else ""
    advice = f"To keep such files, add: {', or '.join(ways)}" if ways else "Write it in the workspace"
    fields = {
        "paths": [storable(path.rstrip("/")) for path in lost[:_MAX_LOGGED]],
        "grants": grants,
        "complete": is_complete and len(lost) <= _MAX_LOGGED,
    }
    reason = f"discarded what the run wrote outside its workspace: {named}{more}. {advice}"
    return Log("discarded", None, storable(reason), fields)


def _can_be_offered(top: str, files: Sequence[str], home: str) -> bool:
    """The host executes, or keeps secrets in, some of the home's dot files. A kept home suits those."""
    inside = paths.relative(top, home) if paths.within(top, home) else ""
    if not inside.startswith("."):
        return top.isprintable()
    is_guarded = any(paths.within(inside, name) or paths.within(name, inside) for name in _NOT_TO_OFFER)
    return top.isprintable() and top not in files and not is_guarded
