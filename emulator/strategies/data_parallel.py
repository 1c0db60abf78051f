"""nn.DataParallel: one process scatters, replicates, runs a thread per GPU, gathers and reduces, every step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import numpy as np

from emulator.common.units import MIB
from emulator.costs.lifetimes import footprint_of
from emulator.costs.weights import Weights, pack_overshooting, pack_within
from emulator.costs.workload import KEEP_GRADIENT, first_convolutions
from emulator.hardware.gpus import Gpu
from emulator.hardware.mesh import Placement
from emulator.sim.gil import gil_stretch
from emulator.sim.ledger import MicroBatch
from emulator.sim.world import Process, Thread
from emulator.strategies.buckets import Bucket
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
    """Tensor.chunk makes equal chunks with the remainder last, which can leave devices without one."""
    size = -(-batch // devices)
    return [min(size, batch - start) for start in range(0, batch, size)]


@lru_cache(maxsize=512)
def _groups(weights: Weights) -> tuple[list[Bucket], list[Bucket]]:
    """Gives the broadcasts and the reduces. Frozen parameters travel both ways too."""
    out = pack_overshooting(weights.parameters, GROUP_BYTES) + pack_overshooting(weights.buffers, GROUP_BYTES)
    return list(map(Bucket.of, out)), list(map(Bucket.of, pack_within(weights.parameters, GROUP_BYTES)))


def replan_constant(gpu: Gpu) -> str:
    """cuDNN plans among the kernels of one generation, and was measured to take far longer on Hopper's."""
    return "hopper_replan_seconds" if gpu.generation == "hopper" else "replan_seconds"


def search_seconds(job: Job) -> float:
    """Gives what `cudnn.benchmark` adds to planning one convolution, on the usual host."""
    workload, searches = job.workload, job.habits.cudnn_benchmark and not job.workload.gpu.is_cpu
    return workload.host_constants["search_launches"] * workload.launch_seconds if searches else 0.0


def plans_again(job: Job) -> bool:
    """Tells whether every step plans its convolutions anew. A lone replica runs on the calling thread, and does not."""
    strategy = job.strategy
    if not (isinstance(strategy, DataParallel) and strategy.replans):
        return False
    return min(job.batch.size, job.machine.gpus) > 1 and len(first_convolutions(job.workload.trace)) > 0


def _replan_seconds(job: Job, replicas: int) -> float:
    """Each distinct convolution costs this, as the threads are new and each caches its plans (Conv_v8.cpp).

    They plan side by side, but their searches take turns.
    """
    if not plans_again(job):
        return 0.0
    workload, constants = job.workload, job.machine.constants
    in_half = np.mean(workload.table.width[first_convolutions(workload.trace)] <= 2)
    factor = 1 + float(in_half) * (constants["half_replan_factor"] - 1)
    return constants[replan_constant(workload.gpu)] * factor + replicas * search_seconds(job)


