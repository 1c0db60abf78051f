"""Many scenarios at once: every combination of some values, or the rows of a file."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import TYPE_CHECKING, Any

from emulator.common.errors import InputError, blaming
from emulator.common.progress import Progress, counted
from emulator.common.text import plural
from emulator.prediction.baseline_conditions import MODEL_FIELDS, pin_baseline
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.prediction.resolve import resolve
from emulator.scenario.defaults import impossible_shape, with_shared_strategy
from emulator.scenario.fields import (
    BASELINE_SETUP,
    BASELINE_TIMES,
    PINNED_BY,
    Scenario,
    flag,
)
from emulator.scenario.parsing import field_name, parse_field, parse_setup, plain_value
from emulator.studies.request_size import check_size

if TYPE_CHECKING:
    from emulator.scenario.file import Row

MAX_SWEEP, MAX_BEST = 20_000, 200

_EPOCH_FIELDS = ("samples", "tokens", "dataset", "drop_last")
_MACHINE_SHAPE = ("strategy", "gpus", "nodes", "gpus_per_node", "tp", "pp", "cp", "ep")
_LARGE_COUNTS = ("samples", "tokens", "params", "embedding_params")
_UNPINNED = "say what the baseline was measured with:"
_NO_COMMAS = "commas separate values here. Write one number without them, or a list like '50, 100'."


def method_choices(texts: Iterable[str]) -> list[tuple[str, ...]]:
    """Gives every way to take one method from each list. A comma before `KEY=` belongs to a method's parameters."""
    lists = [re.split(r",(?![^,:]*=)", text) for text in texts]
    return list(islice(product(*lists), MAX_SWEEP + 1))


def _items(name: str, value: object) -> list[Any]:
    if isinstance(value, str):
        if name == "method":
            return method_choices([value])
        if re.search(r",0\d\d(,|$)", value):
            raise InputError(_NO_COMMAS)
        return [item for item in value.split(",") if item.strip()]
    if not isinstance(value, Iterable) or isinstance(value, Mapping | bytes | bytearray) or callable(value):
        return [value]
    if not (items := list(islice(value, MAX_SWEEP + 1))):
        raise InputError("is an empty list. Give at least one value.")
    return items


def parse_axes(values: Mapping[str, object]) -> dict[str, list[Any]]:
    """Gives each field's checked values, from a list or from text with commas."""
    axes = {}
    for name, value in zip(map(field_name, values), values.values(), strict=True):
        with blaming(flag(name)):
            parsed = [parse_field(name, item) for item in _items(name, plain_value(value))]
        if any(item is not None for item in parsed):
            axes[name] = parsed
    return axes


def expand(axes: Mapping[str, Sequence[Any]], best: bool = False) -> list[Scenario]:
    """Gives every combination. GPU counts vary fastest, so that each scaling curve's points lie together.

    For the `best` layout of each, the strategy is left open.
    """
    if math.prod(map(len, axes.values())) > MAX_SWEEP:
        raise InputError(f"this sweep is past the limit of {MAX_SWEEP:,} points. Give fewer values.")
    names = sorted(axes, key=lambda name: name == "gpus")
    points = [
        Scenario(**dict(zip(names, row, strict=True))) for row in product(*(axes[name] for name in names))
    ]
    varied = [name for name in names if axes[name][1:]]
    based = [point for point in points if point.has_baseline]
    pinned_by = PINNED_BY if "gpu" in axes else PINNED_BY | {"calibration": "baseline_gpu"}
    for name in varied if based else ():
        _check_baseline_stays(based[0], name, flag(name))
        if name in pinned_by and pinned_by[name] not in axes:
            raise InputError(f"{_UNPINNED} add {flag(pinned_by[name])}.", flag(name))
    # A baseline from several GPUs must be told its own value of each varied field that joins them.
    for point, name in product((point for point in based if (point.baseline_gpus or 1) > 1), varied):
        sets_node_size = name in ("gpus", "nodes") and point.nodes and not point.gpus_per_node
        field = "gpus_per_node" if sets_node_size else name
        if field in BASELINE_SETUP and field not in parse_setup(point.baseline_setup):
            raise InputError(f"{_UNPINNED} add --baseline-setup {field}=VALUE.", flag(name))
    if "gpus" in varied and "nodes" not in varied:
        points = [_alone(point) if point.gpus == 1 and point.nodes else point for point in points]
    return points if best else with_shared_strategy(points)


def sweep_scenarios(values: Mapping[str, object], best: bool = False) -> list[Scenario]:
    for name, value in zip(map(field_name, values), values.values(), strict=True):
        if name in _LARGE_COUNTS and isinstance(value, str) and re.fullmatch(r"\d\d?(,\d{3})+", value):
            raise InputError(_NO_COMMAS, flag(name))
    return expand(parse_axes(values), best)


def _alone(scenario: Scenario) -> Scenario:
    """A curve starts from one GPU, however many nodes its other points have."""
    return scenario.updated(nodes=None, gpus_per_node=None)


