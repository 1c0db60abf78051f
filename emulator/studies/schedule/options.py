"""What the schedule search may try on a model: only things that PyTorch can be told to do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from emulator.costs.workload import Workload
from emulator.trace.blocks import repeated_blocks
from emulator.trace.layers import layer_names
from emulator.trace.paths import inside, lineage
from emulator.trace.schema import Trace
from emulator.transforms.recompute import plan_regions

T = TypeVar("T")
BUCKET_MB = (1, 2, 4, 6, 10, 16, 25, 40, 64, 100, 160, 250, 500, 1000)
MOST_TRIES = 48
"""Of one kind of change in one round, which keeps the search quick on deep models."""
_LEAST_UNIT_SHARE = 0.02


def _parent(layer: str) -> str:
    return layer.rpartition(".")[0]


def _spread(items: Sequence[T], count: int) -> list[T]:
    return list(items[:: max(1, -(-len(items) // count))])


def model_order(trace: Trace) -> dict[str, int]:
    return {layer: index for index, layer in enumerate(layer_names(trace))}


def _callable_layers(trace: Trace) -> list[str]:
    """A container that has no forward cannot be wrapped."""
    containers = {each.path for each in trace.modules if each.type in ("ModuleList", "ModuleDict")}
    return [each for each in layer_names(trace) if each not in containers]


def _stages(trace: Trace) -> list[str]:
    """The modules that hold the repeated blocks."""
    parents = {_parent(each) for each in repeated_blocks(trace)}
    return [each for each in _callable_layers(trace) if each in parents]


def boundaries(workload: Workload) -> list[str]:
    """Layers to close a bucket after. The last few are all tried, as the last bucket is never hidden."""
    arriving = sorted(workload.weights.trained, key=lambda each: each.ready or 0)
    known = layer_names(workload.trace)
    layers = [each for each in dict.fromkeys(_parent(each.name) for each in arriving) if each in known]
    last = MOST_TRIES // 3
    return _spread(layers[:-last], MOST_TRIES - last) + layers[-last:]


def extra_units(trace: Trace) -> list[str]:
    """Large layers outside the blocks, such as an embedding, unless another layer uses their weights too."""
    users: dict[int, set[str]] = defaultdict(set)
    for each in trace.primitives:
        for tensor in each.reads if each.phase == "forward" else ():
            users[tensor].add(each.layer)
    blocks, known, least = (
        set(repeated_blocks(trace)),
        layer_names(trace),
        trace.parameter_count * _LEAST_UNIT_SHARE,
    )
    return list(
        {
            layer: None
            for each in trace.parameters
            if (layer := _parent(each.name)) in known
            and not inside(layer, blocks)
            and trace.tensors[each.tensor].elements >= least
            and users[each.tensor] == {layer}
        }
    )


def wrappings(trace: Trace) -> tuple[list[dict[str, bool]], list[dict[str, bool]]]:
    """Other ways to wrap the whole model, and single changes: a block left to the root, or one more unit."""
    blocks = repeated_blocks(trace)
    ways = [dict.fromkeys(blocks, False), dict.fromkeys(_stages(trace), True)]
    size = max(1, -(-len(blocks) // MOST_TRIES))
    steps = [dict.fromkeys(blocks[start : start + size], False) for start in range(0, len(blocks), size)]
    return ways, [*({each: True} for each in extra_units(trace)), *steps]


def recomputable(workload: Workload, batch: int) -> Iterator[list[str]]:
    """Sets of layers that do not overlap, from stages down to the parts of blocks; each by bytes freed a second."""
    trace, layers = workload.trace, _callable_layers(workload.trace)
    blocks = set(repeated_blocks(trace) or (each for each in layers if "." not in each))
    depths = {
        layer: next((i for i, each in enumerate(lineage(layer)) if each in blocks), None) for layer in layers
    }
    sizes, (host, device) = workload.sizes(batch)[2], workload.times(batch)
    for level in (
        _stages(trace),
        *([each for each in layers if depths[each] == depth] for depth in range(3)),
    ):
        freed: dict[str, float] = defaultdict(float)
        seconds: dict[str, float] = defaultdict(lambda: 1e-12)
        for region in plan_regions(trace, frozenset(level))[0]:
            rows = [workload.table.row_of[each.id] for each in region.primitives[: region.repeated]]
            freed[region.layer] += sum(sizes[each] for each in region.freed)
            seconds[region.layer] += max(host[rows].sum(), device[rows].sum())
        least = max(freed.values(), default=0.0) / 100
        # Rounding leaves like blocks in the model's order, and the earliest stay freed for longest.
        worth = {each: float(f"{size / seconds[each]:.3g}") for each, size in freed.items() if size > least}
        if worth:
            yield sorted(worth, key=lambda each: -worth[each])
