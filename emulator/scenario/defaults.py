"""Fills in every field that a scenario leaves out, and refuses scenarios that cannot exist."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from emulator.common.errors import InputError
from emulator.costs.loader import DATASETS
from emulator.costs.rates import has_fp4
from emulator.costs.table import CUDNN
from emulator.hardware.calibration import Calibration
from emulator.hardware.choice import is_loopback, usual_backend
from emulator.hardware.gpus import Gpu, gpu_of
from emulator.hardware.usual import host_count
from emulator.scenario.fields import FIELDS, MAX_ACCUMULATION, Scenario, flag
from emulator.scenario.language import (
    check_degrees,
    default_accumulation,
    is_split,
    kind_of,
    language_fields,
    replica_gpus,
    strategy_of,
)
from emulator.scenario.model import Model, model_of
from emulator.scenario.nodes import hosts_and_nodes, in_nodes, node_sizes
from emulator.scenario.recorded import check_recorded_gpus, recorded_strategy, with_recorded_setup
from emulator.scenario.sources import DEFAULT_GPU, gpu_named, known_gpu
from emulator.scenario.versions import CURRENT, at_least, default_version
from emulator.strategies.registry import STRATEGIES, with_option
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Precision, Trace

T = TypeVar("T")
MAX_DATA_PARALLEL_GPUS = 256

_SMALL_IMAGES = {"mnist": 28, "fashion-mnist": 28, "cifar10": 32, "cifar100": 32, "tiny-imagenet": 64}
"""Pixels a side, where that is far from what the built-in models take."""

STRATEGY_OPTIONS = {
    name: default
    for kind in STRATEGIES.values()
    for name, default in kind.options().items()
    if name in FIELDS and name not in ("backend", "loss_in_model")
}
"""The fields that only some strategies have, with their defaults."""


def _first(*values: T | None, otherwise: T) -> T:
    return next((value for value in values if value is not None), otherwise)


def impossible_shape(scenario: Scenario) -> InputError | None:
    """Gives the error for GPUs, nodes and a strategy that cannot go together, or None."""
    try:
        sizes = hosts_and_nodes(scenario)[1]
        _check_strategy(scenario.strategy or "ddp", sum(sizes), len(sizes))
        check_degrees(scenario, sum(sizes))
    except InputError as error:
        return error
    return None


def with_shared_strategy(scenarios: Sequence[Scenario]) -> list[Scenario]:
    """If any scenario of a request has several hosts, DDP is the default for all, so that they compare."""

    def several_hosts(scenario: Scenario) -> bool:
        try:
            return hosts_and_nodes(scenario)[0] > 1
        except InputError:
            return False

    def keeps_its_own(scenario: Scenario) -> bool:
        try:
            return bool(
                scenario.strategy or is_split(scenario) or _as_language_model(scenario, model_of(scenario))
            )
        except InputError:
            return True

    if not any(map(several_hosts, scenarios)):
        return list(scenarios)
    return [scenario if keeps_its_own(scenario) else scenario.but(strategy="ddp") for scenario in scenarios]


def default_precision(trace: Trace, gpu: Gpu, version: str = CURRENT) -> Precision:
    """PyTorch lets cuDNN use TF32 where the GPU has it. Only releases 1.7 to 1.11 let matmuls use it too."""
    if trace.precision == "bf16-mixed" and not (trace.measurements or gpu.bf16 or gpu.is_cpu):
        return "amp"  # trainers fall back on fp16
    if trace.precision not in (None, "default", "tf32"):
        return trace.precision or "fp32"
    if not gpu.tf32_flops:
        return "fp32"
    if trace.precision == "tf32" or not (at_least(version, 1, 12) or trace.measurements):
        return "tf32"
    return "default" if any(primitive.kind in CUDNN for primitive in trace.primitives) else "fp32"


def complete(scenario: Scenario, trace: Trace, calibration: Calibration | None) -> tuple[Scenario, list[str]]:
    """Fills in every default of the workload, the loop and the machine, and gives the warnings too."""
    s, loop, warnings = with_recorded_setup(scenario, trace), trace.loop, list[str]()
    gpu = _gpu(s, trace, calibration, warnings)
    s, assumed = in_nodes(s, gpu, calibration, trace.world_size)
    sizes = node_sizes(s)
    gpus, nodes = sum(sizes), len(sizes)
    usual = recorded_strategy(trace)
    usual = "ddp" if usual == "dp" and host_count(gpu, sizes) > 1 else usual
    check_recorded_gpus(trace, gpus)
    model = model_of(s)
    language = _as_language_model(s, model)
    strategy = strategy_of(s, None if language or is_split(s) else usual)
    _check_strategy(strategy, gpus, nodes)
    check_degrees(s, gpus)
    replicas = 1 if trace.shares_model else gpus // replica_gpus(s)
    accumulation = _accumulation(s, trace, replicas, language)
    version = s.torch_version or default_version(trace, calibration)
    fields: dict[str, Any] = {
        "model": s.model if s.trace or model.decoder or model.request else trace.name,
        "params": _size(s, model, trace),
        "input": _input(s, trace),
        "precision": s.precision or default_precision(trace, gpu, version),
        "layout": s.layout or trace.layout,
        "torch_version": version,
        "strategy": strategy,
        "input_on": s.input_on or loop.input_on or "host",
        "sync": s.sync or loop.sync or "step",
        "zero_grad": s.zero_grad or loop.zero_grad or "none",
        "accumulation": accumulation,
        "loss_in_model": _first(s.loss_in_model, loop.loss_in_model, otherwise=False),
        "clip": _first(s.clip, loop.clip, otherwise=language),
        "cudnn_benchmark": _first(s.cudnn_benchmark, loop.cudnn_benchmark, otherwise=False),
        "cudnn_v8": _first(s.cudnn_v8, loop.cudnn_v8, otherwise=True),
        "slow_gpu": s.slow_gpu or 1.0,
        "backend": _backend(s, gpu, strategy, calibration, warnings),
        "drop_last": _first(s.drop_last, loop.drop_last, otherwise=False),
        "gpu": gpu.name,
        "gpus": gpus,
        "nodes": nodes,
        "gpus_per_node": s.gpus_per_node or (sizes[0] if sizes[0] == sizes[-1] else None),
    }
    fields["batch_per_gpu"], fields["global_batch"] = _batch(
        s, trace, strategy, replicas, accumulation, warnings
    )
    fields |= _epoch(s, trace, fields["input"]) | _loader(s, trace, calibration, warnings)
    dated = replace(s, torch_version=version)
    fields |= language_fields(
        dated, model, strategy, accumulation, fields["global_batch"], language, warnings
    )
    spelled = replace(s, **fields)
    follows = language or (model.is_language and s.framework)
    optimizer = spelled.stack.defaults.optimizer if follows else "sgd" if trace.family == "cnn" else "adam"
    fields["optimizer"] = s.optimizer or loop.optimizer or optimizer
    own = kind_of(spelled).options()
    if follows and spelled.stack.trainer:
        # Trainer leaves find_unused_parameters off only for a plain model with checkpoints.
        searches = spelled.recompute == "none" or spelled.tuning != "full"
        usual_options = {"find_unused": searches, "sync_each_batch": spelled.stack.defaults.sync_each_batch}
        own |= {name: value for name, value in usual_options.items() if name in own}
    for name, default in STRATEGY_OPTIONS.items():
        value, strategies = getattr(s, name), with_option(name)
        if value not in (None, default) and name not in own:
            cause = (
                spelled.framework
                if strategy in strategies
                else f"{strategy}; it is for {', '.join(strategies)}"
            )
            warnings.append(f"{flag(name)} has no effect under {cause}.")
        fields[name] = value if value is not None and name in own else own.get(name, default)
    if fields["mixed_precision"]:
        if s.precision not in (None, "fp16", "bf16", "amp", "bf16-mixed"):
            raise InputError(
                "computes in 16 bits. Use --precision bf16 or fp16, or none.", "--mixed-precision"
            )
        fields["precision"] = (
            s.precision if s.precision in ("fp16", "bf16") else "bf16" if gpu.bf16 else "fp16"
        )
    if (fields["precision"], bool(gpu.tf32_flops)) == ("tf32", False):
        warnings.append(f"The {gpu.label} has no TF32, so this runs as fp32.")
    if fields["precision"] == "nvfp4" and not has_fp4(gpu):
        warnings.append(
            f"The {gpu.label} cannot compute in nvfp4, so this is hypothetical. Use fp8 or bf16-mixed."
        )
    if fields["precision"] == "fp8" and not gpu.fp8_flops:
        warnings.append(
            f"The {gpu.label} has no fp8 arithmetic, so this pays for the casts and gains nothing."
        )
    if fields["precision"] in ("bf16", "bf16-mixed") and not gpu.bf16:
        warnings.append(
            f"The {gpu.label} has no bf16 arithmetic. It computes at the rate of fp32; --precision amp uses fp16."
        )
    full = Scenario(**{**vars(s), **fields})
    return full, [*warnings, *assumed, *machine_surprises(s, gpu), *_surprises(s, full, trace)]


def machine_surprises(s: Scenario, gpu: Gpu) -> Iterator[str]:
    """Yields a warning where a field does less than its name suggests."""
    if gpu.is_cpu and s.backend == "nccl":
        yield "NCCL does not run on CPUs, so the backend is gloo."


def _surprises(asked: Scenario, full: Scenario, trace: Trace) -> Iterator[str]:
    if (full.gpu, full.strategy) == ("cpu", "dp") and full.gpus != 1:
        yield "DataParallel does not split a batch over CPUs, so this is hypothetical. Use --strategy ddp."
    if full.samples and full.samples < (full.global_batch or 0):
        yield (
            "The epoch is smaller than one step's batch, so its time and the speedup say little. "
            "Give a larger one with --samples or --dataset."
        )
    own = _SMALL_IMAGES.get(asked.dataset or "")
    if own and not asked.input and trace.input and "x" in trace.input and not trace.measurements:
        channels = trace.input.partition("x")[0]
        if parse_input(trace.input).size > own**2:
            yield (
                f"--dataset gives only the number of samples, and each is taken to be {trace.input}. "
                f"For {asked.dataset}'s own size, add --input {channels}x{own}x{own}."
            )


def _gpu(s: Scenario, trace: Trace, calibration: Calibration | None, warnings: list[str]) -> Gpu:
    from_files = trace.gpu or (calibration.gpu if calibration else None)
    if s.gpu is None and s.baseline_gpu and not from_files:
        name, where = s.baseline_gpu, "--baseline-gpu"
    else:
        name, where = s.gpu or from_files or DEFAULT_GPU, "--gpu"
    measured = bool(trace.measurements) or (s.has_baseline and s.baseline_gpu in (None, name))
    if gpu := known_gpu(name, calibration):
        if calibration and gpu.name == calibration.gpu and not gpu_of(calibration):
            warnings.append(
                f"The catalogue lacks the calibration's GPU, {gpu.name!r}. Its memory is unknown, and any rate "
                f"that was not measured is taken to be an {DEFAULT_GPU.upper()}'s."
            )
        return gpu
    if s.gpu and (not measured or name.lower().endswith((".yaml", ".yml"))):
        return gpu_named(name, where)
    try:
        return gpu_named(name, where)
    except InputError as error:
        warnings.append(
            f"{error.message[0].upper()}{error.message[1:]} "
            f"Its memory is unknown. Its usual link and any rescaling are taken to be an {DEFAULT_GPU.upper()}'s."
        )
        return gpu_named(DEFAULT_GPU)


def _backend(
    s: Scenario, gpu: Gpu, strategy: str, calibration: Calibration | None, warnings: list[str]
) -> str:
    if gpu.is_cpu:
        return "gloo"
    if strategy not in with_option("backend"):
        if s.backend == "gloo":
            warnings.append(f"--backend has no effect under {strategy}, which always uses NCCL.")
        return "nccl"
    if s.backend == "nccl" and is_loopback(s.link, calibration):
        warnings.append(
            "This link is gloo between processes, so the backend is gloo. For NCCL, leave out --link."
        )
        return "gloo"
    return s.backend or usual_backend(gpu, s.link, calibration)


def _check_strategy(strategy: str, gpus: int, nodes: int) -> None:
    if STRATEGIES[strategy].one_process and nodes > 1:
        raise InputError("DataParallel is one process and cannot span nodes. Use --strategy ddp.", "--nodes")
    if STRATEGIES[strategy].one_process and gpus > MAX_DATA_PARALLEL_GPUS:
        raise InputError(
            f"DataParallel is limited to {MAX_DATA_PARALLEL_GPUS} GPUs here. "
            "Use --strategy ddp, with --nodes and --network.",
            "--gpus",
        )


def _input(s: Scenario, trace: Trace) -> str | None:
    if s.input is None or s.input == trace.input:
        return trace.input
    if trace.input is None:
        raise InputError(
            "the trace does not say what its input was, so it cannot be rescaled. Leave this out.", "--input"
        )
    asked, own = parse_input(s.input), parse_input(trace.input)
    if asked.kind != own.kind or len(asked.dims) != len(own.dims):
        raise InputError(f"{s.input} does not suit {trace.name}. Write it like {trace.input}.", "--input")
    if asked.kind == "image" and asked.dims[0] != own.dims[0]:
        raise InputError(
            f"{trace.name} takes {own.dims[0]} channels first. Write it like {trace.input}.", "--input"
        )
    return s.input


def _as_language_model(s: Scenario, model: Model) -> bool:
    """Tells whether a language model's defaults apply. A name with its own keeps them until it is split."""
    return model.is_language and (is_split(s) or not (model.decoder and model.decoder.habits))


