"""What `plan` is asked for, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from emulator.common.errors import blaming
from emulator.common.units import split_money
from emulator.prediction.estimate import Estimate
from emulator.prediction.failures import failures_of
from emulator.prediction.predict import Prediction, predict_scenario
from emulator.scenario.completed import Completed
from emulator.scenario.fields import FIELDS, Scenario
from emulator.scenario.kinds import DURATION
from emulator.studies.launches import citing_launch, launch_of
from emulator.studies.layouts.layout import Layout
from emulator.studies.plan.prices import Offer

if TYPE_CHECKING:
    from emulator.launch.reader import LaunchFiles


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
    def read(name: str, parse: Callable[[Any], Any], value: object) -> Any:
        with blaming(name):
            return None if value is None else parse(value)

    seconds = read("--deadline", DURATION.parse, deadline)
    amount, currency = read("--budget", split_money, budget) or (None, "")
    samples = read("--max-global-batch", FIELDS["global_batch"].metadata["kind"].parse, max_global_batch)
    return Limits(seconds, amount, samples, currency)


@dataclass(frozen=True, eq=False)
class Option:
    """One way to run the job. `seconds` and `cost` are for all its epochs, or if it has none, for one step."""

    machine: str
    gpus: int
    seconds: float
    cost: float
    asked: Scenario = field(repr=False)
    searched: Estimate | None = field(default=None, repr=False)
    """The estimate that a search of layouts made, if this came from one."""

    @classmethod
    def of(
        cls, machine: str, rate: float, asked: Scenario, answer: Estimate, searched: bool = False
    ) -> Option:
        """`rate` is what a second costs."""
        total = answer.epoch.total_seconds(asked.epochs) if answer.epoch else None
        if total and (asked.method or asked.schedule):  # a what-if can change from epoch to epoch
            total = predict_scenario(asked).total_seconds
        failures = failures_of(answer.setup, total, answer.step_seconds)
        seconds = (total or answer.step_seconds) / (failures.goodput if failures else 1.0)
        return cls(
            machine, answer.setup.scenario.gpus, seconds, rate * seconds, asked, answer if searched else None
        )

    @cached_property
    def prediction(self) -> Prediction:
        return predict_scenario(self.asked)

    @property
    def at_worst(self) -> tuple[float, float]:
        """These are its time and its cost at the top of their 90% intervals."""
        factor = self.prediction.interval_factors[1]
        return self.seconds * factor, self.cost * factor

    def to_dict(self) -> dict[str, Any]:
        factors = dict(zip(("", "_low", "_high"), (1.0, *self.prediction.interval_factors), strict=True))
        figures = {
            name + end: getattr(self, name) * factors[end] for name in ("seconds", "cost") for end in factors
        }
        return {"machine": self.machine, **figures, "prediction": self.prediction.to_dict()}

    @property
    def estimate(self) -> Estimate:
        return self.searched or self.prediction.estimate

    @property
    def layout(self) -> Layout:
        return Layout.of(self.estimate.setup.scenario)

    def brief(self) -> dict[str, Any]:
        """Gives only the figures that the search has already worked out: the others take many more simulations."""
        own = self.estimate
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
        even = dict(zip(("break_even_hours", "against"), self.break_even or (None, None), strict=True))
        return {"machine": self.offer.name, "verdict": self.cause, **figures, **even}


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
    """No layout of the search is faster."""
    more_gpus: dict[str, Any] | None = None
    """If nothing fits: the fields to change for the fewest GPUs that would hold it."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    recommended: Option | None
    """None if nothing meets the limits."""
    safe: Option | None = None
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
    note: str = ""
    varied: tuple[str, ...] = field(default=(), repr=False)
    """The fields that were given several values."""
    machines: tuple[Verdict, ...] = field(default=(), repr=False)
    """Every machine of the price file, the best first."""
    layouts: Layouts | None = field(default=None, repr=False)
    """Only without prices."""
    launch: LaunchFiles | None = field(default=None, repr=False)
    """The launch files that the question came from."""

    @property
    def answer(self) -> Prediction | None:
        """This is the recommended option's prediction, with what the launch files add to it."""
        return citing_launch(self.recommended.prediction, self.launch) if self.recommended else None

    @property
    def candidates(self) -> int:
        return len(self.options) + sum(self.left_out.values())

    @property
    def is_priced(self) -> bool:
        return not self.layouts or self.layouts.asked.price is not None

    def to_dict(self) -> dict[str, Any]:
        """Gives the plain data that `--json` prints."""
        best, layouts = None, self.layouts
        if self.recommended and (answer := self.answer):
            best = self._record(self.recommended) | {
                "prediction": answer.to_dict(),
                "launch": launch_of(answer),
            }
        others = {name: list(map(self._record, getattr(self, name))) for name in ("too_close", "frontier")}
        if layouts:
            searched = {
                name: getattr(layouts, name) for name in ("simulated", "least_step_seconds", "more_gpus")
            }
            counts = {"candidates": layouts.considered, **searched, "left_out": self.left_out}
            return {"goal": "fastest", "recommended": best, **others, **counts}
        return {
            "goal": self.limits.goal,
            **vars(self.limits),
            "currency": self.currency,
            "note": self.note,
            "recommended": best,
            "safe": self.safe and self.safe.to_dict(),
            **others,
            "machines": [verdict.to_dict() for verdict in self.machines],
            "candidates": self.candidates,
            "left_out": self.left_out,
        }

    def _record(self, option: Option) -> dict[str, Any]:
        if not self.layouts:
            return option.to_dict()
        figures = option.to_dict() if option is self.recommended else option.brief()
        shown = {name: value for name, value in figures.items() if self.is_priced or "cost" not in name}
        return shown | {"layout": option.layout.decided()}
