"""The answer to one scenario."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from emulator.common.errors import InputError
from emulator.common.units import format_bytes, split_money
from emulator.costs.constants import Constants
from emulator.costs.optimizers import OPTIMIZERS
from emulator.prediction.baseline_conditions import pin_baseline
from emulator.prediction.bottleneck import find_bottleneck, slower_link
from emulator.prediction.estimate import Estimate
from emulator.prediction.failures import Failures, failure_warning, failures_of
from emulator.prediction.memory import MemoryUse, offloaded_bytes
from emulator.prediction.resolve import on_one_gpu, resolve
from emulator.prediction.setup import Setup
from emulator.prediction.size import ModelSize, utilization
from emulator.prediction.what_if import Figures, WhatIf
from emulator.scenario.completed import Completed
from emulator.scenario.fields import Scenario
from emulator.scenario.kinds import MAX_ACCUMULATION
from emulator.scenario.parsing import plain_value
from emulator.scenario.recorded import holds_one_count
from emulator.sim.ledger import Memory
from emulator.sim.timeline import PhaseTime
from emulator.strategies.job import Job
from emulator.trace.schema import DTYPE_BYTES

if TYPE_CHECKING:
    from emulator.launch.reader import LaunchFiles

MOST_PARTS = 1024
"""GPUs whose memory is listed part by part. Only a hypothetical node has more, and they are all alike."""
KEYS = (
    *("step_seconds", "step_seconds_low", "step_seconds_high"),
    *("epoch_seconds", "epoch_seconds_low", "epoch_seconds_high", "total_seconds", "steps_per_epoch"),
    *("real_seconds", "goodput", "checkpoint_interval_seconds", "checkpoint_seconds", "expected_failures"),
    *("cost", "step_cost", "samples_per_second", "speedup", "speedup_low", "speedup_high", "efficiency"),
    *("phases", "resources", "bottleneck"),
    *("memory_bytes", "memory_parts", "memory_capacity_bytes", "fits_memory", "max_batch_per_gpu"),
    *("memory_close_call", "peak_memory_bytes", "reserved_memory_bytes", "stage_memory_bytes"),
    *("host_memory_bytes", "parameters", "trained_parameters", "tokens_per_second", "mfu"),
    *("topology", "scenario", "basis", "warnings", "what_if"),
)
"""The attributes that `--json` prints, in order."""


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Its figures are in seconds and bytes. `_low` and `_high` bound a 90% interval.

    Intervals, the speedup, the bottleneck and the largest batch each take more simulations, so they are worked
    out when first read.
    """

    step_seconds: float
    epoch_seconds: float | None
    total_seconds: float | None
    steps_per_epoch: int | None
    real_seconds: float | None
    """`total_seconds`, with failures and checkpoints if they are counted."""
    goodput: float | None
    """With `mtbf`: the share of the real duration that failures and checkpoints leave."""
    checkpoint_interval_seconds: float | None
    checkpoint_seconds: float | None
    expected_failures: float | None
    cost: float | None
    """With `price`: what the GPUs cost for the real duration."""
    step_cost: float | None
    samples_per_second: float
    phases: Mapping[str, PhaseTime]
    resources: Mapping[str, float]
    memory_bytes: tuple[int, ...] | None
    memory_parts: tuple[Mapping[str, int], ...] | None
    peak_memory_bytes: int | None
    reserved_memory_bytes: int | None
    """What the allocator holds on the fullest GPU, as `torch.cuda.max_memory_reserved`."""
    stage_memory_bytes: tuple[int, ...] | None
    """In a pipeline: the peak on each of its ranks."""
    host_memory_bytes: int | None
    """With `offload`: what it keeps in one host's memory."""
    memory_capacity_bytes: int | None
    """None for a GPU that neither the catalogue nor a calibration describes."""
    parameters: int | None
    trained_parameters: int | None
    tokens_per_second: float | None
    mfu: float | None
    fits_memory: bool | None
    topology: str
    scenario: Mapping[str, Any]
    basis: Mapping[str, str]
    warnings: tuple[str, ...]
    what_if: WhatIf | None
    """With a method or a schedule: the same scenario without it, and the gain."""

    launch: LaunchFiles | None = field(default=None, repr=False, compare=False)
    """The launch files that the question came from."""
    model_name: str = field(repr=False, compare=False)
    batch_known: bool = field(repr=False, compare=False)
    """False for a trace that does not say how many samples its step had."""
    rates_calibrated: bool = field(repr=False, compare=False)
    fitted_to_runs: bool = field(repr=False, compare=False)
    failures: Failures | None = field(repr=False, compare=False)
    asked: Scenario = field(repr=False, compare=False)
    """The question as it was asked, with its baseline's conditions written out. Advice varies this."""
    estimate: Estimate = field(repr=False, compare=False)
    one_gpu: Estimate | None = field(repr=False, compare=False)
    """What the speedup is against. None if the weights and their state alone overfill one GPU."""

    @property
    def setup(self) -> Setup:
        return self.estimate.setup

    @property
    def job(self) -> Job:
        return self.setup.job

    @property
    def completed(self) -> Completed:
        """This is the question with its defaults filled in. `scenario` has the same fields as plain data."""
        return self.setup.scenario

    @property
    def interval_factors(self) -> tuple[float, float]:
        """These bound the 90% interval of any time or cost that follows from the step."""
        return self.step_seconds_low / self.step_seconds, self.step_seconds_high / self.step_seconds

    @property
    def step_seconds_low(self) -> float:
        return self.estimate.uncertainty.interval(self.step_seconds)[0]

    @property
    def step_seconds_high(self) -> float:
        return self.estimate.uncertainty.interval(self.step_seconds)[1]

    @property
    def epoch_seconds_low(self) -> float | None:
        return self.epoch_seconds and self.estimate.uncertainty.interval(self.epoch_seconds)[0]

    @property
    def epoch_seconds_high(self) -> float | None:
        return self.epoch_seconds and self.estimate.uncertainty.interval(self.epoch_seconds)[1]

    @property
    def speedup(self) -> float | None:
        """This is None if one GPU cannot hold the model, whatever the batch."""
        memory = self.one_gpu and self.memory_capacity_bytes and self.one_gpu.memory
        if not self.one_gpu or (memory and not (memory.fits or memory.max_batch_per_gpu)):
            return None
        return self.one_gpu.seconds_per_sample / self.estimate.seconds_per_sample

    @property
    def speedup_low(self) -> float | None:
        return self.speedup and self._speedup_range(self.speedup)[0]

    @property
    def speedup_high(self) -> float | None:
        return self.speedup and self._speedup_range(self.speedup)[1]

    def _speedup_range(self, speedup: float) -> tuple[float, float]:
        gpus = self.job.machine.gpus
        if gpus == 1 or not self.one_gpu:
            return speedup, speedup
        low, high = self.one_gpu.uncertainty.relative_to(self.estimate.uncertainty).interval(speedup)
        # Where each GPU does all that the one did, no error in our inputs can make them more than so many.
        bounded = not (self.asked.global_batch or self.job.strategy.shards)
        return low, min(high, max(float(gpus), speedup)) if bounded else high

    @property
    def efficiency(self) -> float | None:
        return self.speedup and self.speedup / self.job.machine.gpus

    @cached_property
    def bottleneck(self) -> str:
        """Names the resource that would shorten the step most if it were twice as fast."""
        return find_bottleneck(self.job, self.resources)

    @cached_property
    def limited_by(self) -> str:
        """This is `bottleneck`, but says `upload` where the link's time goes to copies from the host."""
        return slower_link(self.job) if self.bottleneck == "link" else self.bottleneck

    @property
    def max_batch_per_gpu(self) -> int | None:
        known = self.batch_known and self.memory_capacity_bytes
        return self.estimate.memory.max_batch_per_gpu if known and self.estimate.memory else None

    @property
    def memory_close_call(self) -> bool | None:
        """Tells whether the need is so near the GPU's memory that `fits_memory` may be wrong."""
        memory = self.estimate.memory
        return memory.close_call if memory and self.memory_capacity_bytes else None

    def to_dict(self) -> dict[str, Any]:
        """Gives the plain data that `--json` prints."""
        read = {"launch": self.launch.to_dict()} if self.launch else {}
        encoded = msgspec.json.encode({name: getattr(self, name) for name in KEYS}, enc_hook=plain_value)
        return msgspec.json.decode(encoded, type=dict[str, Any]) | read


