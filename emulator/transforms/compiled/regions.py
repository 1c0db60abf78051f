"""Cuts a step into compiled regions, fuses each, and works out what the host still does."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from statistics import median

from msgspec.structs import replace

from emulator.common.units import MIB
from emulator.costs.host import REGION
from emulator.trace.blocks import repeated_blocks
from emulator.trace.paths import outermost
from emulator.trace.repeats import unrolled
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.compiled.convolutions import with_best_layout
from emulator.transforms.compiled.lowering import Lowering
from emulator.transforms.compiled.partition import rematerialize
from emulator.transforms.compiled.scheduler import scheduled
from emulator.transforms.editor import need_tensors, prior

_FIRST_BUCKET_BYTES = MIB


@dataclass(frozen=True)
class Regions:
    """Where the graph is cut, besides wherever the host waits for the device."""

    blocks: bool = False
    cut_bytes: float | None = None
    """DDP's bucket size."""
    whole_blocks: bool = False
    """A checkpointed block is one node to Dynamo, so DDP cannot cut it."""
    loss: bool = True
    """Whether a loss outside the model is compiled too."""


@lru_cache(maxsize=64)
def with_compilation(trace: Trace, regions: Regions, cuda_graphs: bool) -> Trace:
    """Forward, the loss and backward are compiled. The optimizer is not."""
    need_tensors(trace)
    spans_blocks = (
        regions.cut_bytes or not regions.blocks
    )  # its regions then reach from one block into the next
    trace = with_best_layout(unrolled(trace) if spans_blocks else trace)
    graph, region_of = Lowering(trace), _forward_regions(trace, regions)
    starts: set[int] = set()
    """The stretches that begin a region."""
    outside: set[int] = set()
    """The primitives that run as they did."""
    stretch, region, place, waiting = 0, -1, None, list[Primitive]()
    eager = {primitive.id for primitive in trace.primitives if primitive.phase == "loss" and not regions.loss}
    for primitive in trace.primitives:
        compiled = primitive.phase in ("forward", "loss", "backward") and primitive.kind != "sync"
        compiled &= primitive.id not in eager and primitive.partner not in eager
        if primitive.kind == "accumulate":  # a region returns all its gradients at once
            waiting.append(primitive)
        if primitive.kind == "accumulate" or (compiled and primitive.kind == "view" and not primitive.writes):
            continue
        region = region_of.get(primitive.partner if primitive.phase == "backward" else primitive.id, region)
        if place != (place := (compiled and region, primitive.phase == "backward", compiled)):
            for gradient in waiting:
                graph.lower(gradient, stretch, False)
            stretch, waiting = stretch + 1, []
            starts.update([stretch] * compiled)
        if not compiled:
            outside.add(primitive.id)
        graph.lower(primitive, stretch, compiled)
        stretch += primitive.kind == "collective"
    for gradient in waiting:
        graph.lower(gradient, stretch, False)
    rematerialize(graph)
    _launch(graph, scheduled(graph), starts, outside, cuda_graphs)
    return graph.finish()


def _forward_regions(trace: Trace, regions: Regions) -> dict[int | None, int]:
    """By id. Under DDP, regions are filled with parameters from the last operator back (DDPOptimizer)."""
    forward = [primitive for primitive in trace.primitives if primitive.phase in ("forward", "loss")]
    blocks = frozenset(repeated_blocks(trace) if regions.blocks or regions.whole_blocks else ())
    block_of = {layer: outermost(layer, blocks) for layer in {primitive.layer for primitive in forward}}
    left = {p.tensor: trace.tensors[p.tensor].bytes for p in trace.parameters if p.gradient is not None}
    found: dict[int | None, int] = {}
    region, filled, limit, later = 0, 0, float(_FIRST_BUCKET_BYTES), forward[-1]
    for primitive in reversed(forward):
        block = block_of[primitive.layer]
        leaves = block != block_of[later.layer]
        may_cut = primitive.layer != later.layer and (leaves or not (regions.whole_blocks and block))
        if regions.cut_bytes and filled >= limit and may_cut:
            region, filled, limit = region + 1, 0, regions.cut_bytes
        elif (regions.blocks and leaves) or primitive.kind == "sync":
            region += 1
        filled += sum(left.pop(tensor, 0) for tensor in primitive.reads)
        found[primitive.id], later = region, primitive
    return found


def _launch(
    graph: Lowering,
    kernels: list[tuple[Primitive, int]],
    starts: set[int],
    outside: set[int],
    cuda_graphs: bool,
) -> None:
    """The generated code calls kernels with no modules, views or autograd between them. A graph replays them."""
    measured: dict[str, list[float]] = defaultdict(list)
    for primitive in graph.trace.primitives:
        measured[primitive.kind] += primitive.host_seconds[:1]
    usual = {kind: (median(times),) for kind, times in measured.items() if times}
    calls = round(cuda_graphs * prior("replay_module_calls"))
    # Backward names its forward operator, and one that was fused away is stood in for by a kernel beside it.
    alive = {each.id for each, _ in kernels}
    in_layer = {(each.phase, each.layer): each.id for each, _ in kernels}
    stand_in = {
        primitive.id: primitive.id
        if primitive.id in alive
        else in_layer.get((primitive.phase, primitive.layer))
        for primitive in graph.trace.primitives
    }
    for each, stretch in kernels:
        partner = None if each.partner is None else stand_in.get(each.partner)
        if each.id in outside or each.kind == "accumulate":
            graph.primitives.append(replace(each, partner=partner))
            continue
        host = (0.0,) if cuda_graphs else usual.get(each.kind, ())
        each = replace(each, module_calls=0, host_seconds=host, gil_share=None, partner=partner)
        if stretch in starts:
            starts.remove(stretch)
            graph.add(each, REGION, "view", (), (), module_calls=calls)
        graph.primitives.append(each)
