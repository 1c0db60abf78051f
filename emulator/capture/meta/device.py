"""Makes the meta device behave as CUDA does: the same fused operators, which save the same tensors."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from emulator.capture.meta import autocast
from emulator.capture.meta.values import Values, is_followed
from emulator.capture.operators import OperatorWork, attention_flops, describe, recurrent_flops, tensors_in
from emulator.capture.subject import to_meta
from emulator.capture.tracer import Tracer, is_channels_last
from emulator.common.errors import InputError

_TENSOR = torch.tensor
_FILLS = ("ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full")
"""Their results are known whatever their argument holds."""
_SIZED_BY_VALUES = ("repeat_interleave", "unique_consecutive", "_unique2", "bincount")
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


class MetaTracer(Tracer):
    """Also follows the values of small integer tensors, as models branch on their masks and positions."""

    def __init__(self, model: nn.Module, unpadded: bool = False) -> None:
        """With `unpadded`, indexing by a mask that is made from floats keeps all, as when a tower drops padding."""
        super().__init__(model)
        self._unpadded = unpadded
        self.guessed = False
        self.selects = False
        """Whether a mask has decided the size of a result."""
        self.overrun: tuple[str, int] | None = None
        """An embedding that was read past its end, and its rows."""
        self._values = Values()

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
                for name, kernel in autocast.kernels().items():
                    library.impl(name, kernel, autocast.KEY)
            with super().watching(), patch.object(torch, "tensor", self._from_data):
                yield
        finally:
            library._destroy()

    def passed_over(self) -> None:
        """The module that was just entered does not count, since it will not run."""
        self._module_calls -= 1

    def placed(self, tensor: torch.Tensor) -> torch.Tensor:
        """A model's argument on the meta device. Floats get the type of the model's first weight."""
        floats = (parameter.dtype for parameter in self.model.parameters() if parameter.is_floating_point())
        placed = to_meta(tensor, next(floats, torch.float32))
        if not tensor.is_meta:
            self._values.remember(placed, tensor)
        return placed

    def _from_data(self, data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`torch.tensor`, which on the meta device drops its data before any operator runs."""
        made = _TENSOR(data, *args, **kwargs)
        if made.is_meta and is_followed(made) and not any(tensor.is_meta for tensor in tensors_in(data)):
            with _disable_current_modes():
                self._values.remember(made, _TENSOR(data, dtype=made.dtype, device="cpu"))
        return made

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, name = list(tensors_in([args, kwargs])), operator._schema.name.partition("::")[2]
        on_device = [tensor for tensor in given if tensor.is_meta]
        if not on_device and str(kwargs.get("device")) != "meta":
            return operator(*args, **kwargs)
        if any(tensor.is_sparse for tensor in given) or "sparse" in name:
            raise InputError("sparse gradients cannot be captured. Set sparse=False, or use `trace record`.")
        known = self._values.knows(on_device) or name in _FILLS
        if name == "_local_scalar_dense":
            self.add(OperatorWork("aten::item", "sync", (args[0],)))
            self.guessed |= not known
            return self._values.of(args[0]).item()
        if name == "_to_copy" and known and str(kwargs.get("device")) == "cpu":
            self.add(OperatorWork("aten::_to_copy", "sync", (args[0],)))
            return self._values.compute(operator, args, kwargs)
        if name == "embedding" and self._values.knows(args[1:2]) and args[1].numel():
            self._check_rows(len(args[0]), int(self._values.of(args[1]).max()))
        moved = tree_map_only(torch.Tensor, _on_device, args) if on_device else args
        result = self._result(name, operator, moved, kwargs)
        works = describe(operator, moved, kwargs, result)
        for work in works:
            self.add(work)
        written = [tensor for work in works for tensor in work.writes]
        if known and written and all(map(is_followed, written)):
            values = self._values.compute(operator, args, kwargs)
            if not operator._schema.is_mutable:
                for tensor, value in zip(tensors_in(result), tensors_in(values), strict=True):
                    self._values.remember(tensor, value)
        else:
            for tensor in written:
                self._values.forget(tensor)
        return result

    def _result(self, name: str, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the meta kernel gives, or CUDA's would where that differs or is missing."""
        if name in _STAND_INS:
            return _STAND_INS[name](*args)
        masks = _masks(name, args)
        for mask in masks if self._unpadded and name == "index" else ():
            if not self._values.knows([mask]):
                self._values.remember(mask, torch.ones((), dtype=mask.dtype, device="cpu"))
        if masks and self._values.knows(masks):
            self.selects = True
            return self._selected(name, operator, args)
        if name in _SIZED_BY_VALUES and self._values.knows(tensors_in(args)):
            return tree_map_only(torch.Tensor, to_meta, self._values.compute(operator, args, kwargs))
        result = operator(*args, **kwargs)
        if name == "convolution" and is_channels_last(args[0]):  # cuDNN keeps its input's layout
            return result.contiguous(memory_format=torch.channels_last)
        return result

    def _selected(self, name: str, operator: Any, args: tuple[Any, ...]) -> torch.Tensor:
        """Only the masks are worked on: what they pick from may be gigabytes of logits."""
        source, value = args[0], self._values.of
        if name == "nonzero":
            return to_meta(value(source).nonzero())
        if name == "masked_select":
            mask = value(args[1]).expand(torch.broadcast_shapes(source.shape, args[1].shape))
            return torch.empty(int(mask.count_nonzero()), dtype=source.dtype, device="meta")
        indices: list[torch.Tensor | None] = []
        for tensor in args[1]:
            is_mask = tensor is not None and tensor.dtype == torch.bool
            indices += map(to_meta, value(tensor).nonzero(as_tuple=True)) if is_mask else [tensor]
        return cast(torch.Tensor, operator(source, indices))

    def _check_rows(self, rows: int, last: int) -> None:
        """The meta kernel does not look at its indices."""
        if last >= rows:
            self.overrun = self._layers[-1] if self._layers else "", rows

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        """As every fused back end does, it saves the output and a logsumexp, never the scores."""
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            kept, dropped = (torch.scalar_tensor(n, dtype=query.dtype, device="meta") for n in (0, -math.inf))
            attn_mask = torch.where(attn_mask, kept, dropped)
        operands = tensors_in([query, key, value, attn_mask])
        if query.dim() != 4 or any(tensor.stride(-1) != 1 and tensor.shape[-1] > 1 for tensor in operands):
            # No fused kernel takes these (sdp_utils_cpp.h), so the scores are stored, in fp32.
            given = query, key, value, attn_mask, dropout_p, is_causal
            return torch.ops.aten._scaled_dot_product_attention_math(*given, **options)[0]
        if attn_mask is not None and attn_mask.requires_grad:  # the kernel writes a gradient for every score
            attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
        with _disable_current_modes():
            shape = (*query.shape[:-1], value.shape[-1])
            # The kernels for 16 bits lay their result out like the queries.
            like_query = (*sorted(range(3), key=query.stride, reverse=True), 3)
            order = like_query if query.element_size() == 2 else (0, 2, 1, 3)
            output = torch.empty_permuted(shape, order, dtype=query.dtype, device="meta")
            logsumexp = torch.empty(shape[:-1], device="meta")
        name = "aten::scaled_dot_product_attention"  # the costs pick the back end, as PyTorch would
        reads, masked = tuple(tensors_in([query, key, value, attn_mask])), attn_mask is not None
        flops = partial(attention_flops, query, value, is_causal and not masked)
        work = partial(OperatorWork, kind="attention", masked=masked, dropout=dropout_p > 0)
        forward = work(name, reads=reads, writes=(output, logsumexp), flops=flops(False))
        backward = work(f"{name}_backward", reads=(*reads, output, logsumexp), flops=flops(True), launches=3)
        return Fused.apply(self, forward, backward, 1, *reads)[0]

    def _packed(self, mode: str, rows: torch.Tensor, batch_sizes: torch.Tensor, *rest: Any) -> Any:
        return self._cudnn_rnn(mode, rows, len(batch_sizes), *rest)

    def _recurrent(self, mode: str, sequence: torch.Tensor, *rest: Any) -> Any:
        *options, batch_first = rest
        sequence = sequence.transpose(0, 1).contiguous() if batch_first else sequence
        output, *finals = self._cudnn_rnn(mode, sequence, len(sequence), *options)
        return output.transpose(0, 1) if batch_first else output, *finals

    def _cudnn_rnn(self, mode: str, sequence: torch.Tensor, length: int, state: Any, *options: Any) -> Any:
        """Its reserve holds the gates and the state of every token."""
        weights, _, layers, _, _, bidirectional = options
        states = list(tensors_in(state))
        if torch.is_autocast_enabled("cpu"):  # AutocastRNN.cpp casts to fp16, whichever type autocast has
            sequence, states, weights = tree_map_only(
                torch.Tensor, torch.Tensor.half, (sequence, states, weights)
            )
        tokens, directions = sequence.shape[:-1].numel(), 1 + bidirectional
        with _disable_current_modes():
            output = sequence.new_empty((*sequence.shape[:-1], directions * states[0].shape[-1]))
            finals = [torch.empty_like(tensor) for tensor in states]
            reserve = sequence.new_empty(
                (tokens, layers * directions, _GATES[mode] + 1, states[-1].shape[-1])
            )
        reads, flops = (sequence, *states, *weights), recurrent_flops(sequence, weights)
        launches = 2 * length * layers * directions  # a product and the gates
        forward = OperatorWork(
            "aten::_cudnn_rnn", "recurrent", reads, (output, *finals, reserve), flops, launches=launches
        )
        saved = (*reads, output, reserve)
        backward = OperatorWork(
            "aten::_cudnn_rnn_backward", "recurrent", saved, (), 2 * flops, launches=launches
        )
        return Fused.apply(self, forward, backward, 1 + len(states), *reads)


@contextmanager
def same_draws() -> Iterator[None]:
    """Leaves the host's generators as they were, so that every pass draws the same. SpecAugment uses numpy's."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _on_device(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("meta") if tensor.dim() and tensor.is_floating_point() else tensor


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offsets: Any = None, *_: Any) -> torch.Tensor:
    """The meta kernel takes only bf16, though CUDA's falls back to a loop for other types."""
    groups = () if left.dim() != right.dim() else (len(offsets if left.dim() == 2 else left),)
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))


