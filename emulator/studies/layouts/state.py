"""The least that a strategy keeps, sends and does for some parameters, in closed form."""

from __future__ import annotations

from typing import NamedTuple

from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.weights import StoredAs
from emulator.hardware.mesh import Placement
from emulator.strategies.job import Job
from emulator.strategies.megatron import MegatronDdp
from emulator.studies.layouts.pieces import Held
from emulator.trace.schema import DTYPE_BYTES


class State(NamedTuple):
    """Bytes and seconds on one rank. Each adds up over the layers."""

    kept: float = 0.0
    """From one step to the next."""
    gathered: float = 0.0
    gradients: float = 0.0
    """Once a micro-batch has run backward."""
    scratch: float = 0.0
    on_host: float = 0.0
    gather_seconds: float = 0.0
    reduce_seconds: float = 0.0
    slowing_gather: float = 0.0
    slowing_reduce: float = 0.0
    """What compute loses to these two, however well they overlap."""
    adding_seconds: float = 0.0
    """For each micro-batch after the first."""
    step_seconds: float = 0.0


def _as(own_bytes: float, elements: float, dtype: StoredAs) -> float:
    return own_bytes if dtype == "own" else elements * DTYPE_BYTES[dtype]


def _groups(job: Job, expert: bool) -> tuple[Placement, Placement, Placement]:
    """All the ranks that have these parameters, those that share one copy, and those with the same shard."""
    mesh, spread = job.mesh, job.degrees.expert
    if expert:
        everyone = mesh.nodes.place(mesh.stride("pipeline") // spread, spread)
        return everyone, everyone, Placement.in_one_node(1)
    return (
        mesh.placement("context", "shard", "replica"),
        mesh.placement("context", "shard"),
        mesh.placement("replica"),
    )


def state_of(job: Job, held: Held, expert: bool = False, times: int = 1) -> State:
    """`times` such pieces may go in one message, which is cheaper than one each."""
    if not held.bytes:
        return State()
    precision, habits, workload, machine = job.precision, job.habits, job.workload, job.machine
    megatron, pipelined = isinstance(job.strategy, MegatronDdp), job.pipeline.ranks > 1
    everyone, group, copies = [Placement.in_one_node(1)] * 3 if job.one_process else _groups(job, expert)
    joined, shards = everyone.ranks > 1, job.strategy.shards
    fsdp = "gradients" in shards and (joined or precision.weights != "own" or habits.offload == "all")
    share, here = 1 / group.ranks if shards else 1.0, habits.offload != "all"

    def trained(dtype: StoredAs) -> float:
        return _as(held.trained_bytes, held.trained_elements, dtype)

    def send(op: str, size: float, among: Placement) -> tuple[float, float]:
        if among.ranks == 1 or not size:
            return 0.0, 0.0
        count = 1 if fsdp else times
        traffic = machine.traffic(op, size * count, among)
        return traffic.seconds / count, traffic.seconds / count * traffic.slowdown

    cost = OPTIMIZERS["fused-adam" if megatron and habits.optimizer == "adam" else habits.optimizer]
    stepped, sent = trained(precision.optimizer) * share, trained(precision.reduction)
    masters = 0.0 if fsdp else stepped * (trained(precision.optimizer) > held.trained_bytes)
    optimizer = masters + cost.state * trained(cost.state_dtype or precision.optimizer) * share
    weights, gradients, adding = held.bytes, held.trained_bytes, 3 * held.trained_bytes
    gather, reduce, copying = (0.0, 0.0), send("allreduce", sent, everyone), 0.0
    if fsdp or (megatron and shards):
        gather = send("allgather", held.bytes if fsdp else held.trained_bytes, group)
        reduce = max(send("reduce-scatter", sent, group), send("allreduce", sent * share, copies))
    if fsdp:
        weights = _as(held.bytes, held.elements, precision.weights) * share
        gradients = gradients if pipelined else trained(precision.weights) * share
        adding, copying = adding * pipelined, workload.stream_seconds(1.0, 0) * machine.device_factor
    elif megatron:
        weights, gradients, adding = weights + sent, 0.0, 0.0
    elif joined and not getattr(job.strategy, "bucket_view", False):
        weights += held.trained_bytes  # DDP's buckets
    if habits.offload == "none":
        moved = (cost.traffic + 3 * habits.clips) * stepped * ("optimizer" not in workload.phases)
        step = workload.stream_seconds(moved * bool(cost.traffic), 0) * machine.device_factor
        kept, scratch, on_host = weights + optimizer, stepped * cost.scratch * (not fsdp), 0.0
    else:
        processes = 1 if job.one_process else machine.node_gpus
        moved = cost.fused_traffic * stepped * processes * bool(cost.traffic)
        step = moved / machine.host_optimizer_bandwidth
        if here and cost.traffic and held.trained_bytes:
            step += (
                2
                * machine.interconnect.host_copy(0, held.trained_bytes * share * times, True).seconds
                / times
            )
        kept, scratch = weights * here, 0.0
        on_host = optimizer + stepped + (stepped - masters if here else weights)
        gradients *= here or pipelined
    if shards and not (fsdp or megatron):  # ZeroRedundancyOptimizer
        step += send("broadcast", held.trained_bytes, group)[0] * bool(cost.traffic)
    return State(
        kept,
        held.bytes * fsdp,
        gradients,
        scratch,
        on_host,
        gather[0],
        reduce[0],
        gather[1] + copying * 2 * held.bytes,
        reduce[1] + copying * (held.trained_bytes + sent),
        workload.stream_seconds(adding, 0) * machine.device_factor * (not workload.trace.measurements),
        step,
    )
