"""CUDA's autocast for the meta device, whose tensors PyTorch's own passes by. It borrows the CPU's dispatch key."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_map_only

from emulator.capture.operators import tensors_in

KEY = "AutocastCPU"
# The policies of autocast_mode.h. Every other operator that CUDA's autocast has a kernel for runs in fp32.
_LOW = (
    "_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution "
    "prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul "
    "linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention"
)
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
_START = torch.autocast.__init__


@contextmanager
def autocasting(dtype: torch.dtype | None) -> Iterator[None]:
    """Without a type, autocast is off until the model turns it on for itself."""
    with (
        patch.object(torch.autocast, "__init__", _start),
        torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.AutocastCPU),
        torch.autocast("cpu", dtype, enabled=dtype is not None),
    ):
        yield


def _start(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    ours = device_type in ("meta", "cuda")
    if ours and dtype == torch.float32:  # which the CPU's would warn about
        _START(self, "cpu", None, False)
    else:
        _START(self, "cpu" if ours else device_type, dtype, *args, **kwargs)


def kernels() -> dict[str, Callable[..., Any]]:
    """By operator, to be registered under `KEY`. They share the casts of weights, as autocast's cache does."""
    casts: dict[torch.Tensor, torch.Tensor] = {}
    ours = {name: partial(_run, operator, casts) for name, operator in _operators("AutocastCUDA").items()}
    return dict.fromkeys(_operators(KEY), torch.library.fallthrough_kernel) | ours


@cache
def _operators(key: str) -> dict[str, Any]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    found = [name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::")]
    return {
        name + dot + overload: getattr(getattr(torch.ops.aten, name), overload or "default")
        for name, dot, overload in found
        if "cudnn" not in name and "miopen" not in name and not name.startswith(("_thnn", "_scaled"))
    }


def _run(operator: Any, casts: dict[torch.Tensor, torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
    name, low = operator._schema.name.partition("::")[2], torch.get_autocast_dtype("cpu")
    floats = [tensor for tensor in tensors_in([args, kwargs]) if tensor.is_floating_point()]
    widest = torch.float32 if any(tensor.dtype == torch.float32 for tensor in floats) else low
    dtype = low if name in _LOW.split() else widest if name in _WIDEST.split() else torch.float32

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_meta and tensor.is_floating_point()) or tensor.dtype in (dtype, torch.float64):
            return tensor
        if dtype == low and tensor.is_leaf and tensor.requires_grad:
            return casts[tensor] if tensor in casts else casts.setdefault(tensor, tensor.to(dtype))
        return tensor.to(dtype)

    names = [argument.name for argument in operator._schema.arguments]
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        if "dtype" not in names:
            args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        elif floats and floats[0].dtype != torch.float64:
            # A sum or softmax is told its result's type instead.
            kwargs = dict(zip(names, args, strict=False)) | kwargs
            args, kwargs = (kwargs.pop(names[0]),), kwargs | {"dtype": kwargs.get("dtype") or dtype}
        return operator(*args, **kwargs)
