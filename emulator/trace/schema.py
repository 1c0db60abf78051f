"""The trace: what one training step does on one device. A stored format; see docs/reference/formats.md."""

import math
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

FORMAT = "gpu-emulator-trace"
VERSION = 1

Count = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[int, Meta(ge=1, le=2**40)]
Amount = Annotated[float, Meta(ge=0, le=1e24)]
Exponent = Annotated[float, Meta(ge=-4, le=4)]
Scale = tuple[Exponent, Exponent]
"""Exponents (b, i): a quantity grows as batch**b * input_size**i. See `InputShape.size`."""

FIXED: Scale = (0.0, 0.0)

Dtype = Literal["fp64", "fp32", "fp16", "bf16", "fp8", "int64", "int32", "int16", "int8", "bool"]
Precision = Literal["default", "fp32", "tf32", "amp", "fp16", "bf16", "fp64", "bf16-mixed", "fp8", "nvfp4"]
"""`default` is PyTorch's own: fp32, with TF32 in cuDNN alone. A trace stores it as None."""
Layout = Literal["contiguous", "channels-last"]
Family = Literal["cnn", "transformer", "rnn", "mlp"]
Optimizer = Literal["sgd", "adam", "fused-adam", "adam-8bit", "lamb", "muon", "none"]
InputOn = Literal["host", "pinned", "device"]
Sync = Literal["none", "step", "phase"]
ZeroGrad = Literal["none", "keep"]
Phase = Literal["load", "forward", "loss", "backward", "optimizer"]
Owner = Literal["model", "strategy", "loader"]
Role = Literal["activation", "input", "label", "output", "parameter", "gradient", "buffer"]
Kind = Literal[
    "convolution",
    "matmul",
    "attention",  # a fused kernel that never stores the scores
    "recurrent",  # a whole cuDNN RNN layer
    "normalization",
    "softmax",
    "pooling",
    "elementwise",
    "reduction",
    "embedding",  # lookups, gathers and scatters
    "reorder",  # a change of memory format
    "copy",  # casts, concatenations, fills and memcpys
    "other",
    "collective",
    "view",  # host time only
    "accumulate",  # AccumulateGrad: the gradient that it writes is ready from here on
    "sync",  # the host spends its own time, then waits for `waits`, or else for `stream`
]

DTYPE_BYTES: dict[str, int] = {
    **{"fp64": 8, "fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1},
    **{"int64": 8, "int32": 4, "int16": 2, "int8": 1, "bool": 1},
}
NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)
"""Per weight, with double quantisation: a byte of scale per 64 weights, and a float per 256 scales."""
FLOATS = frozenset({"fp64", "fp32", "fp16", "bf16", "fp8"})
UNEXPLAINED = "unexplained"
"""How the name of a primitive starts whose time was measured, but has no known cause."""
WEIGHT_ROLES = frozenset({"parameter", "gradient", "buffer"})


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Immutable; derive a changed copy with `msgspec.structs.replace`."""


class Tensor(Record, frozen=True):
    """One storage, which its views share. Its id is its index in `Trace.tensors`.

    An activation lives from the first primitive that touches it to the last, so a saved activation is one
    that a backward primitive reads. Inputs, labels and outputs live for the whole step.
    """

    shape: tuple[Count, ...]
    dtype: Dtype = "fp32"
    role: Role = "activation"
    scale: Scale = FIXED
    layout: Literal["contiguous", "channels-last", "blocked"] = "contiguous"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * DTYPE_BYTES[self.dtype]


class Convolution(Record, frozen=True):
    in_channels: Positive
    out_channels: Positive
    kernel: tuple[Positive, ...]
    stride: Positive = 1
    groups: Positive = 1


class Collective(Record, frozen=True):
    """Communication that was part of the recording, or that a split model needs. `bytes` is as nccl-tests counts."""

    op: str
    bytes: Count = 0
    ranks: Count = 0
    peer_wait_seconds: Amount = 0.0
    """Time spent waiting for peers, on top of the primitive's device time."""
    axis: Literal["tensor", "context", "expert"] | None = None
    """The group that a split model runs it on. It is then priced for the machine, and grows by its `scale`."""
    beside: int = 0
    """It runs beside so many matmuls or attention kernels after it (before it, if negative). At 0 it blocks."""


