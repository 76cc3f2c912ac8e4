"""Arithmetic on absolute, normalised paths."""

from collections.abc import Iterable, Iterator


def within(path: str, tree: str) -> bool:
    """Whether `path` is `tree` or lies beneath it."""
    return path == tree or tree == "/" or path.startswith(tree + "/")


def within_any(path: str, trees: Iterable[str]) -> bool:
    return any(within(path, tree) for tree in trees)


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
