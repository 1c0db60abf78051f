"""Inductor runs most networks' convolutions channels-last, whatever layout the model has."""

from __future__ import annotations

import math

from emulator.trace.schema import Trace
from emulator.transforms.layout import with_layout
from emulator.transforms.splice import Splicer


def with_best_layout(trace: Trace) -> Trace:
    """The model keeps its own weights and inputs, so each step copies them. Under autocast, the casts do that."""
    if trace.layout == "channels-last" or not _prefers_channels_last(trace):
        return trace
    editor = Splicer(with_layout(trace, "channels-last"))
    copies: dict[int | None, dict[int, int]] = {}
    for row in trace.primitives:
        if row.convolution and row.phase == "forward":
            editor.before(row)
            given = [i for i in row.reads[:2] if trace.tensors[i].role in ("parameter", "input")]
            copies[row.id] = {
                i: editor.put("aten::clone", "copy", (i,), editor.like(i))
                for i in given
                if math.prod(trace.tensors[i].shape[2:]) > 1
            }
            editor.swap(row, copies[row.id])
        elif row.convolution:
            editor.swap(row, copies.get(row.partner, {}))
    return editor.finish()


def _prefers_channels_last(trace: Trace) -> bool:
    """GraphLowering.decide_layout_opt, for training."""
    found = [row.convolution for row in trace.primitives if row.convolution and row.phase == "forward"]
    grouped = any(1 < shape.groups < shape.in_channels for shape in found)
    narrowing = any(
        2 * shape.out_channels <= shape.in_channels // shape.groups and shape.kernel[0] > 1 for shape in found
    )
    small = all(shape.out_channels <= 64 and shape.in_channels // shape.groups <= 64 for shape in found)
    few = sum(row.phase == "forward" for row in trace.primitives) >= 300 * len(found)
    return not (grouped or narrowing or small or few)
