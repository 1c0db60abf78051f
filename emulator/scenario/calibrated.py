"""Puts what a calibration measured of the host and the device in place of the fitted constants."""

from __future__ import annotations

from functools import lru_cache

from emulator.costs.constants import Constants
from emulator.costs.probed import measured_gpu
from emulator.costs.software import Software
from emulator.hardware.calibration import Calibration
from emulator.hardware.gpus import Gpu
from emulator.scenario.fields import version_numbers
from emulator.scenario.gpu import calibrated_card
from emulator.scenario.sources import measured_version

TENSORS_PER_MODULE = 2
"""Parameters and buffers per module in a CNN with batch norm, which `clone_seconds` is measured on."""


def clone_seconds(constants: Constants) -> float:
    """Gives the constants' counterpart of `MeasuredHost.clone_seconds`."""
    return constants.parallel["clone_seconds"] + TENSORS_PER_MODULE * constants.parallel["attach_seconds"]


@lru_cache(maxsize=256)
def calibrated_constants(constants: Constants, calibration: Calibration | None) -> Constants:
    if calibration is None:
        return constants
    host, values = calibration.host, {}
    if host.launch_seconds:
        values["host.launch_seconds"] = host.launch_seconds
    # What was not measured is taken to be as much slower or faster as launches are.
    usual = (host.launch_seconds or constants.host["launch_seconds"]) / constants.host["launch_seconds"]
    cloning = host.clone_seconds / clone_seconds(constants) if host.clone_seconds else usual
    for name in ("walk_seconds", "clone_seconds", "attach_seconds"):
        values[f"parallel.{name}"] = constants.parallel[name] * cloning
    for name, measured in (
        ("thread_seconds", host.thread_seconds),
        ("gil_handoff_seconds", host.gil_handoff_seconds),
        ("replan_seconds", host.plan_seconds),
        ("hopper_replan_seconds", host.plan_seconds),
    ):
        values[f"parallel.{name}"] = constants.parallel[name] * usual if measured is None else measured
    return constants.replaced(values)


@lru_cache(maxsize=256)
def calibrated_gpu(gpu: Gpu, constants: Constants, calibration: Calibration | None) -> Gpu:
    """Gives the GPU on which the roofline gives the measured rates, for the kernels that they were measured on."""
    if calibration is None or calibrated_card(calibration) != gpu:  # they describe only their own GPU
        return gpu
    version = version_numbers(measured_version(calibration))
    return measured_gpu(gpu, calibration.device, Software(version), constants.device)
