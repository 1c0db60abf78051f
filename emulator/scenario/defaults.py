"""Fills in every field that a scenario leaves out, and refuses scenarios that cannot exist.

A field takes the value that was asked for, else the recorded loop's, else the usual one. The rest follow from those,
in steps that each take the scenario as `asked` and as it is so far (`full`), and give the values that they settle.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from emulator.common.errors import InputError
from emulator.costs.loader import DATASETS
from emulator.costs.table import CUDNN
from emulator.frameworks import CURRENT_TORCH, Version
from emulator.hardware.choice import is_loopback, usual_backend
from emulator.hardware.gpus import Gpu
from emulator.hardware.usual import host_count
from emulator.scenario.completed import DEGREES, Completed
from emulator.scenario.fields import FIELDS, Scenario
from emulator.scenario.kinds import MAX_ACCUMULATION
from emulator.scenario.language import check_degrees, follows_framework, framework_fields, tuning_fields
from emulator.scenario.model import model_of
from emulator.scenario.nodes import hosts_and_nodes, in_nodes, node_sizes
from emulator.scenario.recorded import check_recorded_gpus, recorded_strategy, with_recorded_setup
from emulator.scenario.sources import Sources, find_sources, measured_version
from emulator.strategies.registry import STRATEGIES, with_option
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Precision, Trace

MAX_DATA_PARALLEL_GPUS = 256
_MICRO_BATCHES_PER_STAGE = 4
"""One micro-batch would leave all but one stage of a pipeline idle."""
_USUAL: dict[str, Any] = {
    **dict.fromkeys(DEGREES, 1),
    **dict.fromkeys(("loss_in_model", "cudnn_benchmark", "drop_last"), False),
    **dict.fromkeys(("offload", "recompute", "zero_grad"), "none"),
    **{"tuning": "full", "compile": "no", "input_on": "host", "sync": "step"},
    **{"cudnn_v8": True, "slow_gpu": 1.0},
}
_RECORDED = (
    *("optimizer", "input_on", "sync", "zero_grad", "loss_in_model", "clip"),
    *("cudnn_benchmark", "cudnn_v8", "drop_last", "loader_ms_per_sample"),
)
STRATEGY_OPTIONS = {
    name: default
    for kind in STRATEGIES.values()
    for name, default in kind.options().items()
    if name in FIELDS and name not in ("backend", "loss_in_model")
}
"""The fields that only some strategies have, with their defaults."""
_NO_BATCH = "Say it with `trace import --batch-per-gpu N`"


def complete(scenario: Scenario, known: Sources | None = None) -> Completed:
    """Fills in the defaults. `known` are another question's sources, whose trace and calibration are reused."""
    warnings: list[str] = []
    sources = find_sources(scenario, known, warnings)
    trace, calibration = sources.trace, sources.calibration
    asked = with_recorded_setup(scenario, trace)
    asked, assumed = in_nodes(asked, sources.gpu, calibration, trace.world_size)
    # A trace that was not timed has the version that it was captured with, which says nothing of the user's.
    version = measured_version(trace if trace.measurements else None, calibration)
    clips = follows_framework(asked, sources.model)
    usual = _USUAL | {"layout": trace.layout, "torch_version": version, "clip": clips}
    recorded = {name: value for name in _RECORDED if (value := getattr(trace.loop, name)) is not None}
    full = Completed(**usual | recorded | asked.given(), sources=sources, warnings=(*warnings, *assumed))
    for step in (_machine, _workload, _batch, _epoch, _loader, tuning_fields, framework_fields, _options):
        full = full.updated(**step(asked, full))
    return full


def impossible_shape(scenario: Scenario) -> InputError | None:
    """Gives the error for GPUs, nodes and a strategy that cannot go together, or None."""
    try:
        _check_layout(scenario, scenario.strategy or "ddp", hosts_and_nodes(scenario)[1], {})
    except InputError as error:
        return error
    return None


def with_shared_strategy(scenarios: Sequence[Scenario]) -> list[Scenario]:
    """If any scenario of a request has several hosts, DDP is the default for all, so that they compare."""

    def several_hosts(scenario: Scenario) -> bool:
        with suppress(InputError):
            return hosts_and_nodes(scenario)[0] > 1
        return False

    def with_ddp(asked: Scenario) -> Scenario:
        with suppress(InputError):
            if not (asked.strategy or asked.is_split or follows_framework(asked, model_of(asked))):
                return asked.updated(strategy="ddp")
        return asked

    return list(map(with_ddp, scenarios) if any(map(several_hosts, scenarios)) else scenarios)


def default_precision(trace: Trace, gpu: Gpu, torch: Version = CURRENT_TORCH) -> Precision:
    """PyTorch lets cuDNN use TF32 where the GPU has it. Only releases 1.7 to 1.11 let matmuls use it too."""
    if trace.precision == "bf16-mixed" and not (trace.measurements or gpu.bf16 or gpu.is_cpu):
        return "amp"  # trainers fall back on fp16
    if trace.precision not in (None, "default", "tf32"):
        return trace.precision or "fp32"
    if not gpu.tf32_flops:
        return "fp32"
    if trace.precision == "tf32" or not (torch >= (1, 12) or trace.measurements):
        return "tf32"
    return "default" if any(primitive.kind in CUDNN for primitive in trace.primitives) else "fp32"


