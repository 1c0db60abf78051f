"""What forward saves for backward, after min_cut_rematerialization_partition.

Backward's fused kernels work out element-wise results again, from whichever of their ancestors are cheapest to
keep. The cut is found greedily, in one pass.
"""

from __future__ import annotations

from emulator.transforms.compiled.lowering import Lowering

_MOST_ANCESTORS = 3
"""Of a tensor's own size. The partitioner breaks long chains too, such as a residual stream's."""


def rematerialize(graph: Lowering) -> None:
    """Makes backward's loops read what is saved, in place of what they can work out."""
    tensors, sizes = graph.tensors, graph.sizes
    forward = [each for each in graph.loops if each.primitive.phase in ("forward", "loss")]
    backward = [each for each in graph.loops if each.primitive.phase == "backward"]
    made = {tensor: each.stretch for each in forward for tensor in each.writes}
    wanted = {tensor for each in backward for tensor in each.reads if tensor in made}
    saved = {tensor for each in backward if each.form == "opaque" for tensor in each.reads}
    saved |= {tensor for tensor in made if tensors[tensor].role != "activation"}
    handed_on = {tensor for each in forward for tensor in each.reads if made.get(tensor) != each.stretch}
    in_memory = {t for each in forward if each.form == "opaque" for t in each.reads + each.writes}

    def cost(tensor: int) -> int:
        """What is in memory anyway has only to be read back."""
        if tensor in saved or tensor not in made:
            return 0
        return tensors[tensor].bytes * (1 if tensor in in_memory else 2)

    sources: dict[int, set[int]] = {}
    for loop in forward:
        result = loop.writes[0] if loop.writes else -1
        random = loop.random and len(loop.writes) == 1
        if loop.form == "point" and not (random or result in saved or result in handed_on):
            # Further results, such as dropout's mask, cannot be worked out, and the first depends on them.
            ancestors = set(loop.writes[1:]).union(*(sources.get(each, (each,)) for each in loop.reads))
            large = sum(2 * sizes[each] >= sizes[result] for each in ancestors)
            if large <= _MOST_ANCESTORS and sum(map(cost, ancestors)) <= 1.1 * cost(result):
                sources[result] = ancestors
        for tensor in wanted.intersection(loop.writes):
            saved.update(sources.get(tensor, (tensor,)))
    graph.rematerialized = wanted & sources.keys()
    for loop in backward:
        if not sources.keys().isdisjoint(loop.reads):
            loop.reads = tuple({each: None for read in loop.reads for each in sources.get(read, (read,))})
