"""The kernels that a calibration times, and the GPU on which the roofline gives those times."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec import structs

from emulator.common.units import MIB
from emulator.costs import single
from emulator.costs.constants import Group
from emulator.costs.kernels import Kernels
from emulator.costs.optimizers import optimizer_pass
from emulator.costs.rates import MeasuredGpu, number_format, speed_of
from emulator.costs.roofline import running_seconds
from emulator.costs.single import Call, call
from emulator.costs.software import Software
from emulator.hardware.calibration import MeasuredDevice, RatedPrecision
from emulator.hardware.gpus import Gpu
from emulator.trace.schema import DTYPE_BYTES, Convolution, Dtype, Kind, Layout, Tensor

# A stored calibration holds rates and times without their shapes, so a change to any of these would misread old files.
SIZES = {"matmul": (512, 1024, 2048, 4096, 8192), "convolution": (1, 4, 16, 64, 256)}
"""A square's side, or a batch. The probe reports the first that fills the device, or else the last."""
FILLS_THE_DEVICE_SECONDS = 0.02
CHANNELS, IMAGE_SIDE = 256, 28
STREAMED_BYTES = 256 * MIB
"""Read once and written once: beyond any cache."""

_ROUNDS = 8
"""Launches and memory take part of a kernel's time, so a rate has to be corrected several times."""
_WIDEST_SPEED = 20.0
"""A time that no speed within this factor explains belongs to some other part of its probe."""
_DTYPES: dict[str, Dtype] = {"fp64": "fp64", "fp32": "fp32", "tf32": "fp32", "half": "fp16"}
_RESNET = ((64, 64, 3, 56), (128, 128, 3, 28), (256, 256, 3, 14), (64, 256, 1, 56), (1024, 256, 1, 14))
"""Channels in and out, the filter's side and the image's, of five of ResNet-50's convolutions."""


class Probe(NamedTuple):
    """Layers that are timed together. Each has its forward call, and then any of its backward."""

    kind: str
    """The speed that it decides."""
    layers: Sequence[Sequence[Call]]
    form: str = ""
    """The number format, where each has a speed of its own."""

    @property
    def calls(self) -> list[Call]:
        return [part for layer in self.layers for part in layer]


def _convolutions(batch: int, dtype: Dtype, layout: Layout) -> list[Sequence[Call]]:
    return [
        single.square_convolution(Convolution(into, out, (taps, taps)), batch, side, dtype, layout)
        for into, out, taps, side in _RESNET
    ]


def _depthwise(dtype: Dtype, layout: Layout) -> list[Sequence[Call]]:
    shapes = (Convolution(144, 144, (3, 3), 1, 144), 56), (Convolution(240, 240, (5, 5), 1, 240), 28)
    return [single.square_convolution(shape, 128, side, dtype, layout) for shape, side in shapes]


def _both_ways(name: str, kind: Kind, tensor: Tensor, *weights: Tensor) -> Sequence[Call]:
    forward = call(name, kind, [tensor, *weights], [tensor])
    return forward, call(f"{name}_backward", kind, [tensor, tensor, *weights], [tensor])


def _batch_norms(layout: Layout) -> list[Sequence[Call]]:
    images = (Tensor(shape, "fp16", layout=layout) for shape in ((128, 64, 56, 56), (128, 512, 28, 28)))
    return [
        _both_ways("aten::batch_norm", "normalization", image, Tensor(image.shape[1:2])) for image in images
    ]


@cache
def kernel_probes() -> dict[str, Probe]:
    """By their names in a calibration. A probe's time may depend on the speeds that earlier ones decide."""
    heads, rows = Tensor((4, 32, 2048, 64), "fp16"), Tensor((24576, 768), "fp16")
    image, pooled, places = (
        Tensor((64, 64, 112, 112), "fp16"),
        *(Tensor((64, 64, 56, 56), own) for own in ("fp16", "int64")),
    )
    attention = "aten::scaled_dot_product_attention", heads, heads, heads
    probes = (
        Probe(
            "strided",
            [
                [call("aten::mul", "elementwise", [heads, Tensor(heads.shape[2:], "fp16")], [heads])],
                [call("aten::_to_copy", "copy", [heads], [Tensor(heads.shape)])],
            ],
        ),
        Probe("sum", [[call("aten::sum", "reduction", [rows], [Tensor(rows.shape[1:], "fp16")])]]),
        Probe("softmax", [_both_ways("aten::_log_softmax", "softmax", Tensor((2048, 32000)))]),
        Probe(
            "layer_norm",
            [_both_ways("aten::layer_norm", "normalization", Tensor(rows.shape), Tensor(rows.shape[1:]))],
        ),
        Probe("batch_norm", _batch_norms("contiguous")),
        Probe("nhwc_batch_norm", _batch_norms("channels-last")),
        Probe(
            "pooling",
            [
                [
                    call("aten::max_pool2d", "pooling", [image], [pooled, places]),
                    call("aten::max_pool2d_backward", "pooling", [pooled, image, places], [image]),
                ]
            ],
        ),
        Probe("optimizer", [[optimizer_pass("_fused_adamw_", 2**25, "fp32")]]),
        Probe("simt_convolution", _convolutions(32, "fp32", "contiguous"), "fp32"),
        Probe("convolution", _convolutions(128, "fp32", "channels-last"), "tf32"),
        Probe("convolution", _convolutions(256, "fp16", "channels-last"), "half"),
        Probe("transpose", _convolutions(256, "fp16", "contiguous")),
        Probe("depthwise", _depthwise("fp32", "contiguous")),
        Probe("cudnn_depthwise", _depthwise("fp16", "channels-last")),
        Probe("attention", [single.attention(*attention, causal=True)]),
        Probe("masked_attention", [single.attention(*attention, causal=False, masked=True)]),
        Probe("unaligned_matmul", [[single.matmul(2048, 50257, 768, "fp16")]]),
        Probe("grouped_matmul", [single.grouped_matmul(32, 512, 1536, 2048)]),
    )
    return {f"{probe.kind}_{probe.form}".strip("_"): probe for probe in probes}