def _size(s: Scenario, model: Model, trace: Trace) -> int | None:
    if _as_language_model(s, model) and s.params not in (None, model.parameters):
        raise InputError(
            "a language model's size follows from its shape. Use --layers, --hidden and --ffn.", "--params"
        )
    return s.params or model.parameters or trace.parameter_count or None


def _accumulation(s: Scenario, trace: Trace, replicas: int, language: bool) -> int:
    """Counts a step's micro-batches. A language model's micro-batch is 1 unless it is given."""
    usual, micro_batch = trace.loop.accumulation or default_accumulation(s), s.batch_per_gpu or int(language)
    if s.accumulation or not (s.global_batch and micro_batch):
        return s.accumulation or usual
    count = -(-s.global_batch // (micro_batch * replicas))
    if count > MAX_ACCUMULATION:
        raise InputError(
            f"this takes {count:,} micro-batches a step, past the limit of {MAX_ACCUMULATION:,}. It counts samples, "
            "not tokens; use a smaller one, or a larger --batch-per-gpu.",
            "--global-batch",
        )
    return count


def _batch(
    s: Scenario, trace: Trace, strategy: str, replicas: int, accumulation: int, warnings: list[str]
) -> tuple[int, int]:
    """Gives the samples of one GPU's micro-batch, and those of a step over all GPUs."""
    if not trace.batch_known and (s.global_batch or s.batch_per_gpu not in (None, trace.batch)):
        raise InputError(
            "the trace does not say what its batch size was, so it cannot be rescaled. "
            "Say it with `trace import --batch-per-gpu N`, or leave this out.",
            "--global-batch" if s.global_batch else "--batch-per-gpu",
        )
    if not trace.batch_known and (s.baseline_throughput or s.baseline_epoch):
        raise InputError(
            "needs the trace's batch size. Say it with `trace import --batch-per-gpu N`, or use --baseline-ms.",
            "--baseline-throughput" if s.baseline_throughput else "--baseline-epoch",
        )
    shares = replicas * accumulation
    if s.global_batch is None:
        return s.batch_per_gpu or trace.batch, (s.batch_per_gpu or trace.batch) * shares
    per_gpu = -(-s.global_batch // shares)
    equal = accumulation if STRATEGIES[strategy].one_process else shares
    if s.batch_per_gpu and not s.accumulation and accumulation > 1:  # which followed from the two
        per_gpu, equal = s.batch_per_gpu, s.batch_per_gpu * shares
    if s.batch_per_gpu not in (None, per_gpu):
        raise InputError(
            f"{s.global_batch:,} disagrees with --batch-per-gpu, which makes steps of "
            f"{(s.batch_per_gpu or 1) * shares:,} here. Use that, or give only one of the two.",
            "--global-batch",
        )
    if s.global_batch < equal and (s.accumulation or trace.loop.accumulation or accumulation == 1):
        raise InputError(
            f"{s.global_batch:,} samples leave some of the {equal:,} ranks or micro-batches without one. "
            f"Give at least {equal:,}.",
            "--global-batch",
        )
    total = -(-s.global_batch // equal) * equal
    if total != s.global_batch:
        warnings.append(
            f"A global batch of {s.global_batch:,} does not divide by {equal:,}, so it is {total:,}."
        )
    return per_gpu, total


def _epoch(s: Scenario, trace: Trace, sample: str | None) -> dict[str, Any]:
    if s.dataset and s.samples not in (None, DATASETS[s.dataset]):
        raise InputError("give either this or --dataset: the two disagree.", "--samples")
    if s.tokens:
        if not sample or parse_input(sample).kind != "sequence":
            raise InputError("needs a model that takes tokens. Use --samples for this one.", "--tokens")
        count = -(-s.tokens // (parse_input(sample).size * s.sequences))
        if s.dataset or s.samples not in (None, count):
            raise InputError("give either this, --samples or --dataset: they disagree.", "--tokens")
        return {"dataset": None, "samples": count}
    images = parse_input(sample).kind == "image" if sample else trace.family == "cnn"
    samples = s.samples or (None if s.dataset or not trace.batch_known else trace.loop.samples)
    dataset = s.dataset or ("imagenette" if images and trace.batch_known and not samples else None)
    if (samples or dataset) and not trace.batch_known:
        raise InputError(
            "an epoch needs the trace's batch size. Say it with `trace import --batch-per-gpu N`.",
            "--samples",
        )
    return {"dataset": dataset, "samples": DATASETS[dataset] if dataset else samples}


def _loader(
    s: Scenario, trace: Trace, calibration: Calibration | None, warnings: list[str]
) -> dict[str, Any]:
    per_sample = _first(s.loader_ms_per_sample, trace.loop.loader_ms_per_sample, otherwise=None)
    if per_sample is None:
        if s.workers or s.cpu_cores or s.prefetch_factor:
            warnings.append("The loader's settings have no effect without --loader-ms-per-sample.")
        return {}
    return {
        "loader_ms_per_sample": per_sample,
        "workers": _first(s.workers, trace.loop.workers, otherwise=0),
        "prefetch_factor": s.prefetch_factor or 2,
        "cpu_cores": s.cpu_cores or (calibration.host.cpu_cores if calibration else None),
    }
