"""Results that have the right shape and a place in autograd's graph, and took no arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from emulator.capture.meta.device import MetaTracer, same_draws
from emulator.capture.operators import tensors_in
from emulator.capture.subject import ModelCall, map_tensors, weightless_copy
from emulator.live.replicas import gather, run_replicas, scatter

LARGE_ELEMENTS = 2**17
"""Up to this size, running an operator on the CPU is quicker than working out its shape."""


def is_large(tensor: torch.Tensor) -> bool:
    """Bytes are pixels. Wider integers are labels, indices and masks, whose values steer the script."""
    return tensor.numel() > LARGE_ELEMENTS and (tensor.is_floating_point() or tensor.dtype == torch.uint8)


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A large one comes from calloc, whose pages cost nothing until they are written."""
    elements = torch.Size(shape).numel()
    if elements <= LARGE_ELEMENTS or device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    try:
        memory = torch.from_numpy(np.zeros(elements * dtype.itemsize, np.uint8))
    except MemoryError:
        return torch.zeros((), dtype=dtype).expand(shape)
    return memory.view(dtype).view(tuple(shape)).detach()


class _FromNothing(torch.autograd.Function):
    """Zeros like `shapes`, which depend on `sources` as far as autograd can tell."""

    @staticmethod
    def forward(ctx: Any, shapes: list[torch.Tensor], device: torch.device, *sources: torch.Tensor) -> Any:
        ctx.sources = [(source.shape, source.dtype, source.device) for source in sources]
        ctx.set_materialize_grads(False)
        return tuple(zeros(like.shape, like.dtype, device) for like in shapes)

    @staticmethod
    def backward(ctx: Any, *_: object) -> Any:
        tracked = torch.is_grad_enabled()  # under create_graph, a penalty on them will call backward
        return None, None, *(zeros(*source).requires_grad_(tracked) for source in ctx.sources)


def zeros_like(template: Any, sources: Sequence[torch.Tensor], device: torch.device) -> Any:
    """Copies `template` with zeros in place of its tensors. Backward through them reaches `sources`."""
    tracked = [tensor for tensor in tensors_in(template) if tensor.requires_grad]
    made = {}
    if tracked:
        sources = [source for source in sources if source.requires_grad]
        hollow = _FromNothing.apply(tracked, device, *(sources or [torch.zeros((), requires_grad=True)]))
        made = dict(zip(map(id, tracked), hollow, strict=True))
    return map_tensors(lambda t: made[id(t)] if id(t) in made else zeros(t.shape, t.dtype, device), template)


def shape_only(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    empty = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")
    return empty.requires_grad_(tensor.requires_grad)


def without_floats(call: ModelCall) -> ModelCall:
    """Integers keep their values, which may steer the model."""
    return call.map(lambda tensor: shape_only(tensor) if tensor.is_floating_point() else tensor)


def output_shapes(module: nn.Module, call: ModelCall, devices: int, dim: int) -> Any:
    """What the wrapper would return, as meta tensors."""
    gradients = torch.is_grad_enabled()
    with same_draws(), torch.inference_mode(False), torch.set_grad_enabled(gradients):
        with suppress(Exception):
            return _on_meta(weightless_copy(module, None), module, call, devices, dim)
        try:  # a model of mixed types may run only under autocast, which the meta device lacks
            output = _on_meta(weightless_copy(module), module, call, devices, dim)
        except Exception:  # its shapes may depend on its data; if the fault is the caller's, it shows again
            return map_tensors(shape_only, run_replicas(module, call, devices, dim))
        own = next(
            (weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32
        )
        return map_tensors(lambda t: shape_only(t, own if t.dtype == torch.float32 else None), output)


def _on_meta(model: nn.Module, module: nn.Module, call: ModelCall, devices: int, dim: int) -> Any:
    """`model` is a weightless copy of `module`."""
    for ours, theirs in zip(model.modules(), module.modules(), strict=True):
        ours.training = theirs.training
    tracer = MetaTracer(model)

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return tracer.placed(tensor).requires_grad_(tensor.requires_grad)

    pieces = [piece.map(place) for piece in scatter(without_floats(call), devices, dim)]
    with tracer.watching():  # all pieces but the last are alike
        ends = [model(*piece.args, **piece.kwargs) for piece in (pieces[0], *pieces[1:][-1:])]
    return gather(ends[:1] * (len(pieces) - 1) + ends[-1:], devices, dim)
