"""nn.DataParallel: one process scatters, replicates, runs a thread per GPU, gathers and reduces, every step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import numpy as np

from emulator.common.units import MIB
from emulator.costs.weights import Weight, pack_overshooting, pack_within, total_bytes
from emulator.costs.workload import KEEP_GRADIENT, Workload, first_convolutions
from emulator.hardware.gpus import Gpu
from emulator.hardware.mesh import Placement
from emulator.sim.gil import gil_stretch
from emulator.sim.ledger import MicroBatch
from emulator.sim.world import Process, Thread
from emulator.strategies.job import Job, Strategy
from emulator.strategies.loop import Rank
from emulator.strategies.process import Host
from emulator.strategies.schedules import Action

GROUP_BYTES = 10 * MIB
"""`buffer_size` of comm.broadcast_coalesced and comm.reduce_add_coalesced."""
PYTHON_COSTS = tuple(
    f"{name}_seconds"
    for name in ("walk", "clone", "attach", "thread", "gil_handoff", "replan", "hopper_replan")
)
"""The constants for what DataParallel adds on the host."""
_MOST_GPUS_CHECKED = 4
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


def replan_constant(gpu: Gpu) -> str:
    """cuDNN plans among the kernels of one generation, and was measured to take far longer on Hopper's."""
    return "hopper_replan_seconds" if gpu.generation == "hopper" else "replan_seconds"


def search_seconds(job: Job) -> float:
    """What `cudnn.benchmark` adds to planning one convolution, on the usual host."""
    workload, searches = job.workload, job.habits.cudnn_benchmark and not job.workload.gpu.is_cpu
    return workload.host_constants["search_launches"] * workload.launch_seconds if searches else 0.0


def plans_again(job: Job) -> bool:
    """Whether every step plans its convolutions anew. A lone replica runs on the calling thread, and does not."""
    strategy = job.strategy
    if not (isinstance(strategy, DataParallel) and strategy.replans):
        return False
    return min(job.batch.size, job.machine.gpus) > 1 and len(first_convolutions(job.workload.trace)) > 0


def _replan_seconds(job: Job, replicas: int) -> float:
    """Per distinct convolution. The threads are new and the cache of plans is theirs (Conv_v8.cpp).

    They plan side by side, but their searches take turns.
    """
    if not plans_again(job):
        return 0.0
    workload, c = job.workload, job.machine.constants
    in_half = np.mean(workload.table.width[first_convolutions(workload.trace)] <= 2)
    plan = c[replan_constant(workload.gpu)] * (1 + float(in_half) * (c["half_replan_factor"] - 1))
    return plan + replicas * search_seconds(job)


class DataParallel(Strategy, frozen=True):
    name, label, collectives = "dp", "DataParallel", ("broadcast", "reduce")
    phases = ("load", "scatter", "replicate", "forward", "gather", "loss", "backward", "reduce", "optimizer")
    one_process = python_heavy = True

    loss_in_model: bool = False
    replans: bool = False
    """Whether cuDNN's plans are cached per thread, so that each step's new threads make them again."""
    staged: bool = False
    """Whether the loop moves a pinned batch to GPU 0 before it is scattered."""

    def alone(self) -> Strategy:
        return self

    def program(self, job: Job, host: Host) -> Rank:
        return _Replicated(job, host, self) if job.machine.gpus > 1 else _OneGpu(job, host)

    def cautions(self, job: Job) -> Iterator[str]:
        gpus, size = job.machine.gpus, job.batch.size
        if idle := gpus - len(chunk_sizes(size, gpus)):
            yield f"A batch of {size:,} leaves {idle} of the {gpus} GPUs idle."
        if job.habits.cudnn_benchmark and plans_again(job):
            yield (
                "From PyTorch 2.1 on, DataParallel repeats cudnn.benchmark's search in every step. "
                "Turn it off, or use DDP."
            )
        if gpus > _MOST_GPUS_CHECKED:
            yield f"Extrapolating: published DataParallel runs have at most {_MOST_GPUS_CHECKED} GPUs."


class _OneGpu(Rank):
    """With one device, DataParallel.forward calls the module directly."""

    input_phase = "scatter"


