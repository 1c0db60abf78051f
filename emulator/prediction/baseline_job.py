"""Explains a baseline by the job that it describes, and carries the speeds that explain it over to the question."""

from __future__ import annotations

import math
from functools import lru_cache

from msgspec import structs

from emulator.common.errors import InputError, blaming
from emulator.common.units import format_seconds
from emulator.costs.constants import Group
from emulator.hardware.machine import UNHINDERED
from emulator.prediction.baseline import Solution, solve, with_python_kept, without_workers
from emulator.prediction.baseline_conditions import measured_scenario
from emulator.prediction.epoch import simulate_epoch
from emulator.prediction.recorded import with_recording
from emulator.prediction.setup import Setup, uncorrected_setup
from emulator.prediction.size import utilization
from emulator.prediction.spreads import prior_spreads, transfer_spread
from emulator.scenario.fields import BASELINE_TIMES, Scenario, flag
from emulator.scenario.gpu import gpu_name, known_gpu
from emulator.scenario.pace import Pace, parse_pace
from emulator.scenario.sources import unknown_gpu
from emulator.strategies.hooks import Hooked
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate

_PLAUSIBLE_DEVICE, _LOADER_BOUND = 3.0, 0.95
_NO_CONSTANTS = Group()
_JOINING = ("gpus", "nodes", "strategy", "link")
_Spreads = tuple[float, float]


def with_baseline(setup: Setup, pinned: Scenario) -> Setup:
    """`pinned` is the question, with its baseline's conditions written out."""
    given = [flag(name) for name in BASELINE_TIMES if getattr(pinned, name)]
    if len(given) > 1:
        raise InputError(f"give one baseline. Leave out either this or {given[1]}.", given[0])
    full, spread = setup.scenario, setup.constants.spread
    measured = measured_scenario(pinned, full)
    base, warnings = with_recording(uncorrected_setup(measured, setup.constants)), list[str]()
    with blaming(given[0]):
        solution = _explained(base, pinned, warnings)
    # The baseline's host carries over as it is, whatever host the scenario's GPU usually has.
    job = setup.job.with_machine(host_factor=base.job.machine.host_factor).slowed(*solution.best)
    if setup.calibration and setup.calibration.host.clone_seconds and measured.gpus == 1:
        job = with_python_kept(job, solution.best.host)
    # A step on several GPUs does not say how much of it was compute.
    rejoined = any(getattr(measured, name) != getattr(full, name) for name in _JOINING)
    unsure = math.hypot(
        transfer_spread(measured, full, spread),
        spread["batch_doubling"] * math.log2(job.device_batch / base.job.device_batch),
        spread["device"] * (measured.gpus > 1 and rejoined),
    )
    host = "estimated" if setup.basis["host"] == "preset" else setup.basis["host"]
    basis = setup.basis | {"compute": "extrapolated" if unsure else "measured", "host": host}
    setup = structs.replace(setup, job=job, baseline=solution, warnings=(*warnings, *setup.warnings))
    return structs.replace(setup, basis=basis, host_spread=0.0, device_spread=unsure)


