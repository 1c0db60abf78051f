"""What happens around a stage's passes. These are the bare model's; a strategy overrides what it changes."""

from __future__ import annotations

from emulator.costs.host import step_counts, step_seconds
from emulator.costs.muon import muon_of
from emulator.costs.optimizers import OPTIMIZERS, passes_of
from emulator.costs.segments import even_segment
from emulator.costs.weights import StoredAs, Weights
from emulator.costs.workload import ADD_GRADIENT, KEEP_GRADIENT, GradientWork
from emulator.sim.world import Process
from emulator.strategies.job import Strategy
from emulator.strategies.schedules import Action
from emulator.strategies.stage import Stage, Waits
from emulator.trace.schema import Optimizer


class Hooked(Strategy, frozen=True):
    """A strategy that hooks into the loop."""

    def hooks(self, stage: Stage, weights: Weights) -> Hooks:
        """Sets its hooks on a stage, for one group of that stage's weights."""
        return Hooks(stage, weights)


class Hooks:
    def __init__(self, stage: Stage, weights: Weights) -> None:
        self.stage, self.rank, self.job, self.workload = stage, stage.rank, stage.rank.job, stage.workload
        self.ledger, self.weights = stage.rank.ledger, weights
        self.optimizer_share = 1.0
        """This rank holds the state of this share of the trained parameters."""

    def allocate(self) -> None:
        """Allocates what is there when a step starts."""
        self.ledger.allocate("weights", self.weights.parameter_bytes + self.weights.buffer_bytes)
        self.allocate_state(self.master_bytes)
        if self.job.habits.zero_grad == "keep":
            self.ledger.allocate("gradients", self.kept_gradient_bytes)

    def allocate_state(self, masters: float = 0.0) -> None:
        optimizer = self.job.habits.optimizer
        cost = OPTIMIZERS[optimizer]
        dtype = cost.state_dtype or self.job.precision.optimizer
        by_adam = muon_of(self.workload, self.weights.expert).adam_share if optimizer == "muon" else 0
        size = masters + (cost.state + by_adam) * self.own_bytes(dtype)
        self.ledger.allocate("optimizer", size * (self.job.habits.offload == "none"))

    def own_bytes(self, dtype: StoredAs) -> float:
        """Gives the size of the parameters that this rank steps."""
        return self.weights.trained_bytes_as(dtype) * self.optimizer_share

    @property
    def stepped_bytes(self) -> float:
        return self.own_bytes(self.job.precision.optimizer)

    @property
    def master_bytes(self) -> float:
        return self.stepped_bytes * (self.job.precision.optimizer != "own")

    @property
    def kept_gradient_bytes(self) -> float:
        return self.weights.trained_bytes

    def gathered_bytes(self, accumulating: bool) -> float:
        """Tells what it holds at the end of a forward beyond what `allocate` does, at the least."""
        return 0.0

    def hands_on(self, action: Action) -> bool:
        """Tells whether each new gradient is freed once it has been added or copied to where it stays."""
        return self.accumulates(action)

    def accumulates(self, action: Action) -> bool:
        """AccumulateGrad takes over a first gradient for nothing, and adds any later one."""
        return action.micro_batch > 0 or self.job.habits.zero_grad == "keep"

    def gradient_work(self, action: Action) -> GradientWork:
        trace = self.workload.trace
        in_times = trace.measurements and trace.loop.zero_grad == "keep"
        return ADD_GRADIENT if self.accumulates(action) and not in_times else KEEP_GRADIENT

    def begin(self) -> Waits | None:
        """Runs when a step starts. Like any hook, it returns what the host must wait for, if anything."""

    def before_forward(self, action: Action) -> Waits | None:
        """Runs before each micro-batch enters the stage."""

    def after_backward(self, action: Action) -> Waits | None:
        """Runs after each backward pass, and after each of the weight gradients that a schedule has put off."""

    def reduce(self) -> Waits | None:
        """Runs after the step's last backward, on every stage of the rank."""

    def step(self, optimizer: Optimizer) -> Process:
        return self.recorded_step(optimizer) if self.has_step(optimizer) else self.estimated_step(optimizer)

    def has_step(self, optimizer: Optimizer) -> bool:
        """Tells whether the trace holds this optimizer's step, with clipping if and only if the job clips."""
        loop = self.workload.trace.loop
        same = loop.optimizer in (None, optimizer) and loop.clip in (None, self.job.habits.clips)
        return same and "optimizer" in self.workload.phases and self.job.habits.offload == "none"

    def recorded_step(self, optimizer: Optimizer, share: float = 1.0) -> Process:
        self.ledger.borrow("optimizer", self.stepped_bytes * OPTIMIZERS[optimizer].scratch)
        yield from self.stage.play_recorded("optimizer", share)

    def sharded_step(self, optimizer: Optimizer, share: float, tensor_share: float = 1.0) -> Process:
        """Steps `share` of the parameters. A measured step is kept, with all that the loop does around it."""
        if self.workload.trace.measurements and self.has_step(optimizer):
            return self.recorded_step(optimizer, share)
        return self.estimated_step(optimizer, tensor_share)

    def estimated_step(self, optimizer: Optimizer, tensor_share: float = 1.0) -> Process:
        rank, scaler, clips = self.rank, self.job.precision.scaler, self.job.habits.clips
        # GradScaler.step reads found_inf, unless the step is fused.
        if scaler and optimizer in ("sgd", "adam"):
            yield from rank.main.wait(*rank.device.mark)
        if optimizer == "none" or not self.weights.trained:
            return
        if self.job.habits.offload != "none":
            yield from self.step_on_host(optimizer)
            return
        self.ledger.borrow("optimizer", self.stepped_bytes * OPTIMIZERS[optimizer].scratch)
        tensors = len(self.weights.trained) * tensor_share
        counts = step_counts(optimizer, tensors, scaler, clips, self.workload.software)
        host = step_seconds(counts, self.workload.host_constants)
        passes, dtype = passes_of(optimizer, scaler, clips), self.job.precision.optimizer
        segment = self.workload.optimizer_step(passes, host, self.stepped_bytes, dtype, optimizer)
        yield from rank.device.play(rank.main, segment)
        if optimizer == "muon":  # ranks that share the state share out its matrices too
            muon = muon_of(self.workload, self.weights.expert)
            share = self.own_bytes("own") / self.weights.trained_bytes
            launches = round(muon.launches * share)
            host = launches * self.workload.host_constants["matmul_launches"] * self.workload.launch_seconds
            segment = even_segment("optimizer", "Newton-Schulz", host, muon.seconds * share, launches)
            yield from rank.device.play(rank.main, segment)

    @property
    def gradients_on_host(self) -> bool:
        """Tells whether backward has already sent them there."""
        return self.job.habits.offload == "all"

    def step_on_host(self, optimizer: Optimizer) -> Process:
        """Gradients go down, the CPU takes a fused step, and the weights come back, unless they live there too."""
        rank, machine, size = self.rank, self.job.machine, self.own_bytes("own")
        yield from rank.main.wait(*rank.device.mark, *rank.host.queue("to host").mark)
        if not self.gradients_on_host:
            yield from rank.main.wait(rank.over_pcie("offload", "to host", size))
        processes = 1 if self.job.one_process else machine.node_gpus
        moved = OPTIMIZERS[optimizer].fused_traffic * self.stepped_bytes * processes
        seconds = moved / machine.host_optimizer_bandwidth
        yield rank.main.spend("offload", "optimizer on the CPU", seconds)
        if self.job.habits.offload == "optimizer":
            rank.device.main.wait(rank.over_pcie("offload", "from host", size))
