"""What an ATen operator does: its kind, its arithmetic and the tensors that it moves."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from emulator.costs.lifetimes import SAVED_INPUT
from emulator.costs.routines import ATTENTION_BACKWARD_FLOPS, is_contiguous, is_strided, launches_of
from emulator.trace.schema import Convolution, Kind

_NAMES: dict[Kind, str] = {
    "view": "_unsafe_view _reshape_alias unsafe_split unsafe_split_with_sizes empty empty_like "
    "empty_strided empty_permuted new_empty new_empty_strided resize_ set_ record_stream is_pinned "
    "is_same_size",
    "matmul": "mm addmm bmm baddbmm addbmm mv addmv dot _addmm_activation _scaled_mm _grouped_mm",
    "copy": "clone _to_copy copy_ cat stack fill_ zero_ zeros zeros_like new_zeros ones ones_like new_ones "
    "full full_like new_full scalar_tensor arange repeat roll flip constant_pad_nd slice_backward "
    "select_backward as_strided_backward lift_fresh_copy tril triu eye channel_shuffle pixel_shuffle",
    "embedding": "embedding embedding_dense_backward _embedding_bag _embedding_bag_backward index "
    "index_select index_put index_put_ _index_put_impl_ index_add index_add_ index_copy_ gather scatter scatter_ "
    "scatter_add scatter_add_ nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
    "reduction": "sum mean var std var_mean amax amin max min argmax argmin all any prod cumsum logsumexp "
    "norm linalg_vector_norm _foreach_norm topk sort histc mse_loss smooth_l1_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits",
    "elementwise": "native_dropout native_dropout_backward bernoulli bernoulli_ uniform_ normal_ rand "
    "randn rand_like randn_like masked_fill masked_fill_ floor_divide glu",
    "sync": "_local_scalar_dense nonzero equal masked_select",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_FRAGMENTS: dict[str, Kind] = {
    **dict.fromkeys(("_foreach_", "_fused_adam", "_fused_sgd"), "elementwise"),
    **dict.fromkeys(("batch_norm", "layer_norm", "group_norm", "rms_norm", "weight_norm"), "normalization"),
    **dict.fromkeys(("relu", "gelu", "silu", "hard", "elu", "mish", "sigmoid", "_loss"), "elementwise"),
    **dict.fromkeys(("pool", "upsample"), "pooling"),
    "softmax": "softmax",
}
_IGNORES_FIRST = re.compile(
    "(copy|fill|zero|bernoulli|uniform|normal)_|(zeros|ones|full|empty|rand|randn)_like"
    "|new_(zeros|ones|full|empty|empty_strided)"
)
"""These overwrite their first argument, or take only its shape."""


@dataclass(frozen=True)
class OperatorWork:
    """A primitive whose tensors are still PyTorch's."""

    name: str
    kind: Kind
    reads: tuple[torch.Tensor, ...] = ()
    writes: tuple[torch.Tensor, ...] = ()
    flops: float = 0.0
    elements: float | None = None
    convolution: Convolution | None = None
    launches: int = 1
    strided: bool = False
    masked: bool = False
    dropout: bool = False


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in([getattr(value, name, None) for name in value.__dataclass_fields__])


