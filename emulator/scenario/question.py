"""A scenario is one question. Each field has one name: as a flag, a column, a YAML key and a keyword."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, cast, get_args

from emulator.common import units
from emulator.common.errors import InputError
from emulator.costs.loader import DATASETS
from emulator.frameworks import CURRENT_TORCH, Framework, Version, framework_of
from emulator.hardware.calibration import Calibration
from emulator.models.decoders.spec import Attention, Kernels, Objective
from emulator.scenario import kinds
from emulator.scenario.versions import version_numbers
from emulator.strategies.distributed import Sharding
from emulator.strategies.fsdp import Prefetch
from emulator.strategies.job import Offload
from emulator.strategies.registry import STRATEGIES
from emulator.strategies.schedules import Schedule
from emulator.trace.schema import InputOn, Layout, Optimizer, Precision, Sync, Trace, ZeroGrad
from emulator.transforms.recipe import Compile, Recompute, Tuning

LANGUAGE, SHAPE, SPLIT = "Language models and fine-tuning", "A language model's shape", "Splitting the model"
WORKLOAD, LOOP, DISTRIBUTED, EPOCH = "Workload", "Training loop", "DDP and sharding", "Epoch and loader"
MACHINE, COST, BASELINE = "Machine", "Cost and failures", "Baseline: what you measured"


def _field(group: str, kind: kinds.Kind, description: str) -> Any:
    return dataclasses.field(default=None, metadata={"group": group, "kind": kind, "help": description})


@dataclass(frozen=True)
class Scenario:
    """None means the default. Build one from users' values with `make_scenario`, which checks them."""

    model: str | None = _field(
        WORKLOAD,
        kinds.NAME,
        "See `list models`. Also a config.json, torchvision:NAME, file.py:factory. [resnet18]",
    )
    trace: str | Trace | None = _field(
        WORKLOAD, kinds.file(Trace), "A trace of ours or a torch.profiler file."
    )
    params: int | None = _field(WORKLOAD, kinds.PARAMS, "Parameter count, such as 1.3B.")
    embedding_params: int | None = _field(
        WORKLOAD, kinds.count(0, 10**14), "How many of a family's are embeddings."
    )
    modules: int | None = _field(WORKLOAD, kinds.count(1, 20_000), "A family's nn.Module count.")
    input: str | None = _field(WORKLOAD, kinds.INPUT, "One sample: 3x224x224, seq:384 or a feature count.")
    media: str | None = _field(
        WORKLOAD,
        kinds.INPUT,
        "What goes with each sample: an image (3x448x448), a spectrogram, or a prompt (seq:77).",
    )
    precision: Precision | None = _field(WORKLOAD, kinds.PRECISION, "[the trace's, else PyTorch's default]")
    layout: Layout | None = _field(WORKLOAD, kinds.LAYOUT, "Memory format. [the trace's]")
    batch_per_gpu: int | None = _field(
        WORKLOAD, kinds.BATCH, "Samples per GPU and micro-batch. [the trace's]"
    )
    global_batch: int | None = _field(WORKLOAD, kinds.BATCH, "Samples per optimizer step, over all GPUs.")
    method: tuple[object, ...] | None = _field(
        WORKLOAD,
        kinds.METHODS,
        "A what-if (`list methods`), or file.py:Class. Repeatable.",
    )
    schedule: str | None = _field(WORKLOAD, kinds.file(str), "Per-layer what-ifs, as YAML.")
    torch_version: str | None = _field(
        WORKLOAD, kinds.VERSION, "2.8, 1.13, or 1 for any 1.x. [the trace's, else current]"
    )

    compile: Compile | None = _field(
        WORKLOAD, kinds.COMPILE, "torch.compile, alone or with CUDA graphs. [no]"
    )

    seq_len: int | None = _field(
        LANGUAGE,
        kinds.LENGTH,
        "Tokens per sample: --input seq:N. [2048, or a model's fewer positions]",
    )
    tokens: int | None = _field(LANGUAGE, kinds.count(1, 10**17), "The size of the job, such as 50M or 2T.")
    framework: str | None = _field(
        LANGUAGE, kinds.FRAMEWORK, "Whose habits to assume. [transformers, unless split]"
    )
    tuning: Tuning | None = _field(LANGUAGE, kinds.TUNING, "[full]")
    lora_rank: int | None = _field(LANGUAGE, kinds.RANK, "[16]")
    lora_targets: str | None = _field(LANGUAGE, kinds.TARGETS, "all, or some of: q k v o gate up down. [q v]")
    recompute: Recompute | None = _field(
        LANGUAGE, kinds.RECOMPUTE, "Activation checkpointing. [none; full under trl]"
    )
    offload: str | None = _field(
        LANGUAGE, kinds.OFFLOAD, "What lives in host memory; also optimizer+activations. [none]"
    )
    objective: Objective | None = _field(
        LANGUAGE, kinds.OBJECTIVE, "A DPO sample is a pair of sequences. [lm]"
    )
    document_len: int | None = _field(
        LANGUAGE,
        kinds.LENGTH,
        "The mean length of packed documents, where attention stops. [seq_len]",
    )
    attention: Attention | None = _field(LANGUAGE, kinds.ATTENTION, "[flash]")
    kernels: Kernels | None = _field(
        LANGUAGE, kinds.KERNELS, "Norms, rotations and activations. [the framework's]"
    )
    fused_loss: bool | None = _field(
        LANGUAGE, kinds.YES_NO, "The fp32 logits are never held whole. [no; yes under trl]"
    )
    padding: bool | None = _field(
        LANGUAGE, kinds.YES_NO, "Batches hold padding, so attention gets a mask. [no]"
    )

    layers: int | None = _field(SHAPE, kinds.count(1, 512), "These override a named model's.")
    hidden: int | None = _field(SHAPE, kinds.WIDTH, "The model's width.")
    heads: int | None = _field(SHAPE, kinds.WIDTH, "Query heads.")
    kv_heads: int | None = _field(SHAPE, kinds.WIDTH, "Key and value heads.")
    head_dim: int | None = _field(SHAPE, kinds.WIDTH, "One head's width.")
    ffn: int | None = _field(SHAPE, kinds.WIDTH, "The MLP's width, or one expert's.")
    vocab: int | None = _field(SHAPE, kinds.WIDTH, "The vocabulary's size.")
    tied: bool | None = _field(SHAPE, kinds.YES_NO, "The head shares the embedding's weight.")
    experts: int | None = _field(SHAPE, kinds.count(0, 10**5), "[dense]")
    top_k: int | None = _field(SHAPE, kinds.count(0, 10**5), "Experts per token.")
    mtp: int | None = _field(SHAPE, kinds.count(0, 8), "Depth of multi-token prediction. [0]")

    tp: int | None = _field(SPLIT, kinds.DEGREE, "Tensor-parallel degree. [1]")
    pp: int | None = _field(SPLIT, kinds.count(1, 128), "Pipeline ranks. [1]")
    cp: int | None = _field(SPLIT, kinds.DEGREE, "Context-parallel degree. [1]")
    ep: int | None = _field(SPLIT, kinds.DEGREE, "Expert-parallel degree, over a stage's GPUs. [1]")
    etp: int | None = _field(
        SPLIT, kinds.DEGREE, "Under ep, the ranks that each expert is divided among. [1]"
    )
    sequence_parallel: bool | None = _field(SPLIT, kinds.YES_NO, "[yes under torchtitan and megatron]")
    tp_overlap: bool | None = _field(
        SPLIT, kinds.YES_NO, "Tensor-parallel traffic runs beside its matmuls. [no]"
    )
    dispatcher: str | None = _field(
        SPLIT,
        kinds.choice("dispatcher", ("alltoall", "deepep")),
        "How tokens reach their experts. [the framework's]",
    )
    ep_overlap: bool | None = _field(
        SPLIT, kinds.YES_NO, "Expert traffic runs beside another micro-batch. [no]"
    )
    shared_overlap: bool | None = _field(
        SPLIT, kinds.YES_NO, "Expert traffic runs beside the shared expert. [no]"
    )
    pp_schedule: Schedule | None = _field(
        SPLIT, kinds.choice("pipeline schedule", get_args(Schedule)), "[1f1b]"
    )
    virtual_stages: int | None = _field(SPLIT, kinds.count(1, 64), "Stages per pipeline rank. [1]")
    expert_imbalance: float | None = _field(
        SPLIT,
        kinds.figure(units.parse_number, "FACTOR", 1, 100),
        "Tokens on the fullest expert rank, over the mean. [1.15]",
    )

    strategy: str | None = _field(
        LOOP, kinds.choice("strategy", STRATEGIES), "[dp; ddp on several nodes; fsdp for language models]"
    )
    optimizer: Optimizer | None = _field(LOOP, kinds.OPTIMIZER, "[the framework's; sgd for CNNs, else adam]")
    input_on: InputOn | None = _field(LOOP, kinds.INPUT_ON, "Where each batch starts. [host]")
    sync: Sync | None = _field(LOOP, kinds.SYNC, "When the host waits for the GPUs. [step]")
    zero_grad: ZeroGrad | None = _field(
        LOOP, kinds.ZERO_GRAD, "Gradients set to None, or zeroed in place. [none]"
    )
    accumulation: int | None = _field(LOOP, kinds.ACCUMULATION, "Micro-batches per step. [1]")
    loss_in_model: bool | None = _field(LOOP, kinds.YES_NO, "DataParallel gathers only a loss. [no]")
    clip: bool | None = _field(LOOP, kinds.YES_NO, "The gradients' norm is clipped. [the framework's]")
    cudnn_benchmark: bool | None = _field(LOOP, kinds.YES_NO, "torch.backends.cudnn.benchmark. [no]")
    cudnn_v8: bool | None = _field(LOOP, kinds.YES_NO, "No stands for TORCH_CUDNN_V8_API_DISABLED=1. [yes]")
    jitter: float | None = _field(
        LOOP,
        kinds.figure(units.parse_fraction, "SHARE", 0, 1),
        "Spread of compute time over GPUs and steps: 3%.",
    )
    slow_gpu: float | None = _field(
        LOOP,
        kinds.figure(units.parse_number, "FACTOR", 1, 1e3),
        "One GPU of several takes this much longer. [1]",
    )

    overlap: bool | None = _field(DISTRIBUTED, kinds.YES_NO, "Communicate during backward. [yes]")
    bucket_mb: float | None = _field(
        DISTRIBUTED,
        kinds.figure(units.parse_number, "MIB", 1e-6, 1e9),
        "bucket_cap_mb. [25, after a first of 1]",
    )
    bucket_view: bool | None = _field(DISTRIBUTED, kinds.YES_NO, "gradient_as_bucket_view. [no]")
    find_unused: bool | None = _field(
        DISTRIBUTED, kinds.YES_NO, "find_unused_parameters. [no; Trainer's own]"
    )
    sync_batchnorm: bool | None = _field(DISTRIBUTED, kinds.YES_NO, "SyncBatchNorm. [no]")
    backend: str | None = _field(
        DISTRIBUTED, kinds.choice("backend", ("nccl", "gloo")), "[nccl; gloo on CPUs, or as calibrated]"
    )
    sharding: Sharding | None = _field(
        DISTRIBUTED,
        kinds.choice("sharding", get_args(Sharding)),
        "FSDP over all GPUs, or inside each node. [full]",
    )
    prefetch: Prefetch | None = _field(
        DISTRIBUTED,
        kinds.choice("prefetch", get_args(Prefetch)),
        "When FSDP gathers a unit early. [backward]",
    )
    sync_each_batch: bool | None = _field(
        DISTRIBUTED, kinds.YES_NO, "FSDP reduces gradients after every micro-batch. [the framework's]"
    )
    fp8_param_gather: bool | None = _field(
        DISTRIBUTED, kinds.YES_NO, "Megatron keeps and gathers its linear weights in fp8. [no]"
    )
    mixed_precision: bool | None = _field(
        DISTRIBUTED, kinds.YES_NO, "FSDP keeps fp32 shards, and gathers and computes in 16 bits. [no]"
    )

    samples: int | None = _field(EPOCH, kinds.count(1, 10**15), "Samples per epoch.")
    dataset: str | None = _field(
        EPOCH, kinds.choice("data set", DATASETS, "NAME"), "[imagenette, for images]"
    )
    drop_last: bool | None = _field(EPOCH, kinds.YES_NO, "Skip the ragged last batch. [no]")
    epochs: int | None = _field(EPOCH, kinds.count(1, 10**6), "Epochs, for the total training time.")
    loader_ms_per_sample: float | None = _field(
        EPOCH, kinds.LOADER_MILLISECONDS, "One worker's time per sample. [the loader keeps up]"
    )
    workers: int | None = _field(EPOCH, kinds.WORKERS, "num_workers of each loader. [0]")
    prefetch_factor: int | None = _field(EPOCH, kinds.count(1, 64), "Batches queued per worker. [2]")
    cpu_cores: int | None = _field(EPOCH, kinds.count(1, 10**5), "CPU cores per host. [enough]")

    gpu: str | None = _field(MACHINE, kinds.GPU, "`list gpus`, nvidia-smi's name, or a YAML file. [a100]")
    gpus: int | None = _field(MACHINE, kinds.GPUS, "GPUs in all. [1]")
    link: str | None = _field(
        MACHINE,
        kinds.LINK,
        "`list links`, or 40GB/s+5us. [the GPU's usual]",
    )
    nodes: int | None = _field(
        MACHINE, kinds.GPUS, "NVLink domains: servers, or racks. [as few as hold the GPUs]"
    )
    gpus_per_node: int | str | None = _field(MACHINE, kinds.NODE_SIZES, "Or each node's count: 8+4.")
    network: str | None = _field(
        MACHINE, kinds.NETWORK, "Per node: eth-25g, ib-8x200g, ... [the GPU's usual]"
    )
    oversubscription: float | None = _field(
        MACHINE, kinds.OVERSUBSCRIPTION, "Of the fabric above the leaf switches: 2 for 2:1. [1]"
    )
    nodes_per_switch: int | None = _field(MACHINE, kinds.GPUS, "Nodes under each leaf switch. [1]")
    calibration: str | Calibration | None = _field(
        MACHINE, kinds.file(Calibration), "From `calibrate`. [presets]"
    )

    price: float | str | None = _field(COST, kinds.PRICE, "Of one GPU for an hour: 2.50 or '$2.50'.")
    mtbf: str | None = _field(COST, kinds.MTBF, "One GPU's mean time between failures: 5y. [not counted]")
    checkpoint_write: str | None = _field(
        COST, kinds.STORAGE_RATE, "The storage's rate for the whole job: 20GB/s."
    )
    restart: str | None = _field(
        COST, kinds.RESTART, "From a failure until the checkpoint is being read. [10min]"
    )

    baseline_ms: float | None = _field(
        BASELINE, kinds.STEP_OR_RATE, "One step, input copy included: 410, 1.9s/it, 2.4it/s."
    )
    baseline_epoch: float | None = _field(BASELINE, kinds.DURATION, "One epoch: 82s, 16min.")
    baseline_throughput: float | str | None = _field(
        BASELINE, kinds.THROUGHPUT, "Samples per second over all its GPUs, or 3200tokens/s."
    )
    baseline_gpus: int | None = _field(BASELINE, kinds.GPUS, "How many GPUs it ran on. [1]")
    baseline_setup: str | None = _field(
        BASELINE,
        kinds.SETUP,
        "How several GPUs were joined: 'strategy=ddp link=pcie4'. [as in the scenario]",
    )
    baseline_batch: int | None = _field(
        BASELINE, kinds.BATCH, "Its batch per GPU. This and the rest default to the scenario's."
    )
    baseline_gpu: str | None = _field(BASELINE, kinds.NAME, "")
    baseline_precision: Precision | None = _field(BASELINE, kinds.PRECISION, "")
    baseline_input: str | None = _field(BASELINE, kinds.INPUT, "")
    baseline_layout: Layout | None = _field(BASELINE, kinds.LAYOUT, "")
    baseline_optimizer: Optimizer | None = _field(BASELINE, kinds.OPTIMIZER, "")
    baseline_input_on: InputOn | None = _field(BASELINE, kinds.INPUT_ON, "")
    baseline_sync: Sync | None = _field(BASELINE, kinds.SYNC, "")
    baseline_zero_grad: ZeroGrad | None = _field(BASELINE, kinds.ZERO_GRAD, "")
    baseline_clip: bool | None = _field(BASELINE, kinds.YES_NO, "")
    baseline_accumulation: int | None = _field(BASELINE, kinds.ACCUMULATION, "")
    baseline_workers: int | None = _field(BASELINE, kinds.WORKERS, "")
    baseline_torch_version: str | None = _field(BASELINE, kinds.VERSION, "")
    baseline_compile: Compile | None = _field(BASELINE, kinds.COMPILE, "")
    baseline_framework: str | None = _field(BASELINE, kinds.FRAMEWORK, "")
    baseline_tuning: Tuning | None = _field(BASELINE, kinds.TUNING, "")
    baseline_lora_rank: int | None = _field(BASELINE, kinds.RANK, "")
    baseline_lora_targets: str | None = _field(BASELINE, kinds.TARGETS, "")
    baseline_recompute: Recompute | None = _field(BASELINE, kinds.RECOMPUTE, "")
    baseline_offload: str | None = _field(BASELINE, kinds.OFFLOAD, "")
    baseline_attention: Attention | None = _field(BASELINE, kinds.ATTENTION, "")
    baseline_kernels: Kernels | None = _field(BASELINE, kinds.KERNELS, "")
    baseline_fused_loss: bool | None = _field(BASELINE, kinds.YES_NO, "")

    def __post_init__(self) -> None:
        """A rate that was given as `baseline_ms` is kept as `baseline_throughput`, and `seq_len` as `input`."""
        if self.seq_len:
            if self.input not in (None, f"seq:{self.seq_len}"):
                raise InputError("give either this or --input: the two disagree.", "--seq-len")
            object.__setattr__(self, "input", f"seq:{self.seq_len}")
            object.__setattr__(self, "seq_len", None)
        if isinstance(rate := vars(self)["baseline_ms"], str):
            if self.baseline_throughput:
                raise InputError(
                    "give one baseline. Leave out this or --baseline-throughput.", "--baseline-ms"
                )
            object.__setattr__(self, "baseline_ms", None)
            object.__setattr__(self, "baseline_throughput", kinds.THROUGHPUT.parse(rate))

    @property
    def is_language(self) -> bool:
        """Whether a completed scenario is about a language model, which is the only kind that has a shape."""
        return self.layers is not None

    @property
    def torch(self) -> Version:
        return version_numbers(self.torch_version) if self.torch_version else CURRENT_TORCH

    @property
    def stack(self) -> Framework:
        """The record of its framework, as released beside its version of PyTorch."""
        return framework_of(self.framework, self.torch)

    @property
    def offloaded_state(self) -> Offload:
        """`offload`, apart from the activations."""
        return cast(Offload, (self.offload or "none").removesuffix("activations").rstrip("+") or "none")

    @property
    def offloads_activations(self) -> bool:
        return (self.offload or "").endswith("activations")

    @property
    def sequences(self) -> int:
        """In one sample."""
        return 2 if self.objective == "dpo" else 1

    @property
    def has_baseline(self) -> bool:
        return bool(self.baseline_ms or self.baseline_epoch or self.baseline_throughput)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def but(self, **changes: Any) -> Scenario:
        """A copy with other (already checked) values. What would contradict them gives way."""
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
        copy = Scenario(**{**vars(self), **dict.fromkeys(cleared), **changes})
        if self.has_baseline and not copy.has_baseline:
            return Scenario(**{k: v for k, v in vars(copy).items() if not k.startswith("baseline_")})
        return copy


