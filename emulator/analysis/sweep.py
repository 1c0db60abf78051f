"""Many scenarios at once: every combination of some values, or the rows of a file."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

from emulator.analysis.defaults import with_shared_strategy
from emulator.analysis.prediction import Prediction, predict_scenario
from emulator.analysis.resolve import BASELINE_CONDITIONS, pin_baseline
from emulator.analysis.scenario import Scenario, field_name, flag, parse_field
from emulator.analysis.scenario_file import Row
from emulator.common.errors import InputError

MAX_SWEEP = 20_000
Progress = Callable[[float, float], None]

_TWINS = {name: f"baseline_{name}" for name in BASELINE_CONDITIONS}
_TWINS |= dict.fromkeys(("batch_per_gpu", "global_batch"), "baseline_batch")
_MODEL_FIELDS = ("model", "trace", "params", "embedding_params", "modules")


def parse_axes(values: Mapping[str, object]) -> dict[str, list[Any]]:
    """Each field's checked values. Text is split at commas, except a method's, which has commas of its own."""
    axes = {}
    for key, value in values.items():
        name = field_name(key)
        items: list[Any]
        if name == "method":
            nested = isinstance(value, list | tuple) and any(isinstance(each, list | tuple) for each in value)
            items = list(value) if nested and isinstance(value, list | tuple) else [value]
        elif isinstance(value, str):
            items = [each for each in value.split(",") if each.strip()]
            if any(each[:1] == "0" and len(each) == 3 and each.isdigit() for each in items):
                raise InputError("commas separate a sweep's values. Write numbers without them.", flag(name))
        else:
            items = list(value[: MAX_SWEEP + 1]) if isinstance(value, list | tuple | range) else [value]
        try:
            parsed = [parse_field(name, each) for each in items]
        except InputError as error:
            raise error.at(flag(name)) from None
        if any(each is not None for each in parsed):
            axes[name] = parsed
    return axes


def expand(axes: Mapping[str, Sequence[Any]]) -> list[Scenario]:
    """Every combination. GPU counts vary fastest, so that each scaling curve's points lie together."""
    if (count := math.prod(map(len, axes.values()))) > MAX_SWEEP:
        raise InputError(
            f"this sweep has {count:,} points, and the limit is {MAX_SWEEP:,}. Give fewer values."
        )
    names = sorted(axes, key=lambda name: name == "gpus")
    scenarios = [
        Scenario(**dict(zip(names, values, strict=True))) for values in product(*(axes[n] for n in names))
    ]
    if scenarios[0].has_baseline:
        for name in (each for each in names if len(axes[each]) > 1):
            if name in _MODEL_FIELDS or (name in ("samples", "dataset") and "baseline_epoch" in axes):
                raise InputError(
                    "a baseline was measured on just one of these. Use --scenarios, a row each.", flag(name)
                )
            if name in _TWINS and _TWINS[name] not in axes:
                raise InputError(
                    f"say which of these the baseline was measured with: add {flag(_TWINS[name])}.",
                    flag(name),
                )
    return with_shared_strategy(scenarios)


def predict_all(scenarios: Sequence[Scenario], progress: Progress | None = None) -> list[Prediction]:
    predictions = []
    for scenario in scenarios:
        predictions.append(predict_scenario(scenario))
        if progress:
            progress(len(predictions), len(scenarios))
    return predictions


def predict_versus(scenario: Scenario, changes: Mapping[str, Any]) -> list[Prediction]:
    """The scenario, and the same with `changes`. A baseline stays with the first."""
    if scenario.has_baseline and (changed := [name for name in changes if name in _MODEL_FIELDS]):
        raise InputError(
            f"the baseline belongs to the first {changed[0]}. Use --scenarios, a row each.", "--versus"
        )
    other = pin_baseline(scenario).but(**changes)
    if other.gpus == 1 and "nodes" not in changes:
        other = other.but(nodes=None, gpus_per_node=None)
    return predict_all(with_shared_strategy([scenario, other]))


def predict_rows(rows: Sequence[Row], progress: Progress | None = None) -> list[Prediction | InputError]:
    """A bad row gets its error in its place."""
    answers: list[Prediction | InputError] = []
    for row, scenario in zip(rows, with_shared_strategy([row.scenario for row in rows]), strict=True):
        try:
            answers.append(row.error or predict_scenario(scenario))
        except InputError as error:
            answers.append(row.fault(error))
        if progress:
            progress(len(answers), len(rows))
    return answers
