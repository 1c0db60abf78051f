"""Module paths, such as `layer1.0.conv1`. The root's is empty."""

from __future__ import annotations

from collections.abc import Container
from functools import lru_cache


@lru_cache(maxsize=2**14)
def lineage(path: str) -> tuple[str, ...]:
    """The path, then each that holds it, ending with the root's."""
    parts = path.split(".") if path else []
    return tuple(".".join(parts[:depth]) for depth in range(len(parts), -1, -1))


def inside(path: str, layers: Container[str]) -> bool:
    return any(map(layers.__contains__, lineage(path)))


def outermost(path: str, layers: Container[str]) -> str | None:
    return next(filter(layers.__contains__, reversed(lineage(path))), None)
