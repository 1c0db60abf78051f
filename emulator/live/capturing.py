"""The trace of a model that a running script has called."""

from __future__ import annotations

import copy
import dataclasses

import torch
from msgspec.structs import replace
from torch import nn

from emulator.capture.layer_drop import keep_all_layers
from emulator.capture.meta.capture import capture_subject
from emulator.capture.meta.device import same_draws
from emulator.capture.operators import tensors_in
from emulator.capture.record.sizes import batch_of, listed_samples
from emulator.capture.scaling import with_inferred_scales
from emulator.capture.subject import ModelCall, module_subject
from emulator.capture.tracer import Tracer, compacted
from emulator.common.errors import InputError
from emulator.live.hollow import without_floats
from emulator.trace.schema import Loop, Trace

_MOST_ON_CPU = 10**9
"""A model with more parameters is not copied: with its gradients, each takes eight bytes."""


def capture_call(module: nn.Module, call: ModelCall, through: tuple[bool, ...]) -> Trace:
    """`through` says which inputs backward goes on to, as it does through a discriminator or a perceptual loss."""
    name, obstacle = type(module).__name__, "its batch is a list"
    if not listed_samples(module, call):
        try:
            return _on_meta(module, call, through)
        except InputError as error:  # its shapes may depend on its data
            obstacle = _cause(error.__cause__ or error)
    if sum(map(torch.numel, module.parameters())) <= _MOST_ON_CPU:
        note = (
            f"{name} cannot be captured without data ({obstacle}), so it was run once on the CPU. Its times "
            "follow that one batch, and are rougher than usual."
        )
        try:
            trace = _on_cpu(module, call)
            return replace(trace, warnings=(note, *trace.warnings))
        except Exception as error:
            obstacle = _cause(error)
    raise InputError(
        f"{name} could not be captured ({obstacle}). Give a recorded --trace, or a built-in --model, to stand in "
        "for it."
    )


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"


def _with_backward(model: nn.Module, through: tuple[bool, ...]) -> nn.Module:
    """A capture needs a backward pass. That of a frozen model is made up, and never played."""

    def inputs_require_grad(_: nn.Module, *arguments: object) -> None:
        for tensor, tracked in zip(tensors_in(arguments), through, strict=False):
            tensor.requires_grad_(tracked or tensor.requires_grad)

    if any(through):
        model.register_forward_pre_hook(inputs_require_grad, with_kwargs=True)
    elif not any(parameter.requires_grad for parameter in model.parameters()):
        model.requires_grad_()
    return model


def _on_meta(module: nn.Module, call: ModelCall, through: tuple[bool, ...]) -> Trace:
    subject = module_subject(module, without_floats(call))
    tracked = dataclasses.replace(subject, build=lambda shape: _with_backward(subject.build(shape), through))
    return capture_subject(tracked, None, None)


def _on_cpu(module: nn.Module, call: ModelCall) -> Trace:
    """Runs one real pass of a copy, which shows the shapes that this batch gives."""
    batch, shape = batch_of(module, call)
    with same_draws(), torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        model = _with_backward(copy.deepcopy(module).float(), through=())
        model.zero_grad()
        notes = keep_all_layers(model)
        call = call.map(lambda t: t.detach().float() if t.is_floating_point() else t)
        tracer = Tracer(model)
        tracer.mark([call.args, call.kwargs], "input")
        with tracer.watching():
            output = model(*call.args, **call.kwargs)
            tracer.mark(output, "output")
            tracer.phase = "loss"
            tracked = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
            scalars = [tensor for tensor in tracked if not tensor.dim()]
            losses = [tensor.mean() for tensor in scalars or tracked]
            tracer.phase = "backward"
            if losses:
                torch.autograd.backward(losses)
    trace = with_inferred_scales(compacted(tracer.trace(type(module).__name__, batch)))
    in_model = all(tensor.numel() == 1 for tensor in tensors_in(output))
    return replace(trace, input=str(shape), loop=Loop(loss_in_model=in_model), warnings=notes)