def _check_baseline_stays(scenario: Scenario, name: str, where: str) -> None:
    """Refuses to vary a field that gives the baseline its meaning, and has no `baseline_` field to pin it with."""
    if name in MODEL_FIELDS:
        raise InputError(f"the baseline belongs to one value of {name}. Use --scenarios, a row each.", where)
    if name in _EPOCH_FIELDS and scenario.baseline_epoch:
        fix = "Give it as --baseline-ms instead."
        raise InputError(f"the baseline's epoch belongs to one value of {name}. {fix}", where)
    if name == "loader_ms_per_sample" and not pin_baseline(scenario).baseline_workers:
        cause = "without workers, loading is part of the baseline's step, so its cost cannot vary."
        raise InputError(
            f"{cause} If the baseline did not wait for its loader, add --baseline-workers N.", where
        )


def _predicted(scenario: Scenario, progress: Progress | None) -> Prediction:
    """Under a progress bar, it reads the figures that wait until they are read, so that the bar counts their time."""
    answer = predict_scenario(scenario)
    if progress:
        _ = answer.step_seconds_high, answer.speedup, answer.bottleneck
    return answer


def _warned(predictions: list[Prediction], *warnings: str) -> list[Prediction]:
    return (
        [replace(answer, warnings=(*answer.warnings, *warnings)) for answer in predictions]
        if warnings
        else predictions
    )


def _without(predictions: list[Prediction], faults: Sequence[InputError]) -> list[Prediction]:
    """Warns of the points that were left out, or if that is all of them, raises the first one's error."""
    if not faults:
        return predictions
    if not predictions:
        raise faults[0]
    cause = faults[0].message.partition(". ")[0]
    return _warned(predictions, f"Left out {plural(len(faults), 'point')} that cannot exist: {cause}.")


def predict_all(scenarios: Sequence[Scenario], progress: Progress | None = None) -> list[Prediction]:
    """Points that cannot exist, such as DataParallel on two nodes, are left out with a warning."""

    def shape_values(points: Iterable[Scenario]) -> set[tuple[str, object]]:
        return {(name, getattr(point, name)) for point in points for name in _MACHINE_SHAPE}

    check_size(scenarios)
    faults = list(map(impossible_shape, scenarios))
    possible = [point for point, fault in zip(scenarios, faults, strict=True) if not fault]
    if shape_values(possible) != shape_values(scenarios):  # a value that goes with nothing is a mistake
        possible = []
    return _without(
        [_predicted(point, progress) for point in counted(possible, progress)], [*filter(None, faults)]
    )


def predict_best(scenarios: Sequence[Scenario], progress: Progress | None = None) -> list[Prediction]:
    """Gives each the layout that `plan` would recommend. `basis["searched"]` names the fields that were open."""
    from emulator.studies.layouts.best import best_prediction

    if len(scenarios) > MAX_BEST:
        cause = f"searches each point, so it takes at most {MAX_BEST} of them."
        raise InputError(f"{cause} Give fewer values.", "--best")
    predictions, faults = [], []
    for scenario in counted(scenarios, progress):
        try:
            predictions.append(best_prediction(scenario))
        except InputError as error:
            faults.append(error)
    return _without(predictions, faults)


def predict_versus(scenario: Scenario, changes: Mapping[str, Any]) -> list[Prediction]:
    """Predicts the scenario, and the same with `changes`. A baseline stays with the first."""
    stays, warnings = scenario.has_baseline and changes.keys().isdisjoint(BASELINE_TIMES), []
    for name in changes if stays else ():
        _check_baseline_stays(scenario, name, "--versus")
    if stays and changes.keys() & {"gpu", "calibration"} and not (scenario.gpu or scenario.baseline_gpu):
        own = resolve(scenario)
        if resolve(scenario.but(**changes)).scenario.gpu != (gpu := own.scenario.gpu):
            if not (own.trace.gpu or (own.calibration and own.calibration.gpu)):
                warnings.append(f"The baseline is taken to be from an {gpu}. If it is not, add --gpu.")
            scenario = scenario.updated(baseline_gpu=gpu)
    other = (pin_baseline(scenario) if stays else scenario).but(**changes)
    pair = [scenario, _alone(other) if other.gpus == 1 and "nodes" not in changes else other]
    return _warned(list(map(predict_scenario, with_shared_strategy(pair))), *warnings)


def predict_rows(rows: Sequence[Row], progress: Progress | None = None) -> list[Prediction | InputError]:
    """A bad row gets its error in its place."""
    check_size([row.scenario for row in rows if not row.error])
    answers: list[Prediction | InputError] = []
    scenarios = with_shared_strategy([row.scenario for row in rows])
    for row, scenario in zip(counted(rows, progress), scenarios, strict=True):
        try:
            answers.append(row.error or _predicted(scenario, progress))
        except InputError as error:
            answers.append(row.fault(error))
    return answers
