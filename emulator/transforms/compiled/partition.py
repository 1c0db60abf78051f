"""What forward saves for backward, after min_cut_rematerialization_partition.

Backward's fused kernels work out element-wise results again, from whichever of their ancestors are cheapest to
keep. The cut is found greedily, in one pass.
"""

from __future__ import annotations

from emulator.transforms.compiled.lowering import LoopNest, Lowering
from emulator.transforms.editor import Ids


def rematerialize(graph: Lowering) -> None:
    """Makes backward's loops read what is saved, in place of what they can work out."""
    tensors = graph.tensors
    forward = [loop for loop in graph.loops if loop.primitive.phase in ("forward", "loss")]
    backward = [loop for loop in graph.loops if loop.primitive.phase == "backward"]
    made = {tensor: loop.stretch for loop in forward for tensor in loop.writes}
    wanted = {tensor for loop in backward for tensor in loop.reads if tensor in made}
    saved = {tensor for loop in backward if loop.form == "opaque" for tensor in loop.reads}
    saved |= {tensor for tensor in made if tensors[tensor].role != "activation"}
    handed_on = {tensor for loop in forward for tensor in loop.reads if made.get(tensor) != loop.stretch}
    fixed = handed_on | _residual_sums(forward, graph.sizes)
    in_memory = {t for loop in forward if loop.form == "opaque" for t in loop.reads + loop.writes}

    def cost(tensor: int) -> int:
        """What is in memory anyway has only to be read back."""
        if tensor in saved or tensor not in made:
            return 0
        return tensors[tensor].bytes * (1 if tensor in in_memory else 2)

    sources: dict[int, set[int]] = {}
    for loop in forward:
        result = loop.writes[0] if loop.writes else -1
        random = loop.random and len(loop.writes) == 1
        if loop.form == "point" and not (random or result in saved or result in fixed):
            # Further results, such as dropout's mask, cannot be worked out, and the first depends on them.
            ancestors = set(loop.writes[1:]).union(*(sources.get(read, (read,)) for read in loop.reads))
            if sum(map(cost, ancestors)) <= 1.1 * cost(result):
                sources[result] = ancestors
        for tensor in wanted.intersection(loop.writes):
            saved.update(sources.get(tensor, (tensor,)))
    graph.rematerialized = wanted & sources.keys()
    for loop in backward:
        if not sources.keys().isdisjoint(loop.reads):
            loop.reads = tuple({source: None for read in loop.reads for source in sources.get(read, (read,))})


def _residual_sums(forward: list[LoopNest], sizes: list[int]) -> set[int]:
    """Nothing is worked out again from a tensor that has already fed a matmul or the like (ban_if_used_far_apart)."""
    fused_from: dict[int, Ids] = {}
    fed, found = set[int](), set[int]()
    for loop in forward:
        if loop.form == "opaque":
            upstream = list(loop.reads)
            while upstream:
                fed.add(tensor := upstream.pop())
                upstream += fused_from.pop(tensor, ())
        else:
            fused_from.update(dict.fromkeys(loop.writes, loop.reads))
            if any(tensor in fed and sizes[tensor] == loop.size for tensor in loop.reads):
                found.update(loop.writes)
    return found
