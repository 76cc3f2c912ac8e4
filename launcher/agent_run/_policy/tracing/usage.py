"""Which of its grants a traced run has used, and for which paths."""

from collections.abc import Collection

from agent_run._policy import paths
from agent_run._policy.facts import Facts
from agent_run._policy.mount_tree import Mount
from agent_run._policy.policy import Policy
from agent_run._policy.tracing.access import ADDING, Host
from agent_run._text import storable

_MAX_REPORTED = 200
_MAX_HELD = 10_000


class Usage:
    def __init__(self, policy: Policy, facts: Facts, host: Host) -> None:
        self._policy, self._facts, self._host = policy, facts, host
        self._roots = policy.granted("read", "write")
        self._readable, self._writable = paths.Trees(self._roots), paths.Trees(policy.granted("write"))
        self._read_grants = set(policy.granted("read"))
        self._secrets = paths.Trees(secret.path for secret in facts.secrets)
        self._always_readable = (policy.workspace, *facts.system, *facts.toolchains)
        self._used: set[str] = set()
        self._read, self._passed, self._written = set[str](), set[str](), set[str]()
        self._granted_through = {link.path for link in policy.links}
        self._links, self._made = set[str](), set[str]()

    def note_power(self, grant: str) -> None:
        self._used.add(grant)

    def depends_on_a_grant(self, path: str) -> bool:
        """Whether it can be read only thanks to a `read:` or `write:` grant."""
        if not self._readable.hold(path):
            return False
        if paths.within(path, self._policy.workspace) and self._policy.workspace in self._facts.entries:
            return True
        return not paths.within_any(path, self._always_readable) or self._secrets.hold(path)

    def note_link(self, path: str) -> None:
        """The other paths are real ones. A narrower grant must still show the links that led to them."""
        if len(self._links) < _MAX_HELD and (path in self._granted_through or self.depends_on_a_grant(path)):
            self._links.add(path)

    def note_read(self, path: str, *, is_passed_through: bool) -> None:
        root = _nearest(path, self._readable)
        self._used.add(f"read:{root}" if root in self._read_grants else f"write:{root}")
        self._add(self._passed if is_passed_through else self._read, path)

    def note_write(self, path: str, mount: Mount, action: str) -> None:
        granted, workspace = self._writable, self._policy.workspace
        # In a writable workspace, a grant adds something only where it opens a protected path.
        is_opened = mount.path in granted and not paths.within(workspace, mount.path)
        is_open_anyway = self._policy.has("workspace_rw") and paths.within(path, workspace) and not is_opened
        if granted.hold(path) and not is_open_anyway:
            root = _nearest(path, granted)
            self._used.add(f"write:{root}")
            is_on_folder = action in (*ADDING, "remove") and path != root
            if is_on_folder and action == "make" and len(self._made) < _MAX_HELD:
                self._made.add(path)
            else:
                self._add(self._written, paths.parent(path) if is_on_folder else path)
        elif mount.kind != "device":
            self._used.add("workspace_rw")

    def _add(self, held: set[str], path: str) -> None:
        held.add(path)
        if len(held) > _MAX_HELD:
            folded = _folded(held, self._roots, _MAX_HELD // 2)
            held.clear()
            held |= folded

    def _settle_made(self) -> None:
        """`mkdir -p` tries each folder on its way down. Only afterwards is it known which were there."""
        for path in self._made:
            if self._host.kind(path) == "folder" and self._host.is_untouched(paths.parent(path)):
                self._add(self._passed, path)
            else:
                self._add(self._written, paths.parent(path))

    def fields(self) -> dict[str, list[str]]:
        """Those of the `used` event."""
        self._settle_made()
        above = {
            step for path in (*self._read, *self._passed, *self._written) for step in paths.ancestors(path)
        }
        read = self._read | (self._passed - above - self._written)
        written = {path for path in self._written if self._written.isdisjoint(paths.ancestors(path))}
        read = {path for path in read if written.isdisjoint(paths.ancestors(path))}
        links = (path for path in self._links if written.isdisjoint(paths.ancestors(path)))
        return {
            "links": sorted(map(storable, links), key=lambda path: (path.count("/"), path))[:_MAX_REPORTED],
            "read": sorted(map(storable, _folded(read, self._roots, _MAX_REPORTED))),
            "written": sorted(map(storable, _folded(written, self._roots, _MAX_REPORTED))),
            "grants": [storable(grant) for grant in map(str, self._policy.grants) if grant in self._used],
        }


def _nearest(path: str, trees: paths.Trees) -> str:
    return next(step for step in (path, *paths.ancestors(path)) if step in trees)


def _folded(found: set[str], roots: Collection[str], limit: int) -> set[str]:
    """The deepest paths give way to their folders, but none to a folder above its grant."""
    while len(found) > limit and (movable := found.difference(roots)):
        depth = max(path.count("/") for path in movable)
        found = {
            paths.parent(path) if path in movable and path.count("/") == depth else path for path in found
        }
    return found
