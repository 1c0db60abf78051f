"""Puts what a calibration measured of the host and the device in place of the fitted constants."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from msgspec import structs

from emulator.costs.constants import Constants
from emulator.costs.roofline import large_kernel_flops, stream_rate
from emulator.hardware.calibration import Calibration, Device
from emulator.hardware.gpus import Gpu

TENSORS_PER_MODULE = 2
"""Parameters and buffers per module in a CNN with batch norm, which `clone_seconds` is measured on."""

_PEAKS = {
    "fp64": "fp64_flops",
    "fp32": "fp32_flops",
    "tf32": "tf32_flops",
    "bf16": "half_flops",
    "fp16": "half_flops",
}


@lru_cache(maxsize=256)
def applicable(calibration: Calibration, on_cpu: bool) -> Calibration:
    """Between a CPU and a GPU only Python's own costs carry over: a CPU's operators launch no kernels."""
    if calibration.gpu is None or (calibration.gpu == "cpu") == on_cpu:
        return calibration
    host = structs.replace(calibration.host, launch_seconds=None, gil_handoff_seconds=None)
    return structs.replace(calibration, host=host, device=Device())


def clone_seconds(constants: Constants) -> float:
    """The constants' counterpart of `Host.clone_seconds`."""
    return constants.parallel["clone_seconds"] + TENSORS_PER_MODULE * constants.parallel["attach_seconds"]


@lru_cache(maxsize=256)
def calibrated_constants(constants: Constants, calibration: Calibration) -> Constants:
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
    ):
        values[f"parallel.{name}"] = constants.parallel[name] * usual if measured is None else measured
    return constants.replaced(values)


@lru_cache(maxsize=256)
def calibrated_gpu(gpu: Gpu, constants: Constants, calibration: Calibration) -> Gpu:
    """The GPU with the peaks at which the roofline gives the measured rates."""
    device = calibration.device
    if device.memory_bandwidth:
        gpu = replace(
            gpu,
            memory_bandwidth=gpu.memory_bandwidth
            * device.memory_bandwidth
            / stream_rate(gpu, constants.device),
        )
    for precision, peak in _PEAKS.items():
        measured = [
            (kind, rate)
            for kind, rates in (("matmul", device.matmul_flops), ("convolution", device.convolution_flops))
            for name, rate in rates.items()
            if name == precision and getattr(gpu, peak)
        ]
        for _ in range(4 if measured else 0):  # memory bounds the rate too, so it is not quite proportional
            ratio = 1.0
            for kind, rate in measured:
                ratio *= rate / large_kernel_flops(gpu, kind, precision, constants.device)
            gpu = replace(gpu, **{peak: getattr(gpu, peak) * ratio ** (1 / len(measured))})
    return gpu
