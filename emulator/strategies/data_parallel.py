"""nn.DataParallel: one process scatters, replicates, runs a thread per GPU, gathers and reduces, every step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np

from emulator.common.units import MIB
from emulator.costs.lifetimes import activation_bytes, gradient_bytes
from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.weights import Weight, pack_overshooting, pack_within, total_bytes
from emulator.costs.workload import KEEP_GRADIENT, Workload, first_convolutions
from emulator.hardware.mesh import Placement
from emulator.sim.actors import Engine, Process, Thread, latest
from emulator.sim.gil import gil_stretch
from emulator.strategies.job import Job, Memory
from emulator.strategies.loop import Loop, peak

GROUP_BYTES = 10 * MIB
"""`buffer_size` of comm.broadcast_coalesced and comm.reduce_add_coalesced."""
PHASES = ("load", "scatter", "replicate", "forward", "gather", "loss", "backward", "reduce", "optimizer")
_LOSS_BYTES = 4.0


def chunk_sizes(batch: int, devices: int) -> list[int]:
    """Tensor.chunk: equal chunks with the remainder last, which can leave devices without one."""
    size = -(-batch // devices)
    return [min(size, batch - start) for start in range(0, batch, size)]


@lru_cache(maxsize=512)
def _groups(workload: Workload) -> tuple[list[tuple[float, int]], list[tuple[float, int]]]:
    """Bytes and tensors of each broadcast, and of each reduce. Frozen parameters travel both ways too."""

    def sized(groups: Iterable[list[Weight]]) -> list[tuple[float, int]]:
        return [(total_bytes(group), len(group)) for group in groups]

    parameters, buffers = workload.weights.parameters, workload.weights.buffers
    out = pack_overshooting(parameters, GROUP_BYTES) + pack_overshooting(buffers, GROUP_BYTES)
    return sized(out), sized(pack_within(parameters, GROUP_BYTES))


class OneGpu(Loop):
    """With one device, DataParallel.forward calls the module directly."""

    phases = PHASES
    input_phase = "scatter"


class DataParallel(OneGpu):
    def __init__(self, job: Job) -> None:
        self.chunks = chunk_sizes(job.options.batch, job.machine.gpus)
        super().__init__(job, len(self.chunks), slowest=self.chunks.count(self.chunks[0]) - 1)
        # Slow launches come from a slow CPU or from an old PyTorch, and only the first slows Python too.
        self.python = job.machine.host_factor ** (self.constants["python_exponent"] - 1)
        self.broadcasts, self.reduces = _groups(job.workload)

    def move_input(self) -> Process:
        if self.options.input_on == "host":
            yield from self.move_to_first_gpu(self.workload.role_bytes("input", self.options.batch))
        if not self.options.loss_in_model:
            yield from self.move_to_first_gpu(self.workload.role_bytes("label", self.options.batch))

    def micro_batch(self, index: int) -> Process:
        steps = [self.scatter, self.replicate, self.parallel_apply, self.gather, self.loss, self.backward]
        for step in steps:
            yield from step()
            yield from self.end_phase()
        yield from self.reduce()
        if (work := self.accumulating(index)) != KEEP_GRADIENT:
            yield self.engine.play(self.main, self.workload.each_parameter("reduce", "accumulate", work))
        yield from self.end_phase()

    def scatter(self) -> Process:
        """scatter_gather.scatter: each tensor argument by its own call, chunk by chunk."""

        def arguments(chunk: int) -> list[float]:
            labels = self.workload.role_bytes("label", chunk) if self.options.loss_in_model else []
            return self.workload.role_bytes("input", chunk) + labels

        for sizes in self.per_tensor(arguments):
            for device, size in enumerate(sizes):
                if self.options.input_on == "pinned":
                    yield from self.copy_from_host(device, size)
                elif device:
                    yield from self.copy_between("scatter", 0, device, size)

    def replicate(self) -> Process:
        """replicate.replicate: the broadcasts are queued first, so they run while Python clones modules."""
        devices = len(self.chunks)
        for size, tensors in self.broadcasts:
            yield from self.collective("replicate", "broadcast", size, tensors, self.engines[:1])
        weights, c = self.workload.weights, self.constants
        modules = len(self.workload.trace.modules) or len(weights.parameters)
        attached = len(weights.parameters) + len(weights.buffers)
        per_replica = modules * c["clone_seconds"] + attached * c["attach_seconds"]
        seconds = modules * c["walk_seconds"] + devices * per_replica
        yield self.main.spend("replicate", "clone modules", seconds * self.python)

    def parallel_apply(self) -> Process:
        """A new thread per replica. They share the GIL, and main joins them all."""
        held, free, releases = self.workload.forward_gil
        handoffs = releases * self.constants["gil_handoff_seconds"] * self.python
        # The threads are new and the cache of plans is theirs (Conv_v8.cpp), so each plans every shape again.
        plan = self.constants["replan_seconds"] if self.options.replans and len(self.chunks) > 1 else 0.0
        free += plan * len(first_convolutions(self.workload.trace))
        stretch = gil_stretch(len(self.chunks), held, free, handoffs)
        phases = ("forward", "loss") if self.options.loss_in_model else ("forward",)
        yield from self.on_every_device("replica", phases, stretch, self.constants["thread_seconds"], plan)

    def gather(self) -> Process:
        for sizes in self.per_tensor(self.outputs):
            self.engine.kernel(
                "gather", "own piece", self.workload.stream_seconds(2 * sizes[0]), self.main.last
            )
            for device, size in enumerate(sizes[1:], 1):
                yield from self.copy_between("gather", device, 0, size)

    def loss(self) -> Process:
        if not self.options.loss_in_model:
            for segment in self.workload.segments(self.options.batch):
                if segment.phase == "loss":
                    yield self.engine.play(self.main, segment)

    def backward(self) -> Process:
        """Gather.backward scatters the outputs' gradients; then autograd's threads need no GIL."""
        for sizes in reversed(list(self.per_tensor(self.outputs))):
            for device, size in enumerate(sizes[1:], 1):
                yield from self.copy_between("backward", 0, device, size)
        stretch = 1 + self.constants["backward_contention"] * (len(self.chunks) - 1)
        yield from self.on_every_device("autograd", ("backward",), stretch, 0.0)

    def reduce(self) -> Process:
        """Broadcast.backward needs every gradient of every replica, so it never overlaps backward."""
        for size, tensors in self.reduces:
            yield from self.collective("reduce", "reduce", size, tensors, self.engines)

    def outputs(self, chunk: int) -> list[float]:
        return [_LOSS_BYTES] if self.options.loss_in_model else self.workload.role_bytes("output", chunk)

    def per_tensor(self, sizes_at: Callable[[int], list[float]]) -> Iterable[tuple[float, ...]]:
        """For each tensor, the size of each device's piece."""
        sizes = {chunk: sizes_at(chunk) for chunk in set(self.chunks)}
        return zip(*(sizes[chunk] for chunk in self.chunks), strict=True)

    def on_every_device(
        self,
        name: str,
        phases: tuple[str, ...],
        stretch: float,
        start_seconds: float,
        plan_seconds: float = 0.0,
    ) -> Process:
        def work(thread: Thread, engine: Engine, chunk: int) -> Process:
            for segment in self.workload.segments(chunk, plan_seconds=plan_seconds):
                if segment.phase in phases:
                    yield engine.play(thread, segment)

        env, threads, processes = self.world.env, [], []
        for device, (engine, chunk) in enumerate(zip(self.engines, self.chunks, strict=True)):
            if start_seconds and len(self.chunks) > 1:
                yield self.main.spend(phases[0], "start thread", start_seconds * self.python)
            threads.append(self.main.spawn(f"{name} thread {device}", stretch))
            processes.append(env.process(work(threads[-1], engine, chunk)))
        yield env.all_of(processes)
        yield self.main.wait(latest(thread.last for thread in threads))

    def copy_between(self, phase: str, source: int, target: int, size: float) -> Process:
        """copy_device_to_device (Copy.cu) fences both streams, so copies to or from one GPU are serial."""
        yield self.main.spend(phase, "copy", self.launches("copy"))
        copy = self.machine.interconnect.peer_copy(source, target, size)
        streams = self.engines[source].main, self.engines[target].main
        seconds, name = copy.seconds * self.machine.link_factor, f"GPU {source} to GPU {target}"
        span = self.world.copy(
            phase, name, size, seconds, copy.route, self.main.last, *(s.last for s in streams)
        )
        for stream in streams:
            stream.last = span

    def collective(self, phase: str, op: str, size: float, tensors: int, flatten_on: list[Engine]) -> Process:
        """One group: flattened, then one NCCL call on every device's current stream."""
        devices = len(self.engines)
        host = devices * (self.launches("group") + tensors * self.launches(f"{op}_tensor"))
        yield self.main.spend(phase, f"launch {op}", host)
        ready = latest(engine.main.last for engine in self.engines)
        if tensors > 1:
            # The devices are alike, so the one that gets there last stands for them all.
            slowest = max(flatten_on, key=lambda engine: engine.main.last.end)
            flat = slowest.kernel(phase, "flatten", self.workload.stream_seconds(2 * size), self.main.last)
            ready = latest((ready, flat))
        seconds = self.machine.idle_seconds(op, size, Placement.in_one_node(devices))
        span = self.world.add(
            "link collectives", phase, "link", op, seconds, latest((ready, self.main.last)), size
        )
        for engine in self.engines:
            engine.main.last = span

    @classmethod
    def memory(cls, job: Job) -> list[Memory]:
        chunks = chunk_sizes(job.options.batch, job.machine.gpus)
        others = {chunk: _memory(job, chunk, first=False) for chunk in set(chunks[1:])}
        idle = [Memory()] * (job.machine.gpus - len(chunks))
        return [_memory(job, chunks[0], first=True), *(others[chunk] for chunk in chunks[1:]), *idle]


