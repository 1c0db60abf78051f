"""One process of many. Ranks are alike and wait for the slowest, so that one stands for them all."""

from __future__ import annotations

from functools import lru_cache

from emulator.costs.segments import Segment
from emulator.costs.table import kernel_of
from emulator.hardware.interconnect import Interconnect
from emulator.hardware.mesh import Placement
from emulator.sim.actors import Process, Stream
from emulator.sim.timeline import Span
from emulator.strategies.job import Job
from emulator.strategies.loop import Loop
from emulator.trace.schema import Trace

_FLOAT = 4


@lru_cache(maxsize=256)
def batch_norm_exchanges(trace: Trace) -> dict[int, tuple[str, int]]:
    """By row: what SyncBatchNorm sends per rank (modules/_functions.py), for C channels."""
    exchanges = {}
    for row, each in enumerate(trace.primitives):
        shapes = [trace.tensors[tensor].shape for tensor in each.reads]
        if kernel_of(each) == "batch_norm" and shapes:
            channels = next((shape[0] for shape in shapes if len(shape) == 1), (*shapes[0], 1, 1)[1])
            forward = each.phase == "forward"
            exchanges[row] = ("allgather" if forward else "allreduce", (2 * channels + forward) * _FLOAT)
    return exchanges


@lru_cache(maxsize=256)
def _sharing_first_uplink(interconnect: Interconnect, gpus: int) -> int:
    routes = [set(interconnect.host_copy(device, 1.0, True).route) for device in range(min(gpus, 64))]
    return max(1, sum(bool(route & routes[0]) for route in routes))


class Rank(Loop):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.queue = Stream(self.world, "link collectives")
        self.exchanges = batch_norm_exchanges(job.workload.trace) if job.options.sync_batchnorm else {}

    def ranks_on_uplink(self) -> float:
        return _sharing_first_uplink(self.machine.interconnect, self.machine.node_gpus)

    def collective(
        self, phase: str, op: str, size: float, *after: Span, span: str = "all", queue: Stream | None = None
    ) -> Process:
        """Queues a collective behind `after`, by default behind the compute queued so far."""
        after = after or (self.engine.main.last,)
        yield self.main.spend(phase, f"launch {op}", self.launches("collective"))
        group = self.machine.nodes.everyone
        if span == "node":
            group = Placement.in_one_node(group.largest)
        elif span == "across":
            group = Placement(group.nodes, group.nodes, 1, 1, group.largest)
        seconds, resource, _, _, slowdown = self.machine.traffic(op, size, group)
        queued = (queue or self.queue).run(phase, resource, op, seconds, self.main.last, *after, size=size)
        if not self.options.overlap:
            self.engine.main.wait(queued)
        elif not self.engine.overlapped or queued.end > self.engine.overlapped.end:
            self.engine.overlapped, self.engine.overlap_rate = queued, 1 - slowdown

    def wait_for(self, span: Span) -> Process:
        """Work.wait(): under NCCL the stream waits; under gloo, the host."""
        self.engine.main.wait(span)
        if self.options.backend == "gloo":
            yield self.main.wait(span)

    def blocking(self, phase: str, op: str, size: float) -> Process:
        yield from self.collective(phase, op, size)
        yield from self.wait_for(self.queue.last)

    def play_segment(self, segment: Segment) -> Process:
        yield self.engine.play(self.main, segment)
        if exchange := self.exchanges.get(segment.last_row):
            op, size = exchange
            yield self.main.spend(segment.phase, "SyncBatchNorm", self.launches("sync_batchnorm"))
            yield from self.blocking(
                segment.phase, op, size * self.machine.gpus if op == "allgather" else size
            )
            if op == "allgather":  # a mask on the gathered counts makes the host wait too
                yield self.main.wait(self.queue.last)
