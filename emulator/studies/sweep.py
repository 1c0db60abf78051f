"""Many scenarios at once: every combination of some values, or the rows of a file."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any

from emulator.common.errors import InputError
from emulator.common.text import plural
from emulator.prediction.baseline_conditions import MODEL_FIELDS, pin_baseline
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.prediction.resolve import resolve
from emulator.scenario.defaults import impossible_shape, with_shared_strategy
from emulator.scenario.fields import (
    BASELINE_CONDITIONS,
    BASELINE_SETUP,
    Scenario,
    field_name,
    flag,
    parse_field,
    parse_setup,
    plain_value,
)
from emulator.scenario.file import Row
from emulator.scenario.sources import Progress, calibration_of, trace_of
from emulator.studies.size import check_size

MAX_SWEEP, MAX_BEST = 20_000, 200

PINNED_BY = {name: f"baseline_{name}" for name in BASELINE_CONDITIONS}
"""For each field, the one that says what the baseline was measured with."""
PINNED_BY |= dict.fromkeys(("batch_per_gpu", "global_batch"), "baseline_batch")
PINNED_BY |= {"mixed_precision": "baseline_precision", "seq_len": "baseline_input"}
_EPOCH_FIELDS = ("samples", "tokens", "dataset", "drop_last")
_MACHINE_SHAPE = ("strategy", "gpus", "nodes", "gpus_per_node", "tp", "pp", "cp", "ep")
_LARGE_COUNTS = ("samples", "tokens", "params", "embedding_params")
_NO_COMMAS = "commas separate values here. Write one number without them, or a list like '50, 100'."


def method_choices(texts: Iterable[str]) -> list[tuple[str, ...]]:
    """Every way to take one method from each list. A comma before `KEY=` belongs to a method's parameters."""
    lists = [re.split(r",(?![^,:]*=)", each) for each in texts]
    return list(islice(product(*lists), MAX_SWEEP + 1))


def _items(name: str, value: object) -> list[Any]:
    if isinstance(value, str):
        if name == "method":
            return method_choices([value])
        if re.search(r",0\d\d(,|$)", value):
            raise InputError(_NO_COMMAS)
        return [each for each in value.split(",") if each.strip()]
    if not isinstance(value, Iterable) or isinstance(value, Mapping | bytes | bytearray) or callable(value):
        return [value]
    if not (items := list(islice(value, MAX_SWEEP + 1))):
        raise InputError("is an empty list. Give at least one value.")
    return items


def parse_axes(values: Mapping[str, object]) -> dict[str, list[Any]]:
    """Each field's checked values, from a list or from text with commas."""
    axes = {}
    for key, value in values.items():
        name = field_name(key)
        try:
            parsed = [parse_field(name, each) for each in _items(name, plain_value(value))]
        except InputError as error:
            raise error.at(flag(name)) from None
        if any(each is not None for each in parsed):
            axes[name] = parsed
    return axes


def expand(axes: Mapping[str, Sequence[Any]], best: bool = False) -> list[Scenario]:
    """Every combination. GPU counts vary fastest, so that each scaling curve's points lie together.

    For the `best` layout of each, the strategy is left open.
    """
    if math.prod(map(len, axes.values())) > MAX_SWEEP:
        raise InputError(f"this sweep is past the limit of {MAX_SWEEP:,} points. Give fewer values.")
    names = sorted(axes, key=lambda name: name == "gpus")
    scenarios = [
        Scenario(**dict(zip(names, values, strict=True))) for values in product(*(axes[n] for n in names))
    ]
    varied = [name for name in names if len(axes[name]) > 1]
    if based := next((each for each in scenarios if each.has_baseline), None):
        pinned_by = PINNED_BY if "gpu" in axes else PINNED_BY | {"calibration": "baseline_gpu"}
        for name in varied:
            _check_baseline_stays(based, name, flag(name))
            if name in pinned_by and pinned_by[name] not in axes:
                raise InputError(
                    f"say what the baseline was measured with: add {flag(pinned_by[name])}.", flag(name)
                )
    for each in scenarios:
        _check_setup_stays(each, varied)
    if "gpus" in varied and "nodes" not in varied:
        scenarios = [_alone(each) if each.gpus == 1 and each.nodes else each for each in scenarios]
    return scenarios if best else with_shared_strategy(scenarios)


def sweep_scenarios(values: Mapping[str, object], best: bool = False) -> list[Scenario]:
    for key, value in values.items():
        if (
            field_name(key) in _LARGE_COUNTS
            and isinstance(value, str)
            and re.fullmatch(r"\d\d?(,\d{3})+", value)
        ):
            raise InputError(_NO_COMMAS, flag(field_name(key)))
    return expand(parse_axes(values), best)


def _alone(scenario: Scenario) -> Scenario:
    """A curve starts from one GPU, however many nodes its other points have."""
    return replace(scenario, nodes=None, gpus_per_node=None)


def _check_baseline_stays(scenario: Scenario, name: str, where: str) -> None:
    """Refuses to vary a field that gives the baseline its meaning, and has no `baseline_` field to pin it with."""
    if name in MODEL_FIELDS:
        raise InputError(f"the baseline belongs to one value of {name}. Use --scenarios, a row each.", where)
    if name in _EPOCH_FIELDS and scenario.baseline_epoch:
        raise InputError(
            f"the baseline's epoch belongs to one value of {name}. Give it as --baseline-ms instead.", where
        )
    if name == "loader_ms_per_sample" and not pin_baseline(scenario).baseline_workers:
        raise InputError(
            "without workers, loading is part of the baseline's step, so its cost cannot vary. "
            "If the baseline did not wait for its loader, add --baseline-workers N.",
            where,
        )


