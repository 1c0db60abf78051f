"""Recognises how the recorded ranks worked together, and sets apart what that added to the model's work."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import replace
from typing import Literal

from emulator.capture.profiler.operators import ACCUMULATE, COPY_OUT, TALK, Operator
from emulator.capture.profiler.steps import Exchange
from emulator.capture.profiler.weights import Weight
from emulator.common.units import KIB
from emulator.trace.schema import DTYPE_BYTES

Parallelism = Literal["ddp", "zero1", "zero2", "fsdp", "shared"]
"""`shared` is tensor or pipeline parallelism: each rank runs a part of one model."""

_BUFFER_SYNC = re.compile(r"aten::(\w*flatten_dense_tensors|copy_|cat|to)$")
_BULK_BYTES = 128 * KIB
"""Less than this is a loss, a norm or a layer's statistics."""
_PER_LAYER = 4
"""So many exchanges in forward belong to the layers, and not to a loss that looks at every rank's features."""


def mark_parallelism(operators: list[Operator], world_size: int) -> Parallelism | None:
    """The strategy's operators get it as their owner. Those of a shared model are all the model's."""
    forward, backward = (
        Counter(one.op for each in operators if each.phase == phase for one in _bulk(each))
        for phase in ("forward", "backward")
    )
    in_fsdp = any(each.scope.in_fsdp for each in operators)
    in_ddp = any(each.scope.in_ddp or each.scope.in_reducer for each in operators)
    gathers_weights = in_fsdp or (forward["allgather"] and backward["reduce-scatter"] and not in_ddp)
    between_layers = forward["allreduce"] + forward["reduce-scatter"]
    between_layers += 0 if gathers_weights else forward["allgather"]
    sends = any(one.op in ("send", "recv") for each in operators for one in _bulk(each))
    # Some releases run all-to-all, and name even allreduce, as SendRecv kernels. Beside DDP, only a call counts.
    sends = sends and (
        not in_ddp or any(re.match("(c10d::|nccl:)(send|recv)", each.name) for each in operators)
    )
    if world_size > 1 and (between_layers >= _PER_LAYER or sends):
        return "shared"
    reduces = _mark_ddp(operators)
    if gathers_weights:
        for each in operators:
            if each.scope.in_fsdp or {"allgather", "reduce-scatter"} & {one.op for one in _bulk(each)}:
                each.owner = "strategy"
        return "fsdp" if backward["allgather"] or forward["allgather"] < 2 else "zero2"
    if world_size > 1 and _mark_sharded_optimizer(operators):
        return "zero1"
    return "ddp" if reduces or in_ddp else None


def _bulk(operator: Operator) -> list[Exchange]:
    if "SyncBatchNorm" in operator.scope.function:
        return []
    return [one for one in operator.exchanges if one.bytes is None or one.bytes * one.parts >= _BULK_BYTES]


def _mark_sharded_optimizer(operators: list[Operator]) -> bool:
    """ZeRO stage 1: after its step, the ranks hand each other the weights that they updated."""
    stepped = next((each.start for each in operators if "step" in each.scope.optimizer), math.inf)
    spreading = [
        each
        for each in operators
        if each.start >= stepped and any(one.op in ("allgather", "broadcast") for one in each.exchanges)
    ]
    gradients = {each.inputs.shape(0): each for each in operators if each.kind == "accumulate"}
    least = sum(math.prod(shape) for shape in gradients if shape) * DTYPE_BYTES["fp16"] / 2
    sent = sum(one.whole_bytes or 0 for each in spreading for one in each.exchanges)
    named = any(re.search("(?i)zero(?!_grad)", each.scope.optimizer) for each in spreading)
    if not (named or sent >= max(least, _BULK_BYTES if least else math.inf)):
        return False
    for each in operators:
        scatters = each.phase != "forward" and any(one.op.startswith("reduce") for one in _bulk(each))
        each.owner = "strategy" if scatters else each.owner
    for each in spreading:
        each.owner = "strategy"
    return True


def hides_shard_groups(operators: list[Operator]) -> bool:
    """Whether an allreduce follows each reduce-scatter, as under hybrid sharding, and no group's size is known."""
    own = (each for each in operators if each.owner == "strategy" and each.phase == "backward")
    sent = [(each.name, one) for each in own for one in each.exchanges]
    ops = Counter("reduce-scatter" if "reduce_scatter" in name else one.op for name, one in sent)
    return 0 < ops["reduce-scatter"] <= ops["allreduce"] and not any(one.ranks for _, one in sent)


def in_shard_units(operators: list[Operator], weights: list[Weight]) -> list[Weight]:
    """Names layers and parameters after FSDP's units: each unit's backward ends in its reduce-scatter."""
    unit, units, begun = 0, dict[Operator | None, int](), False
    for each in operators:
        if each.phase == "backward" and each.owner == "model":
            units[each], begun = unit, begun or each.kind == "accumulate"
            if each.partner and each.partner.phase == "forward":
                units[each.partner] = unit
        # gloo has no reduce-scatter, and hybrid sharding follows each with an allreduce.
        if begun and each.owner == "strategy" and any("reduce" in one.op for one in each.exchanges):
            unit, begun = unit + 1, False
    units = {each: number for each, number in units.items() if number < unit - 1}  # the last is the root
    for each in operators:
        if each in units and not (each.partner and each.partner.phase == "loss"):
            each.layer = f"unit_{unit - 2 - units[each]}.{each.layer or 'other'}"
    return [
        replace(each, name=f"unit_{unit - 2 - units[each.ready]}.weights.parameter_{index}")
        if each.ready in units
        else each
        for index, each in enumerate(weights)
    ]


def _mark_ddp(operators: list[Operator]) -> bool:
    """Finds what DDP adds to the model's own work, and says whether gradients were summed."""
    reduces = False
    summed = [one for each in operators if each.phase == "backward" for one in each.exchanges]
    one_per_gradient = len(summed) == sum(each.kind == "accumulate" for each in operators)
    for each in operators:
        node = each.scope.node
        outside_model = node is None or node.name.endswith(ACCUMULATE) or one_per_gradient
        if each.phase in ("backward", "optimizer") and outside_model:
            # A few bytes after backward are a loss or a norm being logged.
            sizes = [one.bytes for one in each.exchanges if one.op == "allreduce"]
            if not each.scope.optimizer and any(node or size is None or size > 64 for size in sizes):
                each.owner, reduces = "strategy", True
    leading: list[Operator] | None = []
    for each in operators:
        node = each.scope.node
        hooked = node is not None and node.name.endswith(ACCUMULATE) and each.kind != "accumulate"
        afterwards = each.phase == "backward" and node is None and not each.exchanges
        if each.scope.in_reducer or each.name == COPY_OUT or (reduces and (hooked or afterwards)):
            each.owner = "model" if each.scope.optimizer else "strategy"
        # DistributedDataParallel._sync_buffers runs before the wrapped module does.
        if not each.scope.in_ddp:
            leading = []
        elif leading is not None and each.phase != "load":
            talks = bool(TALK.match(each.name)) and all(one.op == "broadcast" for one in each.exchanges)
            if talks or each.kind == "view" or _BUFFER_SYNC.match(each.name):
                leading.append(each)
                continue
            if any(one.exchanges for one in leading):
                last = max(i for i, one in enumerate(leading) if one.exchanges or one.name == "aten::copy_")
                for one in leading[: last + 1]:
                    one.owner = "strategy"
            leading = None
    return reduces
