"""The training loop that every strategy shares, and the whole of it on one device."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from emulator.costs.lifetimes import activation_bytes, gradient_bytes
from emulator.costs.optimizers import OPTIMIZERS
from emulator.costs.segments import Segment
from emulator.costs.table import Floats
from emulator.costs.workload import ADD_GRADIENT, KEEP_GRADIENT, GradientWork
from emulator.sim.actors import Engine, Process, Thread, World, latest
from emulator.sim.steady import run_steady
from emulator.sim.timeline import Run, Span
from emulator.strategies.job import Job, Memory

_ZERO = GradientWork(launches=1.0, traffic=1.0)


def expected_maximum(count: int) -> float:
    """Of `count` standard normal draws: Blom's rank formula, with Tukey's lambda for the quantile."""
    rank = (count - 0.375) / (count + 0.25)
    return float(4.91 * (rank**0.14 - (1 - rank) ** 0.14))


class Loop:
    """zero_grad, then each micro-batch, then the optimizer. Strategies override the parts that differ."""

    phases: tuple[str, ...] = ("load", "forward", "loss", "backward", "optimizer")
    input_phase = "load"

    def __init__(self, job: Job, devices: int = 1, slowest: int = 0) -> None:
        self.job, self.workload, self.machine, self.options = job, job.workload, job.machine, job.options
        self.constants = job.machine.constants
        self.world = World()
        self.main = Thread(self.world, "main thread", job.machine.host_factor, self.world.origin)
        factors = [job.machine.device_factor] * devices
        factors[slowest] *= self.slowest_gpu()
        cpu = job.workload.gpu.is_cpu
        self.engines = [Engine(self.world, f"GPU {index}", each, cpu) for index, each in enumerate(factors)]
        self.engine = self.engines[0]
        self._loaded = self.world.origin
        trace = job.workload.trace
        self.recorded_optimizer = "optimizer" in job.workload.phases and trace.loop.optimizer in (
            None,
            job.options.optimizer,
        )
        self.recorded_input = "load" in job.workload.phases and trace.loop.input_on in (
            None,
            job.options.input_on,
        )

    def slowest_gpu(self) -> float:
        """Every step waits for the GPU that is slowest in it, so only that one needs simulating."""
        if self.machine.gpus == 1:
            return 1.0
        return self.options.slow_gpu * (1 + self.machine.jitter * expected_maximum(self.machine.gpus))

    def run(self) -> Run:
        loader = self.options.loader
        min_steps = 3 if loader and loader.workers else 1
        return run_steady(self.world, self.main, self.engines, self.step, self.phases, min_steps)

    def step(self) -> Process:
        options = self.options
        if options.zero_grad == "keep" and not self.workload.trace.measurements:
            yield self.engine.play(self.main, self.workload.each_parameter("optimizer", "zero_grad", _ZERO))
        for index in range(options.accumulation):
            yield from self.next_batch()
            yield from self.move_input()
            for _ in range(options.passes):
                yield from self.micro_batch(index)
        yield from self.optimizer()
        if options.sync != "none":
            yield self.main.wait(self.finish())

    def micro_batch(self, index: int) -> Process:
        yield from self.play(self.workload.segments(self.options.batch, (), self.accumulating(index)))

    def accumulating(self, index: int) -> GradientWork:
        """AccumulateGrad takes over a first gradient for nothing, and adds any later one."""
        trace = self.workload.trace
        in_times = trace.measurements and trace.loop.zero_grad == "keep"
        return ADD_GRADIENT if (index or self.options.zero_grad == "keep") and not in_times else KEEP_GRADIENT

    def play(self, segments: Iterable[Segment]) -> Process:
        """Forward, loss and backward, on one device."""
        phase = None
        for segment in segments:
            if segment.phase not in ("load", "optimizer"):
                if segment.phase != phase:
                    yield from self.end_phase()
                phase = segment.phase
                yield from self.play_segment(segment)
        yield from self.end_phase()

    def play_segment(self, segment: Segment) -> Process:
        yield self.engine.play(self.main, segment)

    def play_phase(self, phase: str) -> Process:
        """What the trace itself recorded for the input copy or the optimizer."""
        for segment in self.workload.segments(self.job.device_batch):
            if segment.phase == phase:
                yield self.engine.play(self.main, segment)

    def end_phase(self) -> Process:
        if self.options.sync == "phase":
            yield self.main.wait(self.finish())

    def next_batch(self) -> Process:
        loader = self.options.loader
        if loader is None:
            return
        # Workers hand over a batch every period; without any, the main thread does the work.
        track, after = ("loader", self._loaded) if loader.workers else (self.main.name, self.main.last)
        first = loader.workers and self._loaded is self.world.origin
        seconds = 0.0 if first else loader.period_seconds(self.options.batch)
        self._loaded = self.world.add(track, "load", "loader", "next batch", seconds, after)
        yield self.main.wait(self._loaded)

    def move_input(self) -> Process:
        if self.recorded_input:
            yield from self.play_phase("load")
        else:
            yield from self.move_to_first_gpu(self.workload.role_bytes("input", self.options.batch))
            yield from self.move_to_first_gpu(self.workload.role_bytes("label", self.options.batch))

    def move_to_first_gpu(self, sizes: list[float]) -> Process:
        if self.options.input_on != "device" and not self.engine.synchronous:
            for size in sizes:
                yield from self.copy_from_host(0, size)

    def copy_from_host(self, device: int, size: float) -> Process:
        """A pinned copy runs on a side stream. A pageable one queues behind the GPU's work and blocks."""
        pinned = self.options.input_on == "pinned"
        engine, copy = self.engines[device], self.machine.interconnect.host_copy(device, size, pinned)
        yield self.main.spend(self.input_phase, "copy input", self.workload.launch_seconds)
        stream = engine.stream("copies") if pinned else engine.main
        name, seconds = (
            f"host to GPU {device}",
            copy.seconds * self.ranks_on_uplink() * self.machine.upload_factor,
        )
        span = self.world.copy(self.input_phase, name, size, seconds, copy.route, self.main.last, stream.last)
        stream.wait(span)
        engine.main.wait(span)
        if not pinned:
            yield self.main.wait(span)

    def ranks_on_uplink(self) -> float:
        """How many times longer a copy from the host takes, for other processes that copy at the same moment."""
        return 1.0

    def optimizer(self) -> Process:
        if self.recorded_optimizer:
            yield from self.play_phase("optimizer")
        else:
            yield from self.estimated_optimizer()

    def estimated_optimizer(self, tensor_share: float = 1.0, byte_share: float = 1.0) -> Process:
        optimizer = self.options.optimizer
        # GradScaler.step reads found_inf, unless the step is fused.
        if self.workload.trace.precision == "amp" and optimizer in ("sgd", "adam"):
            yield self.main.wait(self.engine.last)
        if optimizer != "none":
            yield self.engine.play(
                self.main, self.workload.optimizer_step(optimizer, tensor_share, byte_share)
            )

    def launches(self, name: str) -> float:
        """The host time of the constant `NAME_launches`, which is in units of one operator's launch."""
        return self.constants[f"{name}_launches"] * self.workload.launch_seconds

    def finish(self) -> Span:
        """The last of the work queued so far, on any device."""
        return latest(engine.last for engine in self.engines)

    @classmethod
    def memory(cls, job: Job) -> list[Memory]:
        """Per GPU of the first node."""
        return [replica_memory(job, job.options.batch)]


