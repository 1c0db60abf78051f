"""torch.autocast, over whatever types a trace's tensors have."""

from __future__ import annotations

from functools import lru_cache

from msgspec.structs import replace

from emulator.costs.table import ARITHMETIC, HOST_ONLY, kernel_of
from emulator.trace.schema import FLOATS, Dtype, Phase, Primitive, Trace
from emulator.transforms.casts import CAST, is_cast, settled
from emulator.transforms.editor import Editor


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
_UPCASTS_LOGITS = ("ForCausalLM", "LMHeadModel")
"""ForCausalLMLoss calls logits.float(), which leaves no operator in an fp32 trace."""
_DECODER = ("Model", "DecoderLayer")
"""Modules of the decoders that are written without torch."""
_NAMES_TYPE = ("SinkAttention", "Router")
"""Their modules that name the type of their softmax, which autocast then leaves alone."""


@lru_cache(maxsize=128)
def with_autocast(trace: Trace, dtype: Dtype, exempt: frozenset[int] = frozenset()) -> Trace:
    """The matmuls whose ids are in `exempt` return the type that they are given, as 4-bit linears do."""
    editor = _Autocast(trace, dtype, exempt)
    for primitive in trace.primitives:
        if primitive.phase in ("load", "optimizer"):
            editor.primitives.append(primitive)
        elif primitive.kind in HOST_ONLY:
            editor.emit(primitive, editor.copies.get(primitive.partner, {}), None)
        elif primitive.phase == "backward":
            editor.backward(primitive)
        else:
            editor.forward(primitive)
    cast = settled(editor.finish(), trace)
    return replace(cast, precision="amp" if dtype == "fp16" else "bf16-mixed")


