"""Recognises how the recorded ranks worked together, and sets apart what that added to the model's work."""

from __future__ import annotations

import math
import re
from collections import Counter
from itertools import groupby, takewhile
from typing import Literal

from emulator.capture.profiler.operators import ACCUMULATE, COPY_OUT, TALK, Operator, select
from emulator.capture.profiler.weights import ProfiledWeight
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
    sent = Counter((operator.phase, op) for operator in operators for op in _bulk(operator))
    in_fsdp = any(operator.scope.in_fsdp for operator in operators)
    in_ddp = any(operator.scope.in_ddp or operator.scope.in_reducer for operator in operators)
    gathers = sent["forward", "allgather"]
    gathers_weights = in_fsdp or (gathers and sent["backward", "reduce-scatter"] and not in_ddp)
    between_layers = sent["forward", "allreduce"] + sent["forward", "reduce-scatter"]
    between_layers += 0 if gathers_weights else gathers
    sends = any(op in ("send", "recv") for _, op in sent)
    # Some releases run all-to-all, and name even allreduce, as SendRecv kernels. Beside DDP, only a call counts.
    if sends and in_ddp:
        sends = any(re.match("(c10d::|nccl:)(send|recv)", operator.name) for operator in operators)
    if world_size > 1 and (between_layers >= _PER_LAYER or sends):
        return "shared"
    reduces = _mark_reducer(operators)
    _mark_buffer_sync(operators)
    if gathers_weights:
        for operator in operators:
            if operator.scope.in_fsdp or {"allgather", "reduce-scatter"}.intersection(_bulk(operator)):
                operator.owner = "strategy"
        return "fsdp" if sent["backward", "allgather"] or gathers < 2 else "zero2"
    if world_size > 1 and _mark_sharded_optimizer(operators):
        return "zero1"
    return "ddp" if reduces or in_ddp else None


def _ops(operator: Operator) -> set[str]:
    return {exchange.op for exchange in operator.exchanges}


def _bulk(operator: Operator) -> list[str]:
    """The kinds of its large exchanges."""
    exchanges = [] if "SyncBatchNorm" in operator.scope.function else operator.exchanges
    return [sent.op for sent in exchanges if sent.bytes is None or sent.bytes * sent.parts >= _BULK_BYTES]


def _mark_reducer(operators: list[Operator]) -> bool:
    """Finds what DDP adds to the model's backward pass, and says whether gradients were summed."""

    def in_hook(operator: Operator) -> bool:
        return operator.scope.node is not None and operator.scope.node.name.endswith(ACCUMULATE)

    summed = sum(len(operator.exchanges) for operator in operators if operator.phase == "backward")
    one_per_gradient = summed == sum(operator.kind == "accumulate" for operator in operators)
    reduces = False
    for operator in operators:
        node = operator.scope.node
        outside_model = node is None or in_hook(operator) or one_per_gradient
        if operator.phase in ("backward", "optimizer") and outside_model and not operator.scope.optimizer:
            # A few bytes after backward are a loss or a norm being logged.
            sizes = [exchange.bytes for exchange in operator.exchanges if exchange.op == "allreduce"]
            if any(node or size is None or size > 64 for size in sizes):
                operator.owner, reduces = "strategy", True
    for operator in operators:
        hooked = in_hook(operator) and operator.kind != "accumulate"
        afterwards = operator.phase == "backward" and not (operator.scope.node or operator.exchanges)
        if operator.scope.in_reducer or operator.name == COPY_OUT or (reduces and (hooked or afterwards)):
            operator.owner = "model" if operator.scope.optimizer else "strategy"
    return reduces


def _mark_buffer_sync(operators: list[Operator]) -> None:
    """DistributedDataParallel._sync_buffers runs before the wrapped module does."""

    def may_sync(operator: Operator) -> bool:
        talks = bool(TALK.match(operator.name)) and _ops(operator) <= {"broadcast"}
        return talks or operator.kind == "view" or bool(_BUFFER_SYNC.match(operator.name))

    for in_ddp, run in groupby(operators, key=lambda operator: operator.scope.in_ddp):
        call = [operator for operator in run if in_ddp and operator.phase != "load"]
        leading = list(takewhile(may_sync, call))
        if len(leading) < len(call) and any(map(_ops, leading)):
            last = max(i for i, early in enumerate(leading) if early.exchanges or early.name == "aten::copy_")
            for operator in leading[: last + 1]:
                operator.owner = "strategy"


def _mark_sharded_optimizer(operators: list[Operator]) -> bool:
    """ZeRO stage 1: after its step, the ranks hand each other the weights that they updated."""
    stepped = next((operator.start for operator in operators if operator.steps), math.inf)
    later = (operator for operator in operators if operator.start >= stepped)
    spreading = [operator for operator in later if _ops(operator) & {"allgather", "broadcast"}]
    gradients = {operator.inputs.shape(0) for operator in operators if operator.kind == "accumulate"}
    least = sum(math.prod(shape) for shape in gradients if shape) * DTYPE_BYTES["fp16"] / 2
    sent = sum(exchange.whole_bytes or 0 for operator in spreading for exchange in operator.exchanges)
    named = any(re.search("(?i)zero(?!_grad)", operator.scope.optimizer) for operator in spreading)
    if not (named or (least and sent >= max(least, _BULK_BYTES))):
        return False
    for operator in operators:
        if operator.phase != "forward" and any(op.startswith("reduce") for op in _bulk(operator)):
            operator.owner = "strategy"
    for operator in spreading:
        operator.owner = "strategy"
    return True


def hides_shard_groups(operators: list[Operator]) -> bool:
    """Whether an allreduce follows each reduce-scatter, as under hybrid sharding, and no group's size is known."""
    own = select(operators, "backward", "strategy")
    sent = [(operator.name, exchange) for operator in own for exchange in operator.exchanges]
    ops = Counter("reduce-scatter" if "reduce_scatter" in name else exchange.op for name, exchange in sent)
    return 0 < ops["reduce-scatter"] <= ops["allreduce"] and not any(exchange.ranks for _, exchange in sent)


def name_shard_units(operators: list[Operator], weights: list[ProfiledWeight]) -> None:
    """Names layers and parameters after FSDP's units: each unit's backward ends in its reduce-scatter."""
    unit, units, begun = 0, dict[Operator | None, int](), False
    for operator in operators:
        if operator.phase == "backward" and operator.owner == "model":
            units[operator], begun = unit, begun or operator.kind == "accumulate"
            if operator.partner and operator.partner.phase == "forward":
                units[operator.partner] = unit
        # gloo has no reduce-scatter, and hybrid sharding follows each with an allreduce.
        if begun and operator.owner == "strategy" and any("reduce" in op for op in _ops(operator)):
            unit, begun = unit + 1, False
    last = unit - 2  # the one after it is the root
    names = {operator: f"unit_{last - number}" for operator, number in units.items() if number <= last}
    for operator in operators:
        if operator in names and not (operator.partner and operator.partner.phase == "loss"):
            operator.layer = f"{names[operator]}.{operator.layer or 'other'}"
    for index, weight in enumerate(weights):
        if weight.ready in names:
            weight.name = f"{names[weight.ready]}.weights.parameter_{index}"
