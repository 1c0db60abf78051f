"""DataParallel on one device, where the replicas take turns.

PyTorch's own functions walk the arguments, the modules and the outputs. Only their copies between GPUs are ours.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import gather as torch_gather
from torch.nn.parallel import replicate as torch_replicate
from torch.nn.parallel import scatter_gather

from emulator.capture.subject import ModelCall


def _seeing(function: Any, **names: object) -> Callable[..., Any]:
    """A copy of `function` that sees other globals. PyTorch itself is left as it is."""
    return FunctionType(function.__code__, {**function.__globals__, **names}, None, function.__defaults__)


def _chunks(devices: Sequence[int], _: None, dim: int, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(piece.clone() for piece in tensor.chunk(len(devices), dim))


def _concatenated(_: int, dim: int, *pieces: torch.Tensor) -> torch.Tensor:
    if dim == 0 and not any(piece.dim() for piece in pieces):
        warnings.warn(  # in the words of Gather.forward, which scripts filter by
            "Was asked to gather along dimension 0, but all input tensors were scalars; "
            "will instead unsqueeze and return a vector.",
            stacklevel=2,
        )
        return torch.stack(pieces)
    return torch.cat(pieces, dim)


def _copies(tensors: Sequence[torch.Tensor], count: int) -> list[torch.Tensor]:
    """comm.broadcast_coalesced: device 0 keeps the originals, so only its BatchNorm statistics survive."""
    return [*tensors, *(tensor.detach().clone() for _ in range(1, count) for tensor in tensors)]


class _Broadcast(torch.autograd.Function):
    """One node for all parameters, as in PyTorch: so an unused one gets a gradient of zeros, not None."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        copies, needed = _copies(tensors, count), ctx.needs_input_grad[1:] * count
        ctx.mark_non_differentiable(
            *(copy for copy, wanted in zip(copies, needed, strict=True) if not wanted)
        )
        ctx.size = len(tensors)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        size = ctx.size
        return None, *(sum(gradients[index + size :: size], gradients[index]) for index in range(size))


def _broadcast(tensors: Sequence[torch.Tensor], devices: Sequence[int], detach: bool = False) -> list[Any]:
    if not tensors:
        return []
    copies = _copies(tensors, len(devices)) if detach else _Broadcast.apply(len(devices), *tensors)
    return [copies[start : start + len(tensors)] for start in range(0, len(copies), len(tensors))]


_scatter = _seeing(scatter_gather.scatter, Scatter=SimpleNamespace(apply=_chunks))
_scatter_kwargs = _seeing(scatter_gather.scatter_kwargs, scatter=_scatter)
_replicate = _seeing(torch_replicate, _broadcast_coalesced_reshape=_broadcast)
_gather = _seeing(torch_gather, Gather=SimpleNamespace(apply=_concatenated))


def scatter(call: ModelCall, devices: int, dim: int) -> list[ModelCall]:
    """A small batch may leave devices without a piece."""
    if devices == 1:
        return [call]
    pieces = zip(*_scatter_kwargs(call.args, call.kwargs, range(devices), dim), strict=False)
    return [ModelCall(*piece) for piece in pieces] or [ModelCall()]


def gather(outputs: Sequence[Any], devices: int, dim: int) -> Any:
    return outputs[0] if devices == 1 else _gather(outputs, 0, dim)


def run_replicas(module: nn.Module, call: ModelCall, devices: int, dim: int) -> Any:
    """Mirrors DataParallel.forward."""
    if devices == 1:
        return module(*call.args, **call.kwargs)
    pieces = scatter(call, devices, dim)
    replicas = _replicate(module, range(len(pieces)), not torch.is_grad_enabled())
    outputs = [replica(*piece.args, **piece.kwargs) for replica, piece in zip(replicas, pieces, strict=True)]
    return gather(outputs, devices, dim)
