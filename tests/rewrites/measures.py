"""Totals of a trace, worked out without the product's cost tables."""

DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


def peak(trace):
    """Bytes: weights and the batch throughout, outputs and gradients once made, the rest until last touched."""
    first, last = {}, {}
    for row, each in enumerate(trace.primitives):
        for tensor in each.reads + each.writes:
            first.setdefault(tensor, row)
            last[tensor] = row
    changes = [0] * (len(trace.primitives) + 1)
    for index, tensor in enumerate(trace.tensors):
        if tensor.role in ("parameter", "buffer", "input", "label"):
            changes[0] += tensor.bytes
        elif index in first:
            changes[first[index]] += tensor.bytes
            changes[last[index] + 1] -= tensor.bytes * (tensor.role == "activation")
    now = most = 0
    for change in changes:
        now += change
        most = max(most, now)
    return most


def flops(trace, *phases):
    arithmetic = (each for each in trace.primitives if each.kind in ("matmul", "convolution", "attention"))
    return sum(each.flops for each in arithmetic if each.phase in phases or not phases)


def trained(trace):
    return sum(trace.tensors[each.tensor].elements for each in trace.parameters if each.gradient is not None)


def saved(trace):
    """The activations that forward makes and backward reads."""
    made = {i for each in trace.primitives if each.phase != "backward" for i in each.writes}
    read = {i for each in trace.primitives if each.phase == "backward" for i in each.reads}
    return [trace.tensors[i] for i in made & read if trace.tensors[i].role == "activation"]


def unwritten(trace):
    """Operators that read an activation or a gradient that nothing has written yet."""
    written, found = set(), []
    for each in trace.primitives:
        own = [i for i in each.reads if trace.tensors[i].role in ("activation", "gradient")]
        if each.kind != "view" and not written.issuperset(own):
            found.append(each)
        written.update(each.writes)
    return found