def _check_setup_stays(scenario: Scenario, varied: Sequence[str]) -> None:
    """A baseline from several GPUs must be told its own value of each varied field that joins them."""
    if not scenario.has_baseline or (scenario.baseline_gpus or 1) == 1:
        return
    told = parse_setup(scenario.baseline_setup) if scenario.baseline_setup else {}
    for name in varied:
        sets_node_size = name in ("gpus", "nodes") and scenario.nodes and not scenario.gpus_per_node
        field = "gpus_per_node" if sets_node_size else name
        if field in BASELINE_SETUP and field not in told:
            raise InputError(
                f"say what the baseline was measured with: add --baseline-setup {field}=VALUE.", flag(name)
            )


def predict_all(scenarios: Sequence[Scenario], progress: Progress | None = None) -> list[Prediction]:
    """Points that cannot exist, such as DataParallel on two nodes, are left out with a warning."""
    check_size(scenarios)
    faults = [impossible_shape(each) for each in scenarios]
    possible = [each for each, fault in zip(scenarios, faults, strict=True) if not fault]
    warnings = []
    if fault := next(filter(None, faults), None):
        if not possible or _shape_values(possible) != _shape_values(scenarios):
            raise fault  # a value that goes with nothing is a mistake
        count = plural(len(scenarios) - len(possible), "point")
        warnings.append(f"Left out {count} that cannot exist: {fault.message.partition('. ')[0]}.")
    predictions = []
    for scenario in possible:
        predictions.append(_warned(predict_scenario(scenario), warnings))
        if progress:
            _work_out(predictions[-1])
            progress(len(predictions), len(possible))
    return predictions


def _work_out(prediction: Prediction) -> tuple[object, ...]:
    """Reads the figures of a table that wait until they are read, so that a progress bar counts their time."""
    return prediction.step_seconds_high, prediction.speedup, prediction.bottleneck


def predict_best(scenarios: Sequence[Scenario], progress: Progress | None = None) -> list[Prediction]:
    """Each with the layout that `plan` would recommend. `basis["searched"]` names the fields that were open."""
    from emulator.studies.layouts.best import best_prediction

    if len(scenarios) > MAX_BEST:
        raise InputError(
            f"searches each point, so it takes at most {MAX_BEST} of them. Give fewer values.", "--best"
        )
    predictions, faults = [], []
    for done, scenario in enumerate(scenarios, 1):
        try:
            predictions.append(best_prediction(scenario))
        except InputError as error:
            faults.append(error)
        if progress:
            progress(done, len(scenarios))
    if not predictions:
        raise faults[0]
    count = plural(len(faults), "point")
    warnings = [
        f"Left out {count} that cannot exist: {each.message.partition('. ')[0]}." for each in faults[:1]
    ]
    return [_warned(each, warnings) for each in predictions]


def _shape_values(scenarios: Collection[Scenario]) -> set[tuple[str, object]]:
    return {(name, getattr(each, name)) for each in scenarios for name in _MACHINE_SHAPE}


def _warned(prediction: Prediction, warnings: Sequence[str]) -> Prediction:
    return replace(prediction, warnings=(*prediction.warnings, *warnings)) if warnings else prediction


def predict_versus(scenario: Scenario, changes: Mapping[str, Any]) -> list[Prediction]:
    """The scenario, and the same with `changes`. A baseline stays with the first."""
    warnings = []
    if scenario.has_baseline and not changes.keys() & {
        "baseline_ms",
        "baseline_epoch",
        "baseline_throughput",
    }:
        for name in changes:
            _check_baseline_stays(scenario, name, "--versus")
        if changes.keys() & {"gpu", "calibration"} and not (scenario.gpu or scenario.baseline_gpu):
            gpu = resolve(scenario).scenario.gpu
            if resolve(scenario.but(**changes)).scenario.gpu != gpu:
                calibration = calibration_of(scenario)
                if not (trace_of(scenario).gpu or (calibration and calibration.gpu)):
                    warnings.append(f"The baseline is taken to be from an {gpu}. If it is not, add --gpu.")
                scenario = replace(scenario, baseline_gpu=gpu)
        other = pin_baseline(scenario).but(**changes)
    else:
        other = scenario.but(**changes)
    if other.gpus == 1 and "nodes" not in changes:
        other = _alone(other)
    return [_warned(predict_scenario(each), warnings) for each in with_shared_strategy([scenario, other])]


def predict_rows(rows: Sequence[Row], progress: Progress | None = None) -> list[Prediction | InputError]:
    """A bad row gets its error in its place."""
    check_size([row.scenario for row in rows if not row.error])
    answers: list[Prediction | InputError] = []
    for row, scenario in zip(rows, with_shared_strategy([row.scenario for row in rows]), strict=True):
        try:
            answers.append(row.error or predict_scenario(scenario))
        except InputError as error:
            answers.append(row.fault(error))
        if progress:
            if isinstance(answers[-1], Prediction):
                _work_out(answers[-1])
            progress(len(answers), len(rows))
    return answers
