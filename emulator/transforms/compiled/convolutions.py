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
    for each in trace.primitives:
        if each.convolution and each.phase == "forward":
            editor.before(each)
            given = [i for i in each.reads[:2] if trace.tensors[i].role in ("parameter", "input")]
            copies[each.id] = {
                i: editor.put("aten::clone", "copy", (i,), editor.like(i))
                for i in given
                if math.prod(trace.tensors[i].shape[2:]) > 1
            }
            editor.swap(each, copies[each.id])
        elif each.convolution:
            editor.swap(each, copies.get(each.partner, {}))
    return editor.finish()


def _prefers_channels_last(trace: Trace) -> bool:
    """GraphLowering.decide_layout_opt, for training."""
    found = [each.convolution for each in trace.primitives if each.convolution and each.phase == "forward"]
    grouped = any(1 < each.groups < each.in_channels for each in found)
    narrowing = any(
        2 * each.out_channels <= each.in_channels // each.groups and each.kernel[0] > 1 for each in found
    )
    small = all(each.out_channels <= 64 and each.in_channels // each.groups <= 64 for each in found)
    few = sum(each.phase == "forward" for each in trace.primitives) >= 300 * len(found)
    return not (grouped or narrowing or small or few)
