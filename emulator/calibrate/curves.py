"""Fits a curve to timed samples: robust to outliers, and never falling with size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import median, median_low

from msgspec.structs import replace

from emulator.hardware.calibration import Backend, Curve, Operation, Sample
from emulator.hardware.cost import completed

_ONE_KNOT = 1.3  # sizes closer together than this ratio are repeats of one measurement
_SPIKE = 1.15  # a point this far outside both of its neighbours is an outlier
_STEADY = 1.1
_BANDWIDTH_BOUND = 2  # from where the rate is within this factor of its final one


def fit_curve(
    op: Operation,
    gpus: int,
    samples: Iterable[Sample],
    nodes: int = 1,
    backend: Backend = "nccl",
    source: str = "",
) -> Curve:
    """Fits the curve through one or more samples, which it keeps.

    Protocol switches put real steps into these curves, so the fit follows the samples instead of a formula.
    Its error on them would say nothing; the errors are those of a fit to every other size, on the rest.
    """
    ordered = tuple(sorted(samples, key=lambda sample: sample.bytes))
    curve = Curve(op, gpus, *_fit(ordered), nodes, backend, ordered, source=source)
    sizes = sorted({sample.bytes for sample in ordered})
    left_out = set(sizes[1:-1:2])
    if not left_out:
        return curve
    cost = completed(Curve(op, gpus, *_fit([kept for kept in ordered if kept.bytes not in left_out])))
    errors = [abs(cost.at(held.bytes) / held.seconds - 1) for held in ordered if held.bytes in left_out]
    return replace(curve, median_error=round(median(errors), 4), worst_error=round(max(errors), 4))


def _fit(samples: Sequence[Sample]) -> tuple[tuple[int, ...], tuple[float, ...]]:
    sizes, per_byte = _knots(samples)
    # Time per byte is level where bandwidth rules, and time where latency does: each shows its own spikes.
    level = _BANDWIDTH_BOUND * median(per_byte[-3:])
    start = next(index for index, pace in enumerate(per_byte) if pace <= level)
    per_byte[start:] = _without_spikes(per_byte[start:])
    if len(per_byte) > 3 and _ratio(*per_byte[-3:-1]) < _STEADY and _ratio(*per_byte[-2:]) > _SPIKE**2:
        per_byte[-1] = per_byte[-2]
    seconds = _without_spikes([size * pace for size, pace in zip(sizes, per_byte, strict=True)])
    return tuple(sizes), tuple(map(rounded, _rising(seconds)))


def rounded(figure: float, digits: int = 6) -> float:
    """Makes a figure short enough to read in a file."""
    return float(f"{figure:.{digits}g}")


def _ratio(first: float, second: float) -> float:
    return max(first / second, second / first)


def _knots(samples: Sequence[Sample]) -> tuple[list[int], list[float]]:
    """Gives the sizes, and the median time per byte at each."""
    groups: list[list[Sample]] = []
    for sample in samples:
        if not groups or sample.bytes > _ONE_KNOT * groups[-1][0].bytes:
            groups.append([])
        groups[-1].append(sample)
    return (
        [round(median(sample.bytes for sample in group)) for group in groups],
        [median(sample.seconds / sample.bytes for sample in group) for group in groups],
    )


def _without_spikes(values: list[float]) -> list[float]:
    """A running median of three leaves slopes and steps alone."""
    result = list(values)
    for index in range(1, len(values) - 1):
        middle = median([result[index - 1], values[index], values[index + 1]])
        if _ratio(middle, values[index]) > _SPIKE:
            result[index] = middle
    return result


def _rising(values: list[float]) -> list[float]:
    """This is isotonic regression, by pooling adjacent violators. Disturbances add time, so ties take the lower."""
    blocks: list[list[float]] = []
    for value in values:
        blocks.append([value])
        while len(blocks) > 1 and median_low(blocks[-2]) > median_low(blocks[-1]):
            last = blocks.pop()
            blocks[-1] += last
    return [median_low(block) for block in blocks for _ in block]
