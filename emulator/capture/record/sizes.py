"""The size of a batch and of its samples, which may vary from step to step."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import nn

from emulator.capture.subject import ModelCall, shape_of
from emulator.trace.inputs import InputShape, parse_input
from emulator.trace.schema import Scale, Trace
from emulator.transforms.editor import grown_tensor, grown_work


def listed_samples(module: nn.Module, call: ModelCall) -> Sequence[torch.Tensor]:
    """A batch that is a list of images, as detectors take. Each lacks the batch dimension that convolutions want."""
    first = next(iter((*call.args, *call.kwargs.values())), None)
    if not isinstance(first, list | tuple) or not all(isinstance(item, torch.Tensor) for item in first):
        return ()
    layer = next((part for part in module.modules() if isinstance(part, nn.modules.conv._ConvNd)), None)
    return first if layer and all(sample.dim() == layer.weight.dim() - 1 for sample in first) else ()


def batch_of(module: nn.Module, call: ModelCall, dim: int = 0) -> tuple[int, InputShape]:
    """How many samples a call has, and the shape of one. Those of a list are padded to the largest."""
    if samples := listed_samples(module, call):
        sides = zip(*(sample.shape for sample in samples), strict=True)
        return len(samples), InputShape("image", tuple(map(max, sides)))
    main = call.main
    assert main is not None
    return main.shape[dim], shape_of(main, module)


def time_first_caution(module: nn.Module, call: ModelCall) -> str | None:
    """Only a DataLoader or the user can tell the batch from the length."""
    main = call.main
    if main is None or main.dim() not in (2, 3):
        return None
    if not any(isinstance(layer, nn.RNNBase) and not layer.batch_first for layer in module.modules()):
        return None
    return (
        f"The batch is taken to be the input's first dimension, but {type(module).__name__} has recurrent layers "
        "that take time first. If its input does too, samples and other batch sizes are wrong."
    )


def mean_shape(shapes: Sequence[InputShape]) -> InputShape:
    alike = [shape.dims for shape in shapes if len(shape.dims) == len(shapes[0].dims)]
    means = (round(statistics.mean(column)) for column in zip(*alike, strict=True))
    return InputShape(shapes[0].kind, tuple(means))


def rescaled(trace: Trace, batch: float, size: float) -> Trace:
    """Makes the batch and the input so many times as large."""

    def growth(scale: Scale) -> float:
        return float(batch ** scale[0] * size ** scale[1])

    return replace(
        trace,
        batch=max(1, round(trace.batch * batch)),
        tensors=tuple(grown_tensor(tensor, growth(tensor.scale)) for tensor in trace.tensors),
        primitives=tuple(grown_work(primitive, growth(primitive.scale)) for primitive in trace.primitives),
    )


def variation(seen: Sequence[InputShape], mean: InputShape | None = None) -> str:
    least, most = (pick(seen, key=lambda shape: shape.size) for pick in (min, max))
    return (
        f"Inputs varied from {least} to {most}. The step is for their mean, {mean or mean_shape(seen)}, "
        "and memory for the largest."
    )


def over_shapes(trace: Trace, mean: InputShape, seen: Sequence[InputShape]) -> Trace:
    """Where inputs vary, the mean one sets the time, and the largest the memory."""
    return replace(
        rescaled(trace, 1.0, mean.size / parse_input(trace.input).size),
        input=str(mean),
        largest_input_ratio=max(1.0, max(shape.size for shape in seen) / mean.size),
        warnings=(*trace.warnings, variation(seen, mean)),
    )
