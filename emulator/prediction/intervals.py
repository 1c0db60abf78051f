"""How sure an answer is: each uncertain input is moved by its spread, and the effects add in quadrature."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from msgspec import Struct

from emulator.common.units import GIB
from emulator.costs.constants import Group
from emulator.prediction.nearby import along_path, nearby_seconds
from emulator.prediction.setup import Setup
from emulator.strategies.data_parallel import replan_constant
from emulator.strategies.job import Job
from emulator.strategies.process import expected_maximum

_HARDLY = 0.01
"""A host with no more of the critical path than this cannot save more by being faster."""
_SLACK = 0.75
"""A host that works for less of the step than this stays ahead of its GPU, so the critical path stays where it is."""


class Uncertainty(Struct, frozen=True):
    effects: dict[str, tuple[float, float]]
    """By cause: the change in the log of the step, one standard deviation to either side."""
    floor: float
    """What no cause accounts for, such as the difference between two runs."""
    multiplier: float
    """From one standard deviation to a 90% interval; sized on machines left out of the fit."""

    def interval(self, value: float) -> tuple[float, float]:
        down = math.hypot(self.floor, *(min(0.0, *pair) for pair in self.effects.values()))
        up = math.hypot(self.floor, *(max(0.0, *pair) for pair in self.effects.values()))
        return value * math.exp(-self.multiplier * down), value * math.exp(self.multiplier * up)

    def relative_to(self, other: Uncertainty, independent: tuple[str, ...] = ()) -> Uncertainty:
        """Gives that of this step over another's. A cause moves both alike, unless it is named `independent`."""
        effects = {}
        for cause in {**self.effects, **other.effects}:
            mine, theirs = (step.effects.get(cause, (0.0, 0.0)) for step in (self, other))
            if cause in independent:
                effects[cause], effects[f"other {cause}"] = mine, (-theirs[0], -theirs[1])
            else:
                effects[cause] = mine[0] - theirs[0], mine[1] - theirs[1]
        return Uncertainty(effects, max(self.floor, other.floor), self.multiplier)


def link_spreads(setup: Setup) -> tuple[float, float]:
    """Gives the spread of the link inside a node, and that of the network."""
    spread, interconnect = setup.constants.spread, setup.job.machine.interconnect
    fitted = setup.calibration if setup.calibration and setup.calibration.runs else None
    link = spread[interconnect.transport.replace("-", "_")]
    network = spread["tcp" if interconnect.network_kind == "eth" else "rdma"]
    if interconnect.basis != "preset" or setup.link_recorded:
        link = network = spread["derived_link" if setup.basis["link"] == "extrapolated" else "measured_link"]
    else:
        if interconnect.link_basis != "preset":
            link = spread["derived_link"]
        elif fitted and fitted.link and interconnect.link_calibrated:
            link = spread["fitted_link"]
        if fitted and interconnect.network_calibrated:
            network = spread["fitted_link"]
    beyond = spread["link_doubling"] * interconnect.extrapolation
    return math.hypot(link, beyond), math.hypot(network, beyond)


def _headroom(job: Job) -> float:
    """Gives the log of how much faster a network could be: each byte must leave its node once, at line rate."""
    least = GIB / job.machine.interconnect.nominal_bandwidth
    return max(0.0, math.log(job.machine.interconnect.collective_seconds("allreduce", GIB) / least))


