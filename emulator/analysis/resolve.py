"""From a scenario to the job that answers it, with what that rests on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from emulator.analysis.baseline import Solution, solve
from emulator.analysis.build import build_job
from emulator.analysis.calibrated import applicable
from emulator.analysis.defaults import complete, default_precision
from emulator.analysis.epoch import simulate_epoch
from emulator.analysis.scenario import Scenario, flag
from emulator.analysis.sources import calibration_of, gpu_named, known_gpu, trace_of
from emulator.common.errors import InputError
from emulator.common.units import format_count, format_seconds
from emulator.hardware.calibration import Calibration
from emulator.strategies.data_parallel import chunk_sizes
from emulator.strategies.job import Job
from emulator.strategies.shard_units import repeated_blocks
from emulator.strategies.simulate import simulate
from emulator.workload.constants import Constants, Group, default_constants
from emulator.workload.inputs import parse_input
from emulator.workload.measured import batch_distance
from emulator.workload.trace import Trace

BASELINE_CONDITIONS = (
    *("gpu", "precision", "input", "layout"),
    *("optimizer", "input_on", "sync", "zero_grad", "accumulation", "workers"),
)
"""With the batch size: the fields that have a `baseline_` twin."""
_COLLECTIVES = {
    "dp": ("broadcast", "reduce"),
    **dict.fromkeys(("ddp", "zero1"), ("allreduce",)),
    **dict.fromkeys(("fsdp", "zero2"), ("allgather", "reduce-scatter")),
}
_CHECKED_DATA_PARALLEL_GPUS = 4
_PLAUSIBLE_DEVICE = 3.0
_NO_CONSTANTS = Group()


@dataclass(frozen=True)
class Setup:
    scenario: Scenario
    """Every field as resolved."""
    job: Job
    trace: Trace
    """As it was given, before any rescaling."""
    constants: Constants
    basis: dict[str, str]
    warnings: tuple[str, ...]
    host_spread: float
    device_spread: float
    """Log spreads of what no measurement has pinned down."""
    baseline: Solution | None
    fitted_to_runs: bool


def pin_baseline(scenario: Scenario) -> Scenario:
    """Writes out the baseline's conditions, so that it stays as measured when other fields are varied."""
    if not scenario.has_baseline:
        return scenario
    return _pinned(scenario, complete(scenario, trace_of(scenario), calibration_of(scenario))[0])


