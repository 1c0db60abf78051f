"""Makes the meta device behave as CUDA does: the same fused operators, which save the same tensors."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from emulator.capture.operators import Work, attention_flops, describe, recurrent_flops, tensors_in
from emulator.capture.subject import to_meta
from emulator.capture.tracer import Tracer, is_channels_last
from emulator.common.errors import InputError

_MAX_KNOWN_ELEMENTS = 2**22
_AUTOCAST = torch.autocast.__init__
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


class MetaTracer(Tracer):
    """Also follows the values of small integer tensors, as models branch on their masks and positions."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.guessed = False
        self._values: dict[StorageWeakRef, torch.Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        # These operators choose a kernel by device before autograd sees them, so a mode comes too late.
        library = torch.library.Library("aten", "IMPL")
        kernels: dict[str, Any] = {f"{name}.input": partial(self._recurrent, name) for name in _GATES}
        kernels |= {f"{name}.data": partial(self._packed, name) for name in _GATES}
        kernels |= {"dropout": _dropout, "scaled_dot_product_attention": self._attention}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for name, kernel in kernels.items():
                    library.impl(name, kernel, "AutogradMeta")
            with super().watching(), patch.object(torch.autocast, "__init__", _start_autocast):
                yield
        finally:
            library._destroy()

    def placed(self, tensor: torch.Tensor) -> torch.Tensor:
        """A model's argument on the meta device. Floats get the type of the model's first weight."""
        floats = (each.dtype for each in self.model.parameters() if each.is_floating_point())
        placed = to_meta(tensor, next(floats, torch.float32))
        if not tensor.is_meta:
            self._know(placed, tensor)
        return placed

    def _know(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        """Remembers that the meta `tensor` holds `value`."""
        if not tensor.is_floating_point() and tensor.numel() <= _MAX_KNOWN_ELEMENTS:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            key = StorageWeakRef(tensor.untyped_storage())
            self._values[key] = torch.zeros(size, dtype=tensor.dtype, device="cpu")
            self._value(tensor).copy_(value)

    def _value(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        flat = self._values[StorageWeakRef(tensor.untyped_storage())]
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _on_cpu(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self._value, (args, kwargs))
        return operator(
            *args, **{**kwargs, **({"device": torch.device("cpu")} if "device" in kwargs else {})}
        )

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = list(tensors_in([args, kwargs]))
        on_device = [each for each in given if each.is_meta]
        if not on_device and str(kwargs.get("device")) != "meta":
            return operator(*args, **kwargs)
        if any(each.is_sparse for each in given) or "sparse" in operator._schema.name:
            raise InputError("sparse gradients cannot be captured. Set sparse=False, or use `trace record`.")
        known = all(StorageWeakRef(each.untyped_storage()) in self._values for each in on_device)
        if operator is torch.ops.aten._local_scalar_dense.default:
            self.add(Work("aten::item", "sync", (args[0],)))
            self.guessed |= not known
            return (self._value(args[0]) if known else torch.zeros((), dtype=args[0].dtype)).item()
        moved = tree_map_only(
            torch.Tensor,
            lambda t: t.to("meta") if t.dim() and t.is_floating_point() and on_device else t,
            args,
        )
        grouped = operator._schema.name == "aten::_grouped_mm"
        result = _grouped_product(*moved) if grouped else operator(*moved, **kwargs)
        if operator is torch.ops.aten.convolution.default and is_channels_last(args[0]):
            result = result.contiguous(memory_format=torch.channels_last)  # cuDNN keeps its input's layout
        works = describe(operator, moved, kwargs, result)
        for work in works:
            self.add(work)
        written = [each for work in works for each in work.writes]
        small = all(not t.is_floating_point() and t.numel() <= _MAX_KNOWN_ELEMENTS for t in written)
        if known and written and small:
            values = self._on_cpu(operator, args, kwargs)
            if not operator._schema.is_mutable:
                for tensor, value in zip(tensors_in(result), tensors_in(values), strict=True):
                    self._know(tensor, value)
        else:
            for each in written:
                self._values.pop(StorageWeakRef(each.untyped_storage()), None)
        return result

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: object,
    ) -> Any:
        """As _scaled_dot_product_efficient_attention: saves the output and a logsumexp, never the scores."""
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = attn_mask.to(query.dtype)
        with _disable_current_modes():
            shape = (*query.shape[:-1], value.shape[-1])
            order = (0, 2, 1, 3) if query.dim() == 4 else tuple(range(query.dim()))
            output = torch.empty_permuted(shape, order, dtype=query.dtype, device="meta")
            logsumexp = torch.empty(shape[:-1], device="meta")
        name = "aten::_scaled_dot_product_efficient_attention"
        reads = tuple(tensors_in([query, key, value, attn_mask]))
        flops = partial(attention_flops, query, value, is_causal)
        forward = Work(name, "attention", reads, (output, logsumexp), flops(False))
        backward = Work(
            f"{name}_backward", "attention", (*reads, output, logsumexp), (), flops(True), launches=3
        )
        return _Fused.apply(self, forward, backward, 1, *reads)[0]

    def _packed(self, mode: str, rows: torch.Tensor, batch_sizes: torch.Tensor, *rest: Any) -> Any:
        return self._cudnn_rnn(mode, rows, len(batch_sizes), *rest)

    def _recurrent(self, mode: str, sequence: torch.Tensor, *rest: Any) -> Any:
        *options, batch_first = rest
        return self._cudnn_rnn(mode, sequence, sequence.shape[int(batch_first)], *options)

    def _cudnn_rnn(self, mode: str, sequence: torch.Tensor, length: int, state: Any, *options: Any) -> Any:
        """Its reserve holds the gates and the state of every token."""
        weights, _, layers, _, _, bidirectional = options
        states = list(tensors_in(state))
        tokens, directions = sequence.shape[:-1].numel(), 1 + bidirectional
        with _disable_current_modes():
            output = sequence.new_empty((*sequence.shape[:-1], directions * states[0].shape[-1]))
            finals = [torch.empty_like(each) for each in states]
            reserve = sequence.new_empty(
                (tokens, layers * directions, _GATES[mode] + 1, states[-1].shape[-1])
            )
        reads, flops = (sequence, *states, *weights), recurrent_flops(sequence, weights)
        launches = 2 * length * layers * directions  # a product and the gates
        forward = Work(
            "aten::_cudnn_rnn", "recurrent", reads, (output, *finals, reserve), flops, launches=launches
        )
        saved = (*reads, output, reserve)
        backward = Work("aten::_cudnn_rnn_backward", "recurrent", saved, (), 2 * flops, launches=launches)
        return _Fused.apply(self, forward, backward, 1 + len(states), *reads)


def _start_autocast(self: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
    """Models turn autocast off for their tensors' device, and it refuses the meta device even for that."""
    _AUTOCAST(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offsets: Any = None, *_: Any) -> torch.Tensor:
    """The meta kernel takes only bf16, though CUDA's falls back to a loop for other types."""
    groups = () if left.dim() != right.dim() else (len(offsets if left.dim() == 2 else left),)
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))


def _dropout(source: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """at::dropout takes the fused kernel, with its mask of one byte an element, only on a GPU."""
    return torch.native_dropout(source, p, True)[0] if train and p > 0 else source


class _Fused(torch.autograd.Function):
    """One primitive each way. Its results are the first `returned` tensors that forward writes."""

    @staticmethod
    def forward(ctx: Any, tracer: Tracer, forward: Work, backward: Work, returned: int, *inputs: Any) -> Any:
        tracer.add(forward)
        ctx.tracer, ctx.work, ctx.inputs = tracer, backward, len(inputs)
        ctx.save_for_backward(*backward.reads)
        ctx.set_materialize_grads(False)
        return forward.writes[:returned]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        saved, work = ctx.saved_tensors, ctx.work
        with _disable_current_modes():
            needed = zip(saved[: ctx.inputs], ctx.needs_input_grad[4:], strict=True)
            gradients = [torch.empty_like(each) if wanted else None for each, wanted in needed]
        reads, writes = tuple(tensors_in([incoming, saved])), tuple(tensors_in(gradients))
        ctx.tracer.add(Work(work.name, work.kind, reads, writes, work.flops, launches=work.launches))
        return None, None, None, None, *gradients
