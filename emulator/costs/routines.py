"""The operator table's last column: which CUDA routine PyTorch runs for a primitive."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from emulator.trace.schema import Kind, Primitive, Tensor

# Per kind, the first pattern that a primitive's name holds gives its routine. An empty pattern matches any name.
_BY_NAME: dict[str, dict[str, str]] = {
    "matmul": {"grouped": "grouped_matmul", "": "matmul"},
    "attention": {
        "cudnn": "cudnn_attention",
        "flash": "flash_attention",
        "::_efficient": "efficient_attention",
        "": "attention",
    },
    "recurrent": {"": "recurrent"},
    "normalization": {
        "batch|instance": "batch_norm",
        "group": "group_norm",
        "^aten::": "layer_norm",
        "": "fused",
    },
    "softmax": {"^aten::|^fused::scaled": "softmax", "": "fused"},
    "pooling": {
        "linear.*backward|cubic.*backward": "interpolation_backward",
        "upsample": "upsample",
        "adaptive": "adaptive_pool",
        "": "pool",
    },
    "embedding": {
        "nll_loss": "vector",
        "^fused::": "fused",
        "backward": "embedding_backward",
        "index_put": "index_put",
        "::scatter_add": "scatter_add",
        "::(gather|scatter)": "element_gather",
        "": "gather",
    },
    "reduction": {"foreach": "foreach", "sort|topk|histc": "sort", "^aten::": "row_sum", "": "fused"},
    "copy": {
        "::(cat|stack)": "concatenation",
        "contiguous|(slice|select)_backward|pad|repeat|roll|flip|shuffle|tri[lu]": "strided",
        "": "vector",
    },
    "reorder": {"": "strided"},
    "elementwise": {
        "foreach": "foreach",
        "fused_(adam|sgd)": "fused_optimizer",
        "8bit": "8bit_optimizer",
        "dequantize": "dequantize",
        "^fused::scan": "scan",
        "^(?!aten::)": "fused",
        "dropout$|bernoulli|uniform|normal|rand": "dropout",
        "dropout_backward|where|masked_fill": "vector",
        "gelu|silu|mish|tanh$|sigmoid$|softplus|erf|::(exp|log|sin|cos)": "function",
        "": "vector",
    },
}
_WITH_OWN_BACKWARD = frozenset(
    {"softmax", "layer_norm", "batch_norm", "nhwc_batch_norm", "native_batch_norm", "pool", "sliding_pool"}
)
_PLACING = re.compile(r"(slice|select|as_strided|embedding_dense|embedding)_backward|pad_nd")
_ZEROING = re.compile(rf"{_PLACING.pattern}|(max_pool|adaptive|linear|cubic)\w+_backward")
_LAUNCHES = {
    r"attention_backward": 3,
    r"layer_norm_backward|mse_loss$|nll_loss_backward|topk|histc": 2,
    r"group_norm": 3,
    r"embedding_dense_backward|index_put|aten::sort": 8,  # these sort their indices, in several passes
}
_HALVES = ("fp16", "bf16")
ATTENTION_BACKWARD_FLOPS = 2.5
"""Over those of forward: five products against two, since the scores are computed again."""


@lru_cache(maxsize=4096)
def _named(name: str, kind: Kind) -> str:
    patterns = _BY_NAME.get(kind, {})
    return next((routine for pattern, routine in patterns.items() if re.search(pattern, name)), "vector")


@lru_cache(maxsize=4096)
def prelude_of(name: str) -> int:
    """How many times its result's bytes an operator first moves in a plain kernel.

    Some fill the result with zeros. softmax_backward_cuda_out multiplies its two operands.
    """
    return 3 if name == "aten::_softmax_backward_data" else bool(_ZEROING.search(name))


@lru_cache(maxsize=4096)
def places_its_operand(name: str) -> bool:
    """Whether it only copies its operand into a part of such zeros."""
    return bool(_PLACING.search(name))


@lru_cache(maxsize=4096)
def launches_of(name: str) -> int:
    """The kernels that one call of an ATen operator launches."""
    counts = (count for pattern, count in _LAUNCHES.items() if re.search(pattern, name))
    return next(counts, 1 + bool(prelude_of(name)))


def routine_of(primitive: Primitive, tensors: Sequence[Tensor], channels_last: bool) -> str:
    if primitive.kind == "convolution":
        return _convolution(primitive, _is_bf16(primitive, tensors))
    routine = _named(primitive.name, primitive.kind)
    if routine in ("vector", "function", "strided") and primitive.kind != "embedding":
        return _elementwise(routine, primitive, tensors)
    if routine == "concatenation" and primitive.strided:
        return "strided_concatenation"
    if routine == "matmul" and _sums_over_the_batch(primitive, tensors):
        return "weight_matmul"
    if routine == "row_sum":
        return _sum(primitive, tensors, channels_last)
    if routine == "batch_norm" and channels_last:
        routine = "nhwc_batch_norm"
    elif routine == "batch_norm" and _is_bf16(primitive, tensors):
        routine = "native_batch_norm"
    elif routine == "pool" and "avg" in primitive.name and _keeps_its_size(primitive, tensors):
        routine = "sliding_pool"
    return f"{routine}_backward" if routine in _WITH_OWN_BACKWARD and is_derivative(primitive) else routine


def is_derivative(primitive: Primitive) -> bool:
    """A checkpoint runs forward's operators in backward, so the name decides."""
    return "backward" in primitive.name.lower()