def replica_memory(job: Job, batch: int, state_share: float = 1.0, buckets: float = 0.0) -> Memory:
    """A device that holds the whole model and steps its own optimizer."""
    workload, options = job.workload, job.options
    weights, cost = workload.weights, OPTIMIZERS[options.optimizer]
    in_buckets = bool(buckets) and options.bucket_view
    kept = options.zero_grad == "keep" or options.accumulation > 1
    gradients = gradient_bytes(workload, kept or in_buckets) + (
        weights.trained_bytes if kept and not in_buckets else 0
    )
    activations = activation_bytes(workload, batch)
    # One more moment follows the trace's last: the optimizer's step, with its scratch space.
    state = np.full(len(activations) + 1, weights.trained_bytes * cost.state * state_share)
    state[-1] += weights.trained_bytes * cost.scratch * state_share
    return peak(
        {"weights": weights.parameter_bytes + weights.buffer_bytes, "buckets": buckets},
        gradients=np.append(gradients, gradients[-1]),
        optimizer=state,
        activations=np.append(activations, activations[-1]),
    )


def peak(steady: dict[str, float], **varying: Floats) -> Memory:
    """The parts at the moment when those that vary sum to the most."""
    moment = int(np.argmax(sum(varying.values())))
    return Memory({**steady, **{name: float(each[moment]) for name, each in varying.items()}})