def _memory(job: Job, chunk: int, first: bool) -> Memory:
    """Three moments follow the trace's: the loss, the reduce and the optimizer's step."""
    workload, options = job.workload, job.options
    weights, cost = workload.weights, OPTIMIZERS[options.optimizer]
    size, loss = weights.parameter_bytes, np.array(workload.table.phases) == "loss"
    activations, own = activation_bytes(workload, chunk), gradient_bytes(workload, False)
    before_loss = activations[max(int(loss.argmax()) - 1, 0)]
    if not options.loss_in_model:
        activations = np.where(loss, before_loss, activations)
    steady = {"weights": size + weights.buffer_bytes}
    rows = len(activations)
    gradients = np.append(own, (0.0, size, 0.0))
    buckets, state, extra = np.zeros((3, rows + 3))
    buckets[-2] = max((group for group, tensors in _groups(workload)[1] if tensors > 1), default=0.0)
    if first:
        state += weights.trained_bytes * cost.state
        state[-1] += weights.trained_bytes * cost.scratch
        gradients[-1] = size
        if options.zero_grad == "keep" or options.accumulation > 1:
            gradients[:-1] += size
        extra[-2] = size  # the sums, while the replica's own gradients still live
        if options.input_on != "pinned":
            extra += sum(workload.role_bytes("input", options.batch)) - sum(
                workload.role_bytes("input", chunk)
            )
        if not options.loss_in_model:
            gathered = sum(workload.role_bytes("output", options.batch))
            extra += gathered
            if loss.any():
                whole = activation_bytes(workload, options.batch)
                extra[-3] += whole[loss].max() - whole[max(int(loss.argmax()) - 1, 0)]
    return peak(
        steady,
        buckets=buckets,
        gradients=gradients,
        optimizer=state,
        activations=np.append(activations, (before_loss, activations[-1], activations[-1])),
        gathered=extra,
    )
