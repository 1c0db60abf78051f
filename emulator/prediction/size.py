"""A model's size in the units that people who train language models use."""

from __future__ import annotations

from msgspec import Struct

from emulator.costs.table import ARITHMETIC
from emulator.scenario.completed import Completed
from emulator.scenario.stages import whole_model
from emulator.strategies.job import Job
from emulator.trace.inputs import parse_input


class ModelSize(Struct, frozen=True):
    parameters: int | None
    trained_parameters: int | None
    tokens_per_sample: int | None
    flops_per_token: float | None
    """As MFU counts them: 6 per active weight (4 if frozen), and the attention that a mask leaves."""


def model_size(scenario: Completed, job: Job) -> ModelSize:
    model, given = scenario.sources.model, scenario.sources.trace
    shape = parse_input(scenario.input) if scenario.input else None
    length = shape.size if shape and shape.kind == "sequence" and given.batch_known else None
    if length and (decoder := model.decoder):
        from emulator.models.decoders import counts  # which loads the written layers

        total, frozen = scenario.params or model.parameters, scenario.tuning != "full"
        rank, targets = scenario.lora_rank or 0, tuple((scenario.lora_targets or "").split())
        adapters = counts.adapter_parameters(decoder, rank, targets) if frozen else 0
        flops = counts.model_flops_per_token(decoder, length, frozen, scenario.document_len or 0)
        return ModelSize(total + adapters, adapters if frozen else total, length * scenario.sequences, flops)
    trace = whole_model(scenario) if scenario.is_split else job.workload.trace
    ratio = job.workload.parameter_ratio
    weights = (weight for weight in trace.parameters if weight.gradient is not None)
    elements = sum(trace.tensors[weight.tensor].elements * trace.copies_of(weight.name) for weight in weights)
    total, trained = round(ratio * trace.parameter_count), round(ratio * elements)
    forward = [primitive for primitive in trace.primitives if primitive.phase == "forward"]
    if not (length and (model.is_language or any(primitive.kind == "attention" for primitive in forward))):
        return ModelSize(total or None, trained or None, length, None)
    weighted, stretch = 2 + trained / (total or 1), length / parse_input(trace.input).size
    flops = sum(
        (3 if primitive.kind == "attention" else weighted)
        * (model.traits.masked_share if primitive.masked else 1)
        * primitive.flops
        * stretch ** primitive.scale[1]
        * trace.copies_of(primitive.layer)
        for primitive in forward
        if primitive.kind in ARITHMETIC
    )
    return ModelSize(total or None, trained or None, length, flops / (trace.batch * length))


def utilization(size: ModelSize, job: Job, step_seconds: float) -> float | None:
    """Divides the model's FLOPs a second by the dense 16-bit peak of all the GPUs."""
    peak = job.workload.gpu.half_flops
    if not (size.tokens_per_sample and size.flops_per_token and peak):
        return None
    flops = size.flops_per_token * size.tokens_per_sample * job.step_samples
    return flops / (step_seconds * peak * job.machine.gpus)
