"""The answer to one scenario."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from emulator.common.units import format_bytes
from emulator.costs.constants import Constants
from emulator.prediction.baseline_conditions import pin_baseline
from emulator.prediction.epoch import Epoch, simulate_epoch
from emulator.prediction.intervals import Uncertainty, uncertainty
from emulator.prediction.memory import memory_use
from emulator.prediction.resolve import Setup, on_one_gpu, resolve
from emulator.scenario.fields import Scenario
from emulator.sim.timeline import PhaseTime
from emulator.strategies.simulate import simulate

if TYPE_CHECKING:
    from emulator.prediction.comparison import WhatIf


MOST_PARTS = 1024
"""GPUs whose memory is listed part by part. Only a hypothetical node has more, and they are all alike."""


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Seconds and bytes. `_low` and `_high` bound a 90% interval. docs/predicting.md explains each key."""

    step_seconds: float
    step_seconds_low: float
    step_seconds_high: float
    epoch_seconds: float | None
    epoch_seconds_low: float | None
    epoch_seconds_high: float | None
    total_seconds: float | None
    steps_per_epoch: int | None
    samples_per_second: float
    speedup: float
    speedup_low: float
    speedup_high: float
    efficiency: float
    phases: Mapping[str, PhaseTime]
    resources: Mapping[str, float]
    bottleneck: str
    memory_bytes: tuple[int, ...] | None
    memory_parts: tuple[Mapping[str, int], ...] | None
    memory_capacity_bytes: int
    fits_memory: bool | None
    max_batch_per_gpu: int | None
    topology: str
    scenario: Mapping[str, Any]
    basis: Mapping[str, str]
    warnings: tuple[str, ...]
    what_if: WhatIf | None = None
    """With a method or a schedule: the same scenario without it, and the gain."""

    _asked: Scenario = field(repr=False, compare=False)
    """As it was asked, with the baseline's conditions pinned: the thing to vary."""
    _setup: Setup = field(repr=False, compare=False)
    _uncertainty: Uncertainty = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Plain data: what `--json` prints."""
        return {each.name: _plain(getattr(self, each.name)) for each in fields(self) if each.name[0] != "_"}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return _plain(vars(value)) if is_dataclass(value) else value


def epoch_of(setup: Setup, step_seconds: float) -> Epoch | None:
    s = setup.scenario
    if s.samples is None:
        return None
    return simulate_epoch(setup.job, step_seconds, s.samples, bool(s.drop_last), setup.constants.overhead)


def seconds_per_sample(setup: Setup, step_seconds: float, epoch: Epoch | None) -> float:
    """What scenarios are compared by: over an epoch if there is one, else over a steady step."""
    return epoch.seconds / (setup.scenario.samples or 1) if epoch else step_seconds / setup.job.step_samples


def _one_gpu(asked: Scenario, strategy: str | None, constants: Constants) -> tuple[float, Uncertainty]:
    setup = resolve(on_one_gpu(asked).but(strategy=strategy), constants)
    step = simulate(setup.job).step_seconds
    return seconds_per_sample(setup, step, epoch_of(setup, step)), uncertainty(setup, step)


def predict_scenario(scenario: Scenario, constants: Constants | None = None) -> Prediction:
    asked = pin_baseline(scenario)
    setup = resolve(asked, constants)
    job, s, warnings = setup.job, setup.scenario, list(setup.warnings)
    run = simulate(job)
    step, unsure = run.step_seconds, uncertainty(setup, run.step_seconds)
    low, high = unsure.interval(1.0)
    epoch = epoch_of(setup, step)

    speedup, speedup_range = 1.0, (1.0, 1.0)
    if job.machine.gpus > 1:
        alone, alone_unsure = _one_gpu(asked, s.strategy, setup.constants)
        speedup = alone / seconds_per_sample(setup, step, epoch)
        speedup_range = alone_unsure.relative_to(unsure).interval(speedup)

    memory, capacity = memory_use(job, setup.constants.overhead), job.workload.gpu.memory_bytes
    if memory and not memory.fits:
        fix = (
            f"At most {memory.max_batch_per_gpu:,} per GPU would."
            if memory.max_batch_per_gpu
            else "No batch size would."
        )
        warnings.append(f"This does not fit in {format_bytes(capacity)}, so it would not run. {fix}")
    if s.epochs and not epoch:
        warnings.append("--epochs has no effect without --samples or --dataset.")
    interconnect = job.machine.interconnect
    prediction = Prediction(
        step_seconds=step,
        step_seconds_low=step * low,
        step_seconds_high=step * high,
        epoch_seconds=epoch.seconds if epoch else None,
        epoch_seconds_low=epoch.seconds * low if epoch else None,
        epoch_seconds_high=epoch.seconds * high if epoch else None,
        total_seconds=epoch.seconds + ((s.epochs or 1) - 1) * epoch.later_seconds if epoch else None,
        steps_per_epoch=epoch.steps if epoch else None,
        samples_per_second=job.step_samples / step,
        speedup=speedup,
        speedup_low=speedup_range[0],
        speedup_high=speedup_range[1],
        efficiency=speedup / job.machine.gpus,
        phases=run.phases,
        resources=run.resources,
        bottleneck=max(run.resources, key=run.resources.__getitem__),
        memory_bytes=tuple(round(each.total) for each in memory.per_gpu) if memory else None,
        memory_parts=tuple(
            {k: round(v) for k, v in each.parts.items()} for each in memory.per_gpu[:MOST_PARTS]
        )
        if memory
        else None,
        memory_capacity_bytes=capacity,
        fits_memory=memory.fits if memory else None,
        max_batch_per_gpu=memory.max_batch_per_gpu if memory and setup.trace.batch_known else None,
        topology=", ".join(filter(None, (interconnect.description, interconnect.network_description))),
        scenario={name: _described(value) for name, value in vars(s).items()},
        basis=setup.basis,
        warnings=tuple(warnings),
        _asked=asked,
        _setup=setup,
        _uncertainty=unsure,
    )
    if not (s.method or s.schedule):
        return prediction
    from emulator.prediction.compare import with_comparison

    return with_comparison(prediction)


def _described(value: Any) -> Any:
    """Objects that were given from Python appear by name."""
    if isinstance(value, tuple):
        return tuple(map(_described, value))
    if value is None or isinstance(value, str | int | float):
        return value
    return str(getattr(value, "name", type(value).__name__))
