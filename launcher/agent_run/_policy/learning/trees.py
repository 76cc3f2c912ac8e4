"""Compares many paths with many trees, at a cost that grows with a path's depth alone."""

from collections.abc import Container, Iterable

from agent_run._policy import paths


def nearest(path: str, trees: Container[str]) -> str | None:
    """The innermost of the trees that it lies in."""
    return next((step for step in (path, *paths.ancestors(path)) if step in trees), None)


def outside(candidates: Iterable[str], trees: set[str]) -> list[str]:
    return [path for path in candidates if path not in trees and trees.isdisjoint(paths.ancestors(path))]


def outermost(candidates: Iterable[str]) -> list[str]:
    found = set(candidates)
    return [path for path in sorted(found) if found.isdisjoint(paths.ancestors(path))]