def _machine(asked: Scenario, full: Completed) -> dict[str, Any]:
    gpu, calibration, sizes = full.sources.gpu, full.sources.calibration, node_sizes(asked)
    check_recorded_gpus(full.sources.trace, sum(sizes))
    strategy = _strategy(asked, full.sources, sizes)
    _check_layout(asked, strategy, sizes, full.sources.model.traits.shape)
    if gpu.is_cpu or strategy not in with_option("backend"):
        backend = "gloo" if gpu.is_cpu else "nccl"
    elif asked.backend and is_loopback(asked.link, calibration):
        backend = "gloo"
    else:
        backend = asked.backend or usual_backend(gpu, asked.link, calibration)
    per_node = asked.gpus_per_node or (sizes[0] if sizes[0] == sizes[-1] else None)
    counts = {"gpus": sum(sizes), "nodes": len(sizes), "gpus_per_node": per_node}
    return {"gpu": gpu.name, "strategy": strategy, "backend": backend, **counts}


def _strategy(asked: Scenario, sources: Sources, sizes: tuple[int, ...]) -> str:
    """Settles the strategy. `fsdp` and `zero3` stand for each other, and the framework decides which it is."""
    zero, usual = asked.framework_spec.engine == "zero", recorded_strategy(sources.trace)
    if zero or asked.is_split or follows_framework(asked, sources.model):
        usual = asked.framework_spec.defaults.strategy
    elif usual == "dp" and host_count(sources.gpu, sizes) > 1:
        usual = "ddp"
    strategy = asked.strategy or usual
    return ("zero3" if zero else "fsdp") if strategy in ("fsdp", "zero3") else strategy


def _check_layout(asked: Scenario, strategy: str, sizes: tuple[int, ...], shape: Mapping[str, int]) -> None:
    if STRATEGIES[strategy].one_process and len(sizes) > 1:
        raise InputError("DataParallel is one process and cannot span nodes. Use --strategy ddp.", "--nodes")
    if STRATEGIES[strategy].one_process and sum(sizes) > MAX_DATA_PARALLEL_GPUS:
        fix = "Use --strategy ddp, with --nodes and --network."
        raise InputError(f"DataParallel is limited to {MAX_DATA_PARALLEL_GPUS} GPUs here. {fix}", "--gpus")
    check_degrees(asked, sum(sizes), shape)


def _workload(asked: Scenario, full: Completed) -> dict[str, Any]:
    model, trace = full.sources.model, full.sources.trace
    if asked.params and asked.params != model.parameters and follows_framework(asked, model):
        fix = "Use --layers, --hidden and --ffn."
        raise InputError(f"a language model's size follows from its shape. {fix}", "--params")
    if asked.input not in (None, trace.input) and (fault := _input_fault(asked.input, trace)):
        raise InputError(fault, "--input")
    return {
        "model": asked.model if asked.trace or model.decoder or model.request else trace.name,
        "params": asked.params or model.parameters or trace.parameter_count or None,
        "input": asked.input or trace.input,
        "precision": asked.precision or default_precision(trace, full.sources.gpu, full.torch),
    }


def _input_fault(sample: str | None, trace: Trace) -> str | None:
    if trace.input is None:
        return "the trace does not say what its input was, so it cannot be rescaled. Leave this out."
    asked, own = parse_input(sample), parse_input(trace.input)
    if asked.kind != own.kind or len(asked.dims) != len(own.dims):
        return f"{sample} does not suit {trace.name}. Write it like {trace.input}."
    if asked.kind == "image" and asked.dims[0] != own.dims[0]:
        return f"{trace.name} takes {own.dims[0]} channels first. Write it like {trace.input}."
    return None


