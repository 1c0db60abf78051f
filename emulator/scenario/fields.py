"""A scenario is one question. Each field has one name: as a flag, a column, a YAML key and a keyword."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, cast

from emulator.common.errors import InputError
from emulator.frameworks import CURRENT_TORCH, Framework, Version, framework_of
from emulator.hardware.calibration import Calibration
from emulator.scenario import kinds
from emulator.trace.schema import InputOn, Layout, Optimizer, Precision, Sync, Trace, ZeroGrad

if TYPE_CHECKING:
    from emulator.models.decoders.spec import Attention, Kernels, Objective
    from emulator.strategies.distributed import Sharding
    from emulator.strategies.fsdp import Prefetch
    from emulator.strategies.job import Offload
    from emulator.strategies.schedules import Schedule
    from emulator.transforms.recipe import Compile, Recompute, Tuning

LANGUAGE, SHAPE, SPLIT = "Language models and fine-tuning", "A language model's shape", "Splitting the model"
WORKLOAD, LOOP, DISTRIBUTED, EPOCH = "Workload", "Training loop", "DDP and sharding", "Epoch and loader"
MACHINE, COST, BASELINE = "Machine", "Cost and failures", "Baseline: what you measured"
AnyScenario = TypeVar("AnyScenario", bound="Scenario")


@cache
def version_numbers(version: str) -> tuple[int, int]:
    major, _, minor = version.partition(".")
    return int(major), int(minor or 99)


def _in_group(group: str) -> Callable[..., Any]:
    """Gives the function that declares a field, by its kind and its help, under that heading of --help."""
    return lambda kind, text="": field(default=None, metadata={"group": group, "kind": kind, "help": text})


_work, _llm, _shape, _split, _loop = map(_in_group, (WORKLOAD, LANGUAGE, SHAPE, SPLIT, LOOP))
_ddp, _epoch, _machine, _cost, _baseline = map(_in_group, (DISTRIBUTED, EPOCH, MACHINE, COST, BASELINE))


@dataclass(frozen=True, init=False, repr=False, eq=False)  # for so many fields, generated methods are slow
class Scenario:
    """A field that is None takes its default. `parsing.make_scenario` makes one from users' values, and checks them."""

    model: str | None = _work(
        kinds.NAME, "See `list models`. Also a config.json, torchvision:NAME, file.py:factory. [resnet18]"
    )
    trace: str | Trace | None = _work(kinds.file(Trace), "A trace of ours or a torch.profiler file.")
    params: int | None = _work(kinds.PARAMS, "Parameter count, such as 1.3B.")
    embedding_params: int | None = _work(kinds.count(0, 10**14), "How many of a family's are embeddings.")
    modules: int | None = _work(kinds.count(1, 20_000), "A family's nn.Module count.")
    input: str | None = _work(kinds.INPUT, "One sample: 3x224x224, seq:384 or a feature count.")
    media: str | None = _work(
        kinds.INPUT, "What goes with each sample: an image (3x448x448), a spectrogram, or a prompt (seq:77)."
    )
    precision: Precision | None = _work(kinds.PRECISION, "[the trace's, else PyTorch's default]")
    layout: Layout | None = _work(kinds.LAYOUT, "Memory format. [the trace's]")
    batch_per_gpu: int | None = _work(kinds.BATCH, "Samples per GPU and micro-batch. [the trace's]")
    global_batch: int | None = _work(kinds.BATCH, "Samples per optimizer step, over all GPUs.")
    method: tuple[object, ...] | None = _work(
        kinds.METHODS, "A what-if (`list methods`), or file.py:Class. Repeatable."
    )
    schedule: str | None = _work(kinds.file(str), "Per-layer what-ifs, as YAML.")
    torch_version: str | None = _work(
        kinds.VERSION, "2.8, 1.13, or 1 for any 1.x. [the trace's, else current]"
    )
    compile: Compile | None = _work(kinds.COMPILE, "torch.compile, alone or with CUDA graphs. [no]")

    seq_len: int | None = _llm(
        kinds.LENGTH, "Tokens per sample: --input seq:N. [2048, or a model's fewer positions]"
    )
    tokens: int | None = _llm(kinds.count(1, 10**17), "The size of the job, such as 50M or 2T.")
    framework: str | None = _llm(kinds.FRAMEWORK, "Whose habits to assume. [transformers, unless split]")
    tuning: Tuning | None = _llm(kinds.TUNING, "[full]")
    lora_rank: int | None = _llm(kinds.RANK, "[16]")
    lora_targets: str | None = _llm(kinds.TARGETS, "all, or some of: q k v o gate up down. [q v]")
    lora_dropout: float | None = _llm(
        kinds.SHARE, "Of the adapters' inputs. Any share above 0 costs the same. [0]"
    )
    recompute: Recompute | None = _llm(kinds.RECOMPUTE, "Activation checkpointing. [none; full under trl]")
    offload: str | None = _llm(kinds.OFFLOAD, "What lives in host memory; also optimizer+activations. [none]")
    objective: Objective | None = _llm(kinds.OBJECTIVE, "A DPO sample is a pair of sequences. [lm]")
    document_len: int | None = _llm(
        kinds.LENGTH, "The mean length of packed documents, where attention stops. [seq_len]"
    )
    attention: Attention | None = _llm(kinds.ATTENTION, "[flash]")
    kernels: Kernels | None = _llm(kinds.KERNELS, "Norms, rotations and activations. [the framework's]")
    fused_loss: bool | None = _llm(kinds.YES_NO, "The fp32 logits are never held whole. [no; yes under trl]")
    padding: bool | None = _llm(kinds.YES_NO, "Batches hold padding, so attention gets a mask. [no]")

    layers: int | None = _shape(kinds.count(1, 512), "These override a named model's.")
    hidden: int | None = _shape(kinds.WIDTH, "The model's width.")
    heads: int | None = _shape(kinds.WIDTH, "Query heads.")
    kv_heads: int | None = _shape(kinds.WIDTH, "Key and value heads.")
    head_dim: int | None = _shape(kinds.WIDTH, "One head's width.")
    ffn: int | None = _shape(kinds.WIDTH, "The MLP's width, or one expert's.")
    vocab: int | None = _shape(kinds.WIDTH, "The vocabulary's size.")
    tied: bool | None = _shape(kinds.YES_NO, "The head shares the embedding's weight.")
    experts: int | None = _shape(kinds.count(0, 10**5), "[dense]")
    top_k: int | None = _shape(kinds.count(0, 10**5), "Experts per token.")
    mtp: int | None = _shape(kinds.count(0, 8), "Depth of multi-token prediction. [0]")

    tp: int | None = _split(kinds.DEGREE, "Tensor-parallel degree. [1]")
    pp: int | None = _split(kinds.count(1, 128), "Pipeline ranks. [1]")
    cp: int | None = _split(kinds.DEGREE, "Context-parallel degree. [1]")
    ep: int | None = _split(kinds.DEGREE, "Expert-parallel degree, over a stage's GPUs. [1]")
    etp: int | None = _split(kinds.DEGREE, "Under ep, the ranks that each expert is divided among. [1]")
    sequence_parallel: bool | None = _split(kinds.YES_NO, "[yes for decoders, under torchtitan and megatron]")
    tp_overlap: bool | None = _split(kinds.YES_NO, "Tensor-parallel traffic runs beside its matmuls. [no]")
    dispatcher: str | None = _split(kinds.DISPATCHER, "How tokens reach their experts. [the framework's]")
    ep_overlap: bool | None = _split(kinds.YES_NO, "Expert traffic runs beside another micro-batch. [no]")
    shared_overlap: bool | None = _split(kinds.YES_NO, "Expert traffic runs beside the shared expert. [no]")
    pp_schedule: Schedule | None = _split(kinds.PP_SCHEDULE, "[1f1b]")
    virtual_stages: int | None = _split(kinds.count(1, 64), "Stages per pipeline rank. [1]")
    expert_imbalance: float | None = _split(
        kinds.factor(100), "Tokens on the fullest expert rank, over the mean. [1.15]"
    )

    strategy: str | None = _loop(kinds.STRATEGY, "[dp; ddp on several nodes; fsdp for language models]")
    optimizer: Optimizer | None = _loop(kinds.OPTIMIZER, "[the framework's; sgd for CNNs, else adam]")
    input_on: InputOn | None = _loop(kinds.INPUT_ON, "Where each batch starts. [host]")
    sync: Sync | None = _loop(kinds.SYNC, "When the host waits for the GPUs. [step]")
    zero_grad: ZeroGrad | None = _loop(kinds.ZERO_GRAD, "Gradients set to None, or zeroed in place. [none]")
    accumulation: int | None = _loop(kinds.ACCUMULATION, "Micro-batches per step. [1]")
    loss_in_model: bool | None = _loop(kinds.YES_NO, "DataParallel gathers only a loss. [no]")
    clip: bool | None = _loop(kinds.YES_NO, "The gradients' norm is clipped. [the framework's]")
    cudnn_benchmark: bool | None = _loop(kinds.YES_NO, "torch.backends.cudnn.benchmark. [no]")
    cudnn_v8: bool | None = _loop(kinds.YES_NO, "No stands for TORCH_CUDNN_V8_API_DISABLED=1. [yes]")
    jitter: float | None = _loop(kinds.SHARE, "Spread of compute time over GPUs and steps: 3%.")
    slow_gpu: float | None = _loop(kinds.factor(1e3), "One GPU of several takes this much longer. [1]")

    overlap: bool | None = _ddp(kinds.YES_NO, "Communicate during backward. [yes]")
    bucket_mb: float | None = _ddp(kinds.MEBIBYTES, "bucket_cap_mb. [25, after a first of 1]")
    bucket_view: bool | None = _ddp(kinds.YES_NO, "gradient_as_bucket_view. [no]")
    find_unused: bool | None = _ddp(kinds.YES_NO, "find_unused_parameters. [no; Trainer's own]")
    sync_batchnorm: bool | None = _ddp(kinds.YES_NO, "SyncBatchNorm. [no]")
    backend: str | None = _ddp(kinds.BACKEND, "[nccl; gloo on CPUs, or as calibrated]")
    sharding: Sharding | None = _ddp(kinds.SHARDING, "FSDP over all GPUs, or inside each node. [full]")
    prefetch: Prefetch | None = _ddp(kinds.PREFETCH, "When FSDP gathers a unit early. [backward]")
    sync_each_batch: bool | None = _ddp(
        kinds.YES_NO, "FSDP reduces gradients after every micro-batch. [the framework's]"
    )
    fp8_param_gather: bool | None = _ddp(
        kinds.YES_NO, "Megatron keeps and gathers its linear weights in fp8. [no]"
    )
    mixed_precision: bool | None = _ddp(
        kinds.YES_NO, "FSDP keeps fp32 shards, and gathers and computes in 16 bits. [no]"
    )

    samples: int | None = _epoch(kinds.count(1, 10**15), "Samples per epoch.")
    dataset: str | None = _epoch(kinds.DATASET, "[imagenette, for images]")
    drop_last: bool | None = _epoch(kinds.YES_NO, "Skip the ragged last batch. [no]")
    epochs: int | None = _epoch(kinds.count(1, 10**6), "Epochs, for the total training time.")
    loader_ms_per_sample: float | None = _epoch(
        kinds.LOADER_MILLISECONDS, "One worker's time per sample. [the loader keeps up]"
    )
    workers: int | None = _epoch(kinds.WORKERS, "num_workers of each loader. [0]")
    prefetch_factor: int | None = _epoch(kinds.count(1, 64), "Batches queued per worker. [2]")
    cpu_cores: int | None = _epoch(kinds.count(1, 10**5), "CPU cores per host. [enough]")

    gpu: str | None = _machine(kinds.GPU, "`list gpus`, nvidia-smi's name, or a YAML file. [a100]")
    gpus: int | None = _machine(kinds.GPUS, "GPUs in all. [1]")
    link: str | None = _machine(kinds.LINK, "`list links`, or 40GB/s+5us. [the GPU's usual]")
    nodes: int | None = _machine(kinds.GPUS, "NVLink domains: servers, or racks. [as few as hold the GPUs]")
    gpus_per_node: int | str | None = _machine(kinds.NODE_SIZES, "Or each node's count: 8+4.")
    network: str | None = _machine(kinds.NETWORK, "Per node: eth-25g, ib-8x200g, ... [the GPU's usual]")
    oversubscription: float | None = _machine(
        kinds.OVERSUBSCRIPTION, "Of the fabric above the leaf switches: 2 for 2:1. [1]"
    )
    nodes_per_switch: int | None = _machine(kinds.GPUS, "Nodes under each leaf switch. [1]")
    calibration: str | Calibration | None = _machine(kinds.file(Calibration), "From `calibrate`. [presets]")

    price: float | str | None = _cost(kinds.PRICE, "Of one GPU for an hour: 2.50 or '$2.50'.")
    mtbf: str | None = _cost(kinds.MTBF, "One GPU's mean time between failures: 5y. [not counted]")
    checkpoint_write: str | None = _cost(kinds.STORAGE_RATE, "The storage's rate for the whole job: 20GB/s.")
    restart: str | None = _cost(kinds.RESTART, "From a failure until the checkpoint is being read. [10min]")

    baseline_ms: float | None = _baseline(
        kinds.STEP_OR_RATE, "One step, input copy included: 410, 1.9s/it, 2.4it/s."
    )
    baseline_epoch: float | None = _baseline(kinds.DURATION, "One epoch: 82s, 16min.")
    baseline_throughput: float | str | None = _baseline(
        kinds.THROUGHPUT, "Samples per second over all its GPUs, or 3200tokens/s."
    )
    baseline_gpus: int | None = _baseline(kinds.GPUS, "How many GPUs it ran on. [1]")
    baseline_setup: str | None = _baseline(
        kinds.SETUP, "How several GPUs were joined: 'strategy=ddp link=pcie4'. [as in the scenario]"
    )
    baseline_batch: int | None = _baseline(
        kinds.BATCH, "Its batch per GPU. This and the rest default to the scenario's."
    )
    baseline_gpu: str | None = _baseline(kinds.NAME)
    baseline_precision: Precision | None = _baseline(kinds.PRECISION)
    baseline_input: str | None = _baseline(kinds.INPUT)
    baseline_layout: Layout | None = _baseline(kinds.LAYOUT)
    baseline_optimizer: Optimizer | None = _baseline(kinds.OPTIMIZER)
    baseline_input_on: InputOn | None = _baseline(kinds.INPUT_ON)
    baseline_sync: Sync | None = _baseline(kinds.SYNC)
    baseline_zero_grad: ZeroGrad | None = _baseline(kinds.ZERO_GRAD)
    baseline_clip: bool | None = _baseline(kinds.YES_NO)
    baseline_accumulation: int | None = _baseline(kinds.ACCUMULATION)
    baseline_workers: int | None = _baseline(kinds.WORKERS)
    baseline_torch_version: str | None = _baseline(kinds.VERSION)
    baseline_compile: Compile | None = _baseline(kinds.COMPILE)
    baseline_framework: str | None = _baseline(kinds.FRAMEWORK)
    baseline_tuning: Tuning | None = _baseline(kinds.TUNING)
    baseline_lora_rank: int | None = _baseline(kinds.RANK)
    baseline_lora_targets: str | None = _baseline(kinds.TARGETS)
    baseline_lora_dropout: float | None = _baseline(kinds.SHARE)
    baseline_recompute: Recompute | None = _baseline(kinds.RECOMPUTE)
    baseline_offload: str | None = _baseline(kinds.OFFLOAD)
    baseline_attention: Attention | None = _baseline(kinds.ATTENTION)
    baseline_kernels: Kernels | None = _baseline(kinds.KERNELS)
    baseline_fused_loss: bool | None = _baseline(kinds.YES_NO)

    def __init__(self, **values: Any) -> None:
        """A rate that is given as `baseline_ms` is kept as `baseline_throughput`, and `seq_len` as `input`."""
        if unknown := values.keys() - self.__dataclass_fields__.keys():
            raise TypeError(f"a scenario has no field {min(unknown)!r}")
        if length := values.get("seq_len"):
            if values.get("input") not in (None, f"seq:{length}"):
                raise InputError("give either this or --input: the two disagree.", "--seq-len")
            values |= {"input": f"seq:{length}", "seq_len": None}
        if isinstance(rate := values.get("baseline_ms"), str):
            if values.get("baseline_throughput"):
                raise InputError(
                    "give one baseline. Leave out this or --baseline-throughput.", "--baseline-ms"
                )
            values |= {"baseline_ms": None, "baseline_throughput": kinds.THROUGHPUT.parse(rate)}
        object.__setattr__(self, "__dict__", _EMPTY | values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scenario) and self.given() == other.given()

    def __hash__(self) -> int:
        return hash(tuple(self.given().items()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{self.given()})"

    @property
    def torch(self) -> Version:
        return version_numbers(self.torch_version) if self.torch_version else CURRENT_TORCH

    @property
    def framework_spec(self) -> Framework:
        """The record of its framework, as released beside its version of PyTorch."""
        return framework_of(self.framework, self.torch)

    @property
    def replica_gpus(self) -> int:
        """The GPUs that hold one copy of the model."""
        return (self.tp or 1) * (self.pp or 1) * (self.cp or 1)

    @property
    def is_split(self) -> bool:
        return self.replica_gpus * (self.ep or 1) > 1

    @property
    def offloaded_state(self) -> Offload:
        """This is `offload` without the activations."""
        return cast("Offload", (self.offload or "none").removesuffix("activations").rstrip("+") or "none")

    @property
    def offloads_activations(self) -> bool:
        return (self.offload or "").endswith("activations")

    @property
    def has_baseline(self) -> bool:
        return bool(self.baseline_ms or self.baseline_epoch or self.baseline_throughput)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and name in FIELDS}

    def updated(self: AnyScenario, **changes: Any) -> AnyScenario:
        """Gives a copy with exactly these changes. `dataclasses.replace` would take ten times as long."""
        copy = object.__new__(type(self))
        object.__setattr__(copy, "__dict__", vars(self) | changes)
        return copy

    def but(self, **changes: Any) -> Scenario:
        """Gives a copy with these checked values, and without the fields that would contradict them.

        For example, a new `global_batch` clears `batch_per_gpu`. `updated` clears nothing.
        """
        given = {name for name, value in changes.items() if value is not None}
        cleared = {other for name in given for other in alternatives(name)}
        if self.batch_per_gpu and self.global_batch:  # together they give the accumulation, which can follow
            cleared -= {"batch_per_gpu", "global_batch"}
        if "gpus" in given:
            if isinstance(self.gpus_per_node, str):
                cleared.add("gpus_per_node")
            elif self.gpus_per_node:
                cleared.add("nodes")
        elif isinstance(changes.get("gpus_per_node"), str):
            cleared.add("gpus")
        elif self.gpus is None and not isinstance(self.gpus_per_node, str):
            cleared -= {"nodes", "gpus_per_node"}  # without a total, it takes both to say what it is
        elif "nodes" in given and isinstance(self.gpus_per_node, str):
            changes = {"gpus": sum(map(int, self.gpus_per_node.split("+"))), **changes}
        copy = Scenario(**self.given() | dict.fromkeys(cleared) | changes)
        if self.has_baseline and not copy.has_baseline:
            return copy.updated(**dict.fromkeys(BASELINE_FIELDS))
        return copy


