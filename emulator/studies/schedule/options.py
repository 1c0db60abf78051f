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
"""One round tries at most this many changes of one kind, which keeps the search quick on deep models."""
_LEAST_UNIT_SHARE = 0.02


def _parent(layer: str) -> str:
    return layer.rpartition(".")[0]


def _spread(items: Sequence[T], count: int) -> list[T]:
    return list(items[:: max(1, -(-len(items) // count))])


def model_order(trace: Trace) -> dict[str, int]:
    return {layer: index for index, layer in enumerate(layer_names(trace))}


def _callable_layers(trace: Trace) -> list[str]:
    """A container that has no forward cannot be wrapped."""
    containers = {module.path for module in trace.modules if module.type in ("ModuleList", "ModuleDict")}
    return [layer for layer in layer_names(trace) if layer not in containers]


def _stages(trace: Trace) -> list[str]:
    """Gives the modules that hold the repeated blocks."""
    parents = {_parent(layer) for layer in repeated_blocks(trace)}
    return [layer for layer in _callable_layers(trace) if layer in parents]


def boundaries(workload: Workload) -> list[str]:
    """Gives layers to close a bucket after. The last few are all tried, as the last bucket is never hidden."""
    arriving = sorted(workload.weights.trained, key=lambda weight: weight.ready or 0)
    known = layer_names(workload.trace)
    layers = [layer for layer in dict.fromkeys(_parent(weight.name) for weight in arriving) if layer in known]
    last = MOST_TRIES // 3
    return _spread(layers[:-last], MOST_TRIES - last) + layers[-last:]


def extra_units(trace: Trace) -> list[str]:
    """Gives large layers outside the blocks, such as an embedding, unless another layer uses their weights too."""
    users: dict[int, set[str]] = defaultdict(set)
    for row in trace.primitives:
        for tensor in row.reads if row.phase == "forward" else ():
            users[tensor].add(row.layer)
    blocks, least = set(repeated_blocks(trace)), trace.parameter_count * _LEAST_UNIT_SHARE
    large = (weight for weight in trace.parameters if trace.tensors[weight.tensor].elements >= least)
    layers = dict.fromkeys(
        _parent(weight.name) for weight in large if users[weight.tensor] == {_parent(weight.name)}
    )
    return [layer for layer in layers if layer in layer_names(trace) and not inside(layer, blocks)]


def wrappings(trace: Trace) -> tuple[list[dict[str, bool]], list[dict[str, bool]]]:
    """Gives other ways to wrap the whole model, and single changes: a block left to the root, or one more unit."""
    blocks = repeated_blocks(trace)
    ways = [dict.fromkeys(blocks, False), dict.fromkeys(_stages(trace), True)]
    size = max(1, -(-len(blocks) // MOST_TRIES))
    steps = [dict.fromkeys(blocks[start : start + size], False) for start in range(0, len(blocks), size)]
    return ways, [*({layer: True} for layer in extra_units(trace)), *steps]


def recomputable(workload: Workload, batch: int) -> Iterator[list[str]]:
    """Gives sets of layers, from stages down to the parts of blocks. Those that free most for their time go first."""
    trace, layers = workload.trace, _callable_layers(workload.trace)
    blocks = set(repeated_blocks(trace) or (layer for layer in layers if "." not in layer))
    sizes, (host, device) = workload.sizes(batch)[2], workload.times(batch)
    levels = defaultdict(list)
    for layer in layers:
        levels[next((depth for depth, outer in enumerate(lineage(layer)) if outer in blocks), None)].append(
            layer
        )
    for level in (_stages(trace), levels[0], levels[1], levels[2]):
        freed: dict[str, float] = defaultdict(float)
        seconds: dict[str, float] = defaultdict(lambda: 1e-12)
        for region in plan_regions(trace, frozenset(level))[0]:
            rows = [workload.table.row_of[row.id] for row in region.primitives[: region.repeated]]
            freed[region.layer] += sum(sizes[tensor] for tensor in region.freed)
            seconds[region.layer] += max(host[rows].sum(), device[rows].sum())
        least = max(freed.values(), default=0.0) / 100
        # Rounding leaves like blocks in the model's order, and the earliest stay freed for longest.
        worth = {
            layer: float(f"{size / seconds[layer]:.3g}") for layer, size in freed.items() if size > least
        }
        if worth:
            yield sorted(worth, key=lambda layer: -worth[layer])