class DataParallel(Strategy, frozen=True):
    name, label, collectives = "dp", "DataParallel", ("broadcast", "reduce")
    phases = ("load", "scatter", "replicate", "forward", "gather", "loss", "backward", "reduce", "optimizer")
    one_process = python_heavy = runs_alone = True

    loss_in_model: bool = False
    replans: bool = False
    """Whether cuDNN's plans are cached per thread, so that each step's new threads make them again."""
    staged: bool = False
    """Whether the loop moves a pinned batch to GPU 0 before it is scattered."""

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
        self.broadcasts, self.reduces = _groups(job.workload.weights)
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
            yield from phase() or ()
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
        """scatter_gather.scatter moves each tensor argument by its own call, chunk by chunk."""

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
        """replicate.replicate queues the broadcasts first, so they run while Python clones modules."""
        weights, constants = self.workload.weights, self.constants
        for ledger in self.ledgers[1:]:
            ledger.allocate("weights", weights.parameter_bytes + weights.buffer_bytes)
        for group in self.broadcasts:
            self.send_group("replicate", "broadcast", group)
        modules = self.workload.rows.modules or len(weights.parameters)
        attached = len(weights.parameters) + len(weights.buffers)
        per_replica = modules * constants["clone_seconds"] + attached * constants["attach_seconds"]
        seconds = modules * constants["walk_seconds"] + len(self.chunks) * per_replica
        seconds *= constants["old_replicate_factor"] if self.workload.software.is_old else 1.0
        yield self.main.spend("replicate", "clone modules", seconds)

    def parallel_apply(self) -> Process:
        """Each replica gets a new thread. They share the GIL, and main joins them all."""
        held, free, releases = self.workload.forward_gil
        factor = self.constants["old_handoff_factor" if self.workload.software.is_old else "handoff_factor"]
        handoffs = releases * self.constants["gil_handoff_seconds"] * factor
        several = len(self.chunks) > 1  # a lone replica runs on the calling thread
        plan = _replan_seconds(self.job, len(self.chunks))
        free += plan * len(first_convolutions(self.workload.trace))
        stretch = gil_stretch(len(self.chunks), held, free, handoffs)
        phases = ("forward", "loss") if self.options.loss_in_model else ("forward",)
        starting = self.constants["thread_seconds"] * several
        yield from self.on_every_device("replica", phases, stretch, starting, plan)

    def gather(self) -> None:
        for sizes in self.per_tensor(self.outputs):
            self.keep_on_first_gpu(sum(sizes))
            self.stream_kernel("gather", "own piece", 2 * sizes[0])
            for device, size in enumerate(sizes[1:], 1):
                self.copy_between("gather", device, 0, size)

    def loss(self) -> Process:
        """It runs on GPU 0, over the whole batch."""
        size = self.job.batch.size
        for segment in () if self.options.loss_in_model else self.workload.segments(size):
            if segment.phase == "loss":
                yield from self.device.play(self.main, segment)
        if self.host.memory_only and not self.options.loss_in_model and "loss" in self.workload.phases:
            during = footprint_of(self.workload, size, False).during[:, 0]
            rows = np.flatnonzero(np.array(self.workload.table.phases)[self.workload.rows.order] == "loss")
            self.ledger.borrow("gathered", float(during[rows].max() - during[max(rows[0] - 1, 0)]))

    def reduce(self, action: Action) -> Process:
        """Broadcast.backward needs every gradient of every replica, so it never overlaps backward."""
        weights, hooks = self.workload.weights, self.hooks[0][0]
        for group in self.reduces:
            self.send_group("reduce", "reduce", group)
        # The sums lie beside the replica's own gradients.
        self.ledger.allocate("gathered", weights.parameter_bytes)
        flat = max((group.bytes for group in self.reduces if group.tensors > 1), default=0.0)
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
        """Gives for each tensor the size of each device's piece."""
        sizes = {chunk: sizes_at(chunk) for chunk in set(self.chunks)}
        return zip(*(sizes[chunk] for chunk in self.chunks), strict=True)

    def on_every_device(
        self, name: str, phases: tuple[str, ...], stretch: float, starting: float = 0.0, planning: float = 0.0
    ) -> Process:
        """It takes `starting` seconds to start a thread, and `planning` for it to plan a convolution."""

        def work(thread: Thread, device: int) -> Process:
            for segment in self.workload.segments(self.chunks[device], planning):
                if segment.phase in phases:
                    self.ledgers[device].follow(self.tensors[device], segment)
                    yield from self.devices[device].play(thread, segment)

        env, threads, processes = self.world.env, [], []
        for device in range(len(self.chunks)):
            if starting:
                yield self.main.spend(phases[0], "start thread", starting)
            threads.append(self.main.spawn(f"{name} thread {device}", stretch))
            processes.append(env.process(work(threads[-1], device)))
        yield from processes
        yield from self.main.wait(*(thread.last for thread in threads))

    def copy_between(self, phase: str, source: int, target: int, size: float) -> None:
        """copy_device_to_device (Copy.cu) fences both streams, so copies to or from one GPU are serial."""
        self.main.book(phase, "copy", self.launches("copy"))
        copy = self.machine.interconnect.peer_copy(source, target, size)
        other = self.devices[source or target].main
        seconds, name = copy.seconds * self.machine.link_factor, f"GPU {source} to GPU {target}"
        after, claims = (self.main.last, *other.mark), self.links(copy.route)
        other.mark = (self.device.main.run(phase, "link", name, seconds, after, claims, size, "link copies"),)

    def send_group(self, phase: str, op: str, group: Bucket) -> None:
        """It is flattened, and sent by one NCCL call on every device's current stream. GPU 0's stands for all."""
        devices, first, size = len(self.devices), self.device.main, group.bytes
        host = devices * (self.launches("group") + group.tensors * self.launches(f"{op}_tensor"))
        self.main.book(phase, f"launch {op}", host)
        others = tuple({span: None for device in self.devices[1:] for span in device.main.mark})
        # A broadcast flattens on GPU 0 alone. A reduce does on all, so the last of them counts.
        if group.tensors > 1:
            self.stream_kernel(phase, "flatten", 2 * size, after=others * (op == "reduce"))
        seconds = self.machine.idle_seconds(op, size, Placement.in_one_node(devices))
        first.run(phase, "link", op, seconds, (self.main.last, *others), (), size, "link collectives")
        for device in self.devices[1:]:
            device.main.mark = first.mark
