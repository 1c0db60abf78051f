"""Scenarios next to one that was answered, and a cheap way to compare them."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from emulator.common.errors import InputError
from emulator.prediction.epoch import Epoch
from emulator.prediction.memory import memory_use
from emulator.prediction.predict import Prediction, epoch_of, predict_scenario, seconds_per_sample
from emulator.prediction.resolve import Setup, resolve
from emulator.scenario.fields import Scenario
from emulator.strategies.simulate import simulate

_MOST_POINTS = 8


@dataclass(frozen=True)
class Estimate:
    """A prediction's central figures, at a fifth of the cost."""

    setup: Setup
    step_seconds: float
    epoch: Epoch | None

    @property
    def seconds_per_sample(self) -> float:
        return seconds_per_sample(self.setup, self.step_seconds, self.epoch)


def estimate(setup: Setup) -> Estimate:
    step = simulate(setup.job).step_seconds
    return Estimate(setup, step, epoch_of(setup, step))


def estimate_if_it_fits(scenario: Scenario) -> Estimate | None:
    """Memory that cannot be known counts as fitting."""
    setup = resolve(scenario)
    memory = memory_use(setup.job, setup.constants.overhead)
    return None if memory and not memory.fits else estimate(setup)


def sample_seconds(p: Prediction) -> float:
    """`Estimate.seconds_per_sample`, for a whole prediction."""
    return p.epoch_seconds / p.scenario["samples"] if p.epoch_seconds else 1 / p.samples_per_second


def time_ratio(p: Prediction, other: Prediction) -> tuple[float, float, float]:
    """The time that `p` needs for the same samples, over `other`'s, with its 90% interval.

    What the two have in common errs alike in both, so this is far narrower than their own intervals.
    """

    def differ(*names: str) -> bool:
        return any(p.scenario[name] != other.scenario[name] for name in names)

    apart = ("device", "host") if differ("gpu", "model", "trace", "precision") else ()
    own_links = ("link",) if differ("gpu", "link", "network") else ()
    ratio = sample_seconds(p) / sample_seconds(other)
    return ratio, *p._uncertainty.relative_to(other._uncertainty, apart + own_links).interval(ratio)


def resized(p: Prediction, gpus: int) -> dict[str, Any]:
    """The fields to change for the same job on `gpus`, in nodes as large as its own."""
    asked, nodes = p._asked, p.scenario["nodes"]
    node_size = p._setup.job.machine.node_gpus if nodes > 1 else gpus
    sizes = {"gpus": gpus, "nodes": -(-gpus // node_size), "gpus_per_node": min(node_size, gpus)}
    changes: dict[str, Any] = {
        name: size
        for name, size in sizes.items()
        if name == "gpus" or getattr(asked, name) not in (None, size)
    }
    if nodes > 1 and sizes["nodes"] == 1 and not asked.strategy:
        changes["strategy"] = p.scenario["strategy"]  # on one node the default would be another
    return changes


def scaling_around(p: Prediction) -> list[Prediction]:
    """The same job on other GPU counts, `p` among them."""
    gpus, sizes = p.scenario["gpus"], p._setup.job.machine.nodes.sizes
    counts = {gpus, *(2**n for n in range(max(sizes[0], 8 * (len(sizes) == 1)).bit_length()))}
    if len(sizes) > 1:
        counts |= {sizes[0] * 2**n for n in range(len(sizes).bit_length() + 1)}
    asked, points = replace(p._asked, strategy=p.scenario["strategy"]), []
    for count in sorted(counts)[-_MOST_POINTS:]:
        with suppress(InputError):  # a global batch can be too small for so many
            points.append(p if count == gpus else predict_scenario(replace(asked, **resized(p, count))))
    return [replace(each, _asked=replace(asked, gpus=each.scenario["gpus"])) for each in points]
