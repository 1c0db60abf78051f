"""A model's size in the units that people who train language models use."""

from __future__ import annotations

from typing import NamedTuple

from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.table import ARITHMETIC
from emulator.costs.weights import Weights
from emulator.models.decoders import counts
from emulator.scenario.fields import Scenario
from emulator.scenario.language import is_split
from emulator.scenario.model import model_of
from emulator.scenario.stages import whole_model
from emulator.strategies.job import Job
from emulator.strategies.offload import saved_by_block
from emulator.trace.inputs import parse_input
from emulator.trace.schema import Trace


class ModelSize(NamedTuple):
    parameters: int | None
    trained_parameters: int | None
    tokens_per_sample: int | None
    flops_per_token: float | None
    """As MFU counts them: 6 per active weight (4 if frozen), and the attention that a mask leaves."""


def model_size(s: Scenario, given: Trace, job: Job) -> ModelSize:
    model = model_of(s)
    shape = parse_input(s.input) if s.input else None
    length = shape.size if shape and shape.kind == "sequence" and given.batch_known else None
    if length and (decoder := model.decoder):
        total, frozen = s.params or model.parameters, s.tuning != "full"
        trained = (
            counts.adapter_parameters(decoder, s.lora_rank or 0, tuple((s.lora_targets or "").split()))
            if frozen
            else total
        )
        flops = counts.model_flops_per_token(decoder, length, frozen, s.document_len or 0)
        return ModelSize(total + trained * frozen, trained, length * s.sequences, flops)
    trace = whole_model(s, model, given) if is_split(s) else job.workload.trace
    ratio = job.workload.parameter_ratio
    total = round(trace.parameter_count * ratio)
    trained = round(
        ratio
        * sum(
            trace.tensors[parameter.tensor].elements * trace.copies_of(parameter.name)
            for parameter in trace.parameters
            if parameter.gradient is not None
        )
    )
    forward = [primitive for primitive in trace.primitives if primitive.phase == "forward"]
    if not (length and (model.is_language or any(primitive.kind == "attention" for primitive in forward))):
        return ModelSize(total or None, trained or None, length, None)
    weighted, stretch = 2 + trained / (total or 1), length / parse_input(trace.input).size
    flops = sum(
        (3 if one.kind == "attention" else weighted)
        * (model.traits.masked_share if one.masked else 1)
        * one.flops
        * stretch ** one.scale[1]
        * trace.copies_of(one.layer)
        for one in forward
        if one.kind in ARITHMETIC
    )
    return ModelSize(total or None, trained or None, length, flops / (trace.batch * length))


def utilization(size: ModelSize, job: Job, step_seconds: float) -> float | None:
    """Divides the model's FLOPs a second by the dense 16-bit peak of all the GPUs."""
    peak = job.workload.gpu.half_flops
    if not (size.tokens_per_sample and size.flops_per_token and peak):
        return None
    flops = size.flops_per_token * size.tokens_per_sample * job.step_samples
    return flops / (step_seconds * peak * job.machine.gpus)


def offloaded_bytes(job: Job) -> int | None:
    """Gives the bytes that the first host's ranks keep in its memory: weights, optimizer state and activations."""
    if not job.habits.offloads:
        return None
    cost, stepped, mesh = OPTIMIZERS[job.habits.optimizer], job.precision.optimizer, job.mesh
    stage_gpus, stages = mesh.stride("pipeline"), job.pipeline.stages or (job.workload,)

    def share(weights: Weights) -> float:
        size = 2 * weights.trained_bytes_as(stepped)
        size += cost.state * weights.trained_bytes_as(cost.state_dtype or stepped)
        size += (weights.parameter_bytes - weights.trained_bytes) * (job.habits.offload == "all")
        if "optimizer" not in job.strategy.shards:
            return size
        sharers = mesh.placement("context", "shard").ranks
        return size / (stage_gpus // job.expert_ranks if weights.expert else sharers)

    ranks = job.pipeline.ranks
    held = [0.0] * ranks
    for index, stage in enumerate(stages):
        if job.habits.offload != "none":
            held[index % ranks] += sum(map(share, stage.weights.by_group))
        if job.habits.offloads_activations:
            in_flight = min(ranks - index % ranks, job.batch.accumulation)
            held[index % ranks] += in_flight * sum(saved_by_block(stage, job.device_batch).values())
    return round(
        sum(
            held[gpu // stage_gpus]
            for gpu in range(1 if job.one_process else job.machine.interconnect.host_gpus)
        )
    )
