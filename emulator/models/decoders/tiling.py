"""Repeats the one block of a stage, which is much faster than writing each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, TypeVar

from msgspec.structs import replace

from emulator.models.decoders.model import Stage
from emulator.trace.schema import Primitive, Tensor

T = TypeVar("T")


def tiled(stages: Sequence[Stage]) -> dict[str, Any]:
    """The modules, parameters, tensors and primitives of a trace that has the block of each stage in turn.

    The stages may differ only in the amounts of their primitives, as layers with and without a window do.
    """
    g, layers = stages[0].graph, range(len(stages))
    block = g.paths["block"]

    def inside(path: str) -> bool:
        return f"{path}.".startswith(f"{block}.")

    def renamed(path: str, layer: int) -> str:
        return f"{block[:-1]}{layer}{path[len(block) :]}"

    def repeated(items: list[T], path_of: Callable[[T], str], copy: Callable[[T, int], T]) -> tuple[T, ...]:
        runs = ((own, list(run)) for own, run in groupby(items, lambda each: inside(path_of(each))))
        return tuple(
            copy(each, layer) if own else each
            for own, run in runs
            for layer in (layers if own else [0])
            for each in run
        )

    tensors, ids = _tensors(stages[0], len(stages), inside)
    paths = [
        {path: renamed(path, layer) for path in {each.layer for each in g.primitives}} for layer in layers
    ]
    # Per layer, the new id of each primitive. Those outside the block are the same for every layer.
    rows = [[0] * len(g.primitives) for _ in layers]
    primitives: list[Primitive] = []
    for own, run in groupby(g.primitives, lambda each: inside(each.layer)):
        old = [each.id for each in run]
        first, end = old[0], old[-1] + 1
        for layer in (layers[::-1] if g.primitives[first].phase == "backward" else layers) if own else [0]:
            for row in [rows[layer]] if own else rows:
                row[first:end] = range(len(primitives), len(primitives) + len(old))
            row, path = rows[layer], paths[layer] if own else {}
            tensor = (ids[layer] if own else range(len(g.tensors))).__getitem__
            primitives += [
                replace(
                    each,
                    id=row[each.id],
                    layer=path.get(each.layer, each.layer),
                    reads=tuple(map(tensor, each.reads)),
                    writes=tuple(map(tensor, each.writes)),
                    partner=None if each.partner is None else row[each.partner],
                )
                for each in stages[layer].graph.primitives[first:end]
            ]
    return {
        "modules": repeated(
            g.modules(), lambda m: m.path, lambda m, layer: replace(m, path=renamed(m.path, layer))
        ),
        "parameters": repeated(
            g.parameters(),
            lambda p: p.name,
            lambda p, layer: replace(
                p,
                name=renamed(p.name, layer),
                tensor=ids[layer][p.tensor],
                gradient=ids[layer][p.gradient or 0],
            ),
        ),
        "buffers": tuple(g.buffers),
        "tensors": tuple(tensors),
        "primitives": tuple(primitives),
    }


def _tensors(
    stage: Stage, layers: int, inside: Callable[[str], bool]
) -> tuple[list[Tensor], list[list[int]]]:
    """All tensors, and per layer the one that stands for each of the stage's.

    The stream enters the first layer and leaves the last in the stage's own tensors, as does its gradient.
    """
    g = stage.graph
    tensors, ids = list(g.tensors), [list(range(len(g.tensors))) for _ in range(layers)]
    streams = [(stage.entering, stage.leaving), (g.gradients[stage.entering], g.gradients[stage.leaving])]
    own = {tensor for each in g.primitives if inside(each.layer) for tensor in each.writes}
    own |= {each.tensor for each in g.parameters() if inside(each.name)}
    inner = sorted(own - {each.tensor for pair in streams for each in pair})
    for layer in range(1, layers):
        for new, old in enumerate(inner, len(tensors)):
            ids[layer][old] = new
        tensors += [g.tensors[each] for each in inner]
        for before, after in streams:
            ids[layer - 1][after.tensor] = ids[layer][before.tensor] = len(tensors)
            tensors.append(replace(g.tensors[after.tensor], role="activation"))
    return tensors, ids
