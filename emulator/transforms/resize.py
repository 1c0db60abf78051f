"""Smaller images. Strides round each feature map to whole pixels, so sizes are followed layer by layer."""

from __future__ import annotations

import math
from functools import lru_cache

from msgspec.structs import replace

from emulator.trace.inputs import parse_input
from emulator.trace.schema import Primitive, Trace
from emulator.transforms.editor import Editor, Ids, grown_tensor, grown_work, swapped


def window(primitive: Primitive, before: int, after: int, strided_before: bool) -> tuple[int, int]:
    """The stride s and the slack d (twice the padding less the kernel): after = (before + d) // s + 1.

    A trace has no pooling windows. On an even side, 2x2 and padded 3x3 look alike; the padded kind is taken
    to be the max pooling that follows a strided convolution, as in ResNet's stem.
    """
    convolution = primitive.convolution
    stride = convolution.stride if convolution else max(1, round(before / after))
    slack = (after - 1) * stride - before
    if stride > 1 and convolution:
        kernel = max(convolution.kernel)
        slack = max(slack + (slack + kernel) % 2, -kernel)
    elif stride > 1:
        slack += before % 2 == 0 and strided_before and "max" in primitive.name
    return stride, slack


def is_strided(primitive: Primitive) -> bool:
    return bool(primitive.convolution and primitive.convolution.stride > 1)


def input_sides(trace: Trace, primitive: Primitive) -> Ids:
    """The height and width that an operator reads. A permuted tensor is stored with its channels last."""
    shape, convolution = trace.tensors[primitive.reads[0]].shape, primitive.convolution
    permuted = convolution and len(shape) == 4 and shape[1] != convolution.in_channels == shape[3]
    return shape[1:3] if permuted else shape[2:]


def _new_sides(trace: Trace, old: Ids, new: Ids) -> dict[Ids, Ids]:
    """What each height and width in the network becomes."""
    sides, strided = {old: new}, False
    for row in trace.primitives:
        if row.phase == "forward" and row.kind in ("convolution", "pooling") and row.reads and row.writes:
            result = trace.tensors[row.writes[0]]
            before, after = input_sides(trace, row), result.shape[2:]
            if before in sides and after not in sides and len(after) == 2 and result.scale[1] and all(after):
                sides[after] = tuple(
                    _new_side(row, *triple, strided)
                    for triple in zip(before, after, sides[before], strict=True)
                )
            strided |= is_strided(row)
    return sides


def _new_side(primitive: Primitive, before: int, after: int, new: int, strided: bool) -> int:
    if after > before:
        return round(new * after / before)
    stride, slack = window(primitive, before, after, strided)
    return max(1, (new + slack) // stride + 1)


@lru_cache(maxsize=64)
def with_image_size(trace: Trace, height: int, width: int, on_device: bool) -> Trace:
    """With `on_device`, the whole image is still copied in, and is cut down by indexing rows, then columns."""
    channels, *old = parse_input(trace.input).dims
    sides = _new_sides(trace, tuple(old), (height, width))
    editor, overall = Editor(trace), height * width / math.prod(old)
    ratios: dict[int, tuple[float, float]] = {}
    """By tensor: the area of its feature map if it is one, and how that area changes."""
    for index, tensor in enumerate(trace.tensors):
        shape = tensor.shape
        start = 2 if shape[2:] in sides else 1
        if tensor.scale[1] and len(shape) == 4 and (new := sides.get(shape[start : start + 2])):
            area = math.prod(shape[start : start + 2])
            ratios[index] = area, math.prod(new) / area
            editor.tensors[index] = replace(tensor, shape=(*shape[:start], *new, *shape[start + 2 :]))
    for row in trace.primitives:
        touched = row.reads + row.writes
        ratio = min((ratios[i] for i in touched if i in ratios), default=(math.inf, overall))[1]
        for index in touched:
            if index not in ratios and (tensor := trace.tensors[index]).scale[1]:
                ratios[index] = math.inf, ratio
                editor.tensors[index] = grown_tensor(tensor, ratio ** tensor.scale[1])
        editor.primitives.append(grown_work(row, ratio ** row.scale[1]))
    if on_device:
        _cut_on_device(editor)
    return editor.finish(input=f"{channels}x{height}x{width}")


def _cut_on_device(editor: Editor) -> None:
    resized, cut = editor.primitives, {}
    for index, tensor in enumerate(editor.trace.tensors):
        if tensor.role == "input" and tensor.scale[1]:
            cut[index], editor.tensors[index] = editor.tensor(editor.tensors[index]), tensor
    editor.primitives = [row for row in editor.trace.primitives if row.phase == "load"]
    rest = [row for row in resized if row.phase != "load"]
    for whole, small in cut.items():
        rows = editor.tensor(editor.tensors[small])
        for source, result in ((whole, rows), (rows, small)):
            editor.add(rest[0], "aten::index", "embedding", (source,), (result,), layer="")
    editor.primitives += [swapped(row, cut) for row in rest]
