"""Cuts a step into compiled regions, fuses each, and works out what the host still does."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from emulator.common.units import MIB
from emulator.costs.host import REGION
from emulator.trace.blocks import owning_blocks
from emulator.trace.repeats import unrolled
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.compiled.convolutions import with_best_layout
from emulator.transforms.compiled.lowering import Lowering
from emulator.transforms.compiled.outputs import RETURNED, with_returned_logits
from emulator.transforms.compiled.padding import with_aligned_matmuls
from emulator.transforms.compiled.partition import rematerialize
from emulator.transforms.compiled.scheduler import scheduled
from emulator.transforms.editor import need_tensors, prior

_FIRST_BUCKET_BYTES = MIB


class Regions(NamedTuple):
    """Where the graph is cut, besides wherever the host waits for the device."""

    blocks: bool = False
    cut_bytes: float | None = None
    """DDP's bucket size."""
    whole_blocks: bool = False
    """A checkpointed block is one node to Dynamo, so DDP cannot cut it."""
    loss: bool = True
    """Whether a loss outside the model is compiled too."""
    pads: bool = True
    """Whether Inductor aligns the rows of large matmuls."""


@lru_cache(maxsize=64)
def with_compilation(trace: Trace, regions: Regions, cuda_graphs: bool) -> Trace:
    """Forward, the loss and backward are compiled. The optimizer is not."""
    need_tensors(trace)
    spans_blocks = regions.cut_bytes or not regions.blocks
    trace = with_returned_logits(with_best_layout(unrolled(trace) if spans_blocks else trace))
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
            continue
        if compiled and primitive.kind == "view" and not primitive.writes and primitive.name != RETURNED:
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
    _launch(graph, starts, outside, cuda_graphs)
    return with_aligned_matmuls(graph.finish(), outside) if regions.pads else graph.finish()


def _forward_regions(trace: Trace, regions: Regions) -> dict[int | None, int]:
    """By id. Under DDP, regions are filled with parameters from the last operator back (DDPOptimizer)."""
    forward = [primitive for primitive in trace.primitives if primitive.phase in ("forward", "loss")]
    block_of = owning_blocks(trace)
    trained = (weight.tensor for weight in trace.parameters if weight.gradient is not None)
    left = {tensor: trace.tensors[tensor].bytes for tensor in trained}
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


def _launch(graph: Lowering, starts: set[int], outside: set[int], cuda_graphs: bool) -> None:
    """The generated code calls kernels with no modules, views or autograd between them. A graph replays them."""
    kernels = scheduled(graph)
    measured: dict[str, list[float]] = defaultdict(list)
    for primitive in graph.trace.primitives:
        measured[primitive.kind] += primitive.host_seconds[:1]
    usual = {kind: (float(np.median(times)),) for kind, times in measured.items() if times}
    calls = round(cuda_graphs * prior("replay_module_calls"))
    # Backward names its forward operator, and one that was fused away is stood in for by a kernel beside it.
    alive = {kernel.id for kernel, _ in kernels}
    in_layer = {(kernel.phase, kernel.layer): kernel.id for kernel, _ in kernels}
    stand_in = {
        row.id: row.id if row.id in alive else in_layer.get((row.phase, row.layer))
        for row in graph.trace.primitives
    }
    for kernel, stretch in kernels:
        partner = None if kernel.partner is None else stand_in.get(kernel.partner)
        if kernel.id in outside or kernel.kind == "accumulate":
            graph.primitives.append(replace(kernel, partner=partner))
            continue
        host = (0.0,) if cuda_graphs else usual.get(kernel.kind, ())
        kernel = replace(kernel, module_calls=0, host_seconds=host, gil_share=None, partner=partner)
        if stretch in starts:
            starts.remove(stretch)
            graph.add(kernel, REGION, "view", (), (), module_calls=calls)
        graph.primitives.append(kernel)
