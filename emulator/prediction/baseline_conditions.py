"""What a baseline was measured with, and the job that it therefore describes."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

from emulator.common.errors import InputError
from emulator.common.units import format_seconds
from emulator.costs.constants import Constants, Group
from emulator.hardware.calibration import Calibration
from emulator.hardware.machine import UNHINDERED
from emulator.prediction.baseline import Solution, solve
from emulator.prediction.epoch import simulate_epoch
from emulator.prediction.recorded import start_from_recording
from emulator.prediction.size import model_size, utilization
from emulator.prediction.spreads import prior_spreads
from emulator.scenario.build import build_job
from emulator.scenario.defaults import complete, default_precision
from emulator.scenario.fields import (
    BASELINE_CONDITIONS,
    BASELINE_SETUP,
    SHAPE_FIELDS,
    SPLIT_FIELDS,
    Scenario,
    flag,
    is_field,
    parse_setup,
    setup_text,
)
from emulator.scenario.nodes import node_sizes
from emulator.scenario.pace import Pace, parse_pace
from emulator.scenario.sources import calibration_of, gpu_named, known_gpu, trace_of, unknown_gpu
from emulator.strategies.hooks import Hooked
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate
from emulator.trace.schema import Trace

_PLAUSIBLE_DEVICE, _LOADER_BOUND = 3.0, 0.95
_NO_CONSTANTS = Group()
MODEL_FIELDS = (
    *("model", "trace", "params", "embedding_params", "modules"),
    *("media", "padding", "objective", "document_len", *SHAPE_FIELDS),
)
"""A baseline shares these with its scenario, and says nothing about other values of them."""


def pin_baseline(scenario: Scenario) -> Scenario:
    """Writes out the baseline's conditions, so that it stays as measured when other fields are varied."""
    if not scenario.has_baseline:
        return scenario
    return with_conditions(scenario, complete(scenario, trace_of(scenario), calibration_of(scenario))[0])


