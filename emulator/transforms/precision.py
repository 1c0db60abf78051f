"""Rewrites a trace for another precision, as casting the model or torch.autocast would."""

from __future__ import annotations

from functools import lru_cache
from itertools import count

from msgspec.structs import replace

from emulator.costs.table import ARITHMETIC, HOST_ONLY, kernel_of
from emulator.trace.schema import FLOATS, Dtype, Phase, Precision, Primitive, Tensor, Trace

_STORED: dict[str, Dtype] = {"fp16": "fp16", "bf16": "bf16", "fp64": "fp64"}
CAST = "aten::_to_copy"


def _operators(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# AT_FORALL_FP32 in autocast_mode.h, as the dispatcher sees them. Layer and group norms belong here too.
_IN_FP32 = _operators(
    "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus logsumexp "
    "nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d upsample_bicubic2d"
)
# AT_FORALL_FP32_SET_OPT_DTYPE, with the softmaxes: their kernels read 16 bits and write 32, with no cast.
_TO_FP32 = _operators("sum prod cumsum cumprod linalg_vector_norm")
_SUMS = _operators("add add_")


@lru_cache(maxsize=256)
def with_precision(trace: Trace, precision: Precision) -> Trace:
    recorded = trace.precision or "fp32"
    if precision == recorded or {precision, recorded} == {"fp32", "tf32"}:
        return replace(trace, precision=precision)
    dtype = _STORED.get(precision, "fp32")
    tensors = tuple(replace(each, dtype=dtype) if each.dtype in FLOATS else each for each in trace.tensors)
    primitives = trace.primitives
    if recorded == "amp":  # autocast's casts have nothing left to do
        primitives = tuple(
            replace(each, kind="view") if each.name == CAST and each.phase != "load" else each
            for each in primitives
        )
    cast = replace(trace, precision=precision, tensors=tensors, primitives=primitives)
    return _Autocast(cast).run() if precision == "amp" else cast


def _partner(primitive: Primitive) -> int:
    return -1 if primitive.partner is None else primitive.partner


def _reading(primitive: Primitive, copies: dict[int, int]) -> Primitive:
    return replace(primitive, reads=tuple(copies.get(each, each) for each in primitive.reads))


class _Autocast:
    """Mirrors autocast_mode.cpp: arithmetic in 16 bits, norms and losses in 32, the rest as its inputs."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tensors = list(trace.tensors)
        self.primitives: list[Primitive] = []
        self.ids = count(max(each.id for each in trace.primitives) + 1)
        self.dtypes: dict[int, tuple[Dtype, Dtype]] = {}
        """Per forward primitive: the type of its result, and that of the gradients that its backward writes."""
        self.copies: dict[int, dict[int, int]] = {}
        """Per forward primitive: the cast copies that it used, and that its backward therefore reads."""
        self.kept: dict[int, int] = {}
        """Casts that are made once: of weights, which autocast caches, and of gradients."""
        self.written: dict[int, Phase] = {}
        # cross_entropy names the type for its log_softmax, and autocast then leaves that alone.
        losses = (each for each in trace.primitives if "nll_loss" in each.name)
        self.log_probabilities = {tensor for each in losses for tensor in each.reads}

    def run(self) -> Trace:
        for primitive in self.trace.primitives:
            if primitive.phase in ("load", "optimizer"):
                self.primitives.append(primitive)
            elif primitive.kind in HOST_ONLY:
                self.primitives.append(_reading(primitive, self.copies.get(_partner(primitive), {})))
            elif primitive.phase == "backward":
                self.backward(primitive)
            else:
                self.forward(primitive)
        return replace(self.trace, tensors=tuple(self.tensors), primitives=tuple(self.primitives))

    def operands(self, primitive: Primitive) -> list[int]:
        return [each for each in dict.fromkeys(primitive.reads) if self.tensors[each].dtype in FLOATS]

    def widest(self, primitive: Primitive) -> Dtype:
        """Type promotion, in which a tensor without dimensions gives way."""
        operands = [self.tensors[each] for each in self.operands(primitive)]
        dtypes = {each.dtype for each in operands if each.shape} or {each.dtype for each in operands}
        return "fp16" if dtypes == {"fp16"} else "fp32"

    def biased(self, primitive: Primitive) -> Primitive | None:
        """The convolution whose bias this adds: cuDNN leaves that to a second kernel, inside the same call."""
        last = self.primitives[-1] if self.primitives else primitive
        in_place = primitive.name == "aten::add_" and primitive.writes == last.writes
        return last if in_place and last.kind == "convolution" and last.id in self.copies else None

    def forward(self, primitive: Primitive) -> None:
        kernel, operands, copies = kernel_of(primitive), self.operands(primitive), {}
        dtype = result = self.widest(primitive)
        if primitive.kind in ARITHMETIC or kernel == "normalization" or primitive.name in _IN_FP32:
            dtype = result = "fp16" if primitive.kind in ARITHMETIC else "fp32"
            copies = self.cast_operands(primitive, operands, dtype)
        elif (convolution := self.biased(primitive)) is not None:
            dtype = result = "fp16"
            copies = self.cast_operands(primitive, operands, dtype)
            self.copies[convolution.id] |= copies
        elif kernel == "batch_norm" and operands:
            dtype = result = self.tensors[operands[0]].dtype
        elif kernel == "softmax" or primitive.name in _TO_FP32:
            result = "fp32" if self.log_probabilities.isdisjoint(primitive.writes) else dtype
        self.dtypes[primitive.id], self.copies[primitive.id] = (result, dtype), copies
        self.emit(primitive, copies, result)

    def backward(self, primitive: Primitive) -> None:
        """Autograd gives each gradient the type of the tensor that it belongs to (validate_outputs)."""
        arriving = [each for each in self.operands(primitive) if self.written.get(each) == "backward"]
        partner = _partner(primitive)
        if partner not in self.dtypes or (primitive.name in _SUMS and len(arriving) > 1):
            self.emit(primitive, {}, self.widest(primitive))
            return
        (result, dtype), copies = self.dtypes[partner], self.copies[partner]
        incoming = [each for each in arriving if self.tensors[each].shape and each not in primitive.writes]
        casts = self.cast_operands(primitive, incoming, result)
        # Gradients go back through forward's casts, and are told apart by their sizes. Element-wise formulas take
        # several primitives, so their results are left for whatever reads them to cast.
        sources = {self.tensors[each].elements: self.tensors[each].dtype for each in copies}
        narrow = {}
        for tensor in primitive.writes:
            own = self.tensors[tensor]
            whole = primitive.kind in (*ARITHMETIC, "normalization") or own.role == "gradient"
            if whole and own.dtype in FLOATS and own.elements in sources:
                narrow[tensor] = self.twin(own, dtype)
                self.tensors[tensor] = replace(own, dtype=sources[own.elements])
        writes = tuple(narrow.get(each, each) for each in primitive.writes)
        self.emit(replace(primitive, writes=writes), copies | casts, dtype)
        for tensor, twin in narrow.items():
            self.cast(primitive, twin, tensor)

    def emit(self, primitive: Primitive, copies: dict[int, int], dtype: Dtype) -> None:
        for tensor in primitive.writes:
            own = self.tensors[tensor]
            fresh = tensor not in self.written and tensor not in primitive.reads
            if fresh and own.dtype in FLOATS and own.role in ("activation", "output"):
                self.tensors[tensor] = replace(own, dtype=dtype)
            self.written.setdefault(tensor, primitive.phase)
            self.kept.pop(tensor, None)
        self.primitives.append(_reading(primitive, copies))

    def cast_operands(self, user: Primitive, operands: list[int], dtype: Dtype) -> dict[int, int]:
        copies = {}
        for tensor in operands:
            if self.tensors[tensor].dtype == dtype:
                continue
            if (copy := self.kept.get(tensor)) is None:
                copy = self.twin(self.tensors[tensor], dtype)
                self.cast(user, tensor, copy)
                if user.phase == "backward" or self.tensors[tensor].role == "parameter":
                    self.kept[tensor] = copy
            copies[tensor] = copy
        return copies

    def twin(self, tensor: Tensor, dtype: Dtype) -> int:
        self.tensors.append(replace(tensor, dtype=dtype, role="activation"))
        return len(self.tensors) - 1

    def cast(self, user: Primitive, source: int, target: int) -> None:
        self.written.setdefault(target, user.phase)
        self.primitives.append(
            Primitive(
                next(self.ids),
                CAST,
                "elementwise",
                user.phase,
                user.layer,
                reads=(source,),
                writes=(target,),
                partner=user.partner,
                stream=user.stream,
            )
        )
