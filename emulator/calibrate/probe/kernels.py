"""Times the kinds of kernel whose speed a datasheet does not give. costs/probed.py has their shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from emulator.calibrate.probe.compute import allowing_tf32
from emulator.calibrate.probe.devices import Call, Devices
from emulator.calibrate.probe.readings import Effort, Figure, Report
from emulator.calibrate.probe.timing import Probe, take_sample
from emulator.capture.subject import DTYPES
from emulator.costs import probed, single
from emulator.trace.schema import Tensor

Operator = Callable[..., torch.Tensor]


def _random(tensor: Tensor, place: torch.device) -> torch.Tensor:
    made = torch.randn(tensor.shape, dtype=DTYPES[tensor.dtype], device=place)
    return made.contiguous(memory_format=torch.channels_last) if tensor.layout == "channels-last" else made


def _batch_norm(images: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.batch_norm(images, None, None, weight, weight.detach(), training=True)


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *mask: torch.Tensor
) -> torch.Tensor:
    given = mask[0].detach().unsqueeze(1) if mask else None
    return functional.scaled_dot_product_attention(query, key, value, given, is_causal=not mask)


def _operator(forward: single.Call, place: torch.device) -> Operator:
    if shape := forward.fields.get("convolution"):
        return partial(torch.conv2d, stride=shape.stride, padding=shape.kernel[0] // 2, groups=shape.groups)
    if forward.name == "aten::_grouped_mm":
        rows, groups = (tensor.shape[0] for tensor in forward.reads)
        ends = torch.arange(1, groups + 1, dtype=torch.int32, device=place) * (rows // groups)
        return lambda source, weight: torch._grouped_mm(source, weight.mT, offs=ends)
    operators: dict[str, Operator] = {
        "aten::mul": torch.mul,
        "aten::_to_copy": torch.Tensor.float,
        "aten::sum": partial(torch.sum, dim=0),
        "aten::_log_softmax": partial(torch.log_softmax, dim=-1),
        "aten::layer_norm": lambda rows, weight: functional.layer_norm(rows, weight.shape, weight),
        "aten::batch_norm": _batch_norm,
        "aten::max_pool2d": partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1),
        "aten::scaled_dot_product_attention": _attention,
        "aten::mm": functional.linear,
    }
    return operators[forward.name]


def layer_call(layer: Sequence[single.Call], place: torch.device) -> Call:
    """Runs the layer's forward, and its backward if the probe has one."""
    forward, *backward = layer
    inputs = [_random(tensor, place).requires_grad_(bool(backward)) for tensor in forward.reads]
    if forward.name == "_fused_adamw_":
        inputs[0].grad = torch.randn_like(inputs[0])
        return torch.optim.AdamW(inputs, lr=1e-6, fused=True).step
    operator = _operator(forward, place)
    if not backward:
        return partial(operator, *inputs)
    # A mask is the fourth operand, and gets no gradient.
    gradient, trained = _random(backward[0].reads[0], place), inputs[:3]
    return lambda: torch.autograd.grad(operator(*inputs), trained, gradient)


def _layer_seconds(layer: Sequence[single.Call], devices: Devices, effort: Effort) -> float:
    call = layer_call(layer, devices.place())
    call()  # cuDNN makes its plans now
    launching = devices.host_seconds(call, 2)
    return take_sample(
        lambda calls: devices.queued_seconds(call, calls, launching=launching * calls), effort
    ).seconds


def _measure(name: str, devices: Devices, effort: Effort, report: Report) -> None:
    probe = probed.kernel_probes()[name]
    with allowing_tf32(probe.form != "fp32"):
        seconds = sum(_layer_seconds(layer, devices, effort) for layer in probe.layers)
    report(Figure("kernel_seconds", seconds, name))


def kernel_probes(devices: Devices, effort: Effort, report: Report) -> list[Probe]:
    """Only those that this GPU and this PyTorch have kernels for."""
    first = devices.only(devices.ids[:1])
    lacking = first.missing_kernels()
    return [
        (f"{name.replace('_', ' ')} kernels", partial(_measure, name, first, effort, report))
        for name in probed.kernel_probes()
        if name not in lacking
    ]