def _explained(base: Setup, pinned: Scenario, warnings: list[str]) -> Solution:
    """Finds the speeds at which the baseline's own job takes what was measured."""
    job, loader, there = base.job, base.job.habits.loader, pinned.updated(gpu=pinned.baseline_gpu)
    is_bare = job.habits.offload == "none" and not (
        job.strategy.runs_alone and isinstance(job.strategy, Hooked)
    )
    if job.machine.gpus == 1 and is_bare:
        # One GPU pays none of these. Without them, scenarios that share a baseline share its cached solution.
        job = job.with_machine(constants=_NO_CONSTANTS, jitter=0.0, link=UNHINDERED, network=UNHINDERED)
    gpu = known_gpu(gpu_name(there, base.trace, base.calibration), base.calibration)
    # A device without a name could be anything, so it explains the baseline and the host is left alone.
    spreads = prior_spreads(base.scenario, base.constants.spread) if gpu else (0.02, 2.0)
    step = _measured_step(base.with_job(job), pinned, spreads)
    loading = loader.period_seconds(job.step_samples // job.loaders) if loader else 0.0
    if loading > step:
        job = job.with_habits(loader=None)
        step = _measured_step(base.with_job(job), pinned, spreads)
    if not unknown_gpu(there, base.scenario.sources):
        _check_peak(base, pinned, step)
    solution = solve(without_workers(job), step, *spreads)
    if not solution.reproduced:
        raise _unmatched(job, step, solution.equation.fixed_seconds)
    if loading > _LOADER_BOUND * step:
        warnings.append(
            "The loader alone takes about as long as the baseline, so the baseline says little about compute."
            if loading < step / _LOADER_BOUND
            else "The baseline is faster than this loader, so it is taken to have been measured without it."
        )
    elif gpu and abs(math.log(solution.best.device)) > math.log(_PLAUSIBLE_DEVICE):
        expected = format_seconds(simulate(job).step_seconds)
        cause = "a loader stall" if solution.best.device > 1 else "a timing without synchronisation"
        warnings.append(
            f"The baseline's step of {format_seconds(step)} is far from the {expected} expected on the {gpu.label}. "
            f"Was it {cause}, or another GPU, batch size or precision?"
        )
    return solution


def _check_peak(base: Setup, pinned: Scenario, step: float) -> None:
    share = utilization(base.size, base.job, step) or 0.0
    if share <= {"nvfp4": 4, "fp8": 2}.get(base.scenario.precision, 1):
        return
    flags = "--baseline-gpu, --baseline-gpus and --baseline-batch"
    fix = f"Check {flags}, and that the timing waited for the GPU."
    if isinstance(rate := pinned.baseline_throughput, float):
        fix = f"A bare number counts samples a second. For tokens, write {rate:.12g}tokens/s."
    peak = f"the peak rate of the {base.scenario.sources.gpu.label}"
    raise InputError(f"a step of {format_seconds(step)} takes {share:,.1f} times {peak}. {fix}")


def _unmatched(job: Job, step: float, fixed: float) -> InputError:
    if job.machine.gpus > 1:
        cause, fix = "its transfers", "Check --link and --network, or give a baseline from one GPU."
    elif job.habits.offloads:
        cause, fix = "offloading", "If it ran without that, add --baseline-offload none."
    elif job.habits.loader and not job.habits.loader.workers:
        cause, fix = "loading its batch", "If it ran with workers, add --baseline-workers N."
    else:
        cause, fix = "its input copy", "If the batch was already on the GPU, add --baseline-input-on device."
    since = f"since {cause} would take {format_seconds(fixed)}"
    return InputError(f"a step of {format_seconds(step)} leaves no time for the model, {since}. {fix}")


def _measured_step(base: Setup, pinned: Scenario, spreads: _Spreads) -> float:
    measured, seconds, overhead = base.scenario, pinned.baseline_epoch, base.constants.overhead
    if rate := pinned.baseline_throughput:
        pace = parse_pace(rate) or Pace(1 / float(rate), "sample")
        return pace.step_seconds(base.job.step_samples, measured.input)
    if not seconds:
        return (pinned.baseline_ms or 0.0) / 1e3
    if measured.samples is None:
        raise InputError("needs the size of the epoch. Add --samples or --dataset.")
    return _step_of_epoch(base.job, seconds, measured.samples, measured.drop_last, spreads, overhead)


@lru_cache(maxsize=256)
def _step_of_epoch(
    job: Job, seconds: float, samples: int, drop_last: bool, spreads: _Spreads, overhead: Group
) -> float:
    """Finds the steady step for which the simulated epoch, with its first and last steps, takes `seconds`."""
    even = step = seconds * min(1.0, job.step_samples / samples)
    for _ in range(20):
        speeds = solve(without_workers(job), step, *spreads).best
        epoch = simulate_epoch(job.slowed(*speeds), step, samples, drop_last, overhead)
        if math.isclose(epoch.seconds, seconds, rel_tol=1e-6):
            break
        step = max(step * seconds / epoch.seconds, even / 4)
    return step
