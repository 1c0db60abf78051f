"""A calibration's rates are held against the model's times for the probe's own kernels."""

import pytest

import emulator
from emulator.costs.constants import default_constants
from emulator.costs.roofline import device_seconds
from emulator.costs.table import KERNEL, Table
from emulator.hardware.calibration import Calibration, Device
from emulator.hardware.gpus import find_gpu
from emulator.models.builtin import load_builtin
from emulator.scenario.calibrated import calibrated_gpu
from emulator.trace.schema import Convolution, Tensor
from emulator.transforms.precision import with_precision
from tests.workload.lone import table_of_one

CONSTANTS = default_constants()


def seconds(gpu, precision, kind, shapes, flops=0.0, convolution=None):
    dtype = "fp32" if precision == "tf32" else precision
    tensors = tuple(Tensor(shape, dtype, scale=(float(shape[-1] != 3), 0)) for shape in shapes)
    table = table_of_one(kind, kind, flops, tensors[:-1], tensors[-1:], convolution)
    return float(device_seconds(table, 1, 1, gpu, precision == "tf32", CONSTANTS.device)[0])


def probe(gpu):
    """What the released probe would report if the model were the truth. Its shapes are spelled out here."""
    matmuls, convolutions = {}, {}
    for precision in ("fp32", "fp64", *["tf32"] * bool(gpu.tf32_flops), *["fp16"] * bool(gpu.half_flops)):
        for side in (512, 1024, 2048, 4096, 8192):
            time = seconds(gpu, precision, "matmul", [(side, side)] * 3, 2.0 * side**3)
            matmuls[precision] = 2.0 * side**3 / time
            if time >= 0.02:
                break
        for batch in (1, 4, 16, 64, 256) if precision != "fp64" else ():
            images, flops = (batch, 256, 28, 28), 2.0 * batch * 256 * 28 * 28 * 256 * 9
            shapes = [images, (256, 256, 3, 3), images]
            time = seconds(gpu, precision, "convolution", shapes, flops, Convolution(256, 256, (3, 3)))
            convolutions[precision] = flops / time
            if time >= 0.02:
                break
    return Device(matmuls, convolutions, 2**29 / seconds(gpu, "fp32", "elementwise", [(2**26,)] * 2))


def scaled(device, matmul=1.0, convolution=1.0, memory=1.0):
    return Device(
        {name: rate * matmul for name, rate in device.matmul_flops.items()},
        {name: rate * convolution for name, rate in device.convolution_flops.items()},
        device.memory_bandwidth * memory,
    )


@pytest.mark.parametrize("gpu", ["h100", "b200", "rtx-3090", "v100", "l4", "k80", "cpu"])
def test_the_models_own_times_change_no_answer(gpu):
    own = Calibration(gpu=gpu, device=probe(find_gpu(gpu)))
    for model, precision in (
        ("bert-base", "amp"),
        ("resnet18", "tf32"),
        ("resnet18", "amp"),
        ("vgg11", "fp64"),
    ):
        fields = {"model": model, "precision": precision, "gpu": gpu, "batch_per_gpu": 128}
        plain = emulator.predict(**fields).step_seconds
        assert emulator.predict(**fields, calibration=own).step_seconds == pytest.approx(plain, rel=0.002)


@pytest.mark.parametrize("name", ["h100", "rtx-3090", "v100", "cpu"])
@pytest.mark.parametrize("factors", [(0.7, 0.8, 0.9), (1.2, 1.1, 1.05)])
def test_the_calibrated_gpu_gives_the_measured_rates(name, factors):
    measured = scaled(probe(find_gpu(name)), *factors)
    again = probe(calibrated_gpu(find_gpu(name), CONSTANTS, Calibration(device=measured)))
    assert again.matmul_flops == pytest.approx(measured.matmul_flops, rel=0.01)
    assert again.convolution_flops == pytest.approx(measured.convolution_flops, rel=0.02)
    assert again.memory_bandwidth == pytest.approx(measured.memory_bandwidth, rel=0.01)


def test_slow_convolutions_leave_matmuls_alone():
    gpu, table = find_gpu("a100"), Table(with_precision(load_builtin("vgg11"), "amp"))
    slow = calibrated_gpu(gpu, CONSTANTS, Calibration(device=scaled(probe(gpu), convolution=0.5)))
    before, after = (device_seconds(table, 1, 1, each, False, CONSTANTS.device) for each in (gpu, slow))
    matmuls, convolutions = table.kernel == KERNEL["matmul"], table.kernel == KERNEL["convolution"]
    assert after[matmuls] == pytest.approx(before[matmuls])
    assert 1.7 < after[convolutions].sum() / before[convolutions].sum() < 2.2
