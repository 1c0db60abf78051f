"""The commands, as Python functions. Keywords are the scenario's fields.

Results gain their drawing and display methods here. Each imports what it needs when it is called, so that
predicting alone loads no matplotlib.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from emulator.common.errors import InputError
from emulator.common.files import PathLike
from emulator.common.text import choose
from emulator.prediction import predict as predicting
from emulator.report import wording
from emulator.report.html import markup, summaries
from emulator.report.text import plan as plan_text
from emulator.report.text.prediction import format_prediction
from emulator.report.text.sweep import flat_record, format_sweep
from emulator.scenario.fields import make_scenario
from emulator.studies.advice import Advice, advise
from emulator.studies.observed import Observation, explain
from emulator.studies.plan import search as planning
from emulator.studies.plan.prices import read_prices
from emulator.studies.sweep import parse_axes, predict_all, sweep_scenarios

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["Plan", "Prediction", "Sweep", "plan", "predict", "sweep"]
T = TypeVar("T")


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(layout="constrained").add_subplot()


def _as(kind: type[T], result: Any) -> T:
    return kind(**{each.name: getattr(result, each.name) for each in fields(result)})


@dataclass(frozen=True, kw_only=True)
class Prediction(predicting.Prediction):
    """The answer to one scenario, in seconds and bytes. `_low` and `_high` bound a 90% interval."""

    @cached_property
    def advice(self) -> Advice:
        """What to change. It is worked out when first read."""
        return advise(self)

    def explain(self, observed: str | float) -> Observation:
        """Whether a time that you measured (seconds, or `82s`, `410ms/step`) is expected, and if not, why."""
        return explain(self, observed)

    def plot(
        self, kind: Literal["phases", "timeline", "memory"] = "phases", *, ax: Axes | None = None
    ) -> Axes:
        """Draws onto `ax`, or onto a new pyplot figure."""
        from emulator.report.plots import step as step_plots

        draw = {
            "phases": lambda axes, p: step_plots.draw_phases(axes, [p]),
            "timeline": step_plots.draw_timeline,
            "memory": step_plots.draw_memory,
        }
        draw[choose("plot", kind, draw)](ax := _axes(ax), self)
        return ax

    def to_record(self) -> dict[str, Any]:
        """One flat dict of plain values: a row of `--csv`."""
        return flat_record(self)

    def __str__(self) -> str:
        return format_prediction(self, self.advice)

    def _repr_html_(self) -> str:
        basis = markup.paragraphs(wording.basis_sentences([self]))
        return str(markup.fragment(summaries.prediction_summary(self, self.advice), basis))


class Sweep(list[Prediction]):
    """A list of predictions. `Sweep(predictions)` makes one of any that you have."""

    def plot(
        self,
        kind: Literal["epoch", "step", "throughput", "speedup", "phases"] | None = None,
        *,
        ax: Axes | None = None,
    ) -> Axes:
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
        """Flat dicts, ready for `pandas.DataFrame` or `csv.DictWriter`."""
        records = [flat_record(each) for each in self]
        blank = dict.fromkeys(key for each in records for key in each)  # strategies differ in their phases
        return [blank | each for each in records]

    def __str__(self) -> str:
        return format_sweep(self) if self else "[]"

    def _repr_html_(self) -> str | None:
        if not self:
            return None
        return str(
            markup.fragment(summaries.sweep_summary(self), markup.paragraphs(wording.basis_sentences(self)))
        )


@dataclass(frozen=True, kw_only=True)
class Plan(planning.Plan):
    """The recommendation, and the time and cost frontier."""

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draws cost against time onto `ax`, or onto a new pyplot figure."""
        from emulator.report.plots.plan import draw_frontier

        draw_frontier(ax := _axes(ax), self)
        return ax

    def to_records(self) -> list[dict[str, Any]]:
        """The frontier, as flat dicts."""
        return plan_text.plan_records(self)

    def __str__(self) -> str:
        return plan_text.format_plan(self)

    def _repr_html_(self) -> str:
        return str(
            markup.fragment(summaries.plan_summary(self), markup.paragraphs(plan_text.assumptions(self)))
        )


def predict(**fields: object) -> Prediction:
    """Answers one scenario: `predict(model="resnet50", gpus=4, link="nvlink")`. Bad input raises InputError."""
    return _as(Prediction, predicting.predict_scenario(make_scenario(fields)))


def sweep(**fields: object) -> Sweep:
    """Answers every combination; any field may be a list: `sweep(gpus=[1, 2, 4], link=["pcie4", "nvlink"])`."""
    return Sweep(_as(Prediction, each) for each in predict_all(sweep_scenarios(fields)))


def plan(
    prices: PathLike,
    *,
    deadline: str | float | None = None,
    budget: float | None = None,
    max_global_batch: int | None = None,
    **fields: object,
) -> Plan:
    """Searches a price file's machines: `plan("prices.yaml", model="resnet50", epochs=90, deadline="18h")`."""
    limits = planning.parse_limits(deadline, budget, max_global_batch)
    return _as(Plan, planning.search(read_prices(prices), parse_axes(fields), limits))