def rent(scenario: Completed, seconds: float) -> float | None:
    """Gives what the scenario's GPUs cost for so long, if it has a price."""
    return None if scenario.price is None else split_money(scenario.price)[0] * scenario.gpus * seconds / 3600


def predict_scenario(scenario: Scenario, constants: Constants | None = None) -> Prediction:
    """Every command, and the Python API, gets its answers here."""
    asked = pin_baseline(scenario)
    setup = resolve(asked, constants)
    job, full, own, size = setup.job, setup.scenario, Estimate(setup), setup.size
    alone = own if full.gpus == 1 else _one_gpu_estimate(asked, setup, size)
    step, epoch, memory, warnings = own.step_seconds, own.epoch, own.memory, list(setup.warnings)
    if memory and not own.fits:
        warnings.append(_does_not_fit(memory, job.workload.gpu.memory_bytes))
    if full.epochs and not epoch:
        warnings.append("--epochs has no effect without --samples or --dataset.")
    fits = memory.fits if memory and not setup.unknown_gpu else None
    total = epoch.total_seconds(full.epochs) if epoch else None
    what_if = _what_if(asked, own, alone, bool(fits), warnings) if full.method or full.schedule else None
    if what_if and what_if.stages:
        total = sum(stage.seconds for stage in what_if.stages)
    failures = failures_of(setup, total, step)
    if warning := failure_warning(setup, total, failures):
        warnings.append(warning)
    goodput, links = failures.goodput if failures else 1.0, job.machine.interconnect
    real, wirings = total and total / goodput, filter(None, (links.description, links.network_description))
    return Prediction(
        step_seconds=step,
        epoch_seconds=epoch.seconds if epoch else None,
        total_seconds=total,
        steps_per_epoch=epoch.steps if epoch else None,
        real_seconds=real,
        goodput=goodput if failures else None,
        checkpoint_interval_seconds=failures.interval_seconds if failures else None,
        checkpoint_seconds=failures.checkpoint_seconds if failures else None,
        expected_failures=real / failures.apart_seconds if failures and real else None,
        cost=real and rent(full, real),
        step_cost=rent(full, step / goodput),
        samples_per_second=job.step_samples / step,
        phases=own.phases,
        resources=own.resources,
        memory_bytes=tuple(round(gpu.total) for gpu in memory.per_gpu) if memory else None,
        memory_parts=tuple(map(_rounded_parts, memory.per_gpu[:MOST_PARTS])) if memory else None,
        peak_memory_bytes=round(memory.fullest.total) if memory else None,
        reserved_memory_bytes=round(memory.reserved) if memory else None,
        stage_memory_bytes=tuple(round(rank.total) for rank in (memory.stages if memory else ())) or None,
        host_memory_bytes=offloaded_bytes(job),
        memory_capacity_bytes=None if setup.unknown_gpu else job.workload.gpu.memory_bytes,
        parameters=size.parameters,
        trained_parameters=size.trained_parameters,
        tokens_per_second=size.tokens_per_sample and size.tokens_per_sample * job.step_samples / step,
        mfu=None if setup.unknown_gpu else _mfu(full, utilization(size, job, step)),
        fits_memory=fits,
        topology=", ".join(wirings) + job.machine.nodes.fabric,
        scenario=full.shown(),
        basis=setup.basis,
        warnings=tuple(dict.fromkeys(warnings)),
        what_if=what_if,
        model_name=setup.trace.name,
        batch_known=setup.trace.batch_known,
        rates_calibrated=bool(setup.calibration and setup.calibration.device.matmul_flops),
        fitted_to_runs=setup.fitted_to_runs,
        failures=failures,
        asked=asked,
        estimate=own,
        one_gpu=alone,
    )