def _ctc_loss(scores: torch.Tensor, targets: torch.Tensor, *_: Any) -> Any:
    """The losses, and the table of alignments that backward reads. Targets come padded, or end to end."""
    frames, batch = scores.shape[:2]
    longest = targets.shape[1] if targets.dim() > 1 else -(-len(targets) // batch)
    return scores.new_empty(batch), scores.new_empty((batch, frames, 2 * longest + 1))


_STAND_INS: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_product,
    "_ctc_loss": _ctc_loss,
    "_ctc_loss_backward": lambda _, scores, *__: torch.empty_like(scores),
}


def _masks(name: str, args: tuple[Any, ...]) -> list[torch.Tensor]:
    """The arguments whose values decide the size of an operator's result."""
    if name == "index":
        return [tensor for tensor in tensors_in(args[1]) if tensor.is_meta and tensor.dtype == torch.bool]
    return list(args[-1:]) if name in ("nonzero", "masked_select") else []


def _dropout(source: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """at::dropout takes the fused kernel, with its mask of one byte an element, only on a GPU."""
    return torch.native_dropout(source, p, True)[0] if train and p > 0 else source


class Fused(torch.autograd.Function):
    """One primitive each way. Its results are the first `returned` tensors that forward writes."""

    @staticmethod
    def forward(
        ctx: Any, tracer: Tracer, forward: OperatorWork, backward: OperatorWork, returned: int, *inputs: Any
    ) -> Any:
        tracer.add(forward)
        ctx.tracer, ctx.work = tracer, backward
        with _disable_current_modes():
            ctx.like = [torch.empty_like(tensor) for tensor in inputs]
        ctx.save_for_backward(*backward.reads)
        ctx.set_materialize_grads(False)
        return forward.writes[:returned]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        saved, work = ctx.saved_tensors, ctx.work
        needed = zip(ctx.like, ctx.needs_input_grad[4:], strict=True)
        gradients = [like if wanted else None for like, wanted in needed]
        del ctx.like, needed  # autograd copies a gradient that anything else still holds
        reads, writes = tuple(tensors_in([incoming, saved])), tuple(tensors_in(gradients))
        ctx.tracer.add(replace(work, reads=reads, writes=writes))
        return None, None, None, None, *gradients
