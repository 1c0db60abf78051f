"""A scenario is one question. Each field has one name: as a flag, a column, a YAML key and a keyword."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from emulator.common import units
from emulator.common.errors import InputError, unknown_name
from emulator.common.text import choose, fold
from emulator.common.vocabulary import respell_link
from emulator.costs.loader import DATASETS
from emulator.hardware.calibration import Calibration
from emulator.hardware.names import MAX_GPUS, check_link, check_network
from emulator.models.decoders.spec import Attention, Kernels
from emulator.scenario.mistakes import parse_value, term_advice
from emulator.scenario.pace import parse_pace
from emulator.scenario.versions import parse_version
from emulator.strategies.distributed import Sharding
from emulator.strategies.fsdp import Prefetch
from emulator.strategies.job import Offload
from emulator.strategies.registry import STRATEGIES
from emulator.strategies.schedules import Schedule
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Framework, InputOn, Layout, Optimizer, Precision, Sync, Trace, ZeroGrad
from emulator.transforms.recipe import Compile, Recompute, Tuning

MAX_ACCUMULATION = 65_536
_SYNONYMS = {
    **{"float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float64": "fp64"},
    **{"dataparallel": "dp", "distributeddataparallel": "ddp", "zero3": "fsdp"},
    **{"adamw": "adam", "nchw": "contiguous", "nhwc": "channels-last"},
}


@dataclass(frozen=True)
class Kind:
    """How a field's values are read, and how --help shows them."""

    parse: Callable[[Any], Any]
    metavar: str


def _count(low: int, high: int) -> Kind:
    def parse(value: object) -> int:
        number = units.parse_count(value)
        if not low <= number <= high:
            raise InputError(f"{number:,} is out of range. Give a number from {low:,} to {high:,}.")
        return number

    return Kind(parse, "N")


def _figure(read: Callable[[object], float], metavar: str, low: float, high: float) -> Kind:
    def parse(value: object) -> float:
        number = read(value)
        if not low <= number <= high:
            raise InputError(f"{number:g} is out of range. Give a figure from {low:g} to {high:g}.")
        return number

    return Kind(parse, metavar)


def _choice(noun: str, choices: Iterable[str], metavar: str | None = None) -> Kind:
    names = tuple(choices)

    def parse(value: object) -> str:
        synonym = _SYNONYMS.get(fold(value).removeprefix("torch."))
        return synonym if synonym and synonym in names else choose(noun, value, names)

    return Kind(parse, metavar or "|".join(names))


def _file(holds: type) -> Kind:
    def parse(value: object) -> object:
        return value if isinstance(value, holds) else os.path.expanduser(str(value).strip())

    return Kind(parse, "FILE")


def _milliseconds(value: object) -> float:
    text = str(value).strip()
    return units.parse_seconds(text) * 1e3 if text[-1:].isalpha() else units.parse_number(text)


def _step_milliseconds(value: object) -> float:
    pace = parse_pace(value)
    if pace and pace.per != "step":
        raise InputError(
            f"takes the time of a step, not {pace.per}s a second. Write it like 410ms or 2.4 it/s."
        )
    return pace.seconds * 1e3 if pace else _milliseconds(value)


def _step_or_rate(value: object) -> float | str:
    """Milliseconds, or a rate that waits for the batch size: see `Scenario.__post_init__`."""
    pace = parse_pace(value)
    return str(pace) if pace and pace.per != "step" else float(MILLISECONDS.parse(value))


def _throughput(value: object) -> float | str:
    """Samples a second as a number, and any other rate with its unit."""
    pace = parse_pace(value)
    return (
        str(pace)
        if pace and pace.per != "sample"
        else float(_RATE.parse(1 / pace.seconds if pace else value))
    )


def parse_setup(text: object) -> dict[str, Any]:
    """The fields in a `baseline_setup`. An empty value stands for the default."""
    setup = {}
    for pair in re.split(r"\s+(?=[\w-]+=)", str(text).strip()):
        key, equals, value = pair.partition("=")
        if not equals or field_name(key) not in BASELINE_SETUP:
            raise InputError(f"takes FIELD=VALUE for {', '.join(BASELINE_SETUP)}. Write it like link=pcie4.")
        setup[field_name(key)] = parse_field(field_name(key), value)
    return setup