class Primitive(Record, frozen=True):
    """One operator: some host time, at the end of which its kernels are launched on a stream."""

    id: Count
    """Unique, and kept by transformations: `partner`, `waits` and measured times follow it."""
    name: str
    kind: Kind
    phase: Phase
    layer: str = ""
    """The path of the module that ran it; in backward, its partner's."""
    reads: tuple[Count, ...] = ()
    writes: tuple[Count, ...] = ()
    partner: Count | None = None
    """In backward: the forward primitive that this differentiates."""
    flops: Amount = 0.0
    elements: Amount | None = None
    """Elements moved, where that is not all of `reads` and `writes` (a slice, or a lookup in a table)."""
    scale: Scale = (1.0, 1.0)
    """How `flops` and `elements` grow, and the measured time when nothing else describes the work."""
    convolution: Convolution | None = None
    strided: bool = False
    """Whether an operand is sliced, permuted or broadcast, so that the kernel works out each element's address."""
    masked: bool = False
    """Whether attention reads an explicit mask. It then computes every score, and `flops` counts them all."""
    dropout: bool = False
    """Whether attention drops weights."""
    launches: Count = 1
    """Kernels launched, for the kinds that launch any."""
    module_calls: Count = 0
    """nn.Module calls entered since the previous primitive: Python time, with the GIL held."""
    host_seconds: tuple[Amount, ...] = ()
    """Measured: since the previous launch, without waiting for the GPU. One per `Trace.measurements`."""
    gil_share: Annotated[float, Meta(ge=0, le=1)] | None = None
    """The part of `host_seconds` spent holding the GIL, if that was measured."""
    device_seconds: tuple[Amount, ...] = ()
    """Measured. One per `Trace.measurements`."""
    time_scale: Amount = 1.0
    """A what-if's factor on device time."""
    thread: Count = 0
    stream: Count = 0
    """0 is the main compute stream."""
    waits: tuple[Count, ...] = ()
    """Earlier primitives on other streams that must finish first."""
    owner: Owner = "model"
    """A prediction plays only the model's primitives, and simulates its own strategy and loader."""
    collective: Collective | None = None


class Parameter(Record, frozen=True):
    """A parameter or buffer. A tied one is listed once."""

    name: str
    tensor: Count
    gradient: Count | None = None
    """The tensor that its `accumulate` primitive writes; None for buffers and frozen or unused parameters."""
    count: Count | None = None
    """The weights that it holds, if its tensor packs them: 4-bit weights are stored two to a byte."""
    expert: bool = False
    """Whether expert parallelism gives other ranks other ones, so that fewer ranks reduce its gradient."""
    unused: bool = False
    """Trainable, though the step gives it no gradient. DDP still sends it."""


class Module(Record, frozen=True):
    path: str
    type: str = ""
    repeats: Positive = 1
    """It stands for so many like blocks, whose parameters and primitives the trace lists once. See repeats.py."""


class Measurement(Record, frozen=True):
    """The steps that were timed at one batch size; figures are medians per step."""

    batch: Positive
    steps: Count = 0
    step_seconds: Amount | None = None
    step_spread: Amount = 0.0
    """Standard deviation over the median."""
    first_step_seconds: Amount | None = None
    device_busy_seconds: Amount | None = None
    collective_bytes: Count | None = None
    peak_memory_bytes: Count | None = None
    memory_growth_bytes: Count | None = None
    """The peak, less the least that was allocated during a step."""


