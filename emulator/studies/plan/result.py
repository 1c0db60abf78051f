"""What `plan` is asked for, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from emulator.common.errors import InputError
from emulator.common.units import split_money
from emulator.prediction.estimate import Estimate
from emulator.prediction.failures import failures_of
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.scenario.completed import Completed
from emulator.scenario.fields import DURATION, FIELDS, Scenario, flag
from emulator.studies.launches import launch_of, launched
from emulator.studies.layouts.layout import Layout
from emulator.studies.plan.prices import Offer

if TYPE_CHECKING:
    from emulator.launch.reader import Launch


@dataclass(frozen=True)
class Limits:
    deadline_seconds: float | None = None
    budget: float | None = None
    max_global_batch: int | None = None
    currency: str = field(default="", compare=False)
    """The budget's, if it named one."""

    @property
    def goal(self) -> str:
        return "fastest" if self.budget is not None and self.deadline_seconds is None else "cheapest"

    def rank(self, option: Option) -> tuple[float, float]:
        return (option.seconds, option.cost) if self.goal == "fastest" else (option.cost, option.seconds)

    def allow(self, seconds: float, cost: float) -> bool:
        late = self.deadline_seconds is not None and seconds > self.deadline_seconds
        return not late and (self.budget is None or cost <= self.budget)


def parse_limits(deadline: object, budget: object, max_global_batch: object) -> Limits:
    readers = (
        DURATION.parse,
        lambda value: split_money(value)[0],
        FIELDS["global_batch"].metadata["kind"].parse,
    )
    given = {"deadline": deadline, "budget": budget, "max_global_batch": max_global_batch}
    values: list[Any] = []
    for read, (name, value) in zip(readers, given.items(), strict=True):
        try:
            values.append(None if value is None else read(value))
        except InputError as error:
            raise error.at(flag(name)) from None
    return Limits(values[0], values[1], values[2], split_money(budget or 0)[1])


@dataclass(frozen=True, eq=False)
class Option:
    """One way to run the job. `seconds` and `cost` are for all its epochs, or if it has none, for one step."""

    machine: str
    gpus: int
    seconds: float
    cost: float
    asked: Scenario = field(repr=False)
    estimate: Estimate | None = field(default=None, repr=False)
    """Kept where the layout was searched."""

    @cached_property
    def prediction(self) -> Prediction:
        return predict_scenario(self.asked)

    @property
    def spread(self) -> tuple[float, float]:
        """The factors on time and cost that give their 90% intervals."""
        p = self.prediction
        return p.step_seconds_low / p.step_seconds, p.step_seconds_high / p.step_seconds

    def to_dict(self) -> dict[str, Any]:
        low, high = self.spread
        return {
            "machine": self.machine,
            **{
                "seconds": self.seconds,
                "seconds_low": self.seconds * low,
                "seconds_high": self.seconds * high,
            },
            **{"cost": self.cost, "cost_low": self.cost * low, "cost_high": self.cost * high},
            "prediction": self.prediction.to_dict(),
        }

    @property
    def layout(self) -> Layout:
        return Layout.of((self.estimate or self.prediction.estimate).setup.scenario)

    def brief(self) -> dict[str, Any]:
        """Only the figures that the search has already worked out: the others take many more simulations."""
        own = self.estimate or self.prediction.estimate
        prediction = {
            "step_seconds": own.step_seconds,
            "samples_per_second": own.setup.job.step_samples / own.step_seconds,
            "phases": {name: dict(vars(phase)) for name, phase in own.phases.items()},
            "fits_memory": own.memory and own.fits,
            "peak_memory_bytes": own.memory and round(own.memory.most),
            "scenario": own.setup.scenario.shown(),
        }
        return {"machine": self.machine, "seconds": self.seconds, "cost": self.cost, "prediction": prediction}


class BreakEven(NamedTuple):
    hours: float | None
    """After so many hours of such work, buying has cost less than renting. None means never."""
    rented: str


class Verdict(NamedTuple):
    """How one machine of the price file fared. `best` is its option that comes nearest to the goal."""

    offer: Offer
    cause: str
    best: Option | None = None
    break_even: BreakEven | None = None

    def to_dict(self) -> dict[str, Any]:
        figures = {name: getattr(self.best, name, None) for name in ("gpus", "seconds", "cost")}
        hours, rented = self.break_even or (None, None)
        return {
            "machine": self.offer.name,
            "verdict": self.cause,
            **figures,
            "break_even_hours": hours,
            "against": rented,
        }


