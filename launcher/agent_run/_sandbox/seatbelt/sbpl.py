"""Renders a Plan as a Seatbelt profile. Paths are passed as parameters, and never appear in its text.

The last matching rule wins, though one for a single operation may outrank any for its family (`file-read*`).
So the mounts, which override each other, all name the same operations, and the exceptions to them come last.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from agent_run._policy import paths
from agent_run._policy.mount_tree import Mount, MountTree
from agent_run._policy.names import fold
from agent_run._policy.plan import Plan
from agent_run._sandbox.seatbelt import any_spelling

FRAGMENTS = ("base", "system", "terminals", "preferences", "subprocess", "network", "last")

_READ = "file-read* file-clone process-exec"
# A hard link is judged at both ends, so none can give a guarded file a second, open name.
_WRITE = "file-write* file-link"
_GIVES = {"read": (_READ,), "write": (_READ, _WRITE), "scratch": (_READ, _WRITE)}
_CLOSED = ("empty", "hidden")


class Profile(NamedTuple):
    text: str
    parameters: dict[str, str]


class _Rules:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # of the parameter for each path
        self._entries: list[tuple[str, list[str]]] = []

    def comment(self, text: str) -> None:
        self._entries.append((f"; {text}", []))

    def add(self, head: str, condition: str, subjects: Iterable[str]) -> None:
        """`condition` has {} where a path goes. A rule with none would match everything, and is left out."""
        names = [self._name_of(path) for path in dict.fromkeys(subjects)]
        conditions = [condition.format(f'(param "{name}")') for name in names]
        if self._entries[-1][0] == head:
            self._entries[-1][1].extend(conditions)
        elif conditions:
            self._entries.append((head, conditions))

    def add_within(self, head: str, pattern: str, trees: Iterable[str]) -> None:
        """For the paths in these trees that match a regular expression."""
        inside = " ".join(f'(subpath (param "{self._name_of(tree)}"))' for tree in trees)
        self._entries.append((head, [f'(require-all (regex #"{pattern}") (require-any {inside}))']))

    def _name_of(self, path: str) -> str:
        return self.names.setdefault(path, f"PATH_{len(self.names)}")

    def text(self) -> str:
        return "\n".join(
            "(" + ("\n  " if len(conditions) > 1 else " ").join([head, *conditions]) + ")"
            if conditions
            else head
            for head, conditions in self._entries
        )


def render(plan: Plan, fragments: Mapping[str, str], proxy_port: int) -> Profile:
    # Links and files of ours are ordinary entries of a scratch directory.
    trees = [mount for mount in plan.mounts if mount.kind not in ("link", "file")]
    view, rules = MountTree(trees), _Rules()
    rules.comment("The plan's files, parents first.")
    for mount in trees:
        _add_mount(rules, mount, view)
        if mount.kind == "scratch" or mount.path == plan.home:  # only runs make sockets there
            rules.add("allow network-bind network-inbound", "(local unix-socket (subpath {}))", [mount.path])
            rules.add("allow network-outbound", "(remote unix-socket (subpath {}))", [mount.path])
    _add_routes(rules, plan, view)
    _add_pins(rules, trees, view)
    _add_other_spellings(rules, trees, view)
    wanted = {"subprocess": plan.subprocess, "network": plan.network}
    *opening, last = (fragments[name].strip() for name in FRAGMENTS if wanted.get(name, True))
    # A `local ip` filter here would open everything.
    ports = [proxy_port, *plan.forwarded] if plan.proxy and not plan.network else []
    opening += [f'(allow network-outbound (remote ip "localhost:{port:d}"))' for port in ports]
    text = "\n\n".join([*opening, rules.text(), last]) + "\n"
    return Profile(text, {name: path for path, name in rules.names.items()})


def _inherited(path: str, view: MountTree) -> tuple[str, ...]:
    return () if path == "/" else _GIVES.get(view.covering(paths.parent(path)).kind, ())


def _add_mount(rules: _Rules, mount: Mount, view: MountTree) -> None:
    wanted, inherited, here = _GIVES.get(mount.kind, ()), _inherited(mount.path, view), [mount.path]
    if taken := [operations for operations in inherited if operations not in wanted]:
        rules.add(f"deny {' '.join(taken)}", "(subpath {})", here)
    if given := [operations for operations in wanted if operations not in inherited]:
        rules.add(f"allow {' '.join(given)}", "(subpath {})", here)
    if mount.kind == "device":
        rules.add("allow file-read* file-write-data file-ioctl", "(literal {})", here)
    elif mount.kind == "socket":
        rules.add("allow network-outbound", "(remote unix-socket (path-literal {}))", here)


def _add_routes(rules: _Rules, plan: Plan, view: MountTree) -> None:
    rules.comment("realpath examines each step of a path, and git each entry of a directory.")
    outside = [m for m in plan.mounts if m.kind not in _CLOSED and not _inherited(m.path, view)]
    # Siblings have the same ancestors.
    siblings = {paths.parent(mount.path): mount.path for mount in outside}
    rules.add("allow file-read-metadata", "(path-ancestors {})", siblings.values())
    stand_ins = [m.path for m in plan.mounts if m.kind in _CLOSED and _inherited(m.path, view)]
    links = [mount.path for mount in outside if mount.kind == "link"]
    sockets = [mount.path for mount in plan.mounts if mount.kind == "socket"]
    rules.add("allow file-read-metadata", "(literal {})", [*stand_ins, *links, *sockets])
    if (start := view.covering(plan.cwd)).kind == "empty" and start.path == plan.cwd:
        # A home that is shown entry by entry: getcwd opens it.
        rules.add("allow file-read-data file-read-metadata", "(literal {})", [plan.cwd])
    rules.add("allow file-read-data", "(literal {})", plan.listed)


def _add_pins(rules: _Rules, trees: list[Mount], view: MountTree) -> None:
    rules.comment("Rules go by path: moving or cloning a directory would free what is guarded in it.")
    writable = [mount for mount in trees if _WRITE in _GIVES.get(mount.kind, ())]
    pins = [path for mount in writable for path in (mount.path, *mount.pins)]
    rules.add("deny file-write-unlink file-write-create", "(literal {})", pins)
    closed = {paths.parent(m.path): m.path for m in trees if m.kind in _CLOSED and m.path != "/"}
    rules.add("deny file-clone", "(path-ancestors {})", closed.values())


def _add_other_spellings(rules: _Rules, trees: list[Mount], view: MountTree) -> None:
    """A file that exists is judged by its listed name. One that is being made has only the name as given."""
    rules.comment("If the host removes a guarded file, no run may make it again in another spelling.")
    places: dict[tuple[str, int], list[str]] = {}
    for mount in trees:
        name, is_guard = fold(paths.basename(mount.path)), _WRITE not in _GIVES.get(mount.kind, ())
        if is_guard and name in any_spelling.KNOWN_NAMES and _WRITE in _inherited(mount.path, view):
            places.setdefault((name, mount.path.count("/") - 1), []).append(paths.parent(mount.path))
    for (name, depth), directories in places.items():
        rules.add_within("deny file-write-create", any_spelling.path_pattern(name, depth), directories)