def describe(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[OperatorWork]:
    """The primitives of one call; more than one where cuDNN makes several calls of it."""
    schema = operator._schema
    name = schema.name.partition("::")[2]
    given = {**dict(zip((argument.name for argument in schema.arguments), args, strict=False)), **kwargs}
    if name == "convolution":
        return _convolution(given, result)
    if name == "convolution_backward":
        return _convolution_backward(given, result)
    changed = [given.get(arg.name) for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
    operands = [value for key, value in given.items() if key != "out"]
    reads = tuple(tensors_in(operands[1:] if _IGNORES_FIRST.fullmatch(name) else operands))
    writes = tuple({id(tensor): tensor for tensor in tensors_in([result, changed])}.values())
    kind = _kind(operator, name)
    if kind == "view":
        return [OperatorWork(schema.name, kind, reads[:1])]
    work = OperatorWork(schema.name, kind, reads, writes, launches=launches_of(schema.name))
    if kind in ("elementwise", "copy") and reads and "foreach" not in name:
        dense = [tensor for tensor in reads + writes if tensor.layout == torch.strided]
        if name in ("cat", "stack"):
            strided = not all(is_contiguous(part.shape, part.stride()) for part in dense)
        else:
            strided = is_strided([tensor.shape for tensor in dense], [tensor.stride() for tensor in dense])
        return [replace(work, strided=strided)]
    if kind == "matmul":
        left, right = (args[1], args[2]) if "add" in name else (args[0], args[1])
        flops = 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)
        if name == "_grouped_mm" and left.dim() > right.dim():  # each column meets only its own group
            flops = 2 * right.numel() * left.shape[-2]
        return [replace(work, reads=(left, right, *reads), flops=flops)]
    if kind == "attention":
        causal, backward = bool(given.get("is_causal")), "backward" in name
        masked = any(given.get(key) is not None for key in ("attn_bias", "attn_mask"))
        flops = attention_flops(given["query"], given["value"], causal, backward)
        return [replace(work, flops=flops, masked=masked, dropout=bool(given.get("dropout_p")))]
    if kind == "recurrent":
        weights = [v for k, v in given.items() if k.startswith("weight") and k != "weight_buf"]
        flops = recurrent_flops(given["input"], list(tensors_in(weights)))
        return [replace(work, flops=flops * (2 if "backward" in name else 1))]
    if name in ("embedding", "index", "index_select", "gather"):
        return [replace(work, elements=2 * result.numel())]
    if name.startswith("nll_loss"):
        return [replace(work, elements=2 * given["target"].numel() + writes[0].numel())]
    return [work]


def _kind(operator: Any, name: str) -> Kind:
    if name in _KINDS:
        return _KINDS[name]
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return "view"
    if "c10d" in operator.namespace:
        return "collective"
    if name.startswith("_scaled_dot_product"):
        return "attention"
    if name.startswith(("_cudnn_rnn", "miopen_rnn", "mkldnn_rnn")) and "flatten" not in name:
        return "recurrent"
    if torch.Tag.pointwise in operator.tags:
        return "elementwise"
    return next((kind for fragment, kind in _FRAGMENTS.items() if fragment in name), "other")


def attention_flops(query: torch.Tensor, value: torch.Tensor, causal: bool, backward: bool) -> float:
    """Forward takes two products, and backward five, as it computes the scores again. Causal ones skip half."""
    scores = math.prod(query.shape[:-1]) * value.shape[-2]
    flops = 2 * scores * (query.shape[-1] + value.shape[-1])
    return flops * (ATTENTION_BACKWARD_FLOPS if backward else 1) / (2 if causal else 1)


def recurrent_flops(sequence: torch.Tensor, weights: list[torch.Tensor]) -> float:
    """Every weight matrix meets every token once."""
    matrices = sum(weight.numel() for weight in weights if weight.dim() > 1)
    return 2.0 * math.prod(sequence.shape[:-1]) * matrices


def _convolution_work(given: dict[str, Any], output: torch.Tensor) -> OperatorWork:
    source, weight = given["input"], given["weight"]
    positions = source if given["transposed"] else output
    sides, stride = tuple(weight.shape[2:]), max(given["stride"])
    shape = Convolution(source.shape[1], output.shape[1], sides, stride, given["groups"])
    flops = 2 * positions.numel() * math.prod(weight.shape[1:])
    return OperatorWork("aten::convolution", "convolution", (source, weight), (output,), flops, None, shape)


def _convolution(given: dict[str, Any], output: torch.Tensor) -> list[OperatorWork]:
    work, bias = _convolution_work(given, output), given["bias"]
    if bias is None:
        return [work]
    if output.device.type == "cpu" or 1 < given["groups"] == given["input"].shape[1]:
        return [replace(work, reads=(*work.reads, bias))]
    # at::_convolution adds the bias after cuDNN has run; oneDNN and the depthwise kernel do it themselves.
    return [work, OperatorWork("aten::add_", "elementwise", (output, bias), (output,), strided=True)]


def _convolution_backward(given: dict[str, Any], results: tuple[torch.Tensor, ...]) -> list[OperatorWork]:
    gradient, name = given["grad_output"], "aten::convolution_backward"
    work = _convolution_work(given, gradient)
    parts = (
        replace(work, name=f"{name}_data", reads=(gradient, given["weight"]), writes=results[:1]),
        replace(work, name=f"{name}_weight", reads=(given["input"], gradient), writes=results[1:2]),
        OperatorWork("aten::sum", "reduction", (gradient,), results[2:]),
    )
    works = [part for part, needed in zip(parts, given["output_mask"], strict=True) if needed]
    if not given["output_mask"][1]:
        works.append(OperatorWork(SAVED_INPUT, "view", (given["input"],)))
    return works
