"""Scenarios next to one that was answered, and how they compare."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from emulator.common.errors import InputError
from emulator.prediction.predict import Prediction, predict_scenario

_MOST_POINTS = 8


def time_ratio(answer: Prediction, other: Prediction) -> tuple[float, float, float]:
    """Gives the time that `answer` needs for the same samples, over `other`'s, with its 90% interval.

    What the two have in common errs alike in both, so this is far narrower than their own intervals.
    """

    def differ(*names: str) -> bool:
        return any(answer.scenario[name] != other.scenario[name] for name in names)

    apart = ("device", "host") if differ("gpu", "model", "trace", "precision") else ()
    own_links = ("link",) if differ("gpu", "link", "network") else ()
    ratio = answer.estimate.seconds_per_sample / other.estimate.seconds_per_sample
    unsure = answer.estimate.uncertainty.relative_to(other.estimate.uncertainty, apart + own_links)
    return ratio, *unsure.interval(ratio)


def resized(answer: Prediction, gpus: int) -> dict[str, Any]:
    """Gives the fields to change for the same job on `gpus`, in nodes as large as its own."""
    asked, nodes = answer.asked, answer.scenario["nodes"]
    node_size = answer.job.machine.node_gpus if nodes > 1 else gpus
    sizes = {"gpus": gpus, "nodes": -(-gpus // node_size), "gpus_per_node": min(node_size, gpus)}
    given = (name for name, size in sizes.items() if getattr(asked, name) not in (None, size))
    changes: dict[str, Any] = {name: sizes[name] for name in ("gpus", *given)}
    if nodes > 1 and sizes["nodes"] == 1 and not asked.strategy:
        changes["strategy"] = answer.scenario["strategy"]  # on one node the default would be another
    return changes


def scaling_around(answer: Prediction) -> list[Prediction]:
    """Predicts the same job on other GPU counts, `answer` among them."""
    gpus, sizes = answer.scenario["gpus"], answer.job.machine.nodes.sizes
    counts = {gpus, *(2**n for n in range(max(sizes[0], 8 * (len(sizes) == 1)).bit_length()))}
    if len(sizes) > 1:
        counts |= {sizes[0] * 2**n for n in range(len(sizes).bit_length() + 1)}
    asked, points = answer.asked.updated(strategy=answer.scenario["strategy"]), []
    for count in sorted(counts)[-_MOST_POINTS:]:
        with suppress(InputError):  # a global batch can be too small for so many
            points.append(
                answer if count == gpus else predict_scenario(asked.updated(**resized(answer, count)))
            )
    return [replace(point, asked=asked.updated(gpus=point.scenario["gpus"])) for point in points]
