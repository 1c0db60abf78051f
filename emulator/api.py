"""The commands, as Python functions. Keywords are the scenario's fields.

Results gain their drawing and display methods here. Each imports what it needs when it is called, so that
predicting alone loads no matplotlib.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from emulator.common.errors import InputError
from emulator.common.files import PathLike
from emulator.common.text import choose
from emulator.prediction import predict as predicting
from emulator.report.basis import basis_sentences
from emulator.report.html import markup, summaries
from emulator.report.points import varied_fields
from emulator.report.text import plan as plan_text
from emulator.report.text.prediction import format_prediction, format_versus, work_ratio
from emulator.report.text.sweep import flat_record, format_sweep
from emulator.report.titles import title
from emulator.scenario.fields import FIELDS
from emulator.scenario.parsing import make_scenario, parse_changes
from emulator.studies.advice import Advice, advise
from emulator.studies.launches import Paths, citing_launch, swept, with_launch_fields
from emulator.studies.observed import Observation, explain
from emulator.studies.plan import result as planning
from emulator.studies.plan.one_machine import search_layouts
from emulator.studies.plan.prices import read_prices
from emulator.studies.plan.search import search
from emulator.studies.sweep import parse_axes, predict_all, predict_best, predict_versus, sweep_scenarios

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["Plan", "Prediction", "Sweep", "Versus", "plan", "predict", "sweep", "versus"]
T = TypeVar("T")
_StepPlot = Literal["phases", "timeline", "memory"]
_SweepPlot = Literal["epoch", "step", "throughput", "speedup", "mfu", "phases"]


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(layout="constrained").add_subplot()


def _as(kind: type[T], result: Any) -> T:
    return kind(**{field.name: getattr(result, field.name) for field in fields(result)})


@dataclass(frozen=True, kw_only=True)
class Prediction(predicting.Prediction):
    """The answer to one scenario, in seconds and bytes. `_low` and `_high` bound a 90% interval."""

    @cached_property
    def advice(self) -> Advice:
        """What to change. It is worked out when first read."""
        return advise(self)

    def explain(self, observed: str | float) -> Observation:
        """Tells whether a time that you measured (seconds, or `82s`, `410ms/step`) is expected, and if not, why."""
        return explain(self, observed)

    def versus(self, **changes: object) -> Versus:
        """Sets this beside the same with `changes`, as `--versus` does: `p.versus(gpus=1)`. None is the default."""
        if not changes:
            raise InputError("there is nothing to compare with. Change a field, as in versus(gpus=1).")
        values: dict[str, object] = dict(changes)
        if _is_module(changes.get("model")) and not changes.keys() & {"input", "seq_len"}:
            values["input"] = self.scenario["input"]
        parsed = parse_changes(_with_captures(values).items())
        first, second = (_as(Prediction, answer) for answer in predict_versus(self.asked, parsed))
        names = ("model" if name == "trace" else name for name in parsed)
        return Versus(first, second, tuple(dict.fromkeys(names)))

    def plot(self, kind: _StepPlot = "phases", *, ax: Axes | None = None) -> Axes:
        """Draws onto `ax`, or onto a new pyplot figure."""
        from emulator.report.plots import step as step_plots
        from emulator.report.plots.tracks import draw_timeline

        draw = {
            "phases": lambda axes, prediction: step_plots.draw_phases(axes, [prediction]),
            "timeline": draw_timeline,
            "memory": step_plots.draw_memory,
        }
        draw[choose("plot", kind, draw)](ax := _axes(ax), self)
        return ax

    def to_record(self) -> dict[str, Any]:
        """Gives one flat dict of plain values: a row of `--csv`."""
        return flat_record(self)

    def __str__(self) -> str:
        return format_prediction(self, self.advice)

    def _repr_html_(self) -> str:
        basis = markup.paragraphs(*basis_sentences([self]))
        return str(markup.fragment(*summaries.prediction_summary(self, self.advice), basis))


@dataclass(frozen=True)
class Versus:
    """Two predictions side by side. `changed` names the fields in which they differ."""

    first: Prediction
    second: Prediction
    changed: tuple[str, ...]

    @property
    def time_ratio(self) -> float:
        """The second's time over the first's, for the same samples or tokens."""
        return work_ratio(self.first, self.second)[0]

    @property
    def time_ratio_low(self) -> float:
        """Errors that the two share cancel, so this interval is narrower than their own."""
        return work_ratio(self.first, self.second)[1]

    @property
    def time_ratio_high(self) -> float:
        return work_ratio(self.first, self.second)[2]

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draws both steps by phase onto `ax`, or onto a new pyplot figure."""
        return Sweep([self.first, self.second]).plot("phases", ax=ax)

    def __str__(self) -> str:
        return format_versus(self.first, self.second, self.changed)

    def _repr_html_(self) -> str:
        heading = markup.tag("h1", title(self.first))
        return str(markup.fragment(heading, *summaries.versus_summary(self.first, self.second, self.changed)))