FIELDS = {declared.name: declared for declared in fields(Scenario)}
_EMPTY = dict.fromkeys(FIELDS)
SHAPE_FIELDS, SPLIT_FIELDS, _DISTRIBUTED_FIELDS, BASELINE_FIELDS = (
    tuple(name for name in FIELDS if FIELDS[name].metadata["group"] == group)
    for group in (SHAPE, SPLIT, DISTRIBUTED, BASELINE)
)
BASELINE_CONDITIONS = tuple(
    name.removeprefix("baseline_") for name in BASELINE_FIELDS if not FIELDS[name].metadata["help"]
)
"""These fields, and the batch size, have a `baseline_` twin. The twins are those declared without a help text."""
BASELINE_SETUP = (
    *SPLIT_FIELDS,
    *("strategy", "link", "network", "gpus_per_node", "oversubscription", "nodes_per_switch"),
    *("loss_in_model", "jitter", "slow_gpu", "cudnn_benchmark", "cudnn_v8"),
    *_DISTRIBUTED_FIELDS,
)
"""The fields that matter to a baseline only if it ran on several GPUs. `baseline_setup` holds them."""
PINNED_BY = {name: f"baseline_{name}" for name in BASELINE_CONDITIONS}
"""For each field, the one that says what the baseline was measured with."""
PINNED_BY |= dict.fromkeys(("batch_per_gpu", "global_batch"), "baseline_batch")
PINNED_BY |= {"mixed_precision": "baseline_precision", "seq_len": "baseline_input"}
BASELINE_TIMES = ("baseline_ms", "baseline_epoch", "baseline_throughput")
_ALTERNATIVES = (
    ("batch_per_gpu", "global_batch"),
    ("samples", "dataset", "tokens"),
    ("input", "seq_len"),
    ("nodes", "gpus_per_node"),
    ("model", "trace"),
    BASELINE_TIMES,
)


def alternatives(name: str) -> tuple[str, ...]:
    """Lists the fields that say the same thing another way."""
    return tuple(other for names in _ALTERNATIVES if name in names for other in names if other != name)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
