"""Arithmetic on absolute, normalised paths."""

from collections.abc import Iterable, Iterator


def within(path: str, tree: str) -> bool:
    """Whether `path` is `tree` or lies beneath it."""
    return path == tree or tree == "/" or path.startswith(tree + "/")


def within_any(path: str, trees: Iterable[str]) -> bool:
    return any(within(path, tree) for tree in trees)


class Trees:
    """Paths to be asked about many times. An answer takes no longer for there being many of them."""

    def __init__(self, trees: Iterable[str] = ()) -> None:
        self._trees = set[str]()
        self._inside: dict[str, list[str]] = {}
        for tree in trees:
            self.add(tree)

    def add(self, tree: str) -> None:
        if tree not in self._trees:
            self._trees.add(tree)
            for step in (tree, *ancestors(tree)):
                self._inside.setdefault(step, []).append(tree)

    def __contains__(self, path: str) -> bool:
        return path in self._trees

    def hold(self, path: str) -> bool:
        """Whether the path is within any of them."""
        return path in self._trees or not self._trees.isdisjoint(ancestors(path))

    def inside(self, tree: str) -> list[str]:
        """Those that are within this tree, in the order in which they were added."""
        return list(self._inside.get(tree, ()))


def is_normal(path: str) -> bool:
    steps = path.split("/")
    is_absolute = len(steps) > 1 and not steps[0]
    return path == "/" or (is_absolute and not {"", ".", ".."} & {*steps[1:]} and "\0" not in path)


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def basename(path: str) -> str:
    return path.rpartition("/")[2]


def join(directory: str, name: str) -> str:
    return f"{directory.rstrip('/')}/{name}"


def relative(path: str, tree: str) -> str:
    return path[len(tree) :].lstrip("/")


def ancestors(path: str) -> Iterator[str]:
    """Nearest first, ending with the root."""
    while path != "/":
        path = parent(path)
        yield path