class Loop(Record, frozen=True):
    """The training loop as recorded: defaults for the scenario fields of the same names. None is unknown."""

    optimizer: Optimizer | None = None
    input_on: InputOn | None = None
    sync: Sync | None = None
    zero_grad: ZeroGrad | None = None
    loss_in_model: bool | None = None
    clip: bool | None = None
    cudnn_benchmark: bool | None = None
    cudnn_v8: bool | None = None
    accumulation: Positive | None = None
    samples: Positive | None = None
    drop_last: bool | None = None
    workers: Count | None = None
    loader_ms_per_sample: Amount | None = None
    strategy: Literal["dp", "ddp", "zero1", "zero2", "fsdp"] | None = None
    """Under the last three, the optimizer's times are those of one rank's shard."""
    compile: Literal["yes", "cuda-graphs"] | None = None
    """The primitives are those of compiled code."""
    to_compile: Literal["yes", "cuda-graphs"] | None = None
    """The loop compiles the model, but the primitives are the eager ones. It is the default for `compile`."""
    bucket_mb: Amount | None = None
    bucket_view: bool | None = None
    find_unused: bool | None = None
    sync_batchnorm: bool | None = None
    unknown: tuple[Literal["workers", "shard group"], ...] = ()
    """Counts that a profile does not show. No answer that depends on one is given."""


class Trace(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, kw_only=True, eq=False):
    """One micro-batch in launch order. Traces compare by identity, which lets costs be cached per trace.

    Shapes, FLOPs and elements are those at `batch` and `input`. The primitives of `load` and `optimizer` are
    optional: without them, those phases are estimated from the input tensors and the parameters.
    """

    format: str
    version: int
    name: str
    origin: Literal["captured", "recorded", "imported", "family"]
    family: Family
    batch: Positive
    batch_known: bool = True
    """False when the source did not say: `batch` is then 1, standing for "as recorded"."""
    input: str | None = None
    """One sample, spelled as the scenario field: `3x224x224`, `seq:384` or a feature count."""
    largest_input_ratio: Annotated[float, Meta(ge=1, le=1e6)] = 1.0
    """If inputs varied, `input` is their mean, and memory is for one that is so many times its size."""
    precision: Precision | None = None
    """None for a plain fp32 model, which runs as PyTorch's defaults have it on the chosen GPU."""
    layout: Layout = "contiguous"
    gpu: str | None = None
    """The device that the times were measured on, as it names itself, or `cpu`."""
    world_size: Positive = 1
    shares_model: bool = False
    """Whether the ranks each ran a part of one model, so that the step holds for no other GPU count."""
    loop: Loop = Loop()
    measurements: tuple[Measurement, ...] = ()
    """Empty when nothing was timed; else by rising batch size, with one at `batch`."""
    modules: tuple[Module, ...] = ()
    """In registration order, as are `parameters` and `buffers`; the root has the path ''."""
    parameters: tuple[Parameter, ...] = ()
    buffers: tuple[Parameter, ...] = ()
    tensors: tuple[Tensor, ...] = ()
    primitives: tuple[Primitive, ...] = ()
    versions: dict[str, str] = {}
    warnings: tuple[str, ...] = ()
    """What was inferred or is missing; every prediction from this trace repeats them."""

    @property
    def parameter_count(self) -> int:
        return _parameter_count(self)

    def copies_of(self, path: str) -> int:
        """How many the module, parameter or layer at `path` stands for."""
        return math.prod(
            times for block, times in repeats_of(self).items() if f"{path}.".startswith(f"{block}.")
        )


@lru_cache(maxsize=256)
def _parameter_count(trace: Trace) -> int:
    return sum(
        (parameter.count or trace.tensors[parameter.tensor].elements) * trace.copies_of(parameter.name)
        for parameter in trace.parameters
    )


@lru_cache(maxsize=256)
def repeats_of(trace: Trace) -> dict[str, int]:
    """The blocks that stand for several, by path."""
    return {module.path: module.repeats for module in trace.modules if module.repeats > 1}