def probed_seconds(kernels: Kernels, gpu: Gpu, form: str, software: Software, c: Group) -> float:
    precision = form if form in ("fp32", "tf32") else None
    return float(np.sum(running_seconds(kernels, np.ones(len(kernels.flops)), gpu, precision, software, c)))


def _with_speed(gpu: Gpu, kind: str, form: str, speed: float) -> Gpu:
    others = gpu.speeds if isinstance(gpu, MeasuredGpu) else ()
    return MeasuredGpu(**{**structs.asdict(gpu), "speeds": (*others, (kind, form, speed))})


def _solved(gpu: Gpu, probe: Probe, seconds: float, software: Software, c: Group) -> float:
    """The speed at which the roofline gives the probe so many seconds."""
    kernels, speed = single.kernels_of(probe.calls), speed_of(gpu, probe.kind, c, probe.form)
    # These speeds decide only a part of their probes, so each round corrects less of their error.
    for _ in range(_ROUNDS * (3 if probe.kind in ("transpose", "simt_convolution") else 1)):
        speed *= (
            probed_seconds(kernels, _with_speed(gpu, probe.kind, probe.form, speed), probe.form, software, c)
            / seconds
        )
    return speed


def _with_memory_rate(gpu: Gpu, rate: float, software: Software, c: Group) -> Gpu:
    kernels = single.kernels_of([single.elementwise(STREAMED_BYTES // 4)])
    for _ in range(_ROUNDS):
        speed = probed_seconds(kernels, gpu, "", software, c) * rate / (2 * STREAMED_BYTES)
        gpu = structs.replace(gpu, memory_gb_per_s=gpu.memory_gb_per_s * speed)
    return gpu


def _largest_call(kind: str, form: str, rate: float) -> Call:
    """The one at which a probe that reported `rate` had stopped."""
    dtype, shape = _DTYPES[form], Convolution(CHANNELS, CHANNELS, (3, 3))
    calls = [
        single.matmul(size, size, size, dtype)
        if kind == "matmul"
        else single.square_convolution(shape, size, IMAGE_SIDE, dtype, "channels-last")[0]
        for size in SIZES[kind]
    ]
    return next((one for one in calls if one.fields["flops"] / rate >= FILLS_THE_DEVICE_SECONDS), calls[-1])


def _with_peak_rates(
    gpu: Gpu, kind: str, rates: Mapping[RatedPrecision, float], software: Software, c: Group
) -> Gpu:
    """Tensor cores run fp16 and bf16 alike."""
    halves = [rates[name] for name in ("fp16", "bf16") if name in rates and (name == "fp16" or gpu.bf16)]
    measured = {name: rates.get(name) for name in ("fp64", "fp32", "tf32")}
    measured["half"] = math.prod(halves) ** (1 / len(halves)) if halves else None
    for form, rate in measured.items():
        if rate is None or number_format(gpu, DTYPE_BYTES[_DTYPES[form]], form == "tf32") != form:
            continue
        largest = _largest_call(kind, form, rate)
        own = "simt_convolution" if kind == "convolution" and form in ("fp32", "fp64") else kind
        speed = _solved(gpu, Probe(own, [[largest]], form), largest.fields["flops"] / rate, software, c)
        # cuDNN is at its best on this shape, so it only sets a limit.
        if kind == "convolution" and not gpu.is_cpu:
            speed = min(speed, speed_of(gpu, own, c, form))
        gpu = _with_speed(gpu, own, form, speed)
    return gpu


def measured_gpu(gpu: Gpu, device: MeasuredDevice, software: Software, c: Group) -> Gpu:
    """The GPU on which the roofline gives the measured times, for the kernels that they were measured on."""
    if device.memory_bandwidth:
        gpu = _with_memory_rate(gpu, device.memory_bandwidth, software, c)
    gpu = _with_peak_rates(gpu, "matmul", device.matmul_flops, software, c)
    gpu = _with_peak_rates(gpu, "convolution", device.convolution_flops, software, c)
    for name, probe in kernel_probes().items() if device.kernel_seconds else ():
        if name in device.kernel_seconds:
            speed = _solved(gpu, probe, device.kernel_seconds[name], software, c)
            gpu = _with_speed(gpu, probe.kind, probe.form, min(max(speed, 1 / _WIDEST_SPEED), _WIDEST_SPEED))
    return gpu
