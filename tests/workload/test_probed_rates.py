"""A calibration's rates and times are held against the model's times for the probes' own kernels."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import emulator
from emulator.calibrate.probe.kernels import layer_call
from emulator.capture.meta.device import MetaTracer
from emulator.costs import single
from emulator.costs.constants import default_constants
from emulator.costs.probed import Probe, kernel_probes, measured_gpu, probed_seconds
from emulator.costs.roofline import device_seconds
from emulator.costs.software import CURRENT
from emulator.costs.table import KERNEL, Table
from emulator.hardware.calibration import Calibration, MeasuredDevice
from emulator.hardware.gpus import find_gpu
from emulator.models.builtin import load_builtin
from emulator.trace.schema import Convolution
from emulator.transforms.precision import with_precision

DEVICE = default_constants().device
H100 = Path(__file__).parents[1] / "fixtures" / "h100"


def probe_seconds(probe, gpu):
    return probed_seconds(single.kernels_of(probe.calls), gpu, probe.form, CURRENT, DEVICE)


def rate(gpu, precision, calls):
    """Of the first call that takes 20 ms, or else of the last."""
    for call in calls:
        if (seconds := probe_seconds(Probe("", [[call]], precision), gpu)) >= 0.02:
            break
    return call.fields["flops"] / seconds


def probe(gpu, matmul=1.0, convolution=1.0, memory=1.0):
    """What the released probe would report if the model were the truth. Its shapes are spelled out here."""
    matmuls, convolutions = {}, {}
    for precision in ("fp32", "fp64", *["tf32"] * bool(gpu.tf32_flops), *["fp16"] * bool(gpu.half_flops)):
        dtype, shape = precision.replace("tf32", "fp32"), Convolution(256, 256, (3, 3))
        squares = [single.matmul(side, side, side, dtype) for side in (512, 1024, 2048, 4096, 8192)]
        images = [
            single.square_convolution(shape, batch, 28, dtype, "channels-last")[0]
            for batch in (1, 4, 16, 64, 256)
        ]
        matmuls[precision] = matmul * rate(gpu, precision, squares)
        if precision != "fp64":
            convolutions[precision] = convolution * rate(gpu, precision, images)
    streamed = probe_seconds(Probe("", [[single.elementwise(2**26)]]), gpu)
    return MeasuredDevice(matmuls, convolutions, memory * 2**29 / streamed)


def kernel_times(gpu):
    return {name: probe_seconds(own, gpu) for name, own in kernel_probes().items()}


@pytest.mark.parametrize("gpu", ["h100", "b200", "rtx-3090", "v100", "l4", "k80", "cpu"])
def test_the_models_own_times_change_no_answer(gpu):
    rates = probe(find_gpu(gpu))
    device = MeasuredDevice(
        rates.matmul_flops,
        rates.convolution_flops,
        rates.memory_bandwidth,
        kernel_seconds=kernel_times(find_gpu(gpu)),
    )
    for model, precision in (
        ("bert-base", "amp"),
        ("resnet18", "tf32"),
        ("mobilenet_v2", "amp"),
        ("vgg11", "fp64"),
    ):
        fields = {"model": model, "precision": precision, "gpu": gpu, "batch_per_gpu": 128}
        calibrated = emulator.predict(**fields, calibration=Calibration(gpu=gpu, device=device))
        assert calibrated.step_seconds == pytest.approx(emulator.predict(**fields).step_seconds, rel=0.002)


@pytest.mark.parametrize(
    ("name", "convolution"), [("h100", 0.6), ("rtx-3090", 0.6), ("v100", 0.6), ("cpu", 1.4)]
)
@pytest.mark.parametrize(("matmul", "memory"), [(0.7, 0.9), (1.2, 1.05)])
def test_the_calibrated_gpu_gives_the_measured_rates(name, matmul, convolution, memory):
    measured = probe(find_gpu(name), matmul, convolution, memory)
    again = probe(measured_gpu(find_gpu(name), measured, CURRENT, DEVICE))
    assert again.matmul_flops == pytest.approx(measured.matmul_flops, rel=0.01)
    assert again.convolution_flops == pytest.approx(measured.convolution_flops, rel=0.02)
    assert again.memory_bandwidth == pytest.approx(measured.memory_bandwidth, rel=0.01)


@pytest.mark.parametrize("name", ["a100", "rtx-4090"])
def test_the_calibrated_gpu_gives_each_kernels_measured_time(name):
    gpu, random = find_gpu(name), np.random.default_rng(0)
    measured = {kernel: seconds * random.uniform(0.9, 1.6) for kernel, seconds in kernel_times(gpu).items()}
    measured["convolution_tf32"] = kernel_times(gpu)["convolution_tf32"]  # or else cuDNN might choose fp32
    measured["transpose"] = 2 * measured["convolution_half"]
    again = kernel_times(measured_gpu(gpu, MeasuredDevice(kernel_seconds=measured), CURRENT, DEVICE))
    assert again == pytest.approx(measured, rel=0.02)


def test_a_slow_kind_of_kernel_leaves_the_others_alone():
    gpu, table = find_gpu("a100"), Table(with_precision(load_builtin("resnet18"), "amp"))
    device = MeasuredDevice(kernel_seconds={"batch_norm": 2 * kernel_times(gpu)["batch_norm"]})
    before, after = (
        device_seconds(table, 1, 1, own, CURRENT, DEVICE)
        for own in (gpu, measured_gpu(gpu, device, CURRENT, DEVICE))
    )
    norms = table.kernel == KERNEL["batch_norm"]
    assert after[~norms] == pytest.approx(before[~norms], rel=0.02)
    assert after[norms].sum() / before[norms].sum() == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("name", [name for name in kernel_probes() if name != "optimizer"])
def test_a_probe_runs_the_operators_that_its_time_is_held_against(name):
    own, gpu, tracer = kernel_probes()[name], find_gpu("h100"), MetaTracer(nn.Identity())
    calls = [layer_call(layer, torch.device("meta")) for layer in own.layers]
    with tracer.watching():
        for call in calls:
            call()
    table = Table(
        with_precision(tracer.trace(name, 1), "fp32") if own.form == "fp32" else tracer.trace(name, 1)
    )
    kernels = table.kernels(1, 1)
    assert kernels.flops.sum() == single.kernels_of(own.calls).flops.sum()
    assert set(single.kernels_of(own.calls).routine) <= set(kernels.routine)
    if name != "transpose":  # a trace lists those apart
        assert device_seconds(table, 1, 1, gpu, CURRENT, DEVICE).sum() == pytest.approx(
            probe_seconds(own, gpu), rel=0.1
        )


def test_the_optimizers_probe_steps_its_weights():
    (forward,) = kernel_probes()["optimizer"].layers[0]
    small = forward._replace(reads=[single.elementwise(64).reads[0]])
    step = layer_call([small], torch.device("cpu"))
    step()
    assert [state["exp_avg"].count_nonzero() for state in step.__self__.state.values()] == [64]


@pytest.mark.parametrize(
    ("precision", "batch", "measured"), [(None, 128, 0.02764), ("amp", 256, 0.03873), ("fp32", 128, 0.04932)]
)
def test_a_real_h100s_calibration_keeps_its_steps_right(precision, batch, measured):
    answer = emulator.predict(
        calibration=H100 / "h100.yaml", precision=precision, batch_per_gpu=batch, input_on="device"
    )
    assert answer.step_seconds == pytest.approx(measured, rel=0.13)