def _perturbed(setup: Setup, sign: int) -> Iterator[tuple[str, Job]]:
    job, spread = setup.job, setup.constants.spread
    if setup.baseline:
        best, other = setup.baseline.best, setup.baseline.others[sign > 0]
        yield "baseline", job.slowed(other.host / best.host, other.device / best.device)
    host, device = math.exp(sign * setup.host_spread), math.exp(sign * setup.device_spread)
    # From a CPU, both are off together. Moved one at a time, each would hide behind the other.
    together = setup.basis["host"] == "extrapolated"
    if setup.host_spread and not together:
        yield "host", job.slowed(host=host)
    if setup.device_spread or together:
        yield "device", job.slowed(host if together else 1.0, device)
    if job.machine.gpus == 1:
        return
    machine, (link, network) = job.machine, link_spreads(setup)
    if machine.node_gpus > 1:
        yield "link", job.with_machine(link_factor=machine.link_factor * math.exp(sign * link))
    if machine.node_count > 1:
        network = network if sign > 0 else -min(network, _headroom(job) / spread["multiplier"])
        yield "network", job.with_machine(network_factor=machine.network_factor * math.exp(network))
    if setup.scenario.is_language:  # a decoder's own spreads include the rest
        return
    if not job.one_process:
        odds = math.exp(sign * spread["overlap"] * (0.5 if machine.interconnect.as_calibrated else 1.0))
        hindered = {name: getattr(machine, name).with_odds(odds) for name in ("link", "network")}
        yield "overlap", job.with_machine(**hindered)
    if job.strategy.python_heavy:  # these lean on Python, and on threads that no baseline runs
        doublings = max(0.0, math.log2(job.machine.gpus / 4)) if job.one_process else 0.0
        calibrated = setup.basis["host"] == "measured" or setup.fitted_to_runs
        own = spread["calibrated_python" if calibrated else "python"]
        factor = math.exp(sign * math.hypot(own, spread["link_doubling"] * doublings))
        costs = [name for name in machine.constants if name.endswith(("_seconds", "_launches"))]
        scaled = {**machine.constants, **{name: machine.constants[name] * factor for name in costs}}
        if not (setup.calibration and setup.calibration.host.plan_seconds is not None):
            name = replan_constant(job.workload.gpu)
            scaled[name] = job.machine.constants[name] * math.exp(sign * spread["replan"])
        yield "python", job.with_machine(constants=Group(scaled))


def _left_by_past_runs(setup: Setup) -> dict[str, tuple[float, float]]:
    """Gives what `calibrate --runs` could not explain. It has two names, so as not to cancel in a speed-up."""
    fitted = setup.calibration
    if not fitted or not fitted.run_error:
        return {}
    effect = -fitted.run_error, fitted.run_error
    if setup.job.machine.gpus > 1:
        return {"past runs": effect}
    # On several GPUs, only a decoder's runs leave errors in their compute. Other models' are in their traffic.
    in_compute = fitted.link is None or setup.scenario.is_language
    return {"past runs on one GPU": effect} if in_compute and setup.basis["compute"] == "estimated" else {}


def uncertainty(
    setup: Setup, step_seconds: float, resources: Mapping[str, float], host_seconds: float
) -> Uncertainty:
    """`resources` is the step's critical path, and `host_seconds` how long the host works in it."""
    job, spread, decoder = setup.job, setup.constants.spread, setup.scenario.is_language
    slower_host = host_seconds * math.exp(setup.host_spread)

    def effect(cause: str, other: Job) -> float:
        # A decoder's step is long to simulate, and only a slower host is likely to change its path much.
        straight = decoder and cause in ("device", "link", "network")
        if decoder and cause == "host" and other.machine.host_factor < job.machine.host_factor:
            straight = resources["host"] < _HARDLY * step_seconds
        if cause == "host" and slower_host < _SLACK * step_seconds and not job.one_process:
            straight = True
        return math.log((along_path if straight else nearby_seconds)(job, resources, other) / step_seconds)

    effects = {
        cause: (effect(cause, down), effect(cause, up))
        for (cause, down), (_, up) in zip(_perturbed(setup, -1), _perturbed(setup, 1), strict=True)
    }
    if job.machine.gpus > 1:
        consumer = job.workload.gpu.clocks == "above"
        slowest = spread["consumer_jitter" if consumer else "jitter"] * expected_maximum(job.machine.gpus)
        effects["slowest GPU"] = -slowest, slowest
    effects |= _left_by_past_runs(setup)
    if setup.unexplained_spread:
        effects["unexplained"] = -setup.unexplained_spread, setup.unexplained_spread
    if job.habits.loader:
        loading = job.habits.loader.period_seconds(job.batch.size * job.batch.accumulation)
        share = min(1.0, loading / step_seconds)
        effects["loader"] = -spread["loader"] * share**2, spread["loader"] * share**2
    return Uncertainty(effects, spread["floor"], spread["multiplier"])
