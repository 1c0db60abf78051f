"""A model's size in the units that people who train language models use."""

from __future__ import annotations

from typing import NamedTuple

from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.weights import Weights
from emulator.models.decoders import counts
from emulator.prediction.resolve import Setup
from emulator.scenario.sources import decoder_of
from emulator.strategies.job import Job
from emulator.trace.inputs import parse_input


class ModelSize(NamedTuple):
    parameters: int | None
    trained_parameters: int | None
    tokens_per_sample: int | None
    flops_per_token: float | None
    """As MFU counts them: 6 per active weight (4 if frozen), and 12 x layers x attention width x length."""


def model_size(setup: Setup) -> ModelSize:
    s, trace = setup.scenario, setup.job.workload.trace
    shape = parse_input(s.input) if s.input else None
    length = shape.size if shape and shape.kind == "sequence" and setup.trace.batch_known else None
    if length and (decoder := decoder_of(s)):
        total, frozen = s.params or counts.parameters(decoder), s.tuning != "full"
        trained = (
            counts.adapter_parameters(decoder, s.lora_rank or 0, tuple((s.lora_targets or "").split()))
            if frozen
            else total
        )
        flops = counts.model_flops_per_token(decoder, length, frozen)
        return ModelSize(total + trained * frozen, trained, length, flops)
    ratio = setup.job.workload.parameter_ratio
    total = round(trace.parameter_count * ratio)
    trained = round(
        ratio
        * sum(
            trace.tensors[each.tensor].elements * trace.copies_of(each.name)
            for each in trace.parameters
            if each.gradient is not None
        )
    )
    # An attention kernel's result has, for each token, the attention's width.
    widths = [
        trace.tensors[each.writes[0]].elements
        * trace.copies_of(each.layer)
        / (trace.batch * parse_input(trace.input).size)
        for each in trace.primitives
        if length and each.kind == "attention" and each.phase == "forward" and each.writes
    ]
    counted = 4 * total + 2 * trained + 12 * sum(widths) * length if length and widths else None
    return ModelSize(total or None, trained or None, length, counted)


def offloaded_bytes(job: Job) -> int | None:
    """What the first node's ranks keep on the host: the weights that it steps, their gradients and their state."""
    if job.habits.offload == "none":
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
        return size / (stage_gpus // job.degrees.expert if weights.expert else sharers)

    ranks = job.pipeline.ranks
    held = [sum(share(w) for each in stages[r::ranks] for w in each.weights.by_group) for r in range(ranks)]
    return round(
        sum(held[gpu // stage_gpus] for gpu in range(1 if job.one_process else job.machine.node_gpus))
    )