def _accumulation(asked: Scenario, full: Completed, replicas: int) -> int:
    """Counts a step's micro-batches. A language model's micro-batch is 1 unless it is given."""
    micro_batch = asked.batch_per_gpu or int(follows_framework(asked, full.sources.model))
    if asked.accumulation or not (asked.global_batch and micro_batch):
        usual = _MICRO_BATCHES_PER_STAGE * full.pp if full.pp > 1 else 1
        return asked.accumulation or full.sources.trace.loop.accumulation or usual
    count = -(-asked.global_batch // (micro_batch * replicas))
    if count > MAX_ACCUMULATION:
        raise InputError(
            f"this takes {count:,} micro-batches a step, past the limit of {MAX_ACCUMULATION:,}. It counts samples, "
            "not tokens; use a smaller one, or a larger --batch-per-gpu.",
            "--global-batch",
        )
    return count


def _batch(asked: Scenario, full: Completed) -> dict[str, Any]:
    """Settles the micro-batches of a step, the samples of one on one GPU, and those of a step over all GPUs."""
    trace, size, wanted = full.sources.trace, asked.batch_per_gpu, asked.global_batch
    if not trace.batch_known and (wanted or size not in (None, trace.batch)):
        cause = "the trace does not say what its batch size was, so it cannot be rescaled."
        where = "--global-batch" if wanted else "--batch-per-gpu"
        raise InputError(f"{cause} {_NO_BATCH}, or leave this out.", where)
    if not trace.batch_known and (asked.baseline_throughput or asked.baseline_epoch):
        where = "--baseline-throughput" if asked.baseline_throughput else "--baseline-epoch"
        raise InputError(f"needs the trace's batch size. {_NO_BATCH}, or use --baseline-ms.", where)
    replicas = 1 if trace.shares_model else full.gpus // full.replica_gpus
    count = _accumulation(asked, full, replicas)
    shares = replicas * count
    wanted = wanted or (size or trace.batch) * shares
    per_gpu, equal = -(-wanted // shares), count if STRATEGIES[full.strategy].one_process else shares
    if size and not asked.accumulation and count > 1:  # which followed from the two
        per_gpu, equal = size, size * shares
    if size and size != per_gpu:
        cause = f"{wanted:,} disagrees with --batch-per-gpu, which makes steps of {size * shares:,} here."
        raise InputError(f"{cause} Use that, or give only one of the two.", "--global-batch")
    if wanted < equal and (asked.accumulation or trace.loop.accumulation or count == 1):
        cause = f"{wanted:,} samples leave some of the {equal:,} ranks or micro-batches without one."
        raise InputError(f"{cause} Give at least {equal:,}.", "--global-batch")
    total, warnings = -(-wanted // equal) * equal, full.warnings
    if total != wanted:
        warnings += (f"A global batch of {wanted:,} does not divide by {equal:,}, so it is {total:,}.",)
    return {"accumulation": count, "batch_per_gpu": per_gpu, "global_batch": total, "warnings": warnings}


def _epoch(asked: Scenario, full: Completed) -> dict[str, Any]:
    trace, shape = full.sources.trace, parse_input(full.input) if full.input else None
    if asked.dataset and asked.samples not in (None, DATASETS[asked.dataset]):
        raise InputError("give either this or --dataset: the two disagree.", "--samples")
    if asked.tokens:
        if not shape or shape.kind != "sequence":
            raise InputError("needs a model that takes tokens. Use --samples for this one.", "--tokens")
        count = -(-asked.tokens // (shape.size * full.sequences))
        if asked.dataset or asked.samples not in (None, count):
            raise InputError("give either this, --samples or --dataset: they disagree.", "--tokens")
        return {"samples": count}
    if not trace.batch_known:
        if asked.samples or asked.dataset:
            raise InputError(f"an epoch needs the trace's batch size. {_NO_BATCH}.", "--samples")
        return {}
    images = shape.kind == "image" if shape else trace.family == "cnn"
    samples = asked.samples or trace.loop.samples
    dataset = asked.dataset or ("imagenette" if images and not samples else None)
    return {"dataset": dataset, "samples": DATASETS[dataset] if dataset else samples}


def _loader(asked: Scenario, full: Completed) -> dict[str, Any]:
    if full.loader_ms_per_sample is None:
        return {}
    calibration, recorded = full.sources.calibration, full.sources.trace.loop.workers or 0
    return {
        "workers": recorded if asked.workers is None else asked.workers,
        "prefetch_factor": asked.prefetch_factor or 2,
        "cpu_cores": asked.cpu_cores or (calibration.host.cpu_cores if calibration else None),
    }


def _options(asked: Scenario, full: Completed) -> dict[str, Any]:
    """Settles the optimizer and the strategy's options. One that the strategy lacks goes back to its default."""
    own, spec = full.strategy_class.options(), full.framework_spec
    follows = follows_framework(asked, full.sources.model) or (full.is_language and asked.framework)
    usual = dict(own)
    if follows and spec.trainer:
        # Trainer leaves find_unused_parameters off only for a plain model with checkpoints.
        searches = full.recompute == "none" or full.tuning != "full"
        usual |= {"find_unused": searches, "sync_each_batch": spec.defaults.sync_each_batch}
    values = dict(STRATEGY_OPTIONS)
    for name in own.keys() & values.keys():
        values[name] = usual[name] if getattr(asked, name) is None else getattr(asked, name)
    if values["mixed_precision"] and asked.precision not in ("fp16", "bf16"):
        if asked.precision not in (None, "amp", "bf16-mixed"):
            fix = "Use --precision bf16 or fp16, or none."
            raise InputError(f"computes in 16 bits. {fix}", "--mixed-precision")
        values["precision"] = "bf16" if full.sources.gpu.bf16 else "fp16"
    plain = "sgd" if full.sources.trace.family == "cnn" else "adam"
    return values | {"optimizer": full.optimizer or (spec.defaults.optimizer if follows else plain)}