def with_conditions(asked: Scenario, full: Scenario) -> Scenario:
    own = {f"baseline_{name}": getattr(full, name) for name in BASELINE_CONDITIONS}
    gpus = asked.baseline_gpus or 1
    if full.is_language or (asked.batch_per_gpu and asked.global_batch):
        there = _on_its_own_gpus(asked)
        own |= {
            f"baseline_{name}": getattr(there, name)
            for name in ("accumulation", "framework", "kernels", "clip")
        }
    micro_batches = (asked.baseline_accumulation or full.accumulation or 1) * gpus
    shared_out = asked.global_batch and not (asked.batch_per_gpu or full.is_language)
    own["baseline_batch"] = (
        -(-(asked.global_batch or 0) // micro_batches) if shared_out else full.batch_per_gpu
    )
    if not (asked.precision or asked.mixed_precision) and (gpu := known_gpu(asked.baseline_gpu)):
        own["baseline_precision"] = default_precision(trace_of(asked), gpu)  # each GPU has its own default
    own["baseline_gpu"] = asked.gpu and (full.gpu if known_gpu(asked.gpu) else asked.gpu)
    setup = {"baseline_setup": _setup(asked, full)} if gpus > 1 else {}
    return Scenario(**{**own, **asked.given(), **setup})


def _on_its_own_gpus(asked: Scenario) -> Scenario:
    """Some defaults follow from the GPUs and the split, and the baseline's are not the question's."""
    gpus, setup = asked.baseline_gpus or 1, parse_setup(asked.baseline_setup) if asked.baseline_setup else {}
    split = {name: setup.get(name, getattr(asked, name)) if gpus > 1 else None for name in SPLIT_FIELDS}
    there = replace(asked, gpus=gpus, nodes=None, gpus_per_node=None, network=None, **split)
    accumulation = asked.baseline_accumulation or asked.accumulation
    if accumulation:  # then the global batch decides none of them
        there = replace(there, accumulation=accumulation, global_batch=None)
    elif asked.baseline_batch and asked.global_batch:
        there = replace(there, batch_per_gpu=asked.baseline_batch)
    try:
        return complete(there, trace_of(there), calibration_of(there))[0]
    except InputError as error:
        raise InputError(f"for the baseline, {error}", "--baseline-gpus") from None


def _setup(asked: Scenario, full: Scenario) -> str:
    """Every field is written out, so that one that was left at its default stays there too."""
    setup = {name: getattr(asked, name) for name in BASELINE_SETUP}
    if full.strategy != "dp":
        setup["strategy"] = full.strategy
    if asked.nodes or isinstance(asked.gpus_per_node, str):
        sizes = node_sizes(full)
        if sum(sizes) == asked.baseline_gpus:
            setup["gpus_per_node"] = "+".join(map(str, sizes))
        elif sizes[1:]:
            setup["gpus_per_node"] = sizes[0]
    return setup_text(setup | (parse_setup(asked.baseline_setup) if asked.baseline_setup else {}))


def explain_baseline(
    pinned: Scenario,
    full: Scenario,
    trace: Trace,
    calibration: Calibration | None,
    constants: Constants,
    warnings: list[str],
) -> tuple[Scenario, Job, Solution]:
    """The baseline's own scenario and job, and the speeds that explain it."""
    given = [
        name for name in ("baseline_ms", "baseline_epoch", "baseline_throughput") if getattr(pinned, name)
    ]
    if len(given) > 1:
        raise InputError(f"give one baseline. Leave out either this or {flag(given[1])}.", flag(given[0]))
    conditions = {name: getattr(pinned, f"baseline_{name}") for name in BASELINE_CONDITIONS}
    kept = (*MODEL_FIELDS, "samples", "drop_last", "loader_ms_per_sample", "cpu_cores", "prefetch_factor")
    kept += ("cudnn_benchmark", "cudnn_v8", "expert_imbalance")
    conditions |= {name: getattr(full, name) for name in kept}
    if pinned.baseline_gpu and pinned.baseline_gpu != pinned.gpu:
        conditions["gpu"] = gpu_named(pinned.baseline_gpu, "--baseline-gpu", calibration).name
    elif pinned.baseline_gpu or not pinned.gpu:
        conditions["gpu"] = full.gpu
    conditions["link"] = full.link if conditions["gpu"] == full.gpu else None
    conditions["strategy"] = "fsdp" if str(conditions["offload"]).startswith("all") else None
    # A strategy joins nothing on one GPU, but it can decide the types that the weights are kept in.
    mixed = full.mixed_precision and conditions["precision"] == full.precision
    if mixed or (full.gpus == 1 and full.is_language and conditions["framework"] == full.framework):
        conditions |= {"strategy": conditions["strategy"] or full.strategy, "mixed_precision": mixed}
    several = (pinned.baseline_gpus or 1) > 1
    if several:
        conditions |= parse_setup(pinned.baseline_setup)
    elif pinned.baseline_setup:
        raise InputError(
            "describes several GPUs. Add --baseline-gpus, or leave this out.", "--baseline-setup"
        )
    try:
        measured = Scenario(**conditions, batch_per_gpu=pinned.baseline_batch, gpus=pinned.baseline_gpus)
        measured = complete(measured, trace, calibration)[0]
    except InputError as error:
        where = (error.where or "--ms").replace("--", "--baseline-", 1)
        raise InputError(error.message, where if is_field(where) else "--baseline-gpus") from None
    job = build_job(measured, trace, calibration, constants)
    job = start_from_recording(job, measured, trace, calibration, constants).job
    if not several and job.habits.offload == "none" and not isinstance(job.strategy.alone(), Hooked):
        # One GPU pays none of these. Without them, scenarios that share a baseline share its cached solution.
        job = job.with_machine(constants=_NO_CONSTANTS, jitter=0.0, link=UNHINDERED, network=UNHINDERED)
    host_spread, device_spread = prior_spreads(measured, trace, calibration, constants)
    named = known_gpu(
        pinned.baseline_gpu or trace.gpu or (calibration.gpu if calibration else None), calibration
    )
    if not named:  # the device could be anything, so it explains the baseline and the host is left alone
        host_spread, device_spread = 0.02, 2.0

    spreads, loader = (host_spread, device_spread), job.habits.loader
    step = _baseline_step(pinned, measured, job, spreads, constants)
    loading = loader.period_seconds(job.step_samples // job.loaders) if loader else 0.0
    if loading > step:
        job = job.with_habits(loader=None)
        step = _baseline_step(pinned, measured, job, spreads, constants)
    if not unknown_gpu(replace(pinned, gpu=pinned.baseline_gpu), trace, calibration):
        _check_peak(pinned, measured, trace, job, step, flag(given[0]))
    solution = solve(_without_workers(job), step, *spreads)
    if not solution.reproduced:
        raise InputError(_unmatched(job, step, solution), flag(given[0]))
    if loading > _LOADER_BOUND * step:
        warnings.append(
            "The loader alone takes about as long as the baseline, so the baseline says little about compute."
            if loading < step / _LOADER_BOUND
            else "The baseline is faster than this loader, so it is taken to have been measured without it."
        )
    elif named and abs(math.log(solution.best.device)) > math.log(_PLAUSIBLE_DEVICE):
        expected = format_seconds(simulate(job).step_seconds)
        cause = "a loader stall, or" if solution.best.device > 1 else "a timing without synchronisation, or"
        warnings.append(
            f"The baseline's step of {format_seconds(step)} is far from the {expected} expected on the {named.label}. "
            f"Was it {cause} another GPU, batch size or precision?"
        )
    return measured, job, solution


def _check_peak(
    pinned: Scenario, measured: Scenario, trace: Trace, job: Job, step: float, where: str
) -> None:
    share = utilization(model_size(measured, trace, job), job, step) or 0.0
    if share <= (4 if measured.precision == "nvfp4" else 2 if measured.precision == "fp8" else 1):
        return
    fix = (
        "Check --baseline-gpu, --baseline-gpus and --baseline-batch, and that the timing waited for the GPU."
    )
    if isinstance(rate := pinned.baseline_throughput, float):
        fix = f"A bare number counts samples a second. For tokens, write {rate:.12g}tokens/s."
    raise InputError(
        f"a step of {format_seconds(step)} takes {share:,.1f} times the peak rate of the "
        f"{job.workload.gpu.label}. {fix}",
        where,
    )


def _unmatched(job: Job, step: float, solution: Solution) -> str:
    if job.machine.gpus > 1:
        cause, fix = "its transfers", "Check --link and --network, or give a baseline from one GPU."
    elif job.habits.offloads:
        cause, fix = "offloading", "If it ran without that, add --baseline-offload none."
    elif job.habits.loader and not job.habits.loader.workers:
        cause, fix = "loading its batch", "If it ran with workers, add --baseline-workers N."
    else:
        cause, fix = "its input copy", "If the batch was already on the GPU, add --baseline-input-on device."
    return (
        f"a step of {format_seconds(step)} leaves no time for the model, since {cause} would take "
        f"{format_seconds(solution.equation.fixed_seconds)}. {fix}"
    )


def _without_workers(job: Job) -> Job:
    """Workers load beside the step, so they explain none of it. Without any, loading is part of the step."""
    loader = job.habits.loader
    return job.with_habits(loader=None) if loader and loader.workers else job


def _baseline_step(
    pinned: Scenario, measured: Scenario, job: Job, spreads: tuple[float, float], c: Constants
) -> float:
    if rate := pinned.baseline_throughput:
        pace = parse_pace(rate) or Pace(1 / float(rate), "sample")
        try:
            return pace.step_seconds(job.step_samples, measured.input)
        except InputError as error:
            raise error.at("--baseline-throughput") from None
    if not pinned.baseline_epoch:
        return (pinned.baseline_ms or 0.0) / 1e3
    if measured.samples is None:
        raise InputError("needs the size of the epoch. Add --samples or --dataset.", "--baseline-epoch")
    return _step_of_epoch(job, pinned.baseline_epoch, measured.samples, bool(measured.drop_last), spreads, c)


@lru_cache(maxsize=256)
def _step_of_epoch(
    job: Job,
    seconds: float,
    samples: int,
    drop_last: bool,
    spreads: tuple[float, float],
    constants: Constants,
) -> float:
    """The steady step for which the simulated epoch, with its first and last steps, takes `seconds`."""
    even = step = seconds * min(1.0, job.step_samples / samples)
    for _ in range(20):
        speeds = solve(_without_workers(job), step, *spreads).best
        epoch = simulate_epoch(
            job.slowed(speeds.host, speeds.device), step, samples, drop_last, constants.overhead
        )
        if math.isclose(epoch.seconds, seconds, rel_tol=1e-6):
            return step
        step = max(step * seconds / epoch.seconds, even / 4)
    return step