def _pinned(asked: Scenario, full: Scenario) -> Scenario:
    own = {f"baseline_{name}": getattr(full, name) for name in BASELINE_CONDITIONS}
    own["baseline_batch"] = (
        -(-asked.global_batch // (full.accumulation or 1)) if asked.global_batch else full.batch_per_gpu
    )
    own["baseline_gpu"] = asked.gpu and (full.gpu if known_gpu(asked.gpu) else asked.gpu)
    return Scenario(**{**own, **asked.given()})


def on_one_gpu(scenario: Scenario) -> Scenario:
    """The same question on one GPU, for a speed-up."""
    per_gpu = None if scenario.global_batch else scenario.batch_per_gpu
    changes = {"gpus": 1, "nodes": None, "gpus_per_node": None, "network": None, "batch_per_gpu": per_gpu}
    return Scenario(**{**vars(scenario), **changes})


def resolve(scenario: Scenario, constants: Constants | None = None) -> Setup:
    constants = constants or default_constants()
    trace, calibration = trace_of(scenario), calibration_of(scenario)
    full, warnings = complete(scenario, trace, calibration)
    calibration = calibration and applicable(calibration, gpu_named(full.gpu or "").is_cpu)
    job = build_job(full, trace, calibration, constants)
    interconnect, spread = job.machine.interconnect, constants.spread
    basis = {
        "compute": "estimated",
        "host": "preset",
        "link": interconnect.basis_of(*_COLLECTIVES[job.options.strategy]),
    }
    host_spread, device_spread = _prior_spreads(full, trace, calibration, constants)
    if trace.measurements:
        changed = _distance(_as_measured(trace, full), full, constants)
        changed = math.hypot(changed, spread["batch_doubling"] * batch_distance(trace, job.device_batch))
        basis["compute"], device_spread = (
            "extrapolated" if changed else "measured",
            math.hypot(device_spread, changed),
        )
    if trace.measurements or (calibration and calibration.host.launch_seconds):
        basis["host"] = (
            "estimated" if calibration and calibration.runs and not trace.measurements else "measured"
        )

    solution = None
    if scenario.has_baseline:
        scenario = _pinned(scenario, full)
        measured, base, solution = _baseline(scenario, full, trace, calibration, constants, warnings)
        # The baseline's host carries over as it is, whatever host the scenario's GPU usually has.
        job = job.with_machine(host_factor=base.machine.host_factor).slowed(
            solution.best.host, solution.best.device
        )
        doublings = math.log2(job.device_batch / base.device_batch)
        host_spread = 0.0
        device_spread = math.hypot(_distance(measured, full, constants), spread["batch_doubling"] * doublings)
        basis["compute"] = "extrapolated" if device_spread else "measured"
        basis["host"] = "estimated" if basis["host"] == "preset" else basis["host"]
    elif stray := [name for name in scenario.given() if name.startswith("baseline_")]:
        raise InputError(
            "describes a baseline, but there is none. Add --baseline-ms, or leave this out.", flag(stray[0])
        )

    if scenario.method or scenario.schedule:
        device_spread = math.hypot(device_spread, spread["what_if"])
        basis["compute"] = "estimated" if basis["compute"] == "estimated" else "extrapolated"

    resolved = {"link": interconnect.link, "network": interconnect.network, "jitter": job.machine.jitter}
    resolved |= {name: value for name, value in scenario.given().items() if name.startswith("baseline_")}
    warnings += [*_cautions(scenario, job, trace), *interconnect.warnings, *trace.warnings]
    full = Scenario(**{**vars(full), **resolved})
    unique, fitted = tuple(dict.fromkeys(warnings)), bool(calibration and calibration.runs)
    return Setup(full, job, trace, constants, basis, unique, host_spread, device_spread, solution, fitted)


def _prior_spreads(
    s: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants
) -> tuple[float, float]:
    spread = constants.spread
    if trace.measurements:
        # The standard error of the median step, for a recording on a noisy machine.
        noise = max(1.25 * each.step_spread / math.sqrt(each.steps or 1) for each in trace.measurements)
        return math.hypot(spread["measured_host"], noise), math.hypot(spread["measured_device"], noise)
    host = spread["calibrated_host" if calibration and calibration.host.launch_seconds else "host"]
    rough = trace.origin == "family" or s.gpu == "cpu"
    return host, spread["family_device" if rough else "device"]


def _as_measured(trace: Trace, s: Scenario) -> Scenario:
    gpu = known_gpu(trace.gpu) or gpu_named(s.gpu or "")
    return Scenario(
        gpu=gpu.name, precision=default_precision(trace, gpu), input=trace.input, layout=trace.layout
    )


def _distance(measured: Scenario, asked: Scenario, constants: Constants) -> float:
    """The log spread that carrying a measured compute time over to other conditions adds, batch size aside."""
    spread = constants.spread
    inputs = [parse_input(each.input).size if each.input else 1 for each in (measured, asked)]
    return math.hypot(
        spread["device"] * (measured.gpu != asked.gpu),
        spread["device"] * (measured.gpu != asked.gpu and "cpu" in (measured.gpu, asked.gpu)) * 3,
        spread["device"] * (measured.precision != asked.precision),
        spread["device"] * (measured.layout != asked.layout) / 2,
        spread["batch_doubling"] * math.log2(inputs[0] / inputs[1]),
    )


def _baseline(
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
    kept = (
        "model",
        "trace",
        "params",
        "samples",
        "drop_last",
        "loader_ms_per_sample",
        "cpu_cores",
        "prefetch_factor",
    )
    conditions |= {name: getattr(full, name) for name in kept}
    if pinned.baseline_gpu and pinned.baseline_gpu != pinned.gpu:
        conditions["gpu"] = gpu_named(pinned.baseline_gpu, "--baseline-gpu").name
    elif pinned.baseline_gpu or not pinned.gpu:
        conditions["gpu"] = full.gpu
    link = full.link if conditions["gpu"] == full.gpu else None
    try:
        measured = Scenario(**conditions, batch_per_gpu=pinned.baseline_batch, link=link)
        measured = complete(measured, trace, calibration)[0]
    except InputError as error:
        raise InputError(error.message, (error.where or "--ms").replace("--", "--baseline-", 1)) from None
    job = build_job(measured, trace, calibration, constants)
    # One GPU pays none of these. Without them, scenarios that share a baseline share its cached solution.
    job = job.with_machine(constants=_NO_CONSTANTS, jitter=0.0, efficiency=1.0, overlap_slowdown=0.0)
    host_spread, device_spread = _prior_spreads(measured, trace, calibration, constants)
    named = known_gpu(pinned.baseline_gpu or trace.gpu or (calibration.gpu if calibration else None))
    if not named:  # the device could be anything, so it explains the baseline and the host is left alone
        host_spread, device_spread = 0.02, 2.0

    loader = job.options.loader
    step = _baseline_step(pinned, measured, job, (host_spread, device_spread), constants)
    unfed = job.with_options(loader=None) if loader and loader.workers else job
    solution = solve(unfed, step, host_spread, device_spread)
    if loader and loader.period_seconds(job.step_samples) > 0.95 * step:
        warnings.append(
            "The loader alone takes about as long as the baseline, so the baseline says little about compute."
        )
    elif not solution.reproduced:
        warnings.append(
            "The baseline is shorter than its own input copy, so it could not be matched. "
            "If the batch was already on the GPU, add --input-on device."
        )
    elif named and abs(math.log(solution.best.device)) > math.log(_PLAUSIBLE_DEVICE):
        expected = format_seconds(simulate(job).step_seconds)
        cause = "a loader stall, or" if solution.best.device > 1 else "a timing without synchronisation, or"
        warnings.append(
            f"The baseline's step of {format_seconds(step)} is far from the {expected} expected on the {named.label}. "
            f"Was it {cause} another GPU, batch size or precision?"
        )
    return measured, job, solution


def _baseline_step(
    pinned: Scenario, measured: Scenario, job: Job, spreads: tuple[float, float], c: Constants
) -> float:
    if pinned.baseline_throughput:
        return job.step_samples / pinned.baseline_throughput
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
    loader = job.options.loader
    unfed = job.with_options(loader=None) if loader and loader.workers else job
    even = step = seconds * min(1.0, job.step_samples / samples)
    for _ in range(20):
        speeds = solve(unfed, step, *spreads).best
        epoch = simulate_epoch(
            job.slowed(speeds.host, speeds.device), step, samples, drop_last, constants.overhead
        )
        if math.isclose(epoch.seconds, seconds, rel_tol=1e-6):
            return step
        step = max(step * seconds / epoch.seconds, even / 4)
    return step


def _cautions(asked: Scenario, job: Job, trace: Trace) -> list[str]:
    cautions, gpus = [], job.machine.gpus
    if trace.origin != "family":
        if abs(job.workload.parameter_ratio - 1) > 0.2:
            cautions.append(
                f"{trace.name} has {format_count(trace.parameter_count)} parameters. --params changes only the bytes "
                f"sent and stored, not compute; for a model of another size, use --model {trace.family}."
            )
        if asked.modules or asked.embedding_params:
            cautions.append(
                "--modules and --embedding-params shape a family only, so they have no effect here."
            )
    if trace.measurements and asked.gpu and trace.gpu and not known_gpu(trace.gpu):
        cautions.append(
            f"The trace's GPU, {trace.gpu!r}, is not in the catalogue, so its times are not rescaled."
        )
    if job.options.find_unused and len(job.workload.weights.trained) < len(job.workload.weights.parameters):
        cautions.append(
            "Parameters without gradients are taken to be frozen. If they are only unused, DDP sends them too."
        )
    sharded = gpus > 1 and job.options.strategy in ("fsdp", "zero2")
    if sharded and job.options.shard_units is None and not repeated_blocks(job.workload.trace):
        cautions.append(
            "The model has no repeated blocks, so it is one shard unit: gathered whole, with no overlap."
        )
    if job.options.strategy == "dp":
        if idle := gpus - len(chunk_sizes(job.options.batch, gpus)):
            cautions.append(f"A batch of {job.options.batch:,} leaves {idle} of the {gpus} GPUs idle.")
        if gpus > _CHECKED_DATA_PARALLEL_GPUS:
            cautions.append(
                f"Extrapolating: published DataParallel runs have at most {_CHECKED_DATA_PARALLEL_GPUS} GPUs."
            )
    return cautions
