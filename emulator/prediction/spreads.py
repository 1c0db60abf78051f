"""How far compute times may be off, by what they rest on. All spreads are of logs."""

from __future__ import annotations

import math

from emulator.costs.constants import Group
from emulator.costs.rates import era, is_graphics_chip, tensor_family
from emulator.hardware.calibration import Calibration
from emulator.hardware.gpus import Gpu
from emulator.scenario.completed import Completed
from emulator.scenario.fields import Scenario
from emulator.scenario.gpu import known_gpu
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Trace

_WELL_MEASURED = ("volta", "ampere")
"""Generations whose data-centre cards have language-model runs from several clusters."""


def prior_spreads(scenario: Completed, spread: Group) -> tuple[float, float]:
    """Gives the spreads of host time and of device time, before any baseline."""
    trace, gpu, calibration = scenario.sources.trace, scenario.sources.gpu, scenario.sources.calibration
    if trace.measurements:
        # The standard error of the median step, for a recording on a noisy machine.
        noise = max(1.25 * timed.step_spread / math.sqrt(timed.steps or 1) for timed in trace.measurements)
        # A CPU's operators launch nothing, evict Python from the cache, and step the optimizer tensor by tensor.
        other = 2 * spread["host"] * scenario.sources.crosses_devices
        return math.hypot(spread["measured_host"], noise, other), math.hypot(spread["measured_device"], noise)
    own = calibration if calibration and calibration.gpu == scenario.gpu else None
    host = spread["current_host" if era(gpu) == "hopper" and not gpu.is_cpu else "host"]
    if calibration and (calibration.host.launch_seconds or (own and own.runs)):
        host = min(host, spread["calibrated_host"])
    if trace.origin == "family" or scenario.gpu == "cpu":
        return host, spread["family_device"]
    if not scenario.is_language:
        return host, _kernel_spread(gpu, own, trace, spread)
    # One framework's name stands for many programs, and past runs show some of their settings.
    trainer = spread["trainer"] * scenario.framework_spec.trainer
    if own and own.runs:
        return host, math.hypot(spread["fitted_framework"], 2 / 3 * trainer)
    program: tuple[float, ...] = spread["framework"], trainer, spread["experts"] * bool(scenario.experts)
    if scenario.experts and gpu.generation.startswith("cdna"):
        program += (spread["rocm_experts"],)
    return host, math.hypot(_kernel_spread(gpu, own, trace, spread), *program)


def _kernel_spread(gpu: Gpu | None, calibration: Calibration | None, trace: Trace, spread: Group) -> float:
    """The spread is narrower the more of this GPU's kernels were measured: for most, only matmuls and attention."""
    if (calibration and calibration.device.kernel_seconds) or (gpu and tensor_family(gpu) == "hopper"):
        return spread["measured_matmuls" if trace.family == "transformer" else "measured_kernels"]
    if trace.family != "transformer":
        return spread["device"]
    common = gpu and gpu.generation in _WELL_MEASURED and not is_graphics_chip(gpu)
    return spread["common_matmuls" if common else "rare_matmuls"]


def transfer_spread(measured: Scenario, asked: Completed, spread: Group) -> float:
    """Gives the log spread that carrying a measured compute time over to other conditions adds, batch size aside."""
    gpus = measured.gpu, asked.gpu
    device = max(_kernel_spread(known_gpu(gpu), None, asked.sources.trace, spread) for gpu in gpus)
    device = math.hypot(device, spread["framework"] * asked.is_language)
    sizes = [parse_input(sample).size if sample else 1 for sample in (measured.input, asked.input)]
    return math.hypot(
        device * (measured.gpu != asked.gpu),
        spread["device"] * (measured.gpu != asked.gpu and "cpu" in gpus) * 3,
        device * (measured.precision != asked.precision),
        min(device, spread["device"] / 2) * (measured.layout != asked.layout),
        spread["batch_doubling"] * math.log2(sizes[0] / sizes[1]),
    )