def setup_text(setup: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={'' if value is None else value}" for name, value in setup.items())


def _node_sizes(value: object) -> int | str:
    """One count for every node, or each node's own: `8+4`."""
    sizes = [_GPUS.parse(each) for each in str(value).split("+")]
    return sizes[0] if len(sizes) == 1 else "+".join(map(str, sizes))


def _gpu_name(value: object) -> str:
    name = " ".join(str(value).split())
    if name.isdigit() and len(name) < 3:
        raise InputError(f"takes a GPU's name, like a100. For a count, use gpus (--gpus {name}).")
    return name


def _shape(value: object) -> str:
    return str(parse_input("x".join(map(str, value)) if isinstance(value, list | tuple) else value))


def _compilation(value: object) -> str:
    if fold(value) in ("true", "false", "1", "0", "on", "off"):  # YAML reads `yes` as true
        return "yes" if units.parse_yes_no(value) else "no"
    return choose("kind of compilation", value, get_args(Compile))


def _targets(value: object) -> str:
    """In their usual order. PEFT's `q_proj` and `all-linear` will do too."""
    words = re.split(
        r"[\s,+]+", " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
    )
    names = ("all", "q", "k", "v", "o", "gate", "up", "down")
    given = {choose("LoRA target", re.sub(r"_proj$|[-_]linear$", "", each), names) for each in words}
    return "all" if "all" in given else " ".join(each for each in names if each in given)


def _methods(value: object) -> tuple[object, ...] | None:
    items = value if isinstance(value, list | tuple) else [value]
    parts = (part for each in items for part in (_method_specs(each) if isinstance(each, str) else [each]))
    return tuple(each for each in parts if not (isinstance(each, str) and fold(each) == "none")) or None


def _method_specs(text: str) -> list[str]:
    """Spaces separate methods, except around punctuation and in the path of a file that exists."""
    if ".py" in text and os.path.isfile(os.path.expanduser(text.strip().partition(".py")[0] + ".py")):
        return [os.path.expanduser(text.strip())]
    return re.sub(r" ?([:,=]) ?", r"\1", " ".join(text.split())).split()


MILLISECONDS = _figure(_step_milliseconds, "MS", 1e-3, 1e9)
_RATE = _figure(units.parse_number, "RATE", 1e-6, 1e12)
DURATION = _figure(
    lambda value: units.parse_seconds(value, "s" if isinstance(value, int | float) else None),
    "TIME",
    1e-6,
    1e10,
)
_NAME = Kind(lambda value: " ".join(str(value).split()), "NAME")
_YES_NO = Kind(units.parse_yes_no, "yes|no")
_INPUT = Kind(_shape, "SHAPE")
_GPUS, _BATCH, _PARAMS = _count(1, MAX_GPUS), _count(1, 10**10), _count(1, 10**14)
_PRECISION = _choice("precision", get_args(Precision))
_LAYOUT = _choice("layout", get_args(Layout))
_OPTIMIZER = _choice("optimizer", get_args(Optimizer))
_INPUT_ON = _choice("place for the input", get_args(InputOn))
_SYNC = _choice("kind of sync", get_args(Sync))
_ZERO_GRAD = _choice("kind of zero_grad", get_args(ZeroGrad))
_ACCUMULATION, _WORKERS = _count(1, MAX_ACCUMULATION), _count(0, 1024)

_COMPILE = Kind(_compilation, "|".join(get_args(Compile)))
_FRAMEWORK, _TUNING = _choice("framework", get_args(Framework)), _choice("tuning", get_args(Tuning))
_RECOMPUTE, _OFFLOAD = _choice("recomputation", get_args(Recompute)), _choice("offload", get_args(Offload))
_ATTENTION, _KERNELS = (
    _choice("attention", get_args(Attention)),
    _choice("kind of kernels", get_args(Kernels)),
)
_RANK, _WIDTH, _DEGREE, _TARGETS = _count(1, 8192), _count(1, 10**7), _count(1, 4096), Kind(_targets, "NAMES")

LANGUAGE, SHAPE, SPLIT = "Language models and fine-tuning", "A language model's shape", "Splitting the model"
WORKLOAD, LOOP, DISTRIBUTED, EPOCH = "Workload", "Training loop", "DDP and sharding", "Epoch and loader"
MACHINE, BASELINE = "Machine", "Baseline: what you measured"


def _field(group: str, kind: Kind, description: str) -> Any:
    return dataclasses.field(default=None, metadata={"group": group, "kind": kind, "help": description})


@dataclass(frozen=True)
class Scenario:
    """None means the default. Build one from users' values with `make_scenario`, which checks them."""

    model: str | None = _field(
        WORKLOAD, _NAME, "A name from `list models`, a Hugging Face config.json, or a family. [resnet18]"
    )
    trace: str | Trace | None = _field(WORKLOAD, _file(Trace), "A trace of ours or a torch.profiler file.")
    params: int | None = _field(WORKLOAD, _PARAMS, "Parameter count, such as 1.3B.")
    embedding_params: int | None = _field(
        WORKLOAD, _count(0, 10**14), "How many of a family's are embeddings."
    )
    modules: int | None = _field(WORKLOAD, _count(1, 20_000), "A family's nn.Module count.")
    input: str | None = _field(WORKLOAD, _INPUT, "One sample: 3x224x224, seq:384 or a feature count.")
    precision: Precision | None = _field(WORKLOAD, _PRECISION, "[the trace's, else PyTorch's default]")
    layout: Layout | None = _field(WORKLOAD, _LAYOUT, "Memory format. [the trace's]")
    batch_per_gpu: int | None = _field(WORKLOAD, _BATCH, "Samples per GPU and micro-batch. [the trace's]")
    global_batch: int | None = _field(WORKLOAD, _BATCH, "Samples per optimizer step, over all GPUs.")
    method: tuple[object, ...] | None = _field(
        WORKLOAD,
        Kind(_methods, "NAME[:K=V,...]"),
        "A what-if (`list methods`), or file.py:Class. Repeatable.",
    )
    schedule: str | None = _field(WORKLOAD, _file(str), "Per-layer what-ifs, as YAML.")
    torch_version: str | None = _field(
        WORKLOAD, Kind(parse_version, "VERSION"), "2.8, 1.13, or 1 for any 1.x. [the trace's, else current]"
    )

    compile: Compile | None = _field(WORKLOAD, _COMPILE, "torch.compile, alone or with CUDA graphs. [no]")

    seq_len: int | None = _field(LANGUAGE, _count(1, 10**7), "Tokens per sample: --input seq:N. [2048]")
    tokens: int | None = _field(LANGUAGE, _count(1, 10**17), "The size of the job, such as 50M or 2T.")
    framework: Framework | None = _field(
        LANGUAGE, _FRAMEWORK, "Whose habits to assume. [transformers, unless split]"
    )
    tuning: Tuning | None = _field(LANGUAGE, _TUNING, "[full]")
    lora_rank: int | None = _field(LANGUAGE, _RANK, "[16]")
    lora_targets: str | None = _field(LANGUAGE, _TARGETS, "all, or some of: q k v o gate up down. [q v]")
    recompute: Recompute | None = _field(LANGUAGE, _RECOMPUTE, "Activation checkpointing. [none]")
    offload: Offload | None = _field(LANGUAGE, _OFFLOAD, "What lives in host memory. [none]")
    attention: Attention | None = _field(LANGUAGE, _ATTENTION, "[flash]")
    kernels: Kernels | None = _field(
        LANGUAGE, _KERNELS, "Norms, rotations and activations. [the framework's]"
    )
    fused_loss: bool | None = _field(LANGUAGE, _YES_NO, "The fp32 logits are never held whole. [no]")

    layers: int | None = _field(SHAPE, _count(1, 512), "These override a named model's.")
    hidden: int | None = _field(SHAPE, _WIDTH, "The model's width.")
    heads: int | None = _field(SHAPE, _WIDTH, "Query heads.")
    kv_heads: int | None = _field(SHAPE, _WIDTH, "Key and value heads.")
    head_dim: int | None = _field(SHAPE, _WIDTH, "One head's width.")
    ffn: int | None = _field(SHAPE, _WIDTH, "The MLP's width, or one expert's.")
    vocab: int | None = _field(SHAPE, _WIDTH, "The vocabulary's size.")
    tied: bool | None = _field(SHAPE, _YES_NO, "The head shares the embedding's weight.")
    experts: int | None = _field(SHAPE, _count(0, 10**5), "[dense]")
    top_k: int | None = _field(SHAPE, _count(0, 10**5), "Experts per token.")

    tp: int | None = _field(SPLIT, _DEGREE, "Tensor-parallel degree. [1]")
    pp: int | None = _field(SPLIT, _count(1, 128), "Pipeline ranks. [1]")
    cp: int | None = _field(SPLIT, _DEGREE, "Context-parallel degree. [1]")
    ep: int | None = _field(SPLIT, _DEGREE, "Expert-parallel degree, over a stage's GPUs. [1]")
    sequence_parallel: bool | None = _field(SPLIT, _YES_NO, "[yes, except under transformers]")
    tp_overlap: bool | None = _field(SPLIT, _YES_NO, "Tensor-parallel traffic runs beside its matmuls. [no]")
    pp_schedule: Schedule | None = _field(SPLIT, _choice("pipeline schedule", get_args(Schedule)), "[1f1b]")
    virtual_stages: int | None = _field(SPLIT, _count(1, 64), "Stages per pipeline rank. [1]")
    expert_imbalance: float | None = _field(
        SPLIT,
        _figure(units.parse_number, "FACTOR", 1, 100),
        "Tokens on the fullest expert rank, over the mean. [1.15]",
    )

    strategy: str | None = _field(
        LOOP, _choice("strategy", STRATEGIES), "[dp; ddp on several nodes; fsdp for language models]"
    )
    optimizer: Optimizer | None = _field(LOOP, _OPTIMIZER, "[sgd for CNNs, else adam]")
    input_on: InputOn | None = _field(LOOP, _INPUT_ON, "Where each batch starts. [host]")
    sync: Sync | None = _field(LOOP, _SYNC, "When the host waits for the GPUs. [step]")
    zero_grad: ZeroGrad | None = _field(LOOP, _ZERO_GRAD, "Gradients set to None, or zeroed in place. [none]")
    accumulation: int | None = _field(LOOP, _ACCUMULATION, "Micro-batches per step. [1]")
    loss_in_model: bool | None = _field(LOOP, _YES_NO, "DataParallel gathers only a loss. [no]")
    jitter: float | None = _field(
        LOOP, _figure(units.parse_fraction, "SHARE", 0, 1), "Spread of compute time over GPUs and steps: 3%."
    )
    slow_gpu: float | None = _field(
        LOOP, _figure(units.parse_number, "FACTOR", 1, 1e3), "One GPU of several takes this much longer. [1]"
    )

    overlap: bool | None = _field(DISTRIBUTED, _YES_NO, "Communicate during backward. [yes]")
    bucket_mb: float | None = _field(
        DISTRIBUTED, _figure(units.parse_number, "MIB", 1e-6, 1e9), "bucket_cap_mb. [25, after a first of 1]"
    )
    bucket_view: bool | None = _field(DISTRIBUTED, _YES_NO, "gradient_as_bucket_view. [no]")
    find_unused: bool | None = _field(DISTRIBUTED, _YES_NO, "find_unused_parameters. [no]")
    sync_batchnorm: bool | None = _field(DISTRIBUTED, _YES_NO, "SyncBatchNorm. [no]")
    backend: str | None = _field(DISTRIBUTED, _choice("backend", ("nccl", "gloo")), "[nccl; gloo on CPUs]")
    sharding: Sharding | None = _field(
        DISTRIBUTED,
        _choice("sharding", get_args(Sharding)),
        "FSDP over all GPUs, or inside each node. [full]",
    )
    prefetch: Prefetch | None = _field(
        DISTRIBUTED, _choice("prefetch", get_args(Prefetch)), "When FSDP gathers a unit early. [backward]"
    )
    mixed_precision: bool | None = _field(
        DISTRIBUTED, _YES_NO, "FSDP keeps fp32 shards, and gathers and computes in 16 bits. [no]"
    )

    samples: int | None = _field(EPOCH, _count(1, 10**15), "Samples per epoch.")
    dataset: str | None = _field(EPOCH, _choice("data set", DATASETS, "NAME"), "[imagenette, for images]")
    drop_last: bool | None = _field(EPOCH, _YES_NO, "Skip the ragged last batch. [no]")
    epochs: int | None = _field(EPOCH, _count(1, 10**6), "Epochs, for the total training time.")
    loader_ms_per_sample: float | None = _field(
        EPOCH, _figure(_milliseconds, "MS", 0, 1e7), "One worker's time per sample. [the loader keeps up]"
    )
    workers: int | None = _field(EPOCH, _WORKERS, "num_workers of each loader. [0]")
    prefetch_factor: int | None = _field(EPOCH, _count(1, 64), "Batches queued per worker. [2]")
    cpu_cores: int | None = _field(EPOCH, _count(1, 10**5), "CPU cores per node. [enough]")

    gpu: str | None = _field(
        MACHINE, Kind(_gpu_name, "NAME"), "`list gpus`, nvidia-smi's name, or a YAML file. [a100]"
    )
    gpus: int | None = _field(MACHINE, _GPUS, "GPUs in all. [1]")
    link: str | None = _field(
        MACHINE,
        Kind(lambda value: check_link(respell_link(str(value))), "NAME"),
        "`list links`, or 40GB/s+5us. [the GPU's usual]",
    )
    nodes: int | None = _field(MACHINE, _GPUS, "[1]")
    gpus_per_node: int | str | None = _field(MACHINE, Kind(_node_sizes, "N"), "Or each node's count: 8+4.")
    network: str | None = _field(
        MACHINE, Kind(lambda value: check_network(str(value)), "NAME"), "Per node: eth-25g, ib-8x200g, ..."
    )
    calibration: str | Calibration | None = _field(MACHINE, _file(Calibration), "From `calibrate`. [presets]")

    baseline_ms: float | None = _field(
        BASELINE, Kind(_step_or_rate, "MS"), "One step, input copy included: 410, 1.9s/it, 2.4it/s."
    )
    baseline_epoch: float | None = _field(BASELINE, DURATION, "One epoch: 82s, 16min.")
    baseline_throughput: float | str | None = _field(
        BASELINE, Kind(_throughput, "RATE"), "Samples per second over all its GPUs, or 3200tokens/s."
    )
    baseline_gpus: int | None = _field(BASELINE, _GPUS, "How many GPUs it ran on. [1]")
    baseline_setup: str | None = _field(
        BASELINE,
        Kind(lambda value: setup_text(parse_setup(value)), "FIELD=VALUE"),
        "How several GPUs were joined: 'strategy=ddp link=pcie4'. [as in the scenario]",
    )
    baseline_batch: int | None = _field(
        BASELINE, _BATCH, "Its batch per GPU. This and the rest default to the scenario's."
    )
    baseline_gpu: str | None = _field(BASELINE, _NAME, "")
    baseline_precision: Precision | None = _field(BASELINE, _PRECISION, "")
    baseline_input: str | None = _field(BASELINE, _INPUT, "")
    baseline_layout: Layout | None = _field(BASELINE, _LAYOUT, "")
    baseline_optimizer: Optimizer | None = _field(BASELINE, _OPTIMIZER, "")
    baseline_input_on: InputOn | None = _field(BASELINE, _INPUT_ON, "")
    baseline_sync: Sync | None = _field(BASELINE, _SYNC, "")
    baseline_zero_grad: ZeroGrad | None = _field(BASELINE, _ZERO_GRAD, "")
    baseline_accumulation: int | None = _field(BASELINE, _ACCUMULATION, "")
    baseline_workers: int | None = _field(BASELINE, _WORKERS, "")
    baseline_torch_version: str | None = _field(BASELINE, Kind(parse_version, "VERSION"), "")
    baseline_compile: Compile | None = _field(BASELINE, _COMPILE, "")
    baseline_framework: Framework | None = _field(BASELINE, _FRAMEWORK, "")
    baseline_tuning: Tuning | None = _field(BASELINE, _TUNING, "")
    baseline_lora_rank: int | None = _field(BASELINE, _RANK, "")
    baseline_lora_targets: str | None = _field(BASELINE, _TARGETS, "")
    baseline_recompute: Recompute | None = _field(BASELINE, _RECOMPUTE, "")
    baseline_offload: Offload | None = _field(BASELINE, _OFFLOAD, "")
    baseline_attention: Attention | None = _field(BASELINE, _ATTENTION, "")
    baseline_kernels: Kernels | None = _field(BASELINE, _KERNELS, "")
    baseline_fused_loss: bool | None = _field(BASELINE, _YES_NO, "")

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
            object.__setattr__(self, "baseline_throughput", _throughput(rate))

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


FIELDS = {each.name: each for each in dataclasses.fields(Scenario)}
BASELINE_CONDITIONS = (
    *("gpu", "precision", "input", "layout"),
    *("optimizer", "input_on", "sync", "zero_grad", "accumulation", "workers"),
    *("torch_version", "compile", "framework", "tuning", "lora_rank", "lora_targets", "recompute", "offload"),
    *("attention", "kernels", "fused_loss"),
)
"""With the batch size: the fields that have a `baseline_` twin."""
SHAPE_FIELDS, SPLIT_FIELDS = (
    tuple(name for name, each in FIELDS.items() if each.metadata["group"] == group)
    for group in (SHAPE, SPLIT)
)
BASELINE_SETUP = (
    *SPLIT_FIELDS,
    *("strategy", "link", "network", "gpus_per_node", "loss_in_model", "jitter", "slow_gpu"),
    *(name for name, each in FIELDS.items() if each.metadata["group"] == DISTRIBUTED),
)
"""The fields that matter to a baseline only if it ran on several GPUs. `baseline_setup` holds them."""
_BY_FOLD = {fold(name): name for name in FIELDS}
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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_field(name: str) -> bool:
    return fold(name) in _BY_FOLD


def field_name(name: str, others: Iterable[str] = ()) -> str:
    """The field that `name` spells. `others` are further valid names to offer."""
    if fold(name) in ("batchsize", "batch"):
        raise InputError(
            "a batch size is ambiguous on several GPUs. Use batch_per_gpu (--batch-per-gpu) "
            "or global_batch (--global-batch)."
        )
    if not is_field(name):
        if advice := term_advice(name, FIELDS):
            raise InputError(f"unknown field {name!r}. {advice}")
        raise unknown_name("field", name, [*FIELDS, *others])
    return _BY_FOLD[fold(name)]


def plain_value(value: object) -> object:
    """A NumPy, pandas or torch value as Python's own number or list."""
    return value.tolist() if hasattr(value, "tolist") and not callable(value) else value


def parse_field(name: str, value: object) -> Any:
    """None for an empty value, which means the default."""
    value = plain_value(value)
    if value is None or (
        isinstance(value, str | tuple | list) and not (value.strip() if isinstance(value, str) else value)
    ):
        return None
    is_shape = FIELDS[name].metadata["kind"] in (_INPUT, _TARGETS) and isinstance(value, list | tuple)
    if isinstance(value, list | tuple | dict | set | range) and name != "method" and not is_shape:
        raise InputError("takes one value here. To compare several, use `sweep`.")
    return parse_value(name, value, FIELDS)


def parse_fields(values: Mapping[str, object]) -> dict[str, Any]:
    """Checked values by their proper names, without the empty ones."""
    parsed = {}
    for key, value in values.items():
        name = field_name(key)
        try:
            parsed[name] = parse_field(name, value)
        except InputError as error:
            raise error.at(flag(name)) from None
    return {name: value for name, value in parsed.items() if value is not None}


def parse_changes(pairs: Iterable[tuple[str, object]]) -> dict[str, Any]:
    """For `Scenario.but`. An empty value stays, as None, and goes back to the default. Methods add up."""
    changes: dict[str, Any] = {}
    for key, value in pairs:
        name = field_name(key)
        parsed = parse_field(name, value)
        if name == "seq_len":
            name, parsed = "input", parsed and f"seq:{parsed}"
        changes[name] = (changes.get(name) or ()) + parsed if name == "method" and parsed else parsed
    return changes


def make_scenario(values: Mapping[str, object]) -> Scenario:
    return Scenario(**parse_fields(values))