class _Autocast(Editor):
    """Mirrors autocast_mode.cpp: arithmetic in 16 bits, norms and losses in 32, the rest as its inputs."""

    def __init__(self, trace: Trace, low: Dtype, exempt: frozenset[int]) -> None:
        super().__init__(trace)
        self.low, self.exempt = low, exempt
        self.dtypes: dict[int | None, tuple[Dtype, Dtype]] = {}
        """Per forward primitive: the type of its result, and that of the gradients that its backward writes."""
        self.unchanged: set[int | None] = set()
        """Forward primitives that keep their types, as their backward then does."""
        self.copies: dict[int | None, dict[int, int]] = {}
        """Per forward primitive: the cast copies that it used, and that its backward therefore reads."""
        self.kept: dict[int, int] = {}
        """Casts that are made once: of weights, which autocast caches, and of gradients."""
        forward = (row for row in trace.primitives if row.phase != "backward")
        self.forwards: dict[int | None, Primitive] = {row.id: row for row in forward}
        self.written: dict[int, Phase] = {}
        # cross_entropy names the type for its log_softmax, and autocast then leaves that alone.
        losses = (primitive for primitive in trace.primitives if "nll_loss" in primitive.name)
        self.log_probabilities = {tensor for loss in losses for tensor in loss.reads}
        written = trace.origin == "family" and any(module.type in _DECODER for module in trace.modules)
        self.typed = {module.path for module in trace.modules if written and module.type in _NAMES_TYPE}
        self.upcasts_logits = any(module.type.endswith(_UPCASTS_LOGITS) for module in trace.modules)

    def operands(self, primitive: Primitive) -> list[int]:
        return [tensor for tensor in dict.fromkeys(primitive.reads) if self.tensors[tensor].dtype in FLOATS]

    def widest(self, operands: list[int]) -> Dtype:
        """Type promotion, in which a tensor without dimensions gives way."""
        tensors = [self.tensors[tensor] for tensor in operands]
        dtypes = {tensor.dtype for tensor in tensors if tensor.shape} or {tensor.dtype for tensor in tensors}
        return dtypes.pop() if len(dtypes) == 1 else "fp32"

    def belongs_to(self, primitive: Primitive) -> Dtype | None:
        """The type of the tensor whose gradient this writes, if its partner read only one type of that size."""
        size = self.size(primitive.writes[0]) if primitive.writes else None
        read = self.operands(self.forwards[primitive.partner]) if primitive.partner in self.forwards else ()
        dtypes = {self.tensors[tensor].dtype for tensor in read if self.size(tensor) == size}
        return dtypes.pop() if len(dtypes) == 1 else None

    def biased(self, primitive: Primitive) -> Primitive | None:
        """The convolution or linear layer whose bias this adds, in a second kernel inside the same call."""
        if primitive.name not in _SUMS or len(primitive.reads) != 2:
            return None
        last = next((own for own in reversed(self.primitives) if own.kind != "view"), primitive)
        bias = self.tensors[primitive.reads[1]].role == "parameter" and last.writes == primitive.reads[:1]
        in_one_call = last.kind in ("convolution", "matmul") and last.layer == primitive.layer
        return last if bias and in_one_call and last.id in self.copies else None

    def forward(self, primitive: Primitive) -> None:
        kernel, operands, copies = kernel_of(primitive), self.operands(primitive), {}
        dtype = result = self.widest(operands)
        own = primitive.name.startswith("aten::")  # autocast has no rules for other libraries' kernels
        own &= not (kernel == "softmax" and primitive.layer in self.typed)
        of_loss = kernel == "softmax" and not self.log_probabilities.isdisjoint(primitive.writes)
        in_fp32 = (own and kernel == "normalization") or primitive.name in _IN_FP32
        if (kernel == "batch_norm" or primitive.id in self.exempt) and operands:
            dtype = result = self.tensors[operands[0]].dtype
        elif primitive.kind in ARITHMETIC:
            dtype = result = self.low
            copies = self.cast_operands(primitive, operands, dtype)
        elif in_fp32 or (of_loss and self.upcasts_logits):
            dtype = result = "fp32"
            copies = self.cast_operands(primitive, operands, dtype)
        elif (product := self.biased(primitive)) is not None:
            dtype = result = self.low
            copies = self.cast_operands(primitive, operands, dtype)
            self.copies[product.id] |= copies
        elif own and ((kernel == "softmax" and not of_loss) or primitive.name in _TO_FP32):
            result = "fp32"
        elif all(self.tensors[tensor] is self.trace.tensors[tensor] for tensor in operands):
            self.unchanged.add(primitive.id)
            self.emit(primitive, {}, None)
            return
        elif primitive.name.startswith("fused::"):
            dtype = result = self.tensors[operands[0]].dtype
        elif is_cast(primitive, self.trace.tensors):
            result = self.tensors[primitive.writes[0]].dtype
        self.dtypes[primitive.id], self.copies[primitive.id] = (result, dtype), copies
        self.emit(primitive, copies, result)

    def backward(self, primitive: Primitive) -> None:
        """Autograd gives each gradient the type of the tensor that it belongs to (validate_outputs)."""
        operands, partner = self.operands(primitive), primitive.partner
        arriving = [tensor for tensor in operands if self.written.get(tensor) == "backward"]
        incoming = [i for i in arriving if self.tensors[i].shape and i not in primitive.writes]
        summing = primitive.name in _SUMS and len(arriving) > 1
        if partner in self.unchanged and not summing:
            casts: dict[int, int] = {}
            for tensor in incoming:
                casts |= self.cast_operands(primitive, [tensor], self.trace.tensors[tensor].dtype)
            self.emit(primitive, casts, None)
            return
        if partner not in self.dtypes or summing:
            keeps_type = summing or primitive.name == "aten::slice_backward"
            wanted = self.belongs_to(primitive) if keeps_type else None
            casts = self.cast_operands(primitive, incoming, wanted) if wanted else {}
            self.emit(primitive, casts, wanted or (self.widest(operands) if operands else None))
            return
        (result, dtype), copies = self.dtypes[partner], self.copies[partner]
        if primitive.name == CAST:
            self.emit(primitive, {}, dtype)
            return
        casts = self.cast_operands(primitive, incoming, result)
        # Gradients go back through forward's casts, and are told apart by their sizes. Element-wise formulas take
        # several primitives, so their results are left for whatever reads them to cast.
        sources = {self.size(copy): self.tensors[copy].dtype for copy in copies}
        narrow = {}
        for tensor in primitive.writes if sources else ():
            own = self.tensors[tensor]
            whole = primitive.kind in (*ARITHMETIC, "normalization") or own.role == "gradient"
            if whole and own.dtype in FLOATS and self.size(tensor) in sources:
                narrow[tensor] = self.tensor(own, dtype=dtype)
                if own.dtype != sources[self.size(tensor)]:
                    self.tensors[tensor] = replace(own, dtype=sources[self.size(tensor)])
        if narrow:
            primitive = replace(primitive, writes=tuple(map(narrow.get, primitive.writes, primitive.writes)))
        self.emit(primitive, copies | casts, dtype)
        for tensor, twin in narrow.items():
            self.cast(primitive, twin, tensor)

    def emit(self, primitive: Primitive, copies: dict[int, int], dtype: Dtype | None) -> None:
        for tensor in primitive.writes:
            own = self.tensors[tensor]
            fresh = tensor not in self.written and tensor not in primitive.reads
            follows = own.dtype in FLOATS and own.role in ("activation", "output")
            if fresh and follows and dtype and own.dtype != dtype:
                self.tensors[tensor] = replace(own, dtype=dtype)
            self.written.setdefault(tensor, primitive.phase)
            self.kept.pop(tensor, None)
        reads = tuple(map(copies.get, primitive.reads, primitive.reads))
        self.primitives.append(replace(primitive, reads=reads) if copies else primitive)

    def cast_operands(self, user: Primitive, operands: list[int], dtype: Dtype) -> dict[int, int]:
        copies = {}
        for tensor in operands:
            if self.tensors[tensor].dtype == dtype:
                continue
            if (copy := self.kept.get(tensor)) is None:
                copy = self.tensor(self.tensors[tensor], dtype=dtype)
                self.cast(user, tensor, copy)
                if user.phase == "backward" or self.tensors[tensor].role == "parameter":
                    self.kept[tensor] = copy
            copies[tensor] = copy
        return copies

    def cast(self, user: Primitive, source: int, target: int) -> None:
        self.written.setdefault(target, user.phase)
        self.add(user, CAST, "elementwise", (source,), (target,))
