"""BlurPool (Zhang, 2019): a fixed 3x3 depthwise filter before every reduction of the resolution."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from emulator.costs.lifetimes import SAVED_INPUT
from emulator.trace.schema import Convolution, Parameter, Primitive, Tensor, Trace
from emulator.transforms.editor import Editor, grown_work, need_tensors, swapped
from emulator.transforms.resize import input_sides, is_strided, window

_TAPS = (3, 3)


@lru_cache(maxsize=64)
def with_blur(trace: Trace, convolutions: bool, pools: bool, blur_first: bool, min_channels: int) -> Trace:
    need_tensors(trace)
    blur, strided = _Blur(trace), False
    for row in trace.primitives:
        shapes = [trace.tensors[ids[0]].shape for ids in (row.reads, row.writes) if ids]
        reduces = [len(shape) for shape in shapes] == [4, 4] and 0 < shapes[1][2] < shapes[0][2] * 0.75
        wide = row.convolution and row.convolution.in_channels >= min_channels
        if row.phase == "backward":
            blur.backward(row)
        elif reduces and convolutions and is_strided(row) and wide:
            blur.before(row) if blur_first else blur.after(row, strided)
        elif reduces and pools and "max_pool" in row.name and "adaptive" not in row.name:
            blur.after(row, strided)
        else:
            blur.primitives.append(row)
        strided |= is_strided(row)
    return blur.finish(buffers=(*trace.buffers, *blur.buffers)) if blur.buffers else trace


class _Blur(Editor):
    """Its dictionaries are keyed by the id of the strided operator."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.buffers: list[Parameter] = []
        self.filters: dict[int | None, Primitive] = {}
        self.swaps: dict[int | None, dict[int, int]] = {}
        self.unstrided: dict[int | None, float] = {}
        """Where the filter comes after: how much more work the operator does without its stride."""

    def before(self, operator: Primitive) -> None:
        source = operator.reads[0]
        blurred = self.tensor(self.tensors[source])
        self.filter(operator, source, blurred, 1)
        self.swaps[operator.id] = {source: blurred}
        self.primitives.append(swapped(operator, self.swaps[operator.id]))

    def after(self, operator: Primitive, strided_before: bool) -> None:
        before, result = input_sides(self.trace, operator), self.tensors[operator.writes[0]]
        windows = [
            window(operator, *pair, strided_before) for pair in zip(before, result.shape[2:], strict=True)
        ]
        sides = [side + slack + 1 for side, (_, slack) in zip(before, windows, strict=True)]
        shape = (*result.shape[:2], *sides)
        self.swaps[operator.id] = {i: self.tensor(self.tensors[i], shape=shape) for i in operator.writes}
        self.unstrided[operator.id] = math.prod(sides) / math.prod(result.shape[2:])
        self.primitives.append(self.without_stride(operator, operator.id))
        self.filter(operator, self.primitives[-1].writes[0], operator.writes[0], windows[0][0])

    def without_stride(self, primitive: Primitive, key: int | None) -> Primitive:
        convolution = primitive.convolution and replace(primitive.convolution, stride=1)
        return swapped(grown_work(primitive, self.unstrided[key]), self.swaps[key], convolution=convolution)

    def filter(self, operator: Primitive, source: int, result: int, stride: int) -> None:
        made = self.tensors[result]
        first = source == operator.reads[0]
        channels = operator.convolution.in_channels if first and operator.convolution else made.shape[1]
        taps = self.tensor(Tensor((channels, 1, *_TAPS), made.dtype, layout=made.layout), role="buffer")
        self.buffers.append(Parameter(f"{operator.layer}.blur_filter", taps))
        work: dict[str, Any] = {
            "flops": 2.0 * made.elements * math.prod(_TAPS),
            "scale": made.scale,
            "convolution": Convolution(channels, channels, _TAPS, stride, channels),
        }
        self.add(operator, "aten::convolution", "convolution", (source, taps), (result,), **work)
        self.filters[operator.id] = self.primitives[-1]

    def backward(self, row: Primitive) -> None:
        blur = self.filters.get(row.partner)
        if blur is None or not (row.kind in ("convolution", "pooling") or row.name == SAVED_INPUT):
            self.primitives.append(row)
            return
        swaps = self.swaps[row.partner]

        def is_gradient(tensor: int) -> bool:
            return tensor not in swaps and self.size(tensor) == self.size(blur.writes[0])

        if row.name == SAVED_INPUT:
            self.primitives.append(swapped(row, swaps))
            return
        if row.partner in self.unstrided:
            for incoming in filter(is_gradient, row.reads):
                swaps[incoming] = self.tensor(self.tensors[blur.reads[0]])
                self.filter_backward(blur, incoming, swaps[incoming])
            self.primitives.append(self.without_stride(row, row.partner))
            return
        outgoing = {i: self.tensor(self.tensors[i]) for i in row.writes if is_gradient(i)}
        self.primitives.append(swapped(row, swaps | outgoing))
        for gradient, unfiltered in outgoing.items():
            self.filter_backward(blur, unfiltered, gradient)

    def filter_backward(self, blur: Primitive, incoming: int, outgoing: int) -> None:
        own = replace(blur, name="aten::convolution_backward_data", phase="backward", partner=blur.id)
        self.primitives.append(
            replace(own, id=next(self.ids), reads=(incoming, blur.reads[1]), writes=(outgoing,))
        )
        self.add(self.primitives[-1], SAVED_INPUT, "view", blur.reads[:1], ())
