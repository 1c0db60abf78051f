"""How far compute times may be off, by what they rest on. All spreads are of logs."""

from __future__ import annotations

import math

from emulator.costs.constants import Constants, Group
from emulator.costs.rates import is_graphics_chip
from emulator.hardware.calibration import Calibration
from emulator.scenario.defaults import default_precision
from emulator.scenario.fields import Scenario
from emulator.scenario.recorded import crosses_devices
from emulator.scenario.sources import gpu_named, known_gpu
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Trace

_WELL_MEASURED = ("volta", "ampere", "hopper")
"""Generations whose data-centre cards have language-model runs from several clusters."""


def prior_spreads(
    s: Scenario, trace: Trace, calibration: Calibration | None, constants: Constants
) -> tuple[float, float]:
    """Of host and of device time, before any baseline."""
    spread = constants.spread
    if trace.measurements:
        # The standard error of the median step, for a recording on a noisy machine.
        noise = max(1.25 * each.step_spread / math.sqrt(each.steps or 1) for each in trace.measurements)
        # A CPU's operators launch nothing, evict Python from the cache, and step the optimizer tensor by tensor.
        other = 2 * spread["host"] * crosses_devices(trace, s)
        return math.hypot(spread["measured_host"], noise, other), math.hypot(spread["measured_device"], noise)
    host = spread["calibrated_host" if calibration and calibration.host.launch_seconds else "host"]
    if s.layers is not None and s.gpu != "cpu":
        return _decoder_spreads(s, calibration, spread)
    rough = trace.origin == "family" or s.gpu == "cpu"
    return host, spread["family_device" if rough else "device"]


def _decoder_spreads(s: Scenario, calibration: Calibration | None, spread: Group) -> tuple[float, float]:
    """A decoder's kernels are few and large, so they are known far better than a CNN's."""
    trainer = spread["trainer"] * (s.framework == "transformers")
    if calibration and calibration.runs and calibration.gpu == s.gpu:  # past runs show some of those settings
        return spread["calibrated_host"], math.hypot(spread["fitted_decoder_device"], 2 / 3 * trainer)
    gpu = known_gpu(s.gpu, calibration)
    common = gpu and gpu.generation in _WELL_MEASURED and not is_graphics_chip(gpu)
    device = spread["decoder_device" if common else "rare_decoder_device"]
    return spread["decoder_host"], math.hypot(device, spread["experts"] * bool(s.experts), trainer)


def as_measured(trace: Trace, s: Scenario) -> Scenario:
    gpu = known_gpu(trace.gpu) or gpu_named(s.gpu or "")
    return Scenario(
        gpu=gpu.name, precision=default_precision(trace, gpu), input=trace.input, layout=trace.layout
    )


def transfer_spread(measured: Scenario, asked: Scenario, constants: Constants) -> float:
    """The log spread that carrying a measured compute time over to other conditions adds, batch size aside."""
    spread = constants.spread
    device = spread["device" if asked.layers is None else "rare_decoder_device"]
    inputs = [parse_input(each.input).size if each.input else 1 for each in (measured, asked)]
    return math.hypot(
        device * (measured.gpu != asked.gpu),
        spread["device"] * (measured.gpu != asked.gpu and "cpu" in (measured.gpu, asked.gpu)) * 3,
        device * (measured.precision != asked.precision),
        spread["device"] * (measured.layout != asked.layout) / 2,
        spread["batch_doubling"] * math.log2(inputs[0] / inputs[1]),
    )