class Sweep(list[Prediction]):
    """A list of predictions. `Sweep(predictions)` makes one of any that you have."""

    def plot(self, kind: _SweepPlot | None = None, *, ax: Axes | None = None) -> Axes:
        """Draws onto `ax`, or onto a new pyplot figure. By default, the epoch if there is one."""
        from emulator.report.plots import scaling as plots
        from emulator.report.plots import step as step_plots

        if not self:
            raise InputError("this sweep is empty, so there is nothing to draw.")
        name = choose("plot", kind or plots.measures_of(self)[0], [*plots.MEASURES, "phases"])
        ax = _axes(ax)
        if name == "phases":
            step_plots.draw_phases(ax, self)
        else:
            plots.draw_scaling(ax, self, name)
        return ax

    def to_records(self) -> list[dict[str, Any]]:
        """Gives flat dicts, ready for `pandas.DataFrame` or `csv.DictWriter`."""
        records = [flat_record(prediction) for prediction in self]
        # Strategies differ in their phases.
        blank = dict.fromkeys(key for record in records for key in record)
        return [blank | record for record in records]

    def __str__(self) -> str:
        return format_sweep(self) if self else "[]"

    def _repr_html_(self) -> str | None:
        if not self:
            return None
        return str(markup.fragment(*summaries.sweep_summary(self), markup.paragraphs(*basis_sentences(self))))


@dataclass(frozen=True, kw_only=True)
class Plan(planning.Plan):
    """The recommendation, and the time and cost frontier."""

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draws cost against time onto `ax`, or onto a new pyplot figure."""
        from emulator.report.plots.plan import draw_frontier

        draw_frontier(ax := _axes(ax), self)
        return ax

    def to_records(self) -> list[dict[str, Any]]:
        """Gives the frontier, as flat dicts."""
        return plan_text.plan_records(self)

    def __str__(self) -> str:
        return plan_text.format_plan(self)

    def _repr_html_(self) -> str:
        assumptions = markup.paragraphs(*plan_text.assumptions(self))
        return str(markup.fragment(*summaries.plan_summary(self), assumptions))


def _is_module(value: object) -> bool:
    return hasattr(value, "named_parameters") and not isinstance(value, type)


def _holds_tensors(value: object) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return any(map(_holds_tensors, value.values() if isinstance(value, Mapping) else value))
    return hasattr(value, "requires_grad")


def _with_captures(given: Mapping[str, object], lists: bool = False) -> dict[str, object]:
    """An nn.Module as `model` becomes a `trace`. Its `input` is one sample's shape, or an example batch."""
    values, model = dict(given), given.get("model")
    models: Any = model if lists and isinstance(model, list | tuple) else [model]
    if not any(map(_is_module, models)):
        return values
    if values.get("trace") is not None or not all(map(_is_module, models)):
        cause = "a module cannot go with a trace or a built-in's name."
        raise InputError(f"{cause} Ask for each apart.", "--model")
    from emulator.capture.meta.capture import capture

    example = values.pop("input") if _holds_tensors(values.get("input")) else None
    sizes = {name: values.get(name) for name in ("input", "seq_len")}
    shape = (sweep_scenarios(sizes)[0] if lists else make_scenario(sizes)).input
    traces = [capture(model, example, input=shape) for model in models]
    return values | {"model": None, "trace": traces if lists else traces[0]}


def predict(*, launch: Paths = None, **fields: object) -> Prediction:
    """Answers one scenario: `predict(model="resnet50", gpus=4, link="nvlink")`. Bad input raises InputError.

    `model` may be your own nn.Module, with `input` as one sample's shape (`"3x224x224"`) or an example batch.
    `launch` is your training tool's own configuration file, or several, which the other keywords override.
    """
    values, files = with_launch_fields(launch, _with_captures(fields))
    return _as(Prediction, citing_launch(predicting.predict_scenario(make_scenario(values)), files))


def sweep(*, best: bool = False, launch: Paths = None, **fields: object) -> Sweep:
    """Answers every combination; any field may be a list: `sweep(gpus=[1, 2, 4], link=["pcie4", "nvlink"])`.

    With `best`, each point has the layout that `plan` would recommend for it.
    """
    scenarios, files = swept(launch, _with_captures(fields, lists=True), best)
    answers = (predict_best if best else predict_all)(scenarios)
    return Sweep(_as(Prediction, citing_launch(answer, files)) for answer in answers)


def versus(first: Prediction, second: Prediction) -> Versus:
    """Sets any two predictions side by side. To change a few fields of one, use its method `versus`."""
    if not (isinstance(first, Prediction) and isinstance(second, Prediction)):
        raise InputError("versus takes two predictions. To change fields, write prediction.versus(gpus=1).")
    named = ["model", "trace"] if first.model_name != second.model_name else []
    varied = [name for name in varied_fields((first, second)) if name not in named]
    return Versus(first, second, (*named[:1], *varied) or ("model",))


def plan(
    prices: PathLike | None = None,
    *,
    deadline: str | float | None = None,
    budget: str | float | None = None,
    max_global_batch: int | None = None,
    launch: Paths = None,
    **fields: object,
) -> Plan:
    """Searches a price file's machines: `plan("prices.yaml", model="resnet50", epochs=90, deadline="18h")`.

    Without prices, it searches for the fastest way to run the job on the machine that the fields name.
    """
    limits = planning.parse_limits(deadline, budget, max_global_batch)
    values, files = with_launch_fields(
        launch, _with_captures(fields, lists=True), searched=True, priced=bool(prices)
    )
    axes = parse_axes(values)
    found = search_layouts(axes, limits) if prices is None else search(read_prices(prices), axes, limits)
    return _as(Plan, replace(found, launch=files))


def _spell_out_keywords(function: Callable[..., object]) -> None:
    """Puts the scenario's fields in the signature, which notebooks and `help` read."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in FIELDS]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords])


for _function in (predict, sweep, plan, Prediction.versus):
    _spell_out_keywords(_function)
