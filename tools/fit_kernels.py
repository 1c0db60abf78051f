"""The first stage of `make fit`: the device constants that measured operators and kernels decide."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from emulator.costs import single
from emulator.costs.constants import Group, constant_entries, default_constants
from emulator.costs.kernels import Floats
from emulator.costs.roofline import estimate, tensor_core_seconds, throttled
from emulator.costs.software import CURRENT
from tools.constant_files import write_group
from tools.kernel_table import Timing, published_timings, step_timings, sweep_timings
from tools.published import chip_of, family_of
from tools.stage import Stage, priors_from, stage_of

_FAMILY_WEIGHT = 500.0
"""A model family's weight against the priors. Its operators share it by the time that they take."""
_SWEEP_WEIGHTS = {"matmul": 400.0, "convolution": 500.0, "attention": 300.0, "experts": 120.0}
_PUBLISHED_WEIGHT = 20.0
_SUM_WEIGHT, _SUM_SCALE = 60.0, 3.0
"""A sum is so many times as exact as one operator."""
_ORDINARY_CONVOLUTIONS = ("simt_conv", "simt_stride", "simt_first_layer", "winograd")
_NEGLIGIBLE = 0.005
_CONDITIONS = {"burst_speedup": (1.1, 1.0, 1.4), "sweep_slowdown": (1.05, 1.0, 1.4)}
"""These are fitted beside the constants, and not shipped. The first is for `Timing.burst`. The second is for our
sweeps, whose lighter kernels ran at the clock that a queue of large matmuls had left."""


class Estimates:
    """The model's seconds for many timings, as a quick function of the constants."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        alike = defaultdict(list)
        for number, timing in enumerate(timings):
            alike[timing.gpu, timing.precision if timing.precision in ("fp32", "tf32") else None].append(
                number
            )
        self._batches, self._busy = [], np.zeros(len(timings))
        for (gpu, precision), numbers in alike.items():
            owners = np.array([number for number in numbers for _ in timings[number].calls], np.intp)
            calls = [call for number in numbers for call in timings[number].calls]
            kernels, scales = (
                single.kernels_of(calls),
                np.array([call.fields.get("time_scale", 1) for call in calls]),
            )
            # The profiler lists a prelude as an operator of its own, and times no gap between kernels.
            profiled = np.array([timings[number].origin == "step" for number in owners.tolist()])
            kernels = kernels._replace(prelude=kernels.prelude * ~profiled)
            self._batches.append((gpu, precision, kernels, scales, owners, profiled))
            self._busy += np.bincount(owners, tensor_core_seconds(kernels, gpu, precision), len(timings))
        # The operators of one pass load the GPU together, and any other kernel loads it alone.
        steps = [
            f"{timing.run} {timing.phase == 'optimizer'}" if timing.run else number
            for number, timing in enumerate(timings)
        ]
        self._steps = np.unique(list(map(str, steps)), return_inverse=True)[1]
        self._counts = np.array([timing.weight for timing in timings])

    def __call__(self, values: Group, beyond_fp32: Mapping[str, float] | None = None) -> Floats:
        """`beyond_fp32` overrules `values` for the timings that were free to use tensor cores."""
        others = Group({**values, **(beyond_fp32 or {})})
        seconds = np.zeros(len(self._busy))
        for gpu, precision, kernels, scales, owners, profiled in self._batches:
            own, transposes = estimate(
                kernels, gpu, precision, CURRENT, values if precision == "fp32" else others
            )
            gaps = kernels.launches * profiled * values["gap_seconds"]
            seconds += np.bincount(owners, own * scales + transposes - gaps, len(seconds))
        busy, whole = (np.bincount(self._steps, part * self._counts) for part in (self._busy, seconds))
        return throttled(seconds, self._busy, (busy / np.maximum(whole, 1e-12))[self._steps], values)


def source_of(timing: Timing) -> str:
    """What is left out together: a model family, our sweeps, or a published GPU."""
    return {"step": family_of(timing.run), "sweep": "sweeps", "published": chip_of(timing.gpu)}[timing.origin]


def _weights(timings: Sequence[Timing]) -> list[float]:
    totals, swept = (
        defaultdict[str, float](float),
        Counter(timing.kind for timing in timings if timing.origin == "sweep"),
    )
    for timing in timings:
        totals[timing.run] += timing.weight * timing.seconds
    runs = Counter(family_of(run) for run in totals)

    def weight(timing: Timing) -> float:
        if timing.origin == "published":
            return _PUBLISHED_WEIGHT * timing.weight
        if timing.origin == "sweep":
            return _SWEEP_WEIGHTS[timing.kind] / swept[timing.kind]
        share = timing.weight * timing.seconds / totals[timing.run]
        return float(_FAMILY_WEIGHT * share / runs[family_of(timing.run)] ** 0.5)

    return list(map(weight, timings))


@cache
def fitted_timings() -> tuple[Timing, ...]:
    timings = [timing for timing in (*step_timings(), *sweep_timings(), *published_timings()) if timing.calls]
    return tuple(
        timing for timing, weight in zip(timings, _weights(timings), strict=True) if weight > _NEGLIGIBLE
    )


@cache
def kernel_stage() -> Stage:
    """Its rows are the timings, and then the sum of each step's operators, since errors that add up matter most."""
    timings = fitted_timings()
    estimates, measured = Estimates(timings), np.array([timing.seconds for timing in timings])
    conditions = np.array(
        [(-timing.burst, timing.origin == "sweep" and timing.kind != "matmul") for timing in timings]
    )
    (_, *runs), in_run = np.unique([timing.run for timing in timings], return_inverse=True)
    counts, families = np.array([timing.weight for timing in timings]), list(map(family_of, runs))

    priors = priors_from("kernels")
    # TF32 takes the faster of two formulas, so its timings would bend the one for ordinary cores to their own ends.
    ordinary = {name: prior[0] for name, prior in priors.items() if name.startswith(_ORDINARY_CONVOLUTIONS)}

    def errors_at(values: Group) -> Floats:
        seconds = estimates(values, ordinary)
        singly = np.log(seconds / measured) + conditions @ np.log([values[name] for name in _CONDITIONS])
        sums = np.log(np.bincount(in_run, seconds * counts) / np.bincount(in_run, measured * counts))
        return np.append(singly, _SUM_SCALE * sums[1:])

    weights = [*_weights(timings), *(_SUM_WEIGHT / families.count(family) ** 0.5 for family in families)]
    sources = [*map(source_of, timings), *families]
    return stage_of(priors | _CONDITIONS, errors_at, sources, weights, smoothing=0.15, outlying=0.7)


