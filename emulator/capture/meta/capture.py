"""Captures one training step of any nn.Module on the meta device: no GPU, no weights and no arithmetic."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional

from emulator.capture import scaling
from emulator.capture.layer_drop import keep_all_layers
from emulator.capture.meta.autocast import autocasting
from emulator.capture.meta.blocks import Repeats
from emulator.capture.meta.device import MetaTracer, same_draws
from emulator.capture.meta.huggingface import as_on_a_gpu
from emulator.capture.meta.liger import with_loss_in_chunks
from emulator.capture.meta.specs import load_subject, requested_subject, subject_of
from emulator.capture.operators import tensors_in
from emulator.capture.request import Request
from emulator.capture.subject import DTYPES, Subject, module_subject, weightless_copy
from emulator.capture.tracer import compacted
from emulator.common.errors import InputError
from emulator.models.builtin import Traits
from emulator.trace.inputs import InputShape, parse_input
from emulator.trace.schema import Loop, Precision, Trace

DEFAULT_BATCH = 32
_LONG_LOOP = 500
"""No layer runs so many operators without a loop."""
MAX_BATCH = 2**24
_WHOLE_MODEL: dict[str, Precision] = {"fp16": "fp16", "bf16": "bf16", "fp64": "fp64"}

Loss = Callable[[Any], torch.Tensor]


def capture(
    model: nn.Module | str,
    example: object = None,
    *,
    input: InputShape | str | int | None = None,
    batch: int | None = None,
    loss: Loss | None = None,
    name: str | None = None,
) -> Trace:
    """The trace of one training step as CUDA would run it, in the model's own types. The module is not changed.

    `model` is a module, `torchvision:NAME`, `transformers:CONFIG` or `file.py:factory`. Give a module either
    an `example` (a tensor, a tuple of arguments or a dict of keyword arguments, batch first) or an `input`.
    `loss` turns the model's output into a scalar. By default it is the loss that the model returns, else
    cross-entropy for class scores, else the mean squared error.
    """
    if isinstance(model, str):
        subject = load_subject(model)
    else:
        subject = module_subject(model, example) if loss else subject_of(model, example)
    shape = input if input is None or isinstance(input, InputShape) else parse_input(input)
    return capture_subject(subject, shape, batch, loss, name)


def capture_request(request: Request) -> tuple[Trace, Traits]:
    library = as_on_a_gpu(request) if request.library == "transformers" else nullcontext(list[str]())
    with library as notes:
        subject = requested_subject(request)
        shape = parse_input(request.input) if request.input else subject.input
        if shape and subject.input and request.library != "file" and shape.kind != subject.input.kind:
            raise InputError(
                f"{shape} does not suit {subject.name}. Write it like {subject.input}.", "--input"
            )
        autocast = DTYPES[request.autocast] if request.autocast else None
        trace = capture_subject(
            dataclasses.replace(subject, autocast=autocast), shape, request.batch, scales=request.scales
        )
    trace = replace(trace, warnings=(*trace.warnings, *notes))
    if request.autocast:
        trace = replace(trace, precision="amp" if request.autocast == "fp16" else "bf16-mixed")
    return trace, subject.traits(parse_input(trace.input))


def capture_subject(
    subject: Subject,
    shape: InputShape | None,
    batch: int | None,
    loss: Loss | None = None,
    name: str | None = None,
    scales: bool = True,
) -> Trace:
    shape = shape or subject.input
    batch = (subject.batch or DEFAULT_BATCH) if batch is None else batch
    if shape is None:
        raise InputError(
            "the shape of one sample is unknown. Give it, as in --input 3x224x224, seq:384 or 784."
        )
    if not 1 <= batch <= MAX_BATCH:
        raise InputError(f"the batch must be from 1 to {MAX_BATCH:,}, not {batch:,}.")
    try:
        subject, trace = _first_step(subject, batch, shape, loss)
        trace = replace(trace, name=name or subject.name, input=str(shape), precision=_precision(trace))
        if not scales:
            return trace
        by_batch = scaling.fit(trace, _step(subject, 2 * batch, shape, loss), 2)
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, NotImplementedError) and re.search("nonzero|copy out of meta", str(error)):
            raise InputError(
                f"{subject.name} has shapes that depend on its data, as a detector has, or a mixture that loops over "
                "its experts. Record its script with `trace record`."
            ) from error
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        raise InputError(
            f"{subject.name} failed on inputs of {shape}, at a batch of {batch} or {2 * batch} ({cause}). "
            f"{subject.fix}"
        ) from error
    notes = list(trace.warnings)
    by_size = _fit_size(subject, trace, shape, loss)
    if by_size is None:
        by_size = scaling.follow(trace, by_batch, everything=shape.kind != "features")
        if shape.kind != "features":
            notes.append(
                f"The model accepts only inputs of {shape}; at other sizes, work is scaled in proportion."
            )
    return replace(scaling.with_scales(trace, by_batch, by_size), warnings=tuple(notes))


def _first_step(subject: Subject, batch: int, shape: InputShape, loss: Loss | None) -> tuple[Subject, Trace]:
    """A model of mixed types may run only under autocast, which the meta device lacks."""
    try:
        return subject, _step(subject, batch, shape, loss)
    except RuntimeError:
        if all(parameter.dtype == torch.float32 for parameter in subject.build(shape).parameters()):
            raise
    in_fp32 = dataclasses.replace(subject, build=lambda size: weightless_copy(subject.build(size)))
    trace = _step(in_fp32, batch, shape, loss)
    note = "The model does not run in its own types without autocast, so it was captured in fp32. Give --precision."
    return in_fp32, replace(trace, warnings=(*trace.warnings, note))


def _precision(trace: Trace) -> Precision | None:
    """By the type of most weights."""
    elements = Counter[str]()
    for parameter in trace.parameters:
        elements[trace.tensors[parameter.tensor].dtype] += trace.tensors[parameter.tensor].elements
    return _WHOLE_MODEL.get(max(elements, key=elements.__getitem__, default="fp32"))


def _fit_size(
    subject: Subject, trace: Trace, shape: InputShape, loss: Loss | None
) -> scaling.Exponents | None:
    """Doubling keeps strides and windows whole. Sequences are halved first, as position tables end."""
    dims = shape.dims
    if shape.kind == "image":
        sizes = [(dims[0], *(2 * size for size in dims[1:]))]
    else:  # features may be a waveform
        sizes = [(dims[0] // 2,), (2 * dims[0],)] if shape.kind == "sequence" else [(2 * dims[0],)]
    for other in (InputShape(shape.kind, size) for size in sizes if all(size)):
        try:
            return scaling.fit(trace, _step(subject, trace.batch, other, loss), other.size / shape.size)
        except Exception:  # a model may refuse a size in any way that it likes
            continue
    return None


def _step(subject: Subject, batch: int, shape: InputShape, loss: Loss | None) -> Trace:
    # Leaving inference mode also turns gradients on, wherever the caller stands.
    with same_draws(), torch.inference_mode(False), torch.enable_grad():
        model = subject.build(shape)
        notes = keep_all_layers(model)
        tracer = MetaTracer(model, subject.knows_masks)
        repeats = Repeats(model if subject.repeats else nn.Module(), tracer.passed_over)

        def place(tensor: torch.Tensor) -> torch.Tensor:
            placed = tracer.placed(tensor)
            tracer.mark(placed, "input")
            return placed

        call = subject.call(batch, shape).map(place)
        with subject.patched(model, tracer), tracer.watching():
            with autocasting(subject.autocast):
                output = model(*call.args, **call.kwargs)
                tracer.mark(output, "output")
                tracer.phase = "loss"
                value = loss(output) if loss else _usual_loss(output, shape, tracer, subject.segments)
            tracer.phase = "backward"
            value.backward()
    if not repeats.hold:
        return _step(dataclasses.replace(subject, repeats=False), batch, shape, loss)
    trace = compacted(with_loss_in_chunks(repeats.counted(tracer.trace(subject.name, batch))))
    if all(tensor.numel() == 1 for tensor in tensors_in(output)) and batch > 1:
        trace = replace(trace, loop=Loop(loss_in_model=True))
    return replace(trace, warnings=(*subject.warnings, *notes, *_doubts(tracer, subject, shape)))


def _doubts(tracer: MetaTracer, subject: Subject, shape: InputShape) -> Iterator[str]:
    if tracer.guessed:
        yield (
            "The model reads the value of a tensor, which was taken as 0. If it branches on that value, use "
            "`trace record`."
        )
    if tracer.selects and not subject.knows_masks:
        yield "The model picks elements by a mask. The share that it picks is taken from one batch."
    layers = Counter(row.layer for row in tracer.primitives if row.phase == "forward" and row.kind != "view")
    loops = max(layers.values(), default=0) > max(shape.size, _LONG_LOOP)
    if loops and shape.kind == "sequence" and not subject.knows_masks:
        yield (
            f"The layer {layers.most_common(1)[0][0]!r} loops over its tokens in Python, and is timed so. If it runs a "
            "kernel of its own on a GPU, it is much faster: use `trace record` there."
        )
    if tracer.overrun:
        layer, rows = tracer.overrun
        yield (
            f"At {shape} the model reads past the {rows:,} rows of {layer or 'its embedding'}, so a real run would "
            "fail. Use a shorter --input, or a model with a larger table."
        )


def _usual_loss(output: object, shape: InputShape, tracer: MetaTracer, segments: bool) -> torch.Tensor:
    if isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"]
    outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    if not outputs:
        raise InputError("nothing that the model returns has a gradient. Leave some parameters unfrozen.")
    scalars = [tensor for tensor in outputs if not tensor.dim()]
    losses = [tensor.mean() for tensor in scalars] or [
        _against_labels(tensor, shape, tracer, segments) for tensor in outputs
    ]
    return sum(losses[1:], losses[0])


def _against_labels(
    output: torch.Tensor, shape: InputShape, tracer: MetaTracer, segments: bool
) -> torch.Tensor:
    scores = output.dim() == 2 or (output.dim() == 3 and shape.kind == "sequence")
    if segments or (scores and output.shape[-1] > 1):
        output = output if segments else output.flatten(0, -2)
        labels = torch.empty((len(output), *output.shape[2:]), dtype=torch.int64, device="meta")
        tracer.mark(labels, "label")
        return functional.cross_entropy(output, labels)
    labels = torch.empty(output.shape, dtype=output.dtype, device="meta")
    tracer.mark(labels, "label")
    return functional.mse_loss(output, labels)