FIELDS = {field.name: field for field in dataclasses.fields(Scenario)}
BASELINE_CONDITIONS = (
    *("gpu", "precision", "input", "layout"),
    *("optimizer", "input_on", "sync", "zero_grad", "clip", "accumulation", "workers"),
    *("torch_version", "compile", "framework", "tuning", "lora_rank", "lora_targets", "recompute", "offload"),
    *("attention", "kernels", "fused_loss"),
)
"""With the batch size: the fields that have a `baseline_` twin."""
SHAPE_FIELDS, SPLIT_FIELDS = (
    tuple(name for name, field in FIELDS.items() if field.metadata["group"] == group)
    for group in (SHAPE, SPLIT)
)
BASELINE_SETUP = (
    *SPLIT_FIELDS,
    *("strategy", "link", "network", "gpus_per_node", "oversubscription", "nodes_per_switch"),
    *("loss_in_model", "jitter", "slow_gpu"),
    *("cudnn_benchmark", "cudnn_v8"),
    *(name for name, field in FIELDS.items() if field.metadata["group"] == DISTRIBUTED),
)
"""The fields that matter to a baseline only if it ran on several GPUs. `baseline_setup` holds them."""
_ALTERNATIVES = (
    ("batch_per_gpu", "global_batch"),
    ("samples", "dataset", "tokens"),
    ("input", "seq_len"),
    ("nodes", "gpus_per_node"),
    ("model", "trace"),
    ("baseline_ms", "baseline_epoch", "baseline_throughput"),
)
_OTHER_WAYS = {
    name: tuple(other for other in names if other != name) for names in _ALTERNATIVES for name in names
}


def alternatives(name: str) -> tuple[str, ...]:
    """The fields that say the same thing another way."""
    return _OTHER_WAYS.get(name, ())
