"""The central figures of one job: a single simulated step, and its epoch."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, lru_cache

from msgspec import Struct

from emulator.prediction.epoch import Epoch, simulate_epoch
from emulator.prediction.intervals import Uncertainty, uncertainty
from emulator.prediction.memory import MemoryUse, memory_use
from emulator.prediction.setup import Setup
from emulator.sim.timeline import PhaseTime, Run
from emulator.strategies.job import Job
from emulator.strategies.simulate import simulate, uncollected


@lru_cache(maxsize=32)
@uncollected()
def _summary(job: Job) -> Run:
    """Its spans are not kept: a sweep would hold every span of every point."""
    return simulate(job).summary()


class Estimate(Struct, frozen=True, dict=True):
    """Each figure is worked out when it is first read."""

    setup: Setup

    def of(self, job: Job) -> Estimate:
        """Gives that of a changed job, over the same epoch."""
        return Estimate(self.setup.with_job(job))

    @cached_property
    def _run(self) -> Run:
        return _summary(self.setup.job)

    @property
    def step_seconds(self) -> float:
        return self._run.step_seconds

    @property
    def phases(self) -> Mapping[str, PhaseTime]:
        return self._run.phases

    @property
    def resources(self) -> Mapping[str, float]:
        return self._run.resources

    @property
    def traffic_share(self) -> float:
        """Gives the share of the step that waits for transfers between the GPUs, without the copies from the host."""
        traffic = sum(
            seconds
            for (phase, resource), seconds in self._run.critical_path.items()
            if resource in ("link", "network") and phase not in ("load", "offload")
        )
        return traffic / self.step_seconds * (self.setup.job.machine.gpus > 1)

    @cached_property
    def epoch(self) -> Epoch | None:
        return epoch_of(self.setup, self.step_seconds)

    @property
    def seconds_per_sample(self) -> float:
        """Scenarios are compared by this, over an epoch if there is one and else over a steady step."""
        if self.epoch:
            return self.epoch.seconds / (self.setup.scenario.samples or 1)
        return self.step_seconds / self.setup.job.step_samples

    @cached_property
    def memory(self) -> MemoryUse | None:
        return memory_use(self.setup.job, self.setup.constants.overhead)

    @property
    def fits(self) -> bool:
        """Memory that cannot be known counts as fitting."""
        return not self.memory or self.memory.fits or bool(self.setup.unknown_gpu)

    @property
    def close_call(self) -> bool:
        return bool(self.memory and self.memory.close_call and not self.setup.unknown_gpu)

    @cached_property
    def uncertainty(self) -> Uncertainty:
        return uncertainty(self.setup, self.step_seconds, self.resources, self._run.host_seconds)


def epoch_of(setup: Setup, step_seconds: float) -> Epoch | None:
    samples, drop_last = setup.scenario.samples, bool(setup.scenario.drop_last)
    if samples is None:
        return None
    return simulate_epoch(setup.job, step_seconds, samples, drop_last, setup.constants.overhead)
