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
    return any(each in layers for each in lineage(path))


def outermost(path: str, layers: Container[str]) -> str | None:
    return next((each for each in reversed(list(lineage(path))) if each in layers), None)