def _rounded_parts(memory: Memory) -> dict[str, int]:
    return {name: round(size) for name, size in memory.parts.items()}


def _mfu(scenario: Completed, share: float | None) -> float | None:
    """Narrower arithmetic, or a what-if that skips work, can outrun the 16-bit peak. No share of it is then given."""
    if not share or share <= 1:
        return share
    if scenario.precision in ("fp8", "nvfp4") or scenario.method or scenario.schedule:
        return None
    if scenario.has_baseline:
        cause = f"carried over to this scenario, the baseline gives {share:,.1f} times the GPUs' peak rate."
        raise InputError(f"{cause} Check --baseline-gpu, --baseline-batch and --baseline-precision.")
    return share


def _does_not_fit(memory: MemoryUse, capacity: int) -> str:
    most = memory.max_batch_per_gpu
    if memory.close_call:
        return (
            f"This does not fit in {format_bytes(capacity)} by our count, but it is a close call, and may run. "
            "Try it, with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        ) + f" At most {most:,} per GPU would fit." * bool(most)
    fix = f"At most {most:,} per GPU would." if most else "A smaller batch alone would not help."
    return f"This does not fit in {format_bytes(capacity)}, so it would not run. {fix}"


def _one_gpu_estimate(asked: Scenario, setup: Setup, size: ModelSize) -> Estimate | None:
    """Resolves the one-GPU job now, since the question's files may be gone when the speed-up is read.

    It gives None if one GPU plainly cannot run the job.
    """
    full = setup.scenario
    if holds_one_count(setup.trace):
        return None
    if full.is_language:
        if _overfills_one_gpu(setup, size) or full.global_batch > MAX_ACCUMULATION:
            return None
        count = None if asked.global_batch else full.accumulation
        asked = asked.updated(framework=full.framework, batch_per_gpu=full.batch_per_gpu, accumulation=count)
    return Estimate(resolve(on_one_gpu(asked).but(strategy=full.strategy), setup.constants))


def _overfills_one_gpu(setup: Setup, size: ModelSize) -> bool:
    """Counts only the weights, gradients and optimizer, since a language model's whole trace is costly to build."""
    full, job = setup.scenario, setup.job
    cost, stepped = OPTIMIZERS[job.habits.optimizer], job.precision.optimizer
    width = 2 if stepped == "own" else DTYPE_BYTES[stepped]
    state = width - 2 + cost.state * (DTYPE_BYTES[cost.state_dtype] if cost.state_dtype else width)
    least = (size.parameters or 0) * (0.5 if full.tuning == "qlora" else 2)
    least += (size.trained_parameters or 0) * (2 + state * (full.offloaded_state == "none"))
    return least > job.workload.gpu.memory_bytes and full.offloaded_state != "all"


def _what_if(
    asked: Scenario, own: Estimate, alone: Estimate | None, fits: bool, warnings: list[str]
) -> WhatIf:
    from emulator.prediction.over_training import over_training

    without = predict_scenario(asked.but(method=None, schedule=None), own.setup.constants)
    gain = without.step_seconds / own.step_seconds
    low, high = without.estimate.uncertainty.relative_to(own.uncertainty).interval(gain)
    one_gpu_gain = without.one_gpu.step_seconds / alone.step_seconds if alone and without.one_gpu else gain
    figures = Figures(*(getattr(without, name) for name in Figures.__struct_fields__))
    return WhatIf(figures, gain, low, high, one_gpu_gain, over_training(own.setup, fits, warnings))