def _with_conditions(values: Group) -> Group:
    return Group(values | {name: prior[0] for name, prior in _CONDITIONS.items()})


def write_kernel_constants() -> None:
    """From the priors, so that the result does not depend on the values that it replaces."""
    priors = Group({name: entry.value for name, entry in constant_entries("device").items()})
    values = kernel_stage().solved(_with_conditions(priors), 8)
    write_group("device", values, kernel_stage().remarks(values))


@cache
def _shipped_slopes() -> Floats:
    return kernel_stage().slopes(_with_conditions(default_constants().device))


@cache
def kernel_constants_without(source: str) -> Group:
    """The `device` group as the other model families or published GPUs alone would have it."""
    stage, values = kernel_stage(), _with_conditions(default_constants().device)
    if source not in stage.sources:
        return values
    return stage.without(own == source for own in stage.sources).solved(values, 3, _shipped_slopes())


def summed_operator_errors() -> dict[str, float]:
    """For each measured step: the relative error of its forward and backward kernels' sum, with its family left out."""
    timings = [timing for timing in step_timings() if timing.phase != "optimizer"]
    estimates, errors = Estimates(timings), {}
    runs, counts, seconds = (
        np.array([getattr(timing, name) for timing in timings]) for name in ("run", "weight", "seconds")
    )
    for run in dict.fromkeys(runs.tolist()):
        predicted = estimates(kernel_constants_without(family_of(run)))
        errors[run] = float(
            (predicted * counts)[runs == run].sum() / (seconds * counts)[runs == run].sum() - 1
        )
    return errors