class _Replicated(_OneGpu):
    def __init__(self, job: Job, host: Host, options: DataParallel) -> None:
        self.chunks = chunk_sizes(job.batch.size, job.machine.gpus)
        super().__init__(job, host, len(self.chunks), slowest=self.chunks.count(self.chunks[0]) - 1)
        self.options, self.workload, self.constants = options, job.workload, job.machine.constants
        self.ledgers = host.ledgers[: len(self.chunks)]
        self.broadcasts, self.reduces = _groups(job.workload)
        self.from_host = job.habits.input_on == "pinned" and not options.staged
        self.tensors: list[MicroBatch] = []
        self.gathered = 0.0

    def move_input(self) -> Process:
        if not self.from_host:
            yield from self.move_to_first_gpu(self.workload.role_bytes("input", self.job.batch.size))
        if self.options.staged or not self.options.loss_in_model:
            yield from self.move_to_first_gpu(self.workload.role_bytes("label", self.job.batch.size))

    def forward(self, action: Action) -> Process:
        self.ledger.free("gathered", self.gathered)
        self.gathered = 0.0
        self.tensors = [MicroBatch(self.workload, chunk, hands_on=False) for chunk in self.chunks]
        for phase in (self.scatter, self.replicate, self.parallel_apply, self.gather, self.loss):
            yield from phase()
            yield from self.end_phase()

    def backward(self, action: Action) -> Process:
        """Gather.backward scatters the outputs' gradients; then autograd's threads need no GIL."""
        for sizes in reversed(list(self.per_tensor(self.outputs))):
            for device, size in enumerate(sizes[1:], 1):
                self.copy_between("backward", 0, device, size)
        stretch = 1 + self.constants["backward_contention"] * (len(self.chunks) - 1)
        yield from self.on_every_device("autograd", ("backward",), stretch)
        yield from self.end_phase()
        yield from self.reduce(action)
        yield from self.end_phase()

    def keep_on_first_gpu(self, size: float) -> None:
        self.gathered += size
        self.ledger.allocate("gathered", size)

    def scatter(self) -> Process:
        """scatter_gather.scatter: each tensor argument by its own call, chunk by chunk."""

        def arguments(chunk: int) -> list[float]:
            labels = self.workload.role_bytes("label", chunk) if self.options.loss_in_model else []
            return self.workload.role_bytes("input", chunk) + labels

        for sizes in self.per_tensor(arguments):
            self.keep_on_first_gpu(0.0 if self.from_host else sum(sizes[1:]))
            for device, size in enumerate(sizes):
                if self.from_host:
                    yield from self.upload("scatter", device, size, pinned=True)
                elif device:
                    self.copy_between("scatter", 0, device, size)

    def replicate(self) -> Process:
        """replicate.replicate: the broadcasts are queued first, so they run while Python clones modules."""
        weights, c = self.workload.weights, self.constants
        for ledger in self.ledgers[1:]:
            ledger.allocate("weights", weights.parameter_bytes + weights.buffer_bytes)
        for size, tensors in self.broadcasts:
            self.send_group("replicate", "broadcast", size, tensors)
        modules = self.workload.rows.modules or len(weights.parameters)
        attached = len(weights.parameters) + len(weights.buffers)
        per_replica = modules * c["clone_seconds"] + attached * c["attach_seconds"]
        seconds = modules * c["walk_seconds"] + len(self.chunks) * per_replica
        seconds *= c["old_replicate_factor"] if self.workload.software.is_old else 1.0
        yield self.main.spend("replicate", "clone modules", seconds)

    def parallel_apply(self) -> Process:
        """A new thread per replica. They share the GIL, and main joins them all."""
        held, free, releases = self.workload.forward_gil
        factor = self.constants["old_handoff_factor" if self.workload.software.is_old else "handoff_factor"]
        handoffs = releases * self.constants["gil_handoff_seconds"] * factor
        several = len(self.chunks) > 1  # a lone replica runs on the calling thread
        plan = _replan_seconds(self.job, len(self.chunks))
        free += plan * len(first_convolutions(self.workload.trace))
        stretch = gil_stretch(len(self.chunks), held, free, handoffs)
        phases = ("forward", "loss") if self.options.loss_in_model else ("forward",)
        yield from self.on_every_device(
            "replica", phases, stretch, self.constants["thread_seconds"] * several, plan
        )

    def gather(self) -> Process:
        for sizes in self.per_tensor(self.outputs):
            self.keep_on_first_gpu(sum(sizes))
            self.device.kernel(
                "gather", "own piece", self.workload.stream_seconds(2 * sizes[0]), self.main.last
            )
            for device, size in enumerate(sizes[1:], 1):
                self.copy_between("gather", device, 0, size)
        yield from ()

    def loss(self) -> Process:
        """On GPU 0, over the whole batch."""
        if not self.options.loss_in_model:
            segments = [each for each in self.workload.segments(self.job.batch.size) if each.phase == "loss"]
            self.ledger.borrow_for(
                "gathered", MicroBatch(self.workload, self.job.batch.size, False), segments
            )
            for segment in segments:
                yield from self.device.play(self.main, segment)

    def reduce(self, action: Action) -> Process:
        """Broadcast.backward needs every gradient of every replica, so it never overlaps backward."""
        weights, hooks = self.workload.weights, self.hooks[0][0]
        for size, tensors in self.reduces:
            self.send_group("reduce", "reduce", size, tensors)
        self.ledger.allocate(
            "gathered", weights.parameter_bytes
        )  # the sums, beside the replica's own gradients
        flat = max((size for size, tensors in self.reduces if tensors > 1), default=0.0)
        for ledger, own in zip(self.ledgers, self.tensors, strict=True):
            ledger.borrow("buckets", flat)
            ledger.free("gradients", own.gradients)
            if ledger is not self.ledger:
                ledger.close(own)
                ledger.free("weights", weights.parameter_bytes + weights.buffer_bytes)
        self.spent.append(self.tensors[0])
        self.ledger.free("gathered", weights.parameter_bytes)
        self.ledger.allocate("gradients", weights.trained_bytes * (not hooks.accumulates(action)))
        if (work := hooks.gradient_work(action)) != KEEP_GRADIENT:
            yield from self.device.play(self.main, self.workload.each_parameter("reduce", "accumulate", work))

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
        start_seconds: float = 0.0,
        plan_seconds: float = 0.0,
    ) -> Process:
        def work(thread: Thread, device: int) -> Process:
            for segment in self.workload.segments(self.chunks[device], plan_seconds=plan_seconds):
                if segment.phase in phases:
                    self.ledgers[device].follow(self.tensors[device], segment)
                    yield from self.devices[device].play(thread, segment)

        env, threads, processes = self.world.env, [], []
        for device in range(len(self.chunks)):
            if start_seconds:
                yield self.main.spend(phases[0], "start thread", start_seconds)
            threads.append(self.main.spawn(f"{name} thread {device}", stretch))
            processes.append(env.process(work(threads[-1], device)))
        yield from processes
        yield from self.main.wait(*(thread.last for thread in threads))

    def copy_between(self, phase: str, source: int, target: int, size: float) -> None:
        """copy_device_to_device (Copy.cu) fences both streams, so copies to or from one GPU are serial."""
        self.main.book(phase, "copy", self.launches("copy"))
        copy, other = (
            self.machine.interconnect.peer_copy(source, target, size),
            self.devices[source or target].main,
        )
        seconds, name = copy.seconds * self.machine.link_factor, f"GPU {source} to GPU {target}"
        after = (self.main.last, *other.mark)
        work = self.device.main.run(
            phase, "link", name, seconds, after, self.links(copy.route), size, "link copies"
        )
        other.mark = (work,)

    def send_group(self, phase: str, op: str, size: float, tensors: int) -> None:
        """Flattened, then one NCCL call on every device's current stream. GPU 0's stands for them all."""
        devices, first = len(self.devices), self.device.main
        host = devices * (self.launches("group") + tensors * self.launches(f"{op}_tensor"))
        self.main.book(phase, f"launch {op}", host)
        others = tuple({span: None for each in self.devices[1:] for span in each.main.mark})
        if tensors > 1:  # a broadcast flattens on GPU 0 alone; a reduce on all, so the last of them counts
            seconds = self.workload.stream_seconds(2 * size)
            self.device.kernel(phase, "flatten", seconds, self.main.last, *others * (op == "reduce"))
        seconds = self.machine.idle_seconds(op, size, Placement.in_one_node(devices))
        first.run(phase, "link", op, seconds, (self.main.last, *others), (), size, "link collectives")
        for each in self.devices[1:]:
            each.main.mark = first.mark