@dataclass(frozen=True)
class Layouts:
    """How a search without prices went."""

    asked: Completed
    """Completed, but for its layout."""
    rounded: bool
    """Whether the global batch that was asked for had to grow."""
    considered: int
    """Layouts, and whole branches of them."""
    simulated: int
    least_step_seconds: float | None
    """No layout is faster. It is below the fastest one's step only if the search was cut short."""
    more_gpus: dict[str, Any] | None = None
    """If nothing fits: the fields to change for the fewest GPUs that would hold it."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    recommended: Option | None
    """None if nothing meets the limits."""
    safe: Option | None
    """The best option of the frontier whose whole interval meets them."""
    too_close: tuple[Option, ...]
    """Other machines, GPU counts or simpler strategies that the intervals cannot tell from the recommended one."""
    frontier: tuple[Option, ...]
    """Those that nothing beats in both time and cost, the fastest first, whatever the deadline and budget.

    Without prices: the fastest layouts that fit.
    """
    options: tuple[Option, ...] = field(repr=False)
    left_out: dict[str, int]
    """How many candidates could not run, by cause."""
    limits: Limits
    currency: str
    note: str
    varied: tuple[str, ...] = field(repr=False)
    """The fields that were given several values."""
    machines: tuple[Verdict, ...] = field(default=(), repr=False)
    """Every machine of the price file, the best first."""
    layouts: Layouts | None = field(default=None, repr=False)
    """Only without prices."""
    launch: Launch | None = field(default=None, repr=False)
    """The launch files that the question came from."""

    @property
    def answer(self) -> Prediction | None:
        """The recommended option's prediction, with what the launch files add to it."""
        return launched(self.recommended.prediction, self.launch) if self.recommended else None

    def _with_launch(self, record: dict[str, Any]) -> dict[str, Any]:
        assert self.answer
        return record | {"prediction": self.answer.to_dict(), "launch": launch_of(self.answer)}

    @property
    def is_priced(self) -> bool:
        return not self.layouts or self.layouts.asked.price is not None

    def to_dict(self) -> dict[str, Any]:
        """Plain data: what `--json` prints."""
        if self.layouts:
            return self._layouts_dict(self.layouts)
        return {
            "goal": self.limits.goal,
            **vars(self.limits),
            "currency": self.currency,
            "note": self.note,
            "recommended": self.recommended and self._with_launch(self.recommended.to_dict()),
            "safe": self.safe and self.safe.to_dict(),
            "too_close": [option.to_dict() for option in self.too_close],
            "frontier": [option.to_dict() for option in self.frontier],
            "machines": [verdict.to_dict() for verdict in self.machines],
            "candidates": len(self.options) + sum(self.left_out.values()),
            "left_out": self.left_out,
        }

    def _layouts_dict(self, layouts: Layouts) -> dict[str, Any]:
        def record(option: Option) -> dict[str, Any]:
            figures = option.to_dict() if option is self.recommended else option.brief()
            figures = {k: v for k, v in figures.items() if "cost" not in k or self.is_priced}
            return figures | {"layout": option.layout.decided()}

        return {
            "goal": "fastest",
            "recommended": self.recommended and self._with_launch(record(self.recommended)),
            "too_close": [record(option) for option in self.too_close],
            "frontier": [record(option) for option in self.frontier],
            "candidates": layouts.considered,
            "simulated": layouts.simulated,
            "least_step_seconds": layouts.least_step_seconds,
            "more_gpus": layouts.more_gpus,
            "left_out": self.left_out,
        }


def real_seconds(scenario: Scenario, answer: Estimate) -> float:
    """Gives the time of all epochs, with failures if they are counted; or of one step, if there are no epochs."""
    epoch = answer.epoch
    total = epoch.seconds + ((scenario.epochs or 1) - 1) * epoch.later_seconds if epoch else None
    if total and (scenario.method or scenario.schedule):  # a what-if can change from epoch to epoch
        total = predict_scenario(scenario).total_seconds
    failures = failures_of(answer.setup, total, answer.step_seconds)
    return (total or answer.step_seconds) / (failures.goodput if failures else 1.0)
