"""Rewrites a trace for another precision, as casting the model or torch.autocast would."""

from __future__ import annotations

from functools import lru_cache
from itertools import count

from msgspec.structs import replace

from emulator.workload.table import ARITHMETIC, HOST_ONLY, kernel_of
from emulator.workload.trace import FLOATS, Dtype, Precision, Primitive, Tensor, Trace

_STORED: dict[str, Dtype] = {"fp16": "fp16", "bf16": "bf16", "fp64": "fp64"}
_AUTOCAST_TO_FP32 = frozenset({"normalization", "softmax"})
CAST = "aten::_to_copy"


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


class _Autocast:
    """Mirrors autocast_mode.cpp: arithmetic in 16 bits, norms and losses in 32, the rest as its inputs."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tensors = list(trace.tensors)
        self.primitives: list[Primitive] = []
        self.ids = count(max(each.id for each in trace.primitives) + 1)
        self.dtypes: dict[int, Dtype] = {}
        self.copies: dict[int, dict[int, int]] = {}
        """Per forward primitive: the cast copies that it used, and that its backward therefore reads."""
        self.written: set[int] = set()

    def run(self) -> Trace:
        for primitive in self.trace.primitives:
            if primitive.kind in HOST_ONLY or primitive.phase in ("load", "optimizer"):
                self.primitives.append(primitive)
            elif primitive.phase == "backward":
                self.backward(primitive)
            else:
                self.forward(primitive)
        return replace(self.trace, tensors=tuple(self.tensors), primitives=tuple(self.primitives))

    def operands(self, primitive: Primitive) -> list[int]:
        return [each for each in primitive.reads if self.tensors[each].dtype in FLOATS]

    def widest(self, primitive: Primitive) -> Dtype:
        dtypes = {self.tensors[each].dtype for each in self.operands(primitive)}
        return "fp16" if dtypes == {"fp16"} else "fp32"

    def forward(self, primitive: Primitive) -> None:
        operands, copies = self.operands(primitive), {}
        if primitive.kind in ARITHMETIC or kernel_of(primitive) in _AUTOCAST_TO_FP32:
            dtype: Dtype = "fp16" if primitive.kind in ARITHMETIC else "fp32"
            for tensor in dict.fromkeys(operands):
                if self.tensors[tensor].dtype != dtype:
                    copies[tensor] = self.twin(self.tensors[tensor], dtype)
                    self.cast(primitive, tensor, copies[tensor])
        elif kernel_of(primitive) == "batch_norm" and operands:
            dtype = self.tensors[operands[0]].dtype
        else:
            dtype = self.widest(primitive)
        self.dtypes[primitive.id], self.copies[primitive.id] = dtype, copies
        self.emit(primitive, copies, dtype)

    def backward(self, primitive: Primitive) -> None:
        partner = -1 if primitive.partner is None else primitive.partner
        dtype = self.dtypes.get(partner) or self.widest(primitive)
        copies = self.copies.get(partner, {})
        self.emit(primitive, copies, dtype)
        if primitive.kind not in ARITHMETIC:
            return
        # Gradients go back through the casts: a weight's is always kept in 32 bits.
        cast_input = any(self.tensors[each].role == "activation" for each in copies)
        for tensor in primitive.writes:
            role = self.tensors[tensor].role
            if role == "gradient" or (cast_input and role == "activation"):
                narrow = self.twin(self.tensors[tensor], dtype)
                self.tensors[tensor] = replace(self.tensors[tensor], dtype="fp32")
                at = next(
                    i
                    for i in range(-1, -len(self.primitives) - 1, -1)
                    if self.primitives[i].id == primitive.id
                )
                writes = tuple(narrow if each == tensor else each for each in self.primitives[at].writes)
                self.primitives[at] = replace(self.primitives[at], writes=writes)
                self.cast(primitive, narrow, tensor)

    def emit(self, primitive: Primitive, copies: dict[int, int], dtype: Dtype) -> None:
        for tensor in set(primitive.writes) - self.written - set(primitive.reads):
            if self.tensors[tensor].dtype in FLOATS and self.tensors[tensor].role in ("activation", "output"):
                self.tensors[tensor] = replace(self.tensors[tensor], dtype=dtype)
        self.written.update(primitive.writes)
        self.primitives.append(
            replace(primitive, reads=tuple(copies.get(each, each) for each in primitive.reads))
        )

    def twin(self, tensor: Tensor, dtype: Dtype) -> int:
        self.tensors.append(replace(tensor, dtype=dtype, role="activation"))
        return len(self.tensors) - 1

    def cast(self, user: Primitive, source: int, target: int) -> None:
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
