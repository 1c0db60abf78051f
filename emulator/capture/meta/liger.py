"""Gives a model of transformers the fused kernels that Liger patches into it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes

from emulator.capture.meta.device import Fused
from emulator.capture.operators import OperatorWork, tensors_in
from emulator.capture.tracer import Tracer
from emulator.common.errors import InputError
from emulator.trace.schema import Kind


@contextmanager
def with_liger(kernels: bool, loss: bool, model: Any, tracer: Tracer) -> Iterator[None]:
    """`model` must be a copy, since its modules stay patched."""
    for module in model.modules() if kernels else ():
        name = type(module).__name__
        if name.endswith("RMSNorm"):
            module.forward = partial(_norm, tracer, module)
        elif name.endswith("MLP") and all(hasattr(module, f"{part}_proj") for part in ("gate", "up", "down")):
            module.forward = partial(_gated, tracer, module)
    if loss:
        head, hidden = model.get_output_embeddings(), list[torch.Tensor]()
        if head is None or "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
            raise InputError(
                f"{type(model).__name__} has no loss that Liger can fuse. Leave this out.", "--fused-loss"
            )
        head.forward = lambda x: hidden.append(x) or x[..., :1]  # type: ignore[func-returns-value]
        model.loss_function = lambda *_, **__: _LinearLoss.apply(tracer, hidden.pop(), head.weight)
    with ExitStack() as patches:
        for source in {sys.modules[type(module).__module__] for module in model.modules() if kernels}:
            patches.enter_context(
                patch.object(source, "apply_rotary_pos_emb", partial(_rope, tracer), create=True)
            )
        yield


def _kernel(tracer: Tracer, name: str, kind: Kind, inputs: tuple[Any, ...], saves: tuple[Any, ...]) -> Any:
    with _disable_current_modes():
        result = torch.empty_like(inputs[0])
    return Fused.apply(
        tracer,
        OperatorWork(name, kind, inputs, (result,)),
        OperatorWork(f"{name}_backward", kind, saves),
        1,
        *inputs,
    )[0]


def _norm(tracer: Tracer, module: Any, x: torch.Tensor) -> Any:
    inputs = (x, *module.parameters())
    return _kernel(tracer, "fused::rms_norm", "normalization", inputs, inputs)


def _gated(tracer: Tracer, module: Any, x: torch.Tensor) -> Any:
    widened = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(_kernel(tracer, "fused::glu", "elementwise", widened, widened))


def _rope(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """It is given the queries and the keys, or one of them, and then the two tables."""
    *turned, cos, sin = tensors_in([args, kwargs])
    results = [_kernel(tracer, "fused::rope", "elementwise", (x, cos, sin), (cos, sin)) for x in turned]
    return results if turned[1:] else results[0]


class _LinearLoss(torch.autograd.Function):
    """Takes a power of two of the tokens at a time, so that their logits are about as large as the input.

    Liger also computes both gradients in forward. They are listed in backward here, where freezing can remove one.
    """

    @staticmethod
    def forward(ctx: Any, tracer: Tracer, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.chunks, ctx.shape = 1 << (-(-len(weight) // x.shape[-1])).bit_length() - 1, x.shape
        piece = x.new_empty((-(-x.shape[:-1].numel() // ctx.chunks), x.shape[-1]))
        tracer.add(OperatorWork("aten::clone", "copy", (x,), (piece,), elements=0, launches=0))
        cast = weight.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else weight
        piece, loss = piece.to(cast.dtype), x.new_empty((), dtype=torch.float32)
        logits = piece.new_empty((len(piece), len(weight)))
        for _ in range(ctx.chunks):
            torch.mm(piece, cast.t(), out=logits)
            tracer.add(OperatorWork("fused::cross_entropy", "softmax", (logits,), (logits, loss)))
        ctx.save_for_backward(piece, cast, logits)
        return loss

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        piece, weight, logits = ctx.saved_tensors
        whole, own = piece.new_empty((ctx.chunks, *piece.shape)), torch.zeros_like(weight)
        for part in whole:
            part.copy_(logits @ weight)
            torch.addmm(own, logits.t(), piece, out=own)
        return None, whole.flatten(0, 1)[: ctx.shape[:-1].numel()].view(ctx.shape), own