def _sums_over_the_batch(primitive: Primitive, tensors: Sequence[Tensor]) -> bool:
    """A weight's gradient does, so neither of its factors is dense along the sum."""
    if not (primitive.reads and primitive.writes):
        return False
    return tensors[primitive.reads[0]].scale[0] > tensors[primitive.writes[0]].scale[0] == 0


def _is_bf16(primitive: Primitive, tensors: Sequence[Tensor]) -> bool:
    """PyTorch gives cuDNN neither batch norms nor contiguous depthwise convolutions in bf16, as it does in fp16."""
    return bool(primitive.reads) and tensors[primitive.reads[0]].dtype == "bf16"


def _keeps_its_size(primitive: Primitive, tensors: Sequence[Tensor]) -> bool:
    """A pool at stride 1 reads each element once for every place in its window."""
    return len({tensors[index].elements for index in primitive.reads + primitive.writes}) == 1


def _convolution(primitive: Primitive, bf16: bool) -> str:
    shape, routine = primitive.convolution, "convolution"
    if shape and 1 < shape.groups == shape.in_channels:
        routine = "native_depthwise" if bf16 else "depthwise"
    if not is_derivative(primitive):
        return routine
    # A profile has one primitive for both gradients. In a depthwise layer, the weight's takes the longer.
    whole = routine != "convolution" and not primitive.name.endswith("_data")
    return f"{routine}_weight" if whole or "_weight" in primitive.name else f"{routine}_data"


def _elementwise(routine: str, primitive: Primitive, tensors: Sequence[Tensor]) -> str:
    """gpu_kernel_impl (CUDALoops.cuh) loads vectors only from dense operands that have the kernel's own type."""
    operands = [tensors[index] for index in primitive.reads + primitive.writes if tensors[index].shape]
    if not primitive.reads or not operands:
        return routine
    dtypes = {operand.dtype for operand in operands} - {"bool"}
    converts = len(dtypes) > 1
    if converts and "copy" in primitive.name:  # direct_copy_kernel_cuda has vector kernels for narrowing fp32
        converts = not (operands[0].dtype == "fp32" and operands[-1].dtype in _HALVES)
    # Traces that were stored without the flag still show a broadcast, as an operand of a smaller size.
    broadcasts = primitive.elements is None and len({operand.elements for operand in operands}) > 1
    if routine == "strided" or primitive.strided or (broadcasts and primitive.name.startswith("aten::")):
        whole = (operand for operand in operands if operand.shape == operands[-1].shape)
        if len({operand.layout for operand in whole}) > 1:
            return "transposing"
        return "strided_converting" if len(dtypes) > 1 else "strided"
    return "converting" if converts else routine


def _sum(primitive: Primitive, tensors: Sequence[Tensor], channels_last: bool) -> str:
    """A sum that keeps the innermost dimension, as a bias's gradient does, has few blocks to spread over."""
    if not (primitive.reads and primitive.writes):
        return "row_sum"
    source, result = tensors[primitive.reads[0]], tensors[primitive.writes[0]]
    # The source may have been viewed in another shape, so it is the result's that tells.
    per_channel = len(source.shape) > 3 and (result.elements,) == source.shape[1:2] != source.shape[-1:]
    innermost = (
        result.shape[-1:] in ((), (1,)) or result.shape == source.shape[: len(result.shape)] or per_channel
    )
    keeps_last = source.shape[-1:] == result.shape[-1:] != (1,)
    return (
        "column_sum" if keeps_last or not innermost or (channels_last and result.elements > 1) else "row_sum"
    )


def is_strided(shapes: Sequence[Sequence[int]], strides: Sequence[Sequence[int]]) -> bool:
    """Whether TensorIterator fails to merge these operands' dimensions into one. Numbers are no operands."""
    layouts = {
        tuple((size, step) for size, step in zip(shape, steps, strict=True) if size > 1)
        for shape, steps in zip(shapes, strides, strict=True)
        if shape
    }
    if len(layouts) != 1:
        return bool(layouts)
    reached = 1
    for size, step in sorted(layouts.pop(), key=lambda dimension: dimension[1]):
        if step != reached:
            return True
        reached *= size
    return False


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """In either memory format: cat has a vector kernel only for such operands."""
    steps = [step for size, step in zip(shape, strides, strict=True) if size > 1]
    channels_last = len(shape) == 4 and strides[1] == 1
    return not is_strided([shape], [strides]) and (channels_last or steps == sorted(steps, reverse=True))
