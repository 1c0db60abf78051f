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
from emulator.graph.products import chunked_loss
from emulator.trace.schema import Kind, Trace
from emulator.transforms.splice import Graft, Splicer

_LOSS = "fused::linear_cross_entropy"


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
        model.loss_function = lambda logits, labels, *_, **__: _linear_loss(
            tracer, hidden.pop(), head.weight, labels
        )
    with ExitStack() as patches:
        for source in {sys.modules[type(module).__module__] for module in model.modules() if kernels}:
            patches.enter_context(
                patch.object(source, "apply_rotary_pos_emb", partial(_rope, tracer), create=True)
            )
        yield


def _kernel(tracer: Tracer, name: str, kind: Kind, inputs: tuple[Any, ...], saves: tuple[Any, ...]) -> Any:
    with _disable_current_modes():
        result = torch.empty_like(inputs[0])
    forward = OperatorWork(name, kind, inputs, (result,))
    backward = OperatorWork(f"{name}_backward", kind, saves)
    return Fused.apply(tracer, forward, backward, 1, *inputs)[0]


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


def _linear_loss(tracer: Tracer, x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> Any:
    """One primitive each way, which `with_loss_in_chunks` spells out."""
    if torch.is_autocast_enabled("cpu"):
        x, weight = x.to(torch.get_autocast_dtype("cpu")), weight.to(torch.get_autocast_dtype("cpu"))
    with _disable_current_modes():
        loss = x.new_empty((), dtype=torch.float32)
    forward = OperatorWork(_LOSS, "other", (x, weight, labels), (loss,))
    return Fused.apply(tracer, forward, OperatorWork(_LOSS, "other", ()), 1, x, weight)[0]


def with_loss_in_chunks(trace: Trace) -> Trace:
    if not (rows := [row for row in trace.primitives if row.name == _LOSS]):
        return trace
    editor, (forward, backward) = Splicer(trace), rows
    g = Graft(editor, forward)
    x, weight, labels = map(g.given, forward.reads)
    loss = chunked_loss(g, x, weight, labels)
    editor.instead(forward, *g.rows({loss: forward.writes[0]}))
    g.backward(loss, loss)
    gradients = g.gradients[x], g.gradients[weight]
    editor.instead(backward, *g.rows(dict(zip(gradients, backward.writes, strict=True))))
    return editor.finish()
