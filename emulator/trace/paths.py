"""Module paths, such as `layer1.0.conv1`. The root's is empty."""

from __future__ import annotations

from collections.abc import Container, Iterator


def lineage(path: str) -> Iterator[str]:
    """The path, then each that holds it, ending with the root's."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def inside(path: str, layers: Container[str]) -> bool:
    return any(layer in layers for layer in lineage(path))


def outermost(path: str, layers: Container[str]) -> str | None:
    return next((layer for layer in reversed(list(lineage(path))) if layer in layers), None)
