"""A recorded tree, and comparing two of them. Nothing here recurses, since a tree can have any depth."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from agent_run._policy import paths
from agent_run._policy.snapshots import skips
from agent_run._policy.snapshots.model import Change, Comparison, Entry, Skipped, is_directory, same

Children = Mapping[str, Entry]


class Tree:
    def __init__(self, roots: Mapping[str, Entry | None], load: Callable[[bytes], Children]) -> None:
        """`load` gives what a directory holds, by its ref. Roots nest only beneath something skipped."""
        self.roots, self._load = roots, load
        self._directories: dict[str, Entry | None] = {}

    def children(self, entry: Entry | None) -> Children:
        return self._load(entry.ref) if entry and entry.ref and is_directory(entry) else {}

    def at(self, path: str) -> Entry | None:
        """For a path inside something that was skipped, it is the entry of that."""
        way = []
        while path not in self.roots and path not in self._directories:
            if path == "/":
                return None
            way.append(path)
            path = paths.parent(path)
        entry = self.roots[path] if path in self.roots else self._directories[path]
        for step in reversed(way):
            if not (entry and entry.skipped):
                entry = self.children(entry).get(paths.basename(step))
            if step is not way[0] or is_directory(entry):
                self._directories[step] = entry
        return entry

    def walk(self, top: str) -> Iterator[tuple[str, Entry]]:
        pending = [(top, entry)] if (entry := self.at(top)) else []
        while pending:
            path, entry = pending.pop()
            yield path, entry
            pending += ((f"{path}/{name}", child) for name, child in self.children(entry).items())

    def edited(self, edits: Mapping[str, Entry | None], save: Callable[[Children], bytes]) -> "Tree":
        """A tree with these entries in place of its own. A directory that stays one keeps what it holds."""
        names: dict[str, list[str]] = {}  # by directory, those that are edited or lead to an edit
        for path in edits:
            while path not in self.roots:
                path, _, name = path.rpartition("/")
                is_known = path in names
                names.setdefault(path, []).append(name)
                if is_known:
                    break
        entries = dict(edits)
        directories = {*names, *(path for path, entry in edits.items() if is_directory(entry))}
        for path in sorted(directories, reverse=True):
            old = self.at(path)
            if (entry := entries.get(path, old)) and is_directory(entry):
                new = {name: entries.get(f"{path}/{name}") for name in names.get(path, ())}
                children = {name: child for name, child in {**self.children(old), **new}.items() if child}
                entries[path] = replace(entry, ref=save(children), is_unsettled=True)
        return Tree({root: entries.get(root, entry) for root, entry in self.roots.items()}, self._load)


def compare(before: Tree, after: Tree, only: Sequence[str] = (), ended_at: int | None = None) -> Comparison:
    """What differs within the paths `only`, or anywhere. `ended_at` is in nanoseconds, like a ctime."""
    changes, skipped = [], []
    vanished: dict[int, tuple[str, Entry]] = {}  # by inode, what was skipped and has left its place
    pending = [(root, before.at(root), after.at(root), False) for root in before.roots]
    while pending:
        path, old, new, was_moved_in = pending.pop()
        is_wanted = not only or paths.within_any(path, only)
        if not is_wanted and not any(paths.within(one, path) for one in only):
            continue
        if why := (old and old.skipped) or (new and new.skipped):
            skipped.append(Skipped.between(path, why, old, new))
            if old and old.skipped and not (new and new.inode == old.inode):
                vanished[old.inode] = path, old
            continue
        is_late = new is not None and (was_moved_in or (ended_at is not None and new.ctime > ended_at))
        if is_wanted and not same(old, new):
            changes.append(Change(path, old, new, is_late))
        # Moving a directory here leaves the ctimes inside it as they were.
        was_moved_in |= is_late and not (old and new and is_directory(old) and old.inode == new.inode)
        olds, news = before.children(old), after.children(new)
        for name in olds.keys() | news.keys():
            old, new = olds.get(name), news.get(name)
            if old != new or (old and (old.skipped or is_directory(old))):
                pending.append((f"{path}/{name}", old, new, was_moved_in))
    if moved := {one.path for one in changes if vanished and _was_moved(one, vanished)}:
        changes = [one for one in changes if moved.isdisjoint((one.path, *paths.ancestors(one.path)))]
        skipped += (Skipped(path, skips.MOVED, "added") for path in moved)
    return Comparison(sorted(changes, key=lambda one: one.path), sorted(skipped, key=lambda one: one.path))


def _was_moved(change: Change, vanished: Mapping[int, tuple[str, Entry]]) -> bool:
    """Whether it only looks new. To remove it would delete what no snapshot can bring back."""
    if change.before or not (new := change.after) or new.inode not in vanished:
        return False
    path, old = vanished[new.inode]
    # An inode's number is soon used again, so it is no proof by itself.
    is_alike = old.mtime == new.mtime or paths.basename(path) == paths.basename(change.path)
    return old.kind == new.kind and is_alike
